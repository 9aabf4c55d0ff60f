use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use mio::unix::SourceFd;
use mio::{Events, Poll, Token};
use proptest::collection::vec;
use proptest::prelude::*;
use socket2::SockRef;

use super::ending::LINGER;
use super::*;
use crate::net::tcp;
use crate::routing::{Limits, RouteKey, RouteSpec, SharedState};
use crate::testing::seeded;

const CLIENT: usize = Side::Client as usize;
const BACKEND: usize = Side::Backend as usize;

/// It only turns a hang into a failure.
const TEST_TIMEOUT: Duration = Duration::from_secs(60);

const MS: Duration = Duration::from_millis(1);
const PEER_TIMEOUT: Duration = Duration::from_secs(30);

/// A relay between real sockets, on a real epoll and a simulated clock.
struct Rig {
    relay: Relay,
    /// The client's and the backend's own sockets, and what each has read.
    ends: [TcpStream; 2],
    received: [Vec<u8>; 2],
    poll: Poll,
    shared: RelayShared,
    context: RelayContext,
    counted: [std::cell::Cell<usize>; 2],
    waits: std::cell::RefCell<Vec<Duration>>,
    shared_state: SharedState,
    tenant: Arc<Tenant>,
    ending: Option<Ending>,
}

impl Rig {
    /// Small buffers make writes block.
    fn new(opening: &[u8], pipes: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let pair = || {
            let far = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let near = listener.accept().unwrap().0;
            tcp::tune(&SockRef::from(&near), PEER_TIMEOUT).unwrap();
            SockRef::from(&near).set_send_buffer_size(16 * 1024).unwrap();
            for socket in [&near, &far] {
                socket.set_nodelay(true).and(socket.set_nonblocking(true)).unwrap();
            }
            (Socket::new(near.into()), far)
        };
        let (to_client, client) = pair();
        let (to_backend, backend) = pair();
        let first = FirstBytes { unsent: opening.into(), ..FirstBytes::default() };
        let relay = Relay::new(to_client, to_backend, first, Instant::now());
        let ends = [client, backend];
        let shared_state = SharedState::default();
        let spec = RouteSpec::new(RouteKey::Port(1), "t".into(), "test".into());
        Self {
            poll: watch(&relay, &ends),
            relay,
            ends,
            received: Default::default(),
            shared: RelayShared {
                pipes: Pipes::new(pipes),
                drain_closes: DrainCloses::default(),
                peer_timeouts: PeerTimeouts::new(PEER_TIMEOUT),
                half_close_timeout: Duration::from_secs(60),
                idle_timeout: None,
            },
            context: RelayContext::new(Instant::now()),
            counted: Default::default(),
            waits: Default::default(),
            tenant: Arc::clone(&shared_state.route(Arc::new(spec)).tenant),
            shared_state,
            ending: None,
        }
    }

    /// Returns whether any socket had an event.
    fn turn(&mut self, timeout: Duration) -> bool {
        let mut events = Events::with_capacity(4);
        self.poll.poll(&mut events, Some(timeout)).unwrap();
        for event in &events {
            if let Some(socket) = self.relay.sockets.get_mut(event.token().0) {
                socket.handle_event(event);
            }
        }
        if self.ending.is_none() {
            let report = |report| match report {
                Report::Sent(side, bytes) => self.counted[side as usize].update(|sum| sum + bytes),
                Report::Waited(wait) => self.waits.borrow_mut().push(wait),
            };
            self.ending = self.relay.advance(&self.shared, &mut self.context, &self.tenant, report);
        }
        !events.is_empty()
    }

    /// Runs the relay until `holds` is true. Both ends read all that they can meanwhile.
    fn until(&mut self, holds: impl Fn(&Self) -> bool) {
        loop {
            for (end, received) in self.ends.iter_mut().zip(&mut self.received) {
                let _ = end.read_to_end(received);
            }
            if holds(self) {
                return;
            }
            if self.relay.has_more() {
                self.turn(Duration::ZERO);
            } else {
                let had_event = self.turn(TEST_TIMEOUT);
                assert!(had_event, "the relay waits for an event that never comes");
            }
        }
    }

