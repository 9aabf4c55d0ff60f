//! The scheduler with real sessions and sockets. Each test plays the event loop, and sets the clock.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use mio::{Events, Poll};

use super::*;
use crate::config::Config;
use crate::proxy::admission::fd_budget::FdLimit;
use crate::proxy::poller::{Notifier, Source};
use crate::proxy::registry::{Connection, Registry};
use crate::proxy::session::Accepted;
use crate::proxy::session::context::SessionShared;
use crate::proxy::session::preread::RouteBy;
use crate::proxy::session::snapshot::{RelaySnapshot, SessionSnapshot, StageSnapshot};
use crate::relay::Relay;
use crate::relay::Socket;
use crate::telemetry::stats::Outcome;

/// It only turns a hang into a failure.
const TEST_TIMEOUT: Duration = Duration::from_secs(60);

struct Worker {
    scheduler: Scheduler,
    poll: Poll,
    shared: Arc<SessionShared>,
}

/// The far ends of a relayed connection.
struct Peers {
    client: TcpStream,
    backend: TcpStream,
    connection: Arc<Connection>,
}

impl Worker {
    fn new(half_close_timeout: Duration) -> Self {
        let mut settings = Config::parse(b"helloTimeout: 10s").unwrap().startup;
        settings.timeouts.half_close = half_close_timeout;
        let poll = Poll::new().unwrap();
        let registry = Registry::new([Arc::new(Notifier::new(0, &poll).unwrap())].into_iter());
        // With this limit there are no pipes, so a stream moves a known amount in a turn.
        let budget = FdLimit(127).budget(1);
        let (table, state, metrics) = Default::default();
        let shared =
            SessionShared::new(&settings, budget, registry, table, state, metrics).unwrap();
        let scheduler = Scheduler::new(Arc::new(Poller::new(&poll).unwrap()), Instant::now());
        Self { scheduler, poll, shared: Arc::new(shared) }
    }

    fn relay(&mut self) -> Peers {
        let (client, client_side) = socket_pair();
        let (backend, backend_side) = socket_pair();
        let [client_copy, backend_copy] =
            [&client_side, &backend_side].map(|socket| Socket::new(socket.try_clone().unwrap()));
        let address = client.local_addr().unwrap();
        let stage = StageSnapshot::Relay(RelaySnapshot {
            name: None,
            tenant: "t".into(),
            cluster: None,
            backend: address,
            pod: None,
            to_backend: 0,
            to_client: 0,
            longest_wait: Duration::ZERO,
            relay: Relay::new(client_copy, backend_copy, Default::default(), Instant::now())
                .snapshot()
                .unwrap(),
        });
        let snapshot = SessionSnapshot {
            audit_id: None,
            client: address,
            port: 1,
            age: Duration::ZERO,
            stage,
        };
        let mut sockets = [client_side.into(), backend_side.into()].into_iter();
        let session = Session::restore(&self.shared, snapshot, &mut sockets).unwrap();
        let connection = self.shared.registry.get(session.connection().id).unwrap();
        self.scheduler.start(session);
        Peers { client, backend, connection }
    }

    /// The first half of a round: waits for events, and passes them on.
    fn handle_events(&mut self) {
        let mut events = Events::with_capacity(64);
        self.poll.poll(&mut events, Some(TEST_TIMEOUT)).unwrap();
        assert!(!events.is_empty(), "no event came");
        for event in &events {
            if let Source::Socket(id, side) = event.token().into() {
                self.scheduler.handle_event(id, side, event);
            }
        }
        self.scheduler.relay_messages();
    }

    fn long_work(&self) -> &VecDeque<ConnectionId> {
        &self.scheduler.queues[Queue::LongWork as usize]
    }

    fn run_until(&mut self, holds: impl Fn(&Self) -> bool) {
        while !holds(self) {
            if self.scheduler.queues.iter().all(VecDeque::is_empty) {
                self.handle_events();
            }
            self.scheduler.take_turns();
        }
    }
}

/// A far end that blocks, and a near end that doesn't.
fn socket_pair() -> (TcpStream, socket2::Socket) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let far = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    far.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let near = socket2::Socket::from(listener.accept().unwrap().0);
    near.set_nonblocking(true).unwrap();
    (far, near)
}

/// Keeps the backend sending and the client reading, until the relay's sockets close.
fn stream(peers: &Peers) {
    let mut backend = peers.backend.try_clone().unwrap();
    let mut client = peers.client.try_clone().unwrap();
    std::thread::spawn(move || std::io::copy(&mut std::io::repeat(7).take(1 << 32), &mut backend));
    std::thread::spawn(move || std::io::copy(&mut client, &mut std::io::sink()));
}

#[test]
fn a_query_goes_before_queued_streams_which_then_take_turns() {
    let mut worker = Worker::new(TEST_TIMEOUT);
    let mut query = worker.relay();
    let streams = [worker.relay(), worker.relay(), worker.relay()];
    streams.iter().for_each(stream);
    while worker.long_work().len() < streams.len() {
        worker.handle_events();
    }
    let queue = worker.long_work().clone();
    let streamed = || streams.each_ref().map(|peers| peers.connection.to_client.get());

    let before = streamed();
    query.client.write_all(b"query").unwrap();
    while query.connection.to_backend.get() == 0 {
        worker.handle_events();
    }
    assert_eq!(streamed(), before);

    for id in queue {
        let before = streamed();
        assert_eq!(worker.long_work().front(), Some(&id));
        worker.scheduler.take_turns();
        for ((peers, before), after) in streams.iter().zip(before).zip(streamed()) {
            assert!(peers.connection.id == id || before == after, "only one stream has a turn");
        }
    }
}

