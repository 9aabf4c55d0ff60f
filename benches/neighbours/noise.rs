//! The noisy tenant: its backends, its clients and its objects.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::support::fake_api::FakeApi;
use crate::support::hello::{Hello, in_records};
use crate::support::objects::{Object, routed, slice};
use crate::support::peers::{Backend, RunningBackend, refusing};
use crate::support::rounds::Options;

pub(crate) const NOISY: &str = "noisy.test";

/// Between a client's connections, and between changes to objects.
const PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Noise {
    None,
    DeadBackends,
    ManyEndpoints,
    ResettingBackends,
    HungBackends,
    LargeHellos,
    ObjectChurn,
}

impl Noise {
    pub(crate) const ALL: [Self; 7] = [
        Self::None,
        Self::DeadBackends,
        Self::ManyEndpoints,
        Self::ResettingBackends,
        Self::HungBackends,
        Self::LargeHellos,
        Self::ObjectChurn,
    ];

    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::None => "does nothing",
            Self::DeadBackends => "100 clients, 1,000 backends that refuse",
            Self::ManyEndpoints => "100 clients, 20,000 backends that refuse",
            Self::ResettingBackends => "100 clients, 30 backends that reset",
            Self::HungBackends => "2,000 clients, 30 backends that hang",
            Self::LargeHellos => "100 clients, 60 kB hellos in one-byte records",
            Self::ObjectChurn => "5,000 routes, 100 changes a second",
        }
    }
}

/// Dropping it ends the noise.
pub(crate) struct NoisyTenant {
    pub(crate) backends: Vec<SocketAddr>,
    /// How many routes it has in Kubernetes.
    pub(crate) routes: usize,
    clients: usize,
    hello: Arc<[u8]>,
    tasks: JoinSet<()>,
    _running: Vec<RunningBackend>,
}

impl NoisyTenant {
    pub(crate) fn new(noise: Noise, options: &Options) -> Self {
        let (clients, dead, listening) = match noise {
            Noise::None | Noise::ObjectChurn => (0, 1, 0),
            Noise::DeadBackends => (100, 1000, 0),
            Noise::ManyEndpoints => (100, 20_000, 0),
            Noise::ResettingBackends => (100, 0, 30),
            Noise::HungBackends => (2000, 0, 30),
            Noise::LargeHellos => (100, 1, 0),
        };
        let listen = |_| {
            Backend::new().serve(move |mut stream: TcpStream| async move {
                stream.set_zero_linger()?;
                stream.read_u8().await?;
                if noise == Noise::HungBackends {
                    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
                }
                std::io::Result::Ok(())
            })
        };
        let running: Vec<_> = (0..options.scaled(listening)).map(listen).collect();
        // They share one port, since a range of ports may include one that a program listens on.
        let address =
            |n: u32| SocketAddr::from((Ipv4Addr::from_bits(0x7f01_0001 + n), refusing().port()));
        let dead = (0..).take(options.scaled(dead)).map(address);
        let hello = match noise {
            Noise::LargeHellos => in_records(&Hello::new(NOISY).padded_to(60_000).message(), 1),
            _ => Hello::new(NOISY).bytes(),
        };
        Self {
            backends: dead.chain(running.iter().map(|backend| backend.address)).collect(),
            routes: if noise == Noise::ObjectChurn { options.scaled(5000) } else { 0 },
            clients: options.scaled(clients),
            hello: hello.into(),
            tasks: JoinSet::new(),
            _running: running,
        }
    }

    pub(crate) fn objects(&self) -> impl Iterator<Item = Object> {
        let objects = |n| routed(&format!("noisy/db-{n}"), &format!("{n}.{NOISY}"), "2001:db8::1");
        (0..self.routes).flat_map(objects)
    }

    pub(crate) fn begin(&mut self, proxy: SocketAddr, api: Option<Arc<FakeApi>>) {
        for _ in 0..self.clients {
            let hello = Arc::clone(&self.hello);
            self.tasks.spawn(async move {
                loop {
                    let _ = call(proxy, &hello).await;
                    tokio::time::sleep(PAUSE).await;
                }
            });
        }
        if let Some(api) = api {
            self.tasks.spawn(move_endpoints(api, self.routes));
        }
    }
}

async fn call(proxy: SocketAddr, hello: &[u8]) -> std::io::Result<u8> {
    let mut stream = TcpStream::connect(proxy).await?;
    stream.write_all(hello).await?;
    stream.read_u8().await
}

async fn move_endpoints(api: Arc<FakeApi>, routes: usize) {
    let mut changes = tokio::time::interval(PAUSE);
    loop {
        changes.tick().await;
        let name = format!("db-{}", fastrand::usize(..routes));
        let address = format!("2001:db8::1:{:x}", fastrand::u16(..));
        api.apply([slice(&format!("noisy/{name}"), &name, &[(&address, "ready serving")])]);
    }
}