    fn pass_time(&mut self, time: Duration) {
        self.context.now += time;
        self.turn(Duration::ZERO);
    }

    fn limit(&self, bytes_per_second: u64) {
        let mut limits = Limits::default();
        limits.every_tenant.max_bandwidth = Some(bytes_per_second.try_into().ok());
        self.shared_state.apply_limits(&limits);
    }

    /// Writes at one end, and waits until the relay's socket has the bytes.
    fn put(&mut self, end: usize, bytes: &[u8]) {
        assert_eq!(self.write(end, bytes), bytes.len());
        while !self.relay.sockets[end].has_unread_bytes() {
            std::thread::yield_now();
        }
        self.relay.sockets[end].assume_ready();
    }

    /// Uses up the tenant's bandwidth to its clients for this long, as another connection would.
    fn overdraw(&self, time: Duration) {
        let bandwidth = &self.tenant.bandwidth;
        let limit = bandwidth.limit().unwrap();
        bandwidth.buckets().to_client.spend(
            limit,
            (time.as_secs() * limit.get()) as usize,
            self.context.now,
        );
    }

    fn close_within(&mut self, wait: Duration) {
        self.relay.close_when_quiet(self.context.now, self.context.now + wait);
    }

    /// How many closes were quiet, and how many forced.
    fn closes(&self) -> [u64; 2] {
        [self.shared.drain_closes.quiet.get(), self.shared.drain_closes.forced.get()]
    }

    /// Writes at one end, and waits until the other has read it.
    fn say(&mut self, end: usize, bytes: &[u8]) {
        let total = self.received[1 - end].len() + self.write(end, bytes);
        self.until(|rig| rig.received[1 - end].len() == total);
    }

    fn write(&mut self, end: usize, bytes: &[u8]) -> usize {
        self.ends[end].write(bytes).unwrap_or(0)
    }

    /// Sends the client, which reads nothing, so much that the rest waits in the relay's kernel.
    fn fill_the_clients_window(&mut self) -> usize {
        SockRef::from(&self.relay.sockets[CLIENT]).set_send_buffer_size(200_000).unwrap();
        let mut sent = 0;
        while !self.relay.sockets[CLIENT].send_state().has_unsent_bytes || sent < 150_000 {
            sent += self.write(BACKEND, &[7; 5000]);
            self.turn(Duration::ZERO);
        }
        sent
    }

    fn half_close(&self, end: usize) {
        let _ = self.ends[end].shutdown(Shutdown::Write);
    }

    /// Replaces the relay with one restored from its snapshot, as a hand-over does.
    fn hand_over(&mut self) {
        let snapshot = self.relay.snapshot().unwrap();
        let copy =
            |socket: &Socket| Socket::new(socket.as_fd().try_clone_to_owned().unwrap().into());
        let [client, backend] = self.relay.sockets.each_ref().map(copy);
        self.relay = Relay::restore(client, backend, snapshot);
        self.poll = watch(&self.relay, &self.ends);
    }

    /// Returns all that each end got. The client's must have ended with a FIN.
    fn finish(mut self, expected: impl Fn(Ending) -> bool) -> [Vec<u8>; 2] {
        self.half_close(CLIENT);
        self.half_close(BACKEND);
        self.until(|rig| rig.ending.is_some());
        assert!(self.ending.is_some_and(expected), "{:?}", self.ending);
        drop(self.relay);
        let read = |end: usize| {
            self.ends[end].set_nonblocking(false)?;
            self.ends[end].read_to_end(&mut self.received[end])
        };
        let [at_client, _] = [CLIENT, BACKEND].map(read);
        at_client.unwrap();
        assert_eq!(self.counted.map(|sum| sum.get()), self.received.each_ref().map(Vec::len));
        self.received
    }
}

