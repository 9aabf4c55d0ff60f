//! The `run` command. `Server::run_lifecycle` tells the whole of the process's life.

mod backoff;
mod linger;
mod service_manager;
mod shutdown;
mod signals;
mod startup;
mod take_over;
mod upgrade;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, OptionFuture};
use tokio::net::UnixListener;
use tokio::sync::watch;

use crate::admin::AdminListeners;
use crate::config::{Config, Options, StartupConfig};
use crate::discovery::BackendNames;
use crate::drain::{Drains, NodeVerdict};
use crate::handover::{Handover, Successor};
use crate::lifecycle::{Lifecycle, State};
use crate::metadata::MetadataServer;
use crate::proxy::{FdLimit, Proxy};
use crate::routing::LiveTable;
use crate::tasks::Tasks;
use crate::telemetry::logging::Log;
use crate::usage::Usage;
use signals::{Request, Signals, StopSignal};
use upgrade::Upgrade;

pub(crate) fn run(flags: Options) -> Result<()> {
    let fd_limit = FdLimit::raise();
    // The admin server, drains and hand-overs run on this thread.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(start_and_run(flags, fd_limit));
    runtime.shutdown_background();
    result
}

async fn start_and_run(flags: Options, fd_limit: FdLimit) -> Result<()> {
    // This comes first, since reading a large file leaves time for a SIGHUP.
    let (mut signals, hangups) = Signals::install()?;
    let to_load = flags.clone();
    let loading = tokio::task::spawn_blocking(move || Config::load(&to_load));
    let Some(config) = signals.unless_stopped(loading).await else {
        return Ok(());
    };
    let config = config??;
    let _log = Log::start(config.startup.log_format, config.startup.log_level)?;
    match signals.unless_stopped(Server::new(flags, config, fd_limit, hangups)).await {
        Some(server) => {
            let server = server?;
            server.usage.begin_log();
            let result = server.run_lifecycle(signals).await;
            server.usage.finish().await;
            result
        }
        None => Ok(()),
    }
}

struct Server {
    settings: StartupConfig,
    config_file: Option<PathBuf>,
    lifecycle: Arc<Lifecycle>,
    tasks: Arc<Tasks>,
    table: Arc<LiveTable>,
    backend_names: BackendNames,
    node: watch::Receiver<NodeVerdict>,
    proxy: Arc<Proxy>,
    drains: Arc<Drains>,
    usage: Arc<Usage>,
    admin_listeners: Arc<AdminListeners>,
    metadata: Option<Arc<MetadataServer>>,
    handover: Option<Arc<Handover>>,
}

/// What moves the process from one state to the next.
enum Event {
    Signal(StopSignal),
    RoutesLoaded,
    /// We have the listeners. With `--handover`, successors will call on this one.
    Started(Option<UnixListener>),
    /// We have neither the listeners nor any connection.
    StartFailed(anyhow::Error),
    SuccessorTookOver(Successor),
    /// The process with the listeners is stopping or has gone, and we could not get them back.
    TakeBackFailed(Successor),
    /// Another process serves, so there is nothing to take back after all.
    HolderServes(Successor),
    Finished,
}

/// What the process is doing in its current state. It is dropped when the state changes.
type Step<'a> = LocalBoxFuture<'a, Event>;

impl Server {
    async fn run_lifecycle(&self, mut signals: Signals) -> Result<()> {
        let mut step = self.enter(State::Starting, self.load_routes());
        // Present while we have the listeners. A drain answers successors too, so this is no step.
        let mut successors: Option<Step<'_>> = None;
        let mut stop_signal = None;
        let mut upgrade = Upgrade::default();
        loop {
            let event = tokio::select! {
                biased;
                Some(event) = OptionFuture::from(successors.as_mut()) => event,
                request = signals.next() => match request {
                    Request::Stop(signal) => Event::Signal(signal),
                    Request::Upgrade => {
                        self.begin_upgrade(&mut upgrade);
                        continue;
                    }
                },
                status = upgrade.exited() => {
                    self.successor_exited(&mut upgrade, status);
                    continue;
                }
                event = &mut step => event,
            };
            step = match event {
                Event::RoutesLoaded => self.enter(State::TakingOver, self.take_over_or_listen()),
                Event::StartFailed(error) => return Err(error),
                Event::Started(listener) => {
                    successors = Some(self.answer_successors(listener).boxed_local());
                    self.enter(State::Serving, self.serve())
                }
                Event::SuccessorTookOver(successor) => {
                    successors = None;
                    upgrade.succeeded();
                    successor.pid().inspect(|pid| service_manager::report_successor(*pid));
                    self.let_go_of_listeners().await;
                    self.enter(State::HandedOver, self.retire(successor, stop_signal.is_none()))
                }
                Event::TakeBackFailed(successor) => {
                    self.enter(State::TakingOver, self.retry_take_back(successor))
                }
                Event::HolderServes(successor) => {
                    self.enter(State::HandedOver, self.stand_by(successor, true))
                }
                Event::Signal(_) if self.lifecycle.state() == State::Starting => break,
                Event::Signal(StopSignal::Terminate) if stop_signal.is_some() => continue,
                Event::Signal(_) if stop_signal == Some(StopSignal::Interrupt) => break,
                Event::Signal(signal) => {
                    stop_signal = Some(signal);
                    if successors.is_some() {
                        upgrade.call_off();
                    }
                    self.enter(State::Stopping, self.stop(signal, successors.is_some()))
                }
                Event::Finished => {
                    self.finish_metadata().await;
                    break;
                }
            };
        }
        tracing::info!("stopped");
        Ok(())
    }

    fn enter<'a>(&self, state: State, step: impl Future<Output = Event> + 'a) -> Step<'a> {
        self.lifecycle.enter(state);
        step.boxed_local()
    }
}
