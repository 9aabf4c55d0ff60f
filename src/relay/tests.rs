use proptest::collection::vec;
use proptest::prelude::*;
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::*;
use crate::testing::seeded;

/// A relay, and the client's and the backend's own sockets. Small buffers make writes block.
async fn rig(opening: Vec<u8>) -> (Relay, [TcpStream; 2]) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let pair = async || {
        let far = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let near = listener.accept().await.unwrap().0;
        SockRef::from(&near).set_send_buffer_size(16 * 1024).unwrap();
        near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
        (near, far)
    };
    let (client, backend) = (pair().await, pair().await);
    (Relay::new(client.0, backend.0, opening), [client.1, backend.1])
}

fn commons(pipes: usize) -> Commons {
    Commons {
        pipes: Pipes::new(pipes),
        half_close_timeout: Duration::from_secs(60),
        idle_timeout: None,
    }
}

/// Polls the relay once and drops the future, which is the harshest cancellation there is.
async fn turn(relay: &mut Relay, commons: &Commons, count: impl Fn(Side, u64)) -> Option<Ending> {
    tokio::task::yield_now().await;
    futures_util::FutureExt::now_or_never(relay.run(commons, count))
}

#[derive(Debug, Clone)]
enum Action {
    Write(usize, usize),
    Read(usize, usize),
    HalfClose(usize),
    Turn,
    Rebuild,
}

fn action() -> impl Strategy<Value = Action> {
    let size = || prop_oneof![1..100usize, 1..300_000usize];
    prop_oneof![
        12 => (0..2usize, size()).prop_map(|(end, size)| Action::Write(end, size)),
        8 => (0..2usize, size()).prop_map(|(end, size)| Action::Read(end, size)),
        1 => (0..2usize).prop_map(Action::HalfClose),
        16 => Just(Action::Turn),
        3 => Just(Action::Rebuild),
    ]
}

async fn interleave(actions: Vec<Action>, pipes: usize) {
    let (commons, mut noise) = (commons(pipes), fastrand::Rng::with_seed(1));
    let (mut relay, mut ends) = rig(b"hello".into()).await;
    let (mut sent, mut received) = ([b"hello".to_vec(), vec![]], [vec![], vec![]]);
    let counted = [Cell::new(0), Cell::new(0)];
    let count = |side: Side, bytes| counted[side as usize].update(|total| total + bytes as usize);
    let mut has_ended = false;

    for action in actions {
        match action {
            Action::Write(end, size) => {
                let mut bytes = vec![0; size];
                noise.fill(&mut bytes);
                sent[end].extend(&bytes[..ends[end].try_write(&bytes).unwrap_or(0)]);
            }
            Action::Read(end, size) => {
                let mut bytes = vec![0; size];
                let length = ends[end].try_read(&mut bytes).unwrap_or(0);
                received[end].extend(&bytes[..length]);
            }
            Action::HalfClose(end) => drop(ends[end].shutdown().await),
            Action::Turn if !has_ended => {
                has_ended = turn(&mut relay, &commons, count).await.is_some()
            }
            Action::Turn => {}
            Action::Rebuild => {
                let snapshot = relay.snapshot().unwrap();
                let [client, backend] =
                    relay.sockets.map(|it| TcpStream::from_std(it.into_std().unwrap()).unwrap());
                relay = Relay::restore(client, backend, snapshot);
            }
        }
    }

    let finish = async |end: &mut TcpStream, received: &mut Vec<u8>| {
        let _ = end.shutdown().await;
        end.read_to_end(received).await.unwrap();
    };
    let ([client, backend], [at_client, at_backend]) = (&mut ends, &mut received);
    let carry = async move { { relay }.run(&commons, count).await };
    let (ending, ..) = tokio::join!(carry, finish(client, at_client), finish(backend, at_backend));
    assert!(matches!(ending, Ending::Closed(_)), "{ending:?}");
    assert!(received[0] == sent[1] && received[1] == sent[0]);
    assert_eq!(counted.map(Cell::into_inner), received.map(|bytes| bytes.len()));
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_interleaving_of_reads_writes_half_closes_and_hand_overs_delivers_the_same_bytes(
        actions in vec(action(), 0..80),
        pipes in 0..3usize,
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(interleave(actions, pipes));
    }
}

#[tokio::test]
async fn a_drain_waits_for_the_answer_and_delivers_it_before_the_fin() {
    let commons = commons(1);
    let (mut relay, [mut client, mut backend]) = rig(b"query".into()).await;
    relay.close_when_quiet(Duration::from_secs(3600));
    let peers = async move {
        backend.read_exact(&mut [0; 5]).await.unwrap();
        backend.write_all(b"answer").await.unwrap();
        let mut all = Vec::new();
        client.read_to_end(&mut all).await.unwrap();
        assert_eq!(all, b"answer");
    };
    assert_eq!(tokio::join!(relay.run(&commons, |_, _| ()), peers).0, Ending::Drained);
}

#[tokio::test]
async fn a_drain_that_finds_no_quiet_moment_still_delivers_what_the_backend_had_sent() {
    let commons = commons(1);
    let (mut relay, [mut client, backend]) = rig(vec![]).await;
    // Fill the way to the client, so that bytes wait in the relay and behind it.
    let mut sent = 0;
    while !relay.flows[Side::Backend as usize].has_pending() {
        sent += backend.try_write(&[7; 20_000]).unwrap_or(0);
        turn(&mut relay, &commons, |_, _| ()).await;
    }
    relay.close_when_quiet(Duration::ZERO);
    let peer = async move {
        client.write_all(b"a request that races the close").await.unwrap();
        client.read_to_end(&mut Vec::new()).await.unwrap()
    };
    assert_eq!(tokio::join!(relay.run(&commons, |_, _| ()), peer), (Ending::Drained, sent));
}

#[tokio::test(start_paused = true)]
async fn a_closing_relay_stays_until_a_slow_client_has_what_the_kernel_still_holds() {
    let commons = commons(1);
    let (mut relay, [mut client, backend]) = rig(vec![]).await;
    SockRef::from(&relay.sockets[0]).set_send_buffer_size(200_000).unwrap();
    let mut sent = 0;
    while !has_undelivered_bytes(&relay.sockets[0]) || sent < 150_000 {
        sent += backend.try_write(&[7; 5000]).unwrap_or(0);
        turn(&mut relay, &commons, |_, _| ()).await;
    }
    relay.close_when_quiet(Duration::ZERO);
    let slow_client = async move {
        tokio::time::sleep(10 * LINGER).await;
        client.write_all(b"a heartbeat").await.unwrap();
        client.read_to_end(&mut Vec::new()).await.unwrap()
    };
    let carry = async move { { relay }.run(&commons, |_, _| ()).await };
    assert_eq!(tokio::join!(carry, slow_client), (Ending::Drained, sent));
}

#[tokio::test(start_paused = true)]
async fn only_a_half_closed_relay_gives_up_on_silence() {
    let commons = commons(1);
    let (mut relay, [mut client, _backend]) = rig(vec![]).await;
    let month = Duration::from_secs(30 * 24 * 3600);
    assert!(tokio::time::timeout(month, relay.run(&commons, |_, _| ())).await.is_err());

    client.shutdown().await.unwrap();
    let closed_at = Instant::now();
    assert_eq!(relay.run(&commons, |_, _| ()).await, Ending::Closed(Side::Client));
    assert!(closed_at.elapsed() >= commons.half_close_timeout);
}