fn watch(relay: &Relay, ends: &[TcpStream; 2]) -> Poll {
    let poll = Poll::new().unwrap();
    let sockets = relay.sockets.iter().map(AsFd::as_fd).chain(ends.iter().map(AsFd::as_fd));
    for (token, socket) in sockets.enumerate() {
        poll.registry()
            .register(&mut SourceFd(&socket.as_raw_fd()), Token(token), Socket::INTEREST)
            .unwrap();
    }
    poll
}

#[derive(Debug, Clone)]
enum Action {
    Write(usize, usize),
    WriteUrgent(usize),
    Read(usize, usize),
    HalfClose(usize),
    Turn,
    HandOver,
}

fn action() -> impl Strategy<Value = Action> {
    let size = || prop_oneof![1..100usize, 1..300_000usize];
    prop_oneof![
        12 => (0..2usize, size()).prop_map(|(end, size)| Action::Write(end, size)),
        3 => (0..2usize).prop_map(Action::WriteUrgent),
        8 => (0..2usize, size()).prop_map(|(end, size)| Action::Read(end, size)),
        1 => (0..2usize).prop_map(Action::HalfClose),
        16 => Just(Action::Turn),
        3 => Just(Action::HandOver),
    ]
}

fn interleave(actions: Vec<Action>, pipes: usize) {
    let mut rig = Rig::new(b"hello", pipes);
    let mut noise = fastrand::Rng::with_seed(1);
    let mut sent = [b"hello".to_vec(), vec![]];
    for action in actions {
        match action {
            Action::Write(end, size) => {
                let mut bytes = vec![0; size];
                noise.fill(&mut bytes);
                sent[end].extend(&bytes[..rig.write(end, &bytes)]);
            }
            Action::WriteUrgent(end) => {
                let length = SockRef::from(&rig.ends[end]).send_out_of_band(b"!").unwrap_or(0);
                sent[end].extend(&b"!"[..length]);
            }
            Action::Read(end, size) => {
                let mut bytes = vec![0; size];
                let length = rig.ends[end].read(&mut bytes).unwrap_or(0);
                rig.received[end].extend(&bytes[..length]);
            }
            Action::HalfClose(end) => rig.half_close(end),
            Action::Turn => _ = rig.turn(Duration::ZERO),
            Action::HandOver => rig.hand_over(),
        }
    }
    // Check before the FINs, whose events would make the relay read bytes that it had overlooked.
    sent.reverse();
    rig.until(|rig| rig.received.iter().map(Vec::len).eq(sent.iter().map(Vec::len)));
    assert!(rig.finish(|ending| matches!(ending, Ending::Closed(_))) == sent);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_interleaving_of_reads_writes_half_closes_and_hand_overs_delivers_the_same_bytes(
        actions in vec(action(), 0..80),
        pipes in 0..3usize,
    ) {
        interleave(actions, pipes);
    }
}

#[test]
fn a_drain_waits_for_the_whole_answer_and_a_silence_after_it() {
    let mut rig = Rig::new(b"", 1);
    rig.say(CLIENT, b"query");
    rig.close_within(60_000 * MS);
    rig.pass_time(10_000 * MS);
    for piece in [b"an", b"sw", b"er"] {
        rig.say(BACKEND, piece);
        rig.pass_time(1999 * MS);
    }
    assert_eq!((rig.closes(), rig.relay.deadline()), ([0, 0], Some(rig.context.now + MS)));
    rig.pass_time(MS);
    assert_eq!(rig.closes(), [1, 0]);
    assert_eq!(rig.finish(|ending| ending == Ending::Drained)[CLIENT], b"answer");
}

#[test]
fn a_drain_closes_an_idle_connection_at_once_unless_bytes_have_just_come() {
    for speaker in [None, Some(CLIENT), Some(BACKEND)] {
        let mut rig = Rig::new(b"", 1);
        rig.say(BACKEND, b"answer");
        rig.pass_time(30_000 * MS);
        if let Some(end) = speaker {
            rig.write(end, b"no event has told of this yet");
        }
        rig.close_within(1000 * MS);
        rig.relay.advance(&rig.shared, &mut rig.context, &rig.tenant, |_| {});
        assert_eq!(rig.closes(), [u64::from(speaker.is_none()), 0]);
    }
}