#[test]
fn a_query_goes_before_a_new_client_that_came_first() {
    let mut worker = Worker::new(TEST_TIMEOUT);
    let (mut newcomer, socket) = socket_pair();
    let peer = newcomer.local_addr().unwrap();
    let accepted = Accepted { socket, peer, port: 1, route_by: RouteBy::Name };
    worker.scheduler.start(Session::new(&worker.shared, accepted, Instant::now()));
    let mut established = worker.relay();

    newcomer.write_all(b"not a hello").unwrap();
    established.client.write_all(b"a query").unwrap();
    while established.connection.to_backend.get() == 0 {
        worker.handle_events();
    }
    let refusals = |worker: &Worker| worker.shared.metrics.unrouted.ended(Outcome::NotTls).get();
    assert_eq!(refusals(&worker), 0);
    worker.run_until(|worker| refusals(worker) == 1);
}

#[test]
fn a_query_goes_before_a_close_that_came_first() {
    let mut worker = Worker::new(TEST_TIMEOUT);
    let (leaving, mut staying) = (worker.relay(), worker.relay());
    leaving.client.shutdown(Shutdown::Write).unwrap();
    leaving.backend.shutdown(Shutdown::Write).unwrap();
    staying.client.write_all(b"a query").unwrap();
    while staying.connection.to_backend.get() == 0 {
        worker.handle_events();
    }
    assert_eq!(worker.shared.registry.count(), 2);
    worker.run_until(|worker| worker.shared.registry.count() == 1);
}

#[test]
fn a_long_answer_waits_for_a_turn_and_the_next_answer_does_not() {
    let mut worker = Worker::new(TEST_TIMEOUT);
    let mut peers = worker.relay();
    let part = [7; 1024];
    for sent in 1..=128 {
        peers.backend.write_all(&part).unwrap();
        worker.run_until(|_| peers.connection.to_client.get() == sent * 1024);
        peers.client.read_exact(&mut [0; 1024]).unwrap();
    }
    peers.backend.write_all(&part).unwrap();
    while worker.long_work().is_empty() {
        worker.handle_events();
    }
    assert_eq!(peers.connection.to_client.get(), 128 * 1024);
    worker.run_until(|worker| worker.long_work().is_empty());

    peers.client.write_all(b"next").unwrap();
    worker.run_until(|_| peers.connection.to_backend.get() == 4);
    peers.backend.write_all(&part).unwrap();
    while peers.connection.to_client.get() < 130 * 1024 {
        worker.handle_events();
        assert!(worker.long_work().is_empty());
    }
}

#[test]
fn a_deadline_fires_on_time_and_leaves_with_its_session() {
    let mut worker = Worker::new(TEST_TIMEOUT);
    let now = Instant::now();
    let silent_clients = [0, 1].map(|seconds| {
        let (client, socket) = socket_pair();
        let peer = client.local_addr().unwrap();
        let accepted = Accepted { socket, peer, port: 1, route_by: RouteBy::Name };
        let since = now + Duration::from_secs(seconds);
        worker.scheduler.start(Session::new(&worker.shared, accepted, since));
        client
    });
    let deadline = now + Duration::from_secs(10);
    assert_eq!(worker.scheduler.next_due(), Some(deadline));

    for (at, timed_out) in [(deadline - Duration::from_millis(1), 0), (deadline, 1)] {
        worker.scheduler.begin_round(at);
        worker.scheduler.take_turns();
        assert_eq!(worker.shared.metrics.unrouted.ended(Outcome::HelloTimeout).get(), timed_out);
    }
    assert_eq!((&silent_clients[0]).read(&mut [0]).unwrap(), 0);

    assert!(worker.scheduler.remove(1).is_some());
    assert_eq!(worker.scheduler.next_due(), None);
}

#[test]
fn a_panic_ends_one_connection_and_no_other_on_its_worker() {
    // No config allows this timeout, and adding it to the time panics.
    let mut worker = Worker::new(Duration::MAX);
    let mut panicking = worker.relay();
    let mut bystander = worker.relay();

    panicking.client.shutdown(Shutdown::Write).unwrap();
    worker.run_until(|worker| worker.shared.registry.count() == 1);
    assert_eq!(panicking.client.read(&mut [0]).unwrap(), 0);
    let tenant = &panicking.connection.route().unwrap().tenant;
    assert_eq!(tenant.stats.ended(Outcome::Panicked).get(), 1);

    bystander.client.write_all(b"still here").unwrap();
    worker.run_until(|_| bystander.connection.to_backend.get() == 10);
    bystander.backend.read_exact(&mut [0; 10]).unwrap();
}

#[test]
fn a_lasting_connection_is_small() {
    let size = size_of::<Session>() + size_of::<Connection>();
    assert!(size <= 384, "{size}");
}
