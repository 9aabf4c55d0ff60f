//! The benchmarks' load. Clients and backends share the calling thread.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rustix::net::RecvFlags;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpSocket, TcpStream};
use tokio::runtime::Builder;
use tokio::task::{JoinSet, spawn_blocking};

use super::hello::Hello;
use super::measure::{cpu_time, micros};
use super::peers::{Backend, RunningBackend, connect, expect};
use super::private_loopback;
use super::rounds::Samples;
use super::traffic::pattern;

/// The names that lead to each of the `Backends`.
pub(crate) const ECHO: &str = "echo.test";
pub(crate) const SOURCE: &str = "source.test";
pub(crate) const UNREAD: &str = "unread.test";

/// With loopback's own 64 KiB segments, a thousand stalled streams would use up the kernel's
/// socket memory, and the benchmark would measure that.
const ETHERNET_MSS: u32 = 1448;

/// OpenSSL pads its ClientHello to this size.
const HELLO_SIZE: usize = 512;

pub(crate) struct Backends {
    pub(crate) echo: RunningBackend,
    /// This one sends for as long as the client reads.
    pub(crate) source: RunningBackend,
    /// This one sends too, but to clients that never read.
    pub(crate) unread: RunningBackend,
}

impl Backends {
    pub(crate) fn start() -> Self {
        Self::start_at(private_loopback())
    }

    pub(crate) fn start_at(ip: IpAddr) -> Self {
        let backend = || Backend::at((ip, 0).into());
        let echo = backend().serve(async |mut stream: TcpStream| {
            let mut buffer = Vec::with_capacity(1024);
            while stream.read_buf(&mut buffer).await? > 0 {
                stream.write_all(&buffer).await?;
                if buffer.len() == buffer.capacity() {
                    buffer.reserve(32 * 1024);
                }
                buffer.clear();
            }
            std::io::Result::Ok(())
        });
        let write_stream = async |mut stream: TcpStream| {
            while stream.write_all(pattern(0, usize::MAX)).await.is_ok() {
                tokio::task::yield_now().await;
            }
        };
        let unread = backend().with_segment_size(ETHERNET_MSS).serve(write_stream);
        Self { echo, source: backend().serve(write_stream), unread }
    }
}

/// The address that each name's clients connect to, and the process to measure.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub(crate) echo: SocketAddr,
    pub(crate) source: SocketAddr,
    pub(crate) unread: SocketAddr,
    pub(crate) pid: u32,
}

/// Client tasks, and a count of the operations that they complete. They end when this is dropped.
#[derive(Default)]
pub(crate) struct Work {
    done: Arc<AtomicU64>,
    tasks: JoinSet<()>,
}

impl Work {
    /// Returns the microseconds of the process's CPU time for each operation, after a warm-up.
    pub(crate) async fn cost(self, pid: u32, span: Duration) -> f64 {
        self.cost_by(|| cpu_time(pid), span).await
    }

    /// As `cost`, with another measure of the CPU time so far.
    pub(crate) async fn cost_by(mut self, cpu_time: impl Fn() -> Duration, span: Duration) -> f64 {
        tokio::time::sleep(span / 4).await;
        let cpu_before = cpu_time();
        let done_before = self.done.load(Relaxed);
        tokio::time::sleep(span).await;
        let cost = micros(cpu_time().saturating_sub(cpu_before))
            / (self.done.load(Relaxed) - done_before) as f64;
        assert!(self.tasks.try_join_next().is_none(), "a client failed");
        self.tasks.shutdown().await;
        cost
    }
}

impl Target {
    pub(crate) fn proxy(address: SocketAddr, pid: u32) -> Self {
        Self { echo: address, source: address, unread: address, pid }
    }

    pub(crate) async fn open(self, count: usize) -> Vec<TcpStream> {
        let hello = hello(ECHO);
        let mut clients = Vec::new();
        while clients.len() < count {
            let together = (count - clients.len()).min(16);
            clients.extend(join_all((0..together).map(|_| self.connect_echo(&hello))).await);
        }
        clients
    }

