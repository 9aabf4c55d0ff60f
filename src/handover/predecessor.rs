//! The predecessor's side: answers callers on the hand-over socket.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::Handover;
use super::auth::{Party, nonce};
use super::channel::{Channel, LARGE, MAX_DESCRIPTORS, SMALL};
use super::message::{Cbor, Format, Listener, Message, Proof};
use super::offer::PUBLISH_TIMEOUT;
use super::transfer::{BATCH_TIMEOUT, Moved};
use crate::lifecycle::State;
use crate::net::unix::{self, SocketFile};
use crate::telemetry::logging::Throttle;

/// Callers that are being answered at once. More wait in the socket's queue.
const MAX_CALLERS: usize = 8;

/// A listener stays readable while we have no descriptor for its caller, so we wait.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// Each has the address that was asked for.
pub(crate) struct HttpSockets {
    pub(crate) admin: Option<(SocketAddr, Arc<TcpListener>)>,
    pub(crate) metadata: Option<(SocketAddr, Arc<TcpListener>)>,
}

/// After a take-back, they may open at any time.
type CurrentHttpSockets<'a> = &'a dyn Fn() -> HttpSockets;

/// Our socket to the process that we have handed over to. That process passes it on in its turn.
pub(crate) struct Successor(Channel);

impl Successor {
    pub(crate) fn pid(&self) -> Option<u32> {
        self.0.peer_pid()
    }

    /// Returns whether the process with the listeners has said that it is stopping. Otherwise it
    /// has gone, or is of a release that doesn't say.
    pub(crate) async fn wait_for_stop(&mut self) -> bool {
        matches!(self.0.wait().await, Some(Message::Stopping))
    }
}

/// The sockets that go to a successor, besides the clients' listeners.
struct ControlSockets<'a> {
    http: CurrentHttpSockets<'a>,
    /// It is replaced if its file is deleted.
    handover: Mutex<Arc<UnixListener>>,
}

/// A caller that has proved that it holds the secret.
struct Caller {
    is_returning: bool,
    formats: Vec<u16>,
    /// Our own proof, for the answer.
    proof: Proof,
}

impl Handover {
    /// Returns once a successor holds the listeners, which are then paused here. Connections remain
    /// only if it could not read their format, or if their worker has died.
    ///
    /// Cancel this only to exit, and after `settled`.
    pub(crate) async fn hand_over(
        &self,
        listener: UnixListener,
        http: CurrentHttpSockets<'_>,
    ) -> Successor {
        let sockets = ControlSockets { http, handover: Mutex::new(listener.into()) };
        let mut file = SocketFile::at(&self.address);
        let mut file_checks = interval(unix::FILE_CHECK_PERIOD);
        file_checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let throttle = Throttle::default();
        let mut callers = FuturesUnordered::new();
        loop {
            let listener = sockets.handover.lock().clone();
            tokio::select! {
                biased;
                Some(answered) = callers.next() => match answered {
                    Ok(Some(successor)) => return successor,
                    Ok(None) => {}
                    Err(error) => self.report_failure(&error, &throttle),
                },
                _ = file_checks.tick() => self.repair_socket(&mut file, &sockets),
                accepted = self.accept(&listener), if callers.len() < MAX_CALLERS => {
                    callers.push(self.answer(accepted, &sockets));
                }
            }
        }
    }

    async fn accept(&self, listener: &UnixListener) -> UnixStream {
        loop {
            if let Ok((stream, _)) = listener.accept().await {
                return stream;
            }
            self.proxy.fd_reserve().release();
            sleep(ACCEPT_PAUSE).await;
        }
    }

    /// Makes the socket again if its file has been deleted, as by a cleaner of temporary files.
    fn repair_socket(&self, file: &mut SocketFile, sockets: &ControlSockets<'_>) {
        let is_transferring = self.transfer.try_lock().is_err();
        if is_transferring || file.is_intact() {
            return;
        }
        if let Ok(listener) = unix::listen(&self.address) {
            tracing::warn!("{} was deleted; made it again", self.address);
            *sockets.handover.lock() = listener.into();
            *file = SocketFile::at(&self.address);
        }
    }

