//! The calls on a socket that tokio has no method for.

use std::ffi::c_int;
use std::io;
use std::net::Shutdown;

use rustix::ioctl::{Getter, Opcode, ioctl};
use rustix::net::SendFlags;
use tokio::net::TcpStream;

/// Without asking whether the socket is writable: it nearly always is.
pub(super) fn send(sink: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
    Ok(rustix::net::send(sink, bytes, SendFlags::NOSIGNAL)?)
}

/// A failure means that the peer has gone, and the flow that reads from it reports that.
pub(super) fn shut(socket: &TcpStream, how: Shutdown) {
    let _ = socket2::SockRef::from(socket).shutdown(how);
}

/// Whether a peer that is still there has yet to acknowledge something.
pub(super) fn has_undelivered_bytes(socket: &TcpStream) -> bool {
    const SIOCOUTQ: Opcode = libc::TIOCOUTQ as Opcode;
    #[expect(unsafe_code, reason = "no crate wraps this ioctl")]
    // SAFETY: on a socket, SIOCOUTQ writes one `c_int` and has no other effect.
    let queued = unsafe { ioctl(socket, Getter::<SIOCOUTQ, c_int>::new()) };
    queued.is_ok_and(|bytes| bytes > 0) && socket.peer_addr().is_ok()
}