    /// Every client begins at once. It returns when each has had its hello back.
    ///
    /// They have a thread of their own, or the backend would accept none until all had connected.
    pub(crate) async fn storm(self, count: usize) -> Vec<std::net::TcpStream> {
        let clients = async move {
            let hello: Arc<[u8]> = hello(ECHO).into();
            let mut clients = JoinSet::new();
            for number in 1..=count {
                let hello = Arc::clone(&hello);
                clients.spawn(async move { self.connect_echo(&hello).await.into_std().unwrap() });
                // A real client sends its hello when it is connected, not when all the others are.
                if number % 64 == 0 {
                    tokio::task::yield_now().await;
                }
            }
            clients.join_all().await
        };
        let run = || Builder::new_current_thread().enable_all().build().unwrap().block_on(clients);
        spawn_blocking(run).await.unwrap()
    }

    pub(crate) async fn answers(self) -> bool {
        let mut client = connect(self.echo).await;
        let hello = hello(ECHO);
        let mut echoed = vec![0; hello.len()];
        client.write_all(&hello).await.is_ok()
            && client.read_exact(&mut echoed).await.is_ok()
            && echoed == hello
    }

    async fn connect_echo(self, hello: &[u8]) -> TcpStream {
        let mut client = connect(self.echo).await;
        client.write_all(hello).await.unwrap();
        expect(&mut client, hello).await;
        client
    }

    /// Counts round trips.
    pub(crate) async fn round_trips(self, connections: usize, size: usize) -> Work {
        let mut work = Work::default();
        for mut client in self.open(connections).await {
            let (done, mut buffer) = (work.done.clone(), vec![0; size]);
            work.tasks.spawn(async move {
                loop {
                    round_trip(&mut client, &mut buffer).await;
                    done.fetch_add(1, Relaxed);
                }
            });
        }
        work
    }

    /// Counts bytes.
    pub(crate) async fn streams(self, streams: usize) -> Work {
        let mut work = Work::default();
        for _ in 0..streams {
            let mut client = connect(self.source).await;
            client.write_all(&hello(SOURCE)).await.unwrap();
            let (done, mut buffer) = (work.done.clone(), vec![0; 1 << 20]);
            work.tasks.spawn(async move {
                // MSG_TRUNC discards without copying, which leaves the load's CPU to the sender.
                let mut discard =
                    || Ok(rustix::net::recv(&client, &mut buffer[..], RecvFlags::TRUNC)?.1);
                while let Ok(length @ 1..) = client.async_io(Interest::READABLE, &mut discard).await
                {
                    done.fetch_add(length as u64, Relaxed);
                    tokio::task::yield_now().await;
                }
            });
        }
        work
    }

    /// Opens streams that nobody reads.
    pub(crate) async fn stalled(self, count: usize) -> Vec<TcpStream> {
        let mut clients = Vec::new();
        for _ in 0..count {
            let socket = TcpSocket::new_v4().unwrap();
            socket2::SockRef::from(&socket).set_tcp_mss(ETHERNET_MSS).unwrap();
            let mut client = socket.connect(self.unread).await.unwrap();
            client.write_all(&hello(UNREAD)).await.unwrap();
            clients.push(client);
        }
        clients
    }

    /// Counts connections that send a hello, get it back, and close.
    pub(crate) fn churn(self, clients: usize) -> Work {
        let mut work = Work::default();
        for _ in 0..clients {
            let done = work.done.clone();
            let hello = hello(ECHO);
            work.tasks.spawn(async move {
                loop {
                    self.connect_echo(&hello).await;
                    done.fetch_add(1, Relaxed);
                }
            });
        }
        work
    }

    /// Measures the microseconds of each round trip on one connection.
    pub(crate) async fn latencies(self, size: usize, span: Duration) -> Samples {
        let (mut client, mut buffer) = (self.open(1).await.remove(0), vec![0; size]);
        let mut samples = Samples::default();
        let began = Instant::now();
        while began.elapsed() < span {
            let sent = Instant::now();
            round_trip(&mut client, &mut buffer).await;
            samples.0.push(micros(sent.elapsed()));
        }
        samples
    }
}

pub(crate) async fn round_trip(client: &mut TcpStream, buffer: &mut [u8]) {
    client.write_all(buffer).await.unwrap();
    client.read_exact(buffer).await.unwrap();
}

fn hello(name: &str) -> Vec<u8> {
    Hello::new(name).padded_to(HELLO_SIZE).bytes()
}