    fn report_failure(&self, error: &anyhow::Error, throttle: &Throttle) {
        self.metrics.handovers.failed.add(1);
        if throttle.admit(Instant::now()).is_some() {
            tracing::error!("hand-over failed; still serving: {error:#}");
        }
    }

    /// `None` if the caller did not come to take over.
    async fn answer(
        &self,
        stream: UnixStream,
        sockets: &ControlSockets<'_>,
    ) -> Result<Option<Successor>> {
        let mut channel = Channel::new(stream, BATCH_TIMEOUT)?;
        match self.serve_caller(&mut channel, sockets).await {
            Ok(has_taken_over) => Ok(has_taken_over.then_some(Successor(channel))),
            Err(error) => {
                channel.refuse(&error).await;
                Err(error)
            }
        }
    }

    /// Returns whether the caller has taken over.
    async fn serve_caller(
        &self,
        channel: &mut Channel,
        sockets: &ControlSockets<'_>,
    ) -> Result<bool> {
        let Some(caller) = self.authenticate(channel).await? else {
            return Ok(false);
        };
        let _transfer = match self.transfer.try_lock() {
            Ok(transfer) => transfer,
            // If that transfer fails, this caller may be the last chance to avoid a drain.
            Err(_) if self.lifecycle.state() == State::Stopping => self.transfer.lock().await,
            Err(_) => bail!("another successor is taking over"),
        };
        if caller.is_returning {
            let adopted_before = self.metrics.adopted.get();
            let received = self.receive_returned(channel, &caller).await;
            self.end_adoption(adopted_before);
            return received.map(|()| false);
        }

        let mut moved = Moved::default();
        let sent = self.send_everything(channel, &caller, sockets, &mut moved).await;
        self.proxy.set_successor_sockets(None);
        let shares_totals = sent.inspect_err(|_| {
            self.proxy.listeners().resume();
            moved.count_as_ended(&self.metrics);
        })?;
        self.standbys.set([]);
        self.has_joined_totals.store(shares_totals, Relaxed);
        // The successor counts the hand-over. Nothing may wait here, while we still answer scrapes.
        if shares_totals {
            self.usage.save_soon();
        } else {
            self.usage.restart_soon();
        }
        Ok(true)
    }

    /// `None` if the caller only wanted to see that someone is here.
    async fn authenticate(&self, channel: &mut Channel) -> Result<Option<Caller>> {
        let our_nonce = nonce()?;
        let challenged = channel.send(&Message::Challenge { nonce: our_nonce }, &[]).await;
        if challenged.is_err() {
            return Ok(None);
        }
        let (request, is_returning) = match channel.receive(SMALL).await? {
            Some((Message::Request(request), _)) => (request, false),
            Some((Message::Return(request), _)) => (request, true),
            Some(_) => bail!("the peer did not open with a request"),
            None => return Ok(None),
        };
        let nonces = [our_nonce, request.nonce];
        self.secret.verify(Party::Successor, &nonces, &request.proof)?;
        let proof = self.secret.prove(Party::Predecessor, &nonces);
        Ok(Some(Caller { is_returning, formats: request.formats, proof }))
    }

    /// Returns whether the successor shares our totals.
    async fn send_everything(
        &self,
        channel: &mut Channel,
        caller: &Caller,
        sockets: &ControlSockets<'_>,
        moved: &mut Moved,
    ) -> Result<bool> {
        let started = Instant::now();
        let format = Format::newest_of(&caller.formats);
        let shares_totals = match format {
            Some(Format::V2) => self.offer(channel, caller, sockets).await?,
            Some(Format::V1) | None => {
                self.offer_v1(channel, caller, format).await?;
                false
            }
        };
        let Some(format) = format else {
            self.send_listeners(channel, sockets, None).await?;
            let formats = &caller.formats;
            tracing::warn!(?formats, "handed over only the listeners: no format in common");
            return Ok(false);
        };

        // New clients are served while most connections move, and queue only for the second pass.
        self.send_connections(channel, format, moved).await?;
        if shares_totals {
            // This comes before the pause, since it takes longer with more tenants.
            self.usage.save().await;
        }
        self.proxy.listeners().pause().await;
        self.send_connections(channel, format, moved).await?;
        self.send_listeners(channel, sockets, Some(format)).await?;
        tracing::info!(connections = moved.count(), took = ?started.elapsed(), "handed over");
        Ok(shares_totals)
    }