#[test]
fn a_drain_learns_to_tell_a_pause_in_an_answer_from_the_gap_after_it() {
    let mut rig = Rig::new(b"", 1);
    rig.close_within(1000 * MS);
    while rig.closes() == [0, 0] {
        rig.say(CLIENT, b"query");
        for _ in 0..4 {
            rig.pass_time(10 * MS);
            assert_eq!(rig.closes(), [0, 0]);
            rig.say(BACKEND, b"piece");
        }
        rig.pass_time(20 * MS);
    }
    assert_eq!(rig.closes(), [1, 0]);
}

#[test]
fn a_connection_that_is_never_quiet_closes_between_an_answer_and_the_next_request() {
    let mut rig = Rig::new(b"", 1);
    let latest = rig.context.now + 1000 * MS;
    rig.close_within(1000 * MS);
    let mut asked = 0;
    loop {
        asked += rig.write(CLIENT, b"?");
        rig.until(|rig| rig.received[BACKEND].len() == asked || rig.relay.ending.is_some());
        if rig.relay.ending.is_some() {
            break;
        }
        for _ in 0..4 {
            rig.pass_time(7 * MS);
            rig.say(BACKEND, b"!");
        }
    }
    assert!((latest - 100 * MS..latest).contains(&rig.context.now));
    assert_eq!(rig.closes(), [0, 1]);
    let [answers, requests] = rig.finish(|ending| ending == Ending::Drained);
    assert_eq!((requests.len(), answers.len()), (asked - 1, 4 * (asked - 1)));
}

#[test]
fn a_second_close_can_shorten_the_wait_but_not_lengthen_it_and_counts_once() {
    let mut rig = Rig::new(b"", 1);
    rig.say(CLIENT, b"never answered");
    for wait in [60_000, 100, 5000] {
        rig.close_within(wait * MS);
    }
    rig.pass_time(99 * MS);
    assert_eq!(rig.closes(), [0, 0]);
    rig.pass_time(MS);
    assert_eq!(rig.closes(), [0, 1]);
    rig.close_within(Duration::ZERO);
    rig.pass_time(MS);
    assert_eq!(rig.closes(), [0, 1]);
}

#[test]
fn an_answer_that_waits_in_the_kernel_for_a_slow_client_is_not_silence() {
    let mut rig = Rig::new(b"", 1);
    rig.fill_the_clients_window();
    rig.close_within(60_000 * MS);
    rig.pass_time(10_000 * MS);
    assert_eq!((rig.closes(), rig.relay.has_pending()), ([0, 0], false));
    rig.until(|rig| rig.received[CLIENT].len() == rig.counted[CLIENT].get());
    rig.pass_time(100 * MS);
    assert_eq!(rig.closes(), [1, 0]);
}

#[test]
fn a_drain_that_finds_no_quiet_moment_still_delivers_what_the_backend_had_sent() {
    let mut rig = Rig::new(b"", 1);
    let mut sent = 0;
    // Fill the way to the client, so that bytes wait in the relay and behind it.
    while !rig.relay.directions[BACKEND].has_pending() {
        sent += rig.write(BACKEND, &[7; 20_000]);
        rig.turn(Duration::ZERO);
    }
    rig.close_within(Duration::ZERO);
    rig.turn(Duration::ZERO);
    rig.write(CLIENT, b"a request that races the close");
    assert_eq!(rig.finish(|ending| ending == Ending::Drained)[CLIENT].len(), sent);
}

