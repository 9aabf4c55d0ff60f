//! How TCP sockets are made and tuned, and what the kernel knows of their peers.

use std::ffi::c_int;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::io::Errno;
use socket2::{Domain, Socket, TcpKeepalive, Type};

/// The kernel cuts this down to `net.core.somaxconn`.
const BACKLOG: i32 = 65535;

/// From `linux/tcp.h`, since Linux 6.15. The libc crate lacks it.
const TCP_RTO_MAX_MS: c_int = 44;

/// The `tcpi_state` of a connection that has failed or ended, from `net/tcp_states.h`.
const TCP_CLOSE: u8 = 7;

pub(crate) fn listen(address: SocketAddr, only_v6: bool) -> io::Result<Socket> {
    bind(address, only_v6, false).and_then(begin_listening)
}

/// `[::]` takes IPv4 too unless `only_v6`, and stands for `0.0.0.0` on a machine with no IPv6.
pub(super) fn bind(address: SocketAddr, only_v6: bool, reuse_port: bool) -> io::Result<Socket> {
    let socket = match new_socket(address) {
        Err(error) if errno(&error) == Some(Errno::AFNOSUPPORT) && address.is_ipv6() => {
            if only_v6 || !address.ip().is_unspecified() {
                return Err(error);
            }
            return bind((Ipv4Addr::UNSPECIFIED, address.port()).into(), false, reuse_port);
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(only_v6)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(reuse_port)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

pub(super) fn begin_listening(socket: Socket) -> io::Result<Socket> {
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// Whether an attempt to listen failed because another socket has the address.
pub(crate) fn is_in_use(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::AddrInUse)
}

/// Starts to connect. The socket becomes writable when that has succeeded or failed.
///
/// `speaks_first` says that we will send as soon as it is connected. It has no keepalive yet.
pub(crate) fn connect(address: SocketAddr, speaks_first: bool) -> io::Result<Socket> {
    let socket = new_socket(address)?;
    set_stream_options(&socket)?;
    if speaks_first {
        // The handshake's last ACK then goes with the first bytes, which saves a packet.
        socket.set_tcp_quickack(false)?;
    }
    match socket.connect(&address.into()) {
        Err(error) if errno(&error) != Some(Errno::INPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// Sets all of a socket's options, whatever an earlier release set. An accepted socket inherits
/// them from its listener.
pub(crate) fn tune(socket: &Socket, peer_timeout: Duration) -> io::Result<()> {
    set_stream_options(socket)?;
    keep_alive(socket, peer_timeout)?;
    // The first release set this. It also ends a live peer whose window stays closed.
    socket.set_tcp_user_timeout(None)
}

fn set_stream_options(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    // Otherwise the kernel drops a byte marked urgent from the stream.
    socket.set_out_of_band_inline(true)
}

/// Has the kernel find a dead peer. Its times count from the peer's last packet, not from this call.
pub(crate) fn keep_alive(socket: &Socket, peer_timeout: Duration) -> io::Result<()> {
    let timeouts = PeerTimeouts::new(peer_timeout);
    let keepalive = TcpKeepalive::new()
        .with_time(timeouts.keepalive_idle)
        .with_interval(timeouts.keepalive_interval)
        .with_retries(timeouts.keepalive_probes);
    socket.set_tcp_keepalive(&keepalive)?;
    match set_max_retry_interval(socket, timeouts.max_retry_interval) {
        Err(error) if errno(&error) == Some(Errno::NOPROTOOPT) => Ok(()),
        result => result,
    }
}

/// Caps the back-off of retransmissions and of probes of a closed window.
fn set_max_retry_interval(socket: &Socket, interval: Duration) -> io::Result<()> {
    let millis = interval.as_millis() as c_int;
    let length = size_of_val(&millis) as libc::socklen_t;
    let value = (&raw const millis).cast();
    #[expect(unsafe_code, reason = "no crate wraps this option")]
    // SAFETY: the kernel reads `length` bytes at `value`, which is one `c_int`.
    let status = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RTO_MAX_MS, value, length)
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The times that follow from `--peer-timeout`. With them, an outage shorter than the timeout ends
/// no connection, and a dead peer is found within one and a half times the timeout.
///
/// An outage can begin just before a probe, when the peer has been silent for `keepalive_idle`
/// already. So a peer is given that time, then the timeout, and then one more try.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PeerTimeouts {
    /// The value of `--peer-timeout`.
    pub(crate) max_outage: Duration,
    /// No outage that we ride out keeps a peer silent for this long.
    pub(crate) suspect_after: Duration,
    /// By then a suspect peer has been tried again.
    pub(crate) dead_after: Duration,
    keepalive_idle: Duration,
    keepalive_interval: Duration,
    keepalive_probes: u32,
    max_retry_interval: Duration,
}

impl PeerTimeouts {
    pub(crate) fn new(peer_timeout: Duration) -> Self {
        // Keepalive counts in whole seconds. Each clamp is to the range that the kernel accepts.
        let seconds = peer_timeout.as_millis().div_ceil(1000) as u64;
        let idle = (seconds / 4).clamp(1, 32767);
        let interval = seconds.div_ceil(10).clamp(1, 32767);
        // The kernel gives up by itself after 15 retries, so they must not be much closer.
        let retry = (peer_timeout / 8).clamp(Duration::from_secs(1), Duration::from_secs(120));

        let keepalive_idle = Duration::from_secs(idle);
        let suspect_after = keepalive_idle + peer_timeout;
        // A kernel timer can be late by an eighth of its length.
        let timer_slack = (keepalive_idle + retry) / 8;
        Self {
            max_outage: peer_timeout,
            suspect_after,
            dead_after: suspect_after + retry + timer_slack,
            keepalive_idle,
            keepalive_interval: Duration::from_secs(interval),
            keepalive_probes: seconds.div_ceil(interval) as u32 + 1,
            max_retry_interval: retry,
        }
    }
}

/// How the kernel is getting on with what was written to a socket. A FIN counts as a byte.
#[derive(Debug, Default)]
pub(crate) struct SendState {
    /// They wait for room in the peer's window or on the network.
    pub(crate) has_unsent_bytes: bool,
    pub(crate) has_unacknowledged_bytes: bool,
    /// Retransmissions and probes that the peer has not answered.
    pub(crate) unanswered_tries: u32,
    pub(crate) since_last_ack: Duration,
    pub(crate) since_last_send: Duration,
    pub(crate) since_last_receive: Duration,
    /// The kernel's smoothed estimate. It is zero once the connection has ended.
    pub(crate) round_trip: Duration,
    /// Segments sent again in the whole life of the connection, less those that the peer had already.
    /// A peer that is merely slow to acknowledge draws some of those.
    pub(crate) retransmissions: u32,
}

impl SendState {
    /// A connection that has failed or ended has nothing to deliver.
    pub(crate) fn of(socket: &Socket) -> Self {
        let Some(info) = tcp_info(socket) else {
            return Self::default();
        };
        let retransmissions = info.tcpi_total_retrans.saturating_sub(info.tcpi_dsack_dups);
        if info.tcpi_state == TCP_CLOSE {
            return Self { retransmissions, ..Self::default() };
        }
        Self {
            retransmissions,
            has_unsent_bytes: info.tcpi_notsent_bytes > 0,
            has_unacknowledged_bytes: info.tcpi_unacked > 0,
            unanswered_tries: u32::from(info.tcpi_retransmits) + u32::from(info.tcpi_probes),
            since_last_ack: Duration::from_millis(info.tcpi_last_ack_recv.into()),
            since_last_send: Duration::from_millis(info.tcpi_last_data_sent.into()),
            since_last_receive: Duration::from_millis(info.tcpi_last_data_recv.into()),
            round_trip: Duration::from_micros(info.tcpi_rtt.into()),
        }
    }

    pub(crate) fn has_undelivered_bytes(&self) -> bool {
        self.has_unsent_bytes || self.has_unacknowledged_bytes
    }
}

#[expect(unsafe_code, reason = "neither socket2 nor rustix wraps this option")]
fn tcp_info(socket: &Socket) -> Option<libc::tcp_info> {
    // SAFETY: every field is an integer, for which zero is valid.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut length = size_of_val(&info) as libc::socklen_t;
    let value = (&raw mut info).cast();
    // SAFETY: the kernel writes at most `length` bytes at `value`.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, value, &mut length)
    };
    (status == 0).then_some(info)
}

/// Whether this machine ran short, rather than the peer being at fault.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    // ADDRNOTAVAIL from connect means no ephemeral port, and NOSPC from epoll no watch.
    matches!(
        errno(error),
        Some(
            Errno::MFILE
                | Errno::NFILE
                | Errno::NOMEM
                | Errno::NOBUFS
                | Errno::NOSPC
                | Errno::ADDRNOTAVAIL
        )
    )
}

fn new_socket(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

fn errno(error: &io::Error) -> Option<Errno> {
    Errno::from_io_error(error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_timeout_rides_out_its_outage_and_finds_a_dead_peer_in_time() {
        for seconds in (5..=1000).chain([3600, 86_400, 7 * 86_400]) {
            let timeout = Duration::from_secs(seconds);
            let times = PeerTimeouts::new(timeout);
            let probing = times.keepalive_interval * times.keepalive_probes;
            assert!(probing - times.keepalive_interval >= timeout, "{times:?}");
            assert!(times.keepalive_idle + probing <= timeout * 3 / 2, "{times:?}");
            assert!(times.max_retry_interval <= times.keepalive_idle, "{times:?}");
            assert!(times.dead_after <= timeout * 3 / 2, "{times:?}");
        }
    }

    #[test]
    fn tuning_replaces_the_first_releases_options_at_any_timeout() {
        let socket = new_socket((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        for timeout in [Duration::from_nanos(1), Duration::from_secs(7 * 86_400)] {
            socket.set_tcp_user_timeout(Some(Duration::from_secs(30))).unwrap();
            tune(&socket, timeout).unwrap();
            assert_eq!(socket.tcp_user_timeout().unwrap(), None);
            let times = PeerTimeouts::new(timeout);
            assert_eq!(socket.tcp_keepalive_time().unwrap(), times.keepalive_idle);
            assert_eq!(socket.tcp_keepalive_interval().unwrap(), times.keepalive_interval);
        }
    }
}
