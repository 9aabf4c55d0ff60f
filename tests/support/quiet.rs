//! The quiet tenant. It has threads of its own, so that it never queues behind the noisy one's load.

use std::io::{Read, Write};
use std::iter::successors;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tokio::task::spawn_blocking;

use super::hello::Hello;
use super::measure::micros;
use super::rounds::Samples;

pub(crate) const QUIET: &str = "quiet.test";

const PAUSE: Duration = Duration::from_millis(1);

/// A backend that echoes one connection.
pub(crate) struct QuietTenant {
    pub(crate) address: SocketAddr,
}

pub(crate) struct QuietClient(TcpStream);

impl QuietTenant {
    pub(crate) fn start(ip: IpAddr) -> Self {
        let listener = TcpListener::bind((ip, 0)).unwrap();
        let address = listener.local_addr().unwrap();
        thread::spawn(move || {
            let (mut stream, _) = listener.accept()?;
            stream.set_nodelay(true)?;
            let mut buffer = [0; 1024];
            while let length @ 1.. = stream.read(&mut buffer)? {
                stream.write_all(&buffer[..length])?;
            }
            std::io::Result::Ok(())
        });
        Self { address }
    }

    pub(crate) async fn connect(&self, address: SocketAddr) -> QuietClient {
        let connect = move || {
            let mut client = QuietClient(TcpStream::connect(address).unwrap());
            client.0.set_nodelay(true).unwrap();
            client.round_trip(&mut Hello::new(QUIET).bytes());
            client
        };
        spawn_blocking(connect).await.unwrap()
    }
}

impl QuietClient {
    /// The microseconds of each round trip that begins before `work` ends.
    pub(crate) async fn round_trips_during(mut self, work: impl Future<Output = ()>) -> Samples {
        let working = Arc::new(());
        let watched = Arc::downgrade(&working);
        let measure = move || {
            let mut samples = Samples::default();
            while watched.strong_count() > 0 || samples.0.is_empty() {
                let sent = Instant::now();
                self.round_trip(&mut [0; 256]);
                // An application would have asked again after each pause, and those would have waited too.
                let waits = successors(Some(sent.elapsed()), |wait| wait.checked_sub(PAUSE));
                samples.0.extend(waits.map(micros));
                #[expect(clippy::disallowed_methods, reason = "this thread runs nothing else")]
                thread::sleep(PAUSE);
            }
            samples
        };
        let samples = spawn_blocking(measure);
        work.await;
        drop(working);
        samples.await.unwrap()
    }

    fn round_trip(&mut self, bytes: &mut [u8]) {
        self.0.write_all(bytes).unwrap();
        self.0.read_exact(bytes).unwrap();
    }
}
