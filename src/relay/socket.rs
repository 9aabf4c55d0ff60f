//! A non-blocking TCP socket that remembers whether it is ready.

use std::io::{self, ErrorKind::WouldBlock};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use mio::Interest;
use mio::event::Event;
use rustix::net::{RecvFlags, SendFlags};

use crate::net::tcp::SendState;

/// Epoll is edge-triggered and reports readiness once, so it is kept here until a call would block.
pub(crate) struct Socket {
    inner: socket2::Socket,
    readable: bool,
    writable: bool,
    /// A FIN or an error waits behind the last byte, and no further event will report it.
    is_ending: bool,
    /// A byte marked urgent may wait. `recv` stops short before it, and `splice` never passes it.
    has_urgent_data: bool,
    health: Health,
}

#[derive(Clone, Copy, PartialEq)]
enum Health {
    Good,
    /// An event reported an error, which no call has returned yet.
    ErrorReported,
    /// Nothing more can reach the peer. What it sent before can still be read.
    Failed,
}

impl Socket {
    /// The events that `handle_event` must be given.
    pub(crate) const INTEREST: Interest =
        Interest::READABLE.add(Interest::WRITABLE).add(Interest::PRIORITY);

    /// Assumed to be ready, since trying a call costs less than waiting for an event.
    pub(crate) fn new(inner: socket2::Socket) -> Self {
        Self {
            inner,
            readable: true,
            writable: true,
            is_ending: false,
            has_urgent_data: false,
            health: Health::Good,
        }
    }

    /// A socket that we dialled. It is not ready until an event says so.
    pub(crate) fn dialled(inner: socket2::Socket) -> Self {
        Self { readable: false, writable: false, ..Self::new(inner) }
    }

    pub(crate) fn handle_event(&mut self, event: &Event) {
        self.is_ending |= event.is_read_closed() || event.is_error();
        self.has_urgent_data |= event.is_priority();
        self.readable |= event.is_readable() || self.is_ending;
        self.writable |= event.is_writable() || event.is_write_closed();
        if event.is_error() && self.health == Health::Good {
            self.health = Health::ErrorReported;
        }
    }

    /// Makes the next read and write ask the kernel, for when an event may be late or lost.
    pub(crate) fn assume_ready(&mut self) {
        self.readable = true;
        self.writable = true;
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.readable
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    pub(crate) fn is_ending(&self) -> bool {
        self.is_ending
    }

    pub(super) fn can_splice(&self) -> bool {
        !self.has_urgent_data
    }

    /// Empty at the end of the stream, and `None` if nothing has come.
    pub(crate) fn receive<'a>(&mut self, buffer: &'a mut [u8]) -> io::Result<Option<&'a [u8]>> {
        let receive =
            |socket: BorrowedFd<'_>| rustix::net::recv(socket, &mut *buffer, RecvFlags::empty());
        let Some((length, _)) = self.read_with(receive)? else {
            return Ok(None);
        };
        // A short read has emptied the socket. Noting that saves a call that would only block.
        self.readable = length == buffer.len() || self.is_ending || self.has_urgent_data;
        Ok(Some(&buffer[..length]))
    }

    /// `None` if the socket is full, or still connecting.
    pub(crate) fn send(&mut self, bytes: &[u8]) -> io::Result<Option<usize>> {
        self.write_with(|socket| rustix::net::send(socket, bytes, SendFlags::NOSIGNAL))
    }

    pub(super) fn read_with<T>(
        &mut self,
        read: impl FnOnce(BorrowedFd<'_>) -> rustix::io::Result<T>,
    ) -> io::Result<Option<T>> {
        let result = unless_blocked(read(self.inner.as_fd()), &mut self.readable);
        // A socket that is ending never blocks. If this one did, the event came from an earlier
        // dial that had the same token.
        self.is_ending &= self.readable;
        self.has_urgent_data &= self.readable;
        result
    }

    pub(super) fn write_with<T>(
        &mut self,
        write: impl FnOnce(BorrowedFd<'_>) -> rustix::io::Result<T>,
    ) -> io::Result<Option<T>> {
        unless_blocked(write(self.inner.as_fd()), &mut self.writable)
    }

    pub(crate) fn local_address(&self) -> io::Result<SocketAddr> {
        self.inner.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput.into())
    }

    /// A failure means that the peer has gone, and the direction that reads from it reports that.
    pub(crate) fn shut(&self, how: Shutdown) {
        let _ = self.inner.shutdown(how);
    }

    /// The error that an event reported. It costs a system call only after such an event.
    pub(super) fn take_error(&mut self) -> Option<io::Error> {
        if self.health != Health::ErrorReported {
            return None;
        }
        self.health = Health::Good;
        self.inner.take_error().ok().flatten()
    }

    pub(super) fn has_failed(&self) -> bool {
        self.health == Health::Failed
    }

    pub(super) fn mark_failed(&mut self) {
        self.health = Health::Failed;
    }

    /// Gives up on a dead peer. Reads come to an end, and closing frees what the kernel still holds.
    pub(super) fn abort(&self) {
        let _ = self.inner.set_linger(Some(Duration::ZERO));
        self.shut(Shutdown::Both);
    }

    /// Asks the kernel, since an event may not have been handled yet.
    pub(super) fn has_unread_bytes(&self) -> bool {
        rustix::io::ioctl_fionread(self).is_ok_and(|bytes| bytes > 0)
    }

    pub(super) fn send_state(&self) -> SendState {
        if self.has_failed() { SendState::default() } else { self.kernel_state() }
    }

    /// As `send_state`, but of a socket that we have given up on too.
    pub(super) fn kernel_state(&self) -> SendState {
        SendState::of(&self.inner)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

/// Turns `WouldBlock` into `None`. Any other result shows that the socket is ready, as no event may
/// have done for a dial.
fn unless_blocked<T>(result: rustix::io::Result<T>, is_ready: &mut bool) -> io::Result<Option<T>> {
    *is_ready = !result.as_ref().is_err_and(|errno| errno.kind() == WouldBlock);
    if *is_ready { Ok(Some(result?)) } else { Ok(None) }
}
