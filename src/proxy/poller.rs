//! A worker's epoll set, the ids in its tokens, and the way to wake its thread.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};

use mio::Token;
use mio::unix::SourceFd;
use parking_lot::Mutex;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use crate::relay::{Side, Socket};

/// Rises in the order of arrival. Ids are never reused, so a late event can't reach the wrong
/// connection.
pub(crate) type ConnectionId = u64;

pub(super) type AcceptorId = u64;

/// Adds sockets to a worker's epoll set, from any thread.
pub(super) struct Poller(mio::Registry);

impl Poller {
    pub(super) fn new(poll: &mio::Poll) -> io::Result<Self> {
        poll.registry().try_clone().map(Self)
    }

    /// An event follows for the socket's current state, even if it was registered already.
    pub(super) fn register(&self, socket: &impl AsFd, source: Source) -> io::Result<()> {
        let descriptor = socket.as_fd().as_raw_fd();
        let interest = Socket::INTEREST;
        match self.0.register(&mut SourceFd(&descriptor), source.into(), interest) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                self.0.reregister(&mut SourceFd(&descriptor), source.into(), interest)
            }
            result => result,
        }
    }

    /// Unlike a socket, a listener is in every poll for as long as a client waits. mio can't do that.
    pub(super) fn register_listener(&self, listener: &impl AsFd, id: AcceptorId) -> io::Result<()> {
        match epoll::add(&self.0, listener, listener_data(id), EventFlags::IN) {
            Err(Errno::EXIST) => self.watch_listener(listener, id, true),
            added => Ok(added?),
        }
    }

    /// Turns a listener's events on or off. It needs no memory, so it works in a shortage.
    pub(super) fn watch_listener(
        &self,
        listener: &impl AsFd,
        id: AcceptorId,
        is_on: bool,
    ) -> io::Result<()> {
        let flags = if is_on { EventFlags::IN } else { EventFlags::empty() };
        Ok(epoll::modify(&self.0, listener, listener_data(id), flags)?)
    }

    /// Closing a socket does this too, unless another process also holds it.
    pub(super) fn deregister(&self, socket: &impl AsFd) {
        let _ = self.0.deregister(&mut SourceFd(&socket.as_fd().as_raw_fd()));
    }
}

fn listener_data(id: AcceptorId) -> EventData {
    EventData::new_u64(Token::from(Source::Acceptor(id)).0 as u64)
}

/// Wakes one worker's thread. It costs no system call while that thread is awake.
pub(super) struct Notifier {
    /// The worker's number.
    pub(super) worker: usize,
    waker: mio::Waker,
    state: Mutex<Notifications>,
}

#[derive(Default)]
struct Notifications {
    /// The connections that have a command waiting.
    connections: Vec<ConnectionId>,
    is_notified: bool,
    is_asleep: bool,
}

impl Notifier {
    pub(super) fn new(worker: usize, poll: &mio::Poll) -> io::Result<Self> {
        let waker = mio::Waker::new(poll.registry(), Source::Notifier.into())?;
        Ok(Self { worker, waker, state: Mutex::default() })
    }

    /// Tells the worker that this connection has a command.
    pub(super) fn notify(&self, id: ConnectionId) {
        self.state.lock().connections.push(id);
        self.wake();
    }

    pub(super) fn wake(&self) {
        let mut state = self.state.lock();
        state.is_notified = true;
        let was_asleep = std::mem::take(&mut state.is_asleep);
        drop(state);
        if was_asleep {
            self.waker.wake().expect("an eventfd takes any write");
        }
    }

    /// The worker calls this before it polls. `false` means that it has work, and must not block.
    pub(super) fn begin_sleep(&self) -> bool {
        let mut state = self.state.lock();
        state.is_asleep = !state.is_notified;
        state.is_asleep
    }

    /// The worker calls this after it polls. If it was notified, it gets the connections named.
    pub(super) fn end_sleep(&self) -> Option<Vec<ConnectionId>> {
        let state = std::mem::take(&mut *self.state.lock());
        let has_work = state.is_notified || !state.connections.is_empty();
        has_work.then_some(state.connections)
    }
}

/// What an epoll token stands for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Source {
    Socket(ConnectionId, Side),
    Acceptor(AcceptorId),
    Notifier,
    /// The one that measures how late the worker runs.
    Timer,
}

const _: () = assert!(usize::BITS == 64, "a token must hold an id");

impl From<Source> for Token {
    fn from(source: Source) -> Self {
        let (id, kind) = match source {
            Source::Socket(id, Side::Client) => (id, 0),
            Source::Socket(id, Side::Backend) => (id, 1),
            Source::Acceptor(id) => (id, 2),
            Source::Notifier => (0, 3),
            Source::Timer => (1, 3),
        };
        Self((id as usize) << 2 | kind)
    }
}

impl From<Token> for Source {
    fn from(Token(token): Token) -> Self {
        let id = token as u64 >> 2;
        match token & 3 {
            0 => Self::Socket(id, Side::Client),
            1 => Self::Socket(id, Side::Backend),
            2 => Self::Acceptor(id),
            _ if id == 0 => Self::Notifier,
            _ => Self::Timer,
        }
    }
}
