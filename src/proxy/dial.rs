//! Connects to one of a route's backends.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tokio::io::Interest;
use tokio::net::TcpStream;

use super::sockets;
use super::ticket::End;
use crate::routing::{Occupied, Route};
use crate::tally::Outcome;

/// Drivers give up after 5 s, and should hear from us first.
const DEADLINE: Duration = Duration::from_millis(3900);

/// A first try ends well before the kernel's first SYN retransmission, at 1 s, if another backend
/// is waiting. With many waiting it ends sooner, though never within a cross-region round trip.
const FIRST_TRY: (Duration, Duration) = (Duration::from_millis(150), Duration::from_millis(500));

/// Backends are tried one at a time, so that a connection never holds a third descriptor. Those
/// that were only slow get a second try, in the time that is left.
pub(super) async fn dial(
    route: &Route,
    rotation: u64,
    peer_timeout: Duration,
) -> Result<(TcpStream, Occupied), End> {
    let started = Instant::now();
    let mut queue = VecDeque::from(route.candidates(started, rotation));
    let mut first_tries = queue.len();
    let mut failure = None;
    let mut now = started;

    while let Some(backend) = queue.pop_front()
        && let Some(left) = (started + DEADLINE).checked_duration_since(now)
    {
        let share = left / (queue.len() as u32 + 1);
        let hurried = first_tries > 0 && !queue.is_empty();
        let patience =
            if hurried { share.clamp(FIRST_TRY.0, FIRST_TRY.1).min(left) } else { share };
        first_tries = first_tries.saturating_sub(1);

        let occupied = backend.occupy();
        backend.dialling(now);
        let result = connect(backend.address, peer_timeout, now + patience).await;
        now = Instant::now();
        match result {
            Ok(socket) => {
                backend.answered();
                route.count(|tally| tally.dialled(now - started));
                return Ok((socket, occupied));
            }
            // Not the backend's fault, and another address or family may still work.
            Err(error) if sockets::is_shortage(&error) => {
                failure = Some((Outcome::OutOfResources, backend.address, error));
            }
            Err(error) => {
                backend.failed(now);
                route.count(|tally| tally.dial_failures.add(1));
                if hurried && error.kind() == ErrorKind::TimedOut {
                    queue.push_back(backend);
                }
                failure = Some((Outcome::DialFailed, backend.address, error));
            }
        }
    }
    Err(match (failure, &route.spec.unresolved[..]) {
        (Some((outcome, to, error)), _) => End::because(outcome, format_args!("{to}: {error}")),
        (None, []) => End::because(Outcome::NoBackend, "the route has no backend"),
        (None, [name, ..]) => End::because(Outcome::NoBackend, format!("{name} does not resolve")),
    })
}

async fn connect(
    to: SocketAddr,
    peer_timeout: Duration,
    deadline: Instant,
) -> io::Result<TcpStream> {
    let socket = TcpStream::from_std(sockets::connect(to, peer_timeout)?.into())?;
    let readiness =
        tokio::time::timeout_at(deadline.into(), socket.ready(Interest::WRITABLE)).await??;
    if readiness.is_write_closed() {
        return Err(socket.take_error()?.unwrap_or(ErrorKind::ConnectionReset.into()));
    }
    Ok(socket)
}
