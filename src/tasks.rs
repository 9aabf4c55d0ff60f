//! The background tasks that must live as long as the process, and threads for those that can wait.

use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;

/// Against a busy relay thread, such a thread gets a tenth of a core.
const LOW_PRIORITY_NICENESS: i32 = 10;

const COLLECT_PERIOD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Tasks(Mutex<Vec<(&'static str, JoinHandle<()>)>>);

impl Tasks {
    pub(crate) fn spawn(
        &self,
        name: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        self.0.lock().push((name, tokio::spawn(task)));
    }

    /// The name of a task that has returned or panicked.
    pub(crate) fn dead(&self) -> Option<&'static str> {
        self.0.lock().iter().find(|(_, task)| task.is_finished()).map(|(name, _)| *name)
    }
}

/// Starts a thread that gives way to the relay, and returns its runtime.
pub(crate) fn start_low_priority_thread(name: &str) -> io::Result<Handle> {
    let (started, when_started) = mpsc::sync_channel(1);
    thread::Builder::new().name(name.into()).spawn(move || {
        // On Linux this applies to the calling thread alone, and to those that it starts.
        let _ = rustix::process::nice(LOW_PRIORITY_NICENESS);
        match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = started.send(Ok(runtime.handle().clone()));
                runtime.block_on(return_free_memory());
            }
            Err(error) => _ = started.send(Err(error)),
        }
    })?;
    when_started.recv().map_err(io::Error::other)?
}

/// The allocator returns a thread's free pages only when that thread asks it to.
async fn return_free_memory() {
    loop {
        tokio::time::sleep(COLLECT_PERIOD).await;
        mimalloc::collect(false);
    }
}