    /// From here on we admit no more clients than the successor has room for. Returns whether it
    /// shares our totals.
    async fn offer(
        &self,
        channel: &mut Channel,
        caller: &Caller,
        sockets: &ControlSockets<'_>,
    ) -> Result<bool> {
        let totals = self.usage.file();
        let offer = Cbor(self.make_offer((sockets.http)(), totals.is_some()));
        let descriptors = Vec::from_iter(totals.as_ref().map(AsFd::as_fd));
        channel.send(&Message::OfferV2 { proof: caller.proof, offer }, &descriptors).await?;
        // No connection is parked yet, so the successor can have time for its checks.
        channel.timeout = PUBLISH_TIMEOUT + BATCH_TIMEOUT;
        let (Message::AcceptanceV2(Cbor(acceptance)), _) = channel.expect(SMALL).await? else {
            bail!("the peer did not answer the offer");
        };
        channel.timeout = BATCH_TIMEOUT;
        self.proxy.set_successor_sockets(Some(acceptance.free_sockets));
        Ok(acceptance.shares_totals)
    }

    /// This successor doesn't say how much room it has. So new clients queue from now on, and the
    /// count that it checks stays true.
    async fn offer_v1(
        &self,
        channel: &mut Channel,
        caller: &Caller,
        format: Option<Format>,
    ) -> Result<()> {
        let listeners = self.proxy.listeners();
        listeners.pause().await;
        let offer = Message::Offer {
            proof: caller.proof,
            format: format.map(Format::number),
            connections: format.map_or(0, |_| self.proxy.socket_pairs() as u64),
            ports: listeners.sockets().iter().map(|(address, _)| address.port()).collect(),
        };
        channel.commit(&offer, &[]).await
    }

    async fn send_listeners(
        &self,
        channel: &mut Channel,
        sockets: &ControlSockets<'_>,
        format: Option<Format>,
    ) -> Result<()> {
        let for_clients = self.proxy.listeners().sockets();
        let is_v2 = format == Some(Format::V2);
        let standbys = if is_v2 { self.standbys.all() } else { Vec::new() };
        let HttpSockets { admin, metadata } = (sockets.http)();
        let http: Vec<_> = admin.into_iter().chain(metadata.filter(|_| is_v2)).collect();
        let handover = sockets.handover.lock().clone();
        let all: Vec<_> = for_clients
            .iter()
            .map(|(address, socket)| (Listener::Clients(*address), socket.as_fd()))
            .chain(http.iter().map(|(address, socket)| (Listener::Admin(*address), socket.as_fd())))
            .chain(standbys.iter().map(|standby| (Listener::Standby, standby.as_fd())))
            .chain([(Listener::Handover, handover.as_fd())])
            .collect();
        let mut chunks = all.chunks(MAX_DESCRIPTORS).peekable();
        while let Some(chunk) = chunks.next() {
            let (listeners, descriptors): (_, Vec<_>) = chunk.iter().cloned().unzip();
            let message = Message::Listeners { listeners, is_last: chunks.peek().is_none() };
            channel.commit(&message, &descriptors).await?;
        }
        Ok(())
    }

    /// Takes back the connections of a successor that could not finish.
    async fn receive_returned(&self, channel: &mut Channel, caller: &Caller) -> Result<()> {
        ensure!(self.lifecycle.state() == State::Serving, "this process is stopping");
        let format = Format::newest_of(&caller.formats).context("no format in common")?;
        let answer = Message::ReturnAccepted { proof: caller.proof, format: format.number() };
        channel.send(&answer, &[]).await?;

        let mut returned = 0;
        while let Some((message, descriptors)) = channel.receive(LARGE).await? {
            returned += self.adopt(channel, message.into_connections()?, descriptors).await?;
        }
        tracing::info!(connections = returned, "a successor gave its connections back");
        Ok(())
    }
}