#[test]
fn a_closing_relay_stays_until_a_slow_client_has_what_the_kernel_still_holds() {
    let mut rig = Rig::new(b"", 1);
    let sent = rig.fill_the_clients_window();
    rig.close_within(Duration::ZERO);
    for _ in 0..10 {
        rig.pass_time(LINGER);
    }
    assert_eq!((rig.relay.directions[BACKEND].state, rig.ending), (DirectionState::Finished, None));
    rig.write(CLIENT, b"a heartbeat");
    assert_eq!(rig.finish(|ending| ending == Ending::Drained)[CLIENT].len(), sent);
}

#[test]
fn an_urgent_byte_and_a_fin_that_come_before_their_event_do_not_end_a_stream_early() {
    let mut rig = Rig::new(b"", 1);
    rig.write(BACKEND, &[7; COPY_SIZE]);
    rig.until(|rig| rig.received[CLIENT].len() == COPY_SIZE);
    assert!(rig.relay.is_streaming_from(Side::Backend));
    SockRef::from(&rig.ends[BACKEND]).send_out_of_band(b"!").unwrap();
    rig.half_close(BACKEND);
    rig.relay.sockets[BACKEND].assume_ready();
    rig.relay.advance(&rig.shared, &mut rig.context, &rig.tenant, |report| {
        let Report::Sent(_, bytes) = report else { return };
        rig.counted[CLIENT].update(|sum| sum + bytes)
    });
    assert_eq!(
        rig.finish(|ending| matches!(ending, Ending::Closed(_)))[CLIENT].last(),
        Some(&b'!')
    );
}

#[test]
fn only_a_half_closed_relay_gives_up_on_silence() {
    let mut rig = Rig::new(b"", 1);
    rig.pass_time(Duration::from_secs(30 * 24 * 3600));
    assert_eq!((rig.relay.deadline(), rig.ending), (None, None));

    rig.half_close(CLIENT);
    rig.until(|rig| rig.relay.deadline().is_some());
    assert_eq!(rig.relay.deadline(), Some(rig.context.now + rig.shared.half_close_timeout));
    rig.pass_time(rig.shared.half_close_timeout - Duration::from_millis(1));
    assert_eq!(rig.ending, None);
    // It also waits for its FIN to be acknowledged, which the kernel may put off.
    let began = Instant::now();
    while rig.ending.is_none() && began.elapsed() < TEST_TIMEOUT {
        rig.pass_time(LINGER);
    }
    assert_eq!(rig.ending, Some(Ending::Closed(Side::Client)));
}

#[test]
fn a_relay_that_both_sides_have_closed_stays_until_a_slow_client_has_the_answer() {
    let mut rig = Rig::new(b"", 1);
    rig.half_close(CLIENT);
    let sent = rig.fill_the_clients_window();
    rig.half_close(BACKEND);
    while !rig.relay.directions.iter().all(Direction::is_finished) {
        rig.turn(TEST_TIMEOUT);
    }
    rig.pass_time(10 * LINGER);
    assert_eq!(rig.ending, None);
    assert_eq!(rig.finish(|ending| ending == Ending::Closed(Side::Client))[CLIENT].len(), sent);
}

#[test]
fn requests_and_answers_need_no_timer_and_no_liveness_check_until_they_stop() {
    let mut rig = Rig::new(b"", 1);
    for length in 1..10 {
        for end in [CLIENT, BACKEND] {
            rig.write(end, b"x");
            rig.until(|rig| rig.received[1 - end].len() == length);
        }
        rig.context.now += PEER_TIMEOUT;
        assert!(!rig.relay.needs_liveness_check(rig.context.now));
        assert_eq!(rig.relay.deadline(), None);
    }
    assert!(rig.relay.needs_liveness_check(rig.context.now + PEER_TIMEOUT / 3));
    // The last byte's ACK may be delayed.
    while rig.relay.sockets.iter().any(|socket| socket.send_state().has_undelivered_bytes()) {
        std::thread::yield_now();
    }
    rig.pass_time(PEER_TIMEOUT);
    assert!(!rig.relay.needs_liveness_check(rig.context.now + 100 * PEER_TIMEOUT));
    assert_eq!(rig.relay.deadline(), None);
}

mod answer_times;
mod bandwidth;
