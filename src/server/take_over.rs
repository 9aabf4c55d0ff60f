//! Gets the listeners: from a predecessor if there is one, or else by binding them.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use socket2::Socket;
use tokio::net::UnixListener;
use tokio::time::{sleep, timeout};

use super::backoff::Backoff;
use super::{Event, Server};
use crate::handover::{Handover, Inheritance, Needs};
use crate::net::inherited::InheritedListeners;
use crate::net::tcp::is_in_use;

/// A predecessor of the first release can't pass on its backends' addresses, and we can't tell its
/// release before we call. So our own lookups get this long, and a dead name no longer.
const NAME_TIMEOUT: Duration = Duration::from_secs(3);

/// Attempts before we give back the connections that an unfinished take-over has brought.
const MAX_ATTEMPTS: u32 = 5;

const RETRY_PAUSE: Duration = Duration::from_millis(500);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(10);

/// Our addresses may be held by a process that is exiting, or that is about to make its deleted
/// hand-over socket again.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(3);
const ADDRESS_POLL: Duration = Duration::from_millis(10);

/// How long an exiting process may take to close its hand-over socket after its other sockets.
const EXIT_TIMEOUT: Duration = Duration::from_millis(200);

impl Server {
    /// It fails only when we hold no connection, so that no failure closes one.
    pub(super) async fn take_over_or_listen(&self) -> Event {
        let Some(handover) = &self.handover else {
            return self.listen().map_or_else(Event::StartFailed, |()| Event::Started(None));
        };
        if self.backend_names.are_complete() || handover.has_holder() {
            let _ = timeout(NAME_TIMEOUT, self.backend_names.resolved()).await;
        }

        let mut attempts = 0;
        let mut backoff = Backoff::new(RETRY_PAUSE, MAX_RETRY_PAUSE);
        loop {
            let needs = self.needs(false);
            let error = match self.get_listeners(handover, needs).await {
                Ok(listener) => return Event::Started(Some(listener)),
                Err(error) => error,
            };
            attempts += 1;
            if attempts >= MAX_ATTEMPTS {
                self.give_back(handover).await;
            }
            let connections = self.proxy.registry().count();
            if connections == 0 {
                return Event::StartFailed(error);
            }
            tracing::warn!(connections, "serving what was taken, and trying again: {error:#}");
            if attempts < MAX_ATTEMPTS {
                sleep(RETRY_PAUSE).await;
            } else {
                backoff.pause().await;
            }
        }
    }

    pub(super) fn needs(&self, is_take_back: bool) -> Needs {
        Needs {
            admin: self.admin_listeners.missing_tcp(),
            metadata: self.metadata.as_ref().and_then(|metadata| metadata.missing()),
            is_take_back,
        }
    }

    /// Returns the listener that successors will call on.
    pub(super) async fn get_listeners(
        &self,
        handover: &Handover,
        needs: Needs,
    ) -> Result<UnixListener> {
        let deadline = Instant::now() + ADDRESS_TIMEOUT;
        loop {
            match handover.take_over(needs).await {
                Ok(Some(Inheritance { admin, metadata, handover: listener })) => {
                    self.admin_listeners.inherit_tcp(admin);
                    self.serve_metadata(metadata);
                    return Ok(listener);
                }
                Ok(None) => {}
                // It may have failed because the predecessor is exiting. Then we start afresh.
                Err(error) => {
                    if timeout(EXIT_TIMEOUT, holder_gone(handover)).await.is_err() {
                        return Err(error);
                    }
                    tracing::warn!("{error:#}");
                }
            }
            match self.listen_with_handover(handover, needs) {
                Err(error) if is_in_use(&error) && Instant::now() < deadline => {}
                Err(error) if is_in_use(&error) => {
                    let address = handover.address();
                    bail!("{error:#}; no process answers on {address} to hand it over");
                }
                result => return result,
            }
            sleep(ADDRESS_POLL).await;
        }
    }

    fn listen(&self) -> Result<()> {
        let mut none = InheritedListeners::default();
        let listeners = self.proxy.listeners();
        let for_metadata = self.bind_metadata()?;
        listeners.start(listeners.open(&mut none)?, none);
        self.serve_metadata(for_metadata);
        Ok(())
    }

    /// The hand-over socket comes last, so that only a process with the listeners ever has it.
    pub(super) fn listen_with_handover(
        &self,
        handover: &Handover,
        needs: Needs,
    ) -> Result<UnixListener> {
        // In a take-back, clients come first, even if the other addresses have to wait.
        if !needs.is_take_back {
            self.admin_listeners.open_tcp()?;
        }
        let for_metadata = match self.bind_metadata() {
            Err(_) if needs.is_take_back => None,
            bound => bound?,
        };
        let mut none = InheritedListeners::default();
        let for_clients = self.proxy.listeners().open(&mut none)?;
        let for_successors = handover.listen()?;
        self.proxy.listeners().start(for_clients, none);
        self.serve_metadata(for_metadata);
        Ok(for_successors)
    }

    fn bind_metadata(&self) -> Result<Option<Socket>> {
        self.metadata.as_ref().map_or(Ok(None), |metadata| metadata.bind())
    }

    fn serve_metadata(&self, socket: Option<Socket>) {
        if let Some((metadata, socket)) = self.metadata.as_ref().zip(socket) {
            metadata.serve(socket);
        }
    }
}

async fn holder_gone(handover: &Handover) {
    let mut backoff = Backoff::new(Duration::from_millis(1), EXIT_TIMEOUT);
    while handover.has_holder() {
        backoff.pause().await;
    }
}
