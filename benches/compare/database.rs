//! The real workload: the Rust driver reads rows from a Cassandra cluster, over TLS.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use scylla::client::session::Session;
use scylla::client::session_builder::{CloudSessionBuilder, SessionBuilder};
use scylla::cloud::CloudTlsProvider;
use scylla::statement::prepared::PreparedStatement;
use serde_json::json;

use crate::Bench;
use crate::peers::{Path, Route, Running};
use crate::support::measure::{cpu_time, micros};
use crate::support::rounds::{Options, Samples};
use crate::support::{until, with_timeout};

pub(crate) const ROWS: &[&str] = &[
    "a driver reads 1 KiB rows, 8 at a time: p50 µs",
    "the same: p99 µs",
    "the same: µs of the proxy's CPU each",
];

/// These two are as in tests/system/cassandra_cluster.py.
const DOMAIN: &str = "cql.shop.example.com";
const SEED: &str = "198.18.1.1:9142";

const KEYS: i32 = 100;
const IN_FLIGHT: usize = 8;

pub(crate) struct Database {
    certificates: PathBuf,
    routes: Vec<Route>,
    direct: Session,
}

/// The bare relay can't route a driver.
pub(crate) fn paths() -> Vec<Path> {
    Path::ALL.into_iter().filter(|path| *path != Path::Bare).collect()
}

impl Database {
    /// Writes the rows, and reads them until the nodes have compiled their code.
    pub(crate) async fn prepare(certificates: PathBuf, options: &Options) -> Self {
        let tls = Arc::new(tls_config(&certificates));
        let builder = SessionBuilder::new().known_node(SEED).tls_context(Some(tls));
        let direct = builder.fetch_schema_metadata(false).build().await.unwrap();
        for statement in [
            "CREATE KEYSPACE shop WITH replication = {'class': 'SimpleStrategy', 'replication_factor': 3}",
            "CREATE TABLE shop.items (id int PRIMARY KEY, body blob)",
        ] {
            direct.query_unpaged(statement, ()).await.unwrap();
        }
        for key in 0..KEYS {
            let insert = "INSERT INTO shop.items (id, body) VALUES (?, ?)";
            direct.query_unpaged(insert, (key, vec![7_u8; 1024])).await.unwrap();
        }
        Reader::new(&direct).await.read_for(20 * options.span()).await;

        let state = direct.get_cluster_state();
        let nodes = state.get_nodes_info().iter().map(|node| {
            let address = (node.address.ip(), node.address.port()).into();
            Route::new(format!("{}.{DOMAIN}", node.host_id), address)
        });
        let routes = nodes.chain([Route::new(DOMAIN, SEED.parse().unwrap())]).collect();
        Self { certificates, routes, direct }
    }

    pub(crate) async fn measure(&self, path: Path, bench: &Bench) -> Vec<f64> {
        let span = bench.options.span();
        let _awake = bench.cores.keep_awake();
        let quantiles = |times: &Samples| vec![times.median(), times.quantile(0.99)];
        if path == Path::Direct {
            return quantiles(&Reader::new(&self.direct).await.read_for(span).await);
        }
        let proxy = path.start(&self.routes, bench).await;
        let session = self.connect_through(&proxy).await;
        let reader = Reader::new(&session).await;
        reader.read_for(span / 4).await;
        let before = cpu_time(proxy.pid());
        let times = reader.read_for(span).await;
        let cost = micros(cpu_time(proxy.pid()) - before) / times.0.len() as f64;
        [quantiles(&times), vec![cost]].concat()
    }

    async fn connect_through(&self, proxy: &Running) -> Session {
        let file = |name| self.certificates.join(name);
        let bundle = json!({
            "datacenters": {"datacenter1": {
                "server": proxy.addresses[0],
                "nodeDomain": DOMAIN,
                "certificateAuthorityPath": file("ca.crt"),
            }},
            "authInfos": {"admin": {
                "clientCertificatePath": file("client.crt"),
                "clientKeyPath": file("client.key"),
            }},
            "contexts": {"default": {"datacenterName": "datacenter1", "authInfoName": "admin"}},
            "currentContext": "default",
        });
        let path = proxy.sandbox.path("bundle.yaml");
        std::fs::write(&path, bundle.to_string()).unwrap();
        let builder = CloudSessionBuilder::new(path, CloudTlsProvider::Rustls023).unwrap();
        let builder = builder.fetch_schema_metadata(false);
        // Traefik listens before it has read its routes.
        let first_session = async {
            loop {
                if let Ok(session) = builder.build().await {
                    break session;
                }
            }
        };
        let session = with_timeout("a session", first_session).await;
        until("every node", async || {
            let state = session.get_cluster_state();
            state.get_nodes_info().iter().filter(|node| node.is_connected()).count() == 3
        })
        .await;
        session
    }
}

struct Reader<'a> {
    session: &'a Session,
    select: PreparedStatement,
}

impl<'a> Reader<'a> {
    async fn new(session: &'a Session) -> Self {
        let mut select = session.prepare("SELECT body FROM shop.items WHERE id = ?").await.unwrap();
        select.set_consistency(scylla::statement::Consistency::One);
        Self { session, select }
    }

    /// The microseconds of each query.
    async fn read_for(&self, span: Duration) -> Samples {
        let end = Instant::now() + span;
        let one_at_a_time = async |_| {
            let mut times = Vec::new();
            while Instant::now() < end {
                let sent = Instant::now();
                let key = (fastrand::i32(0..KEYS),);
                let answer = self.session.execute_unpaged(&self.select, key).await.unwrap();
                times.push(micros(sent.elapsed()));
                assert_eq!(answer.into_rows_result().unwrap().rows_num(), 1);
            }
            times
        };
        Samples(join_all((0..IN_FLIGHT).map(one_at_a_time)).await.concat())
    }
}

fn tls_config(certificates: &std::path::Path) -> ClientConfig {
    let read = |name| CertificateDer::from_pem_file(certificates.join(name)).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(read("ca.crt")).unwrap();
    let key = PrivateKeyDer::from_pem_file(certificates.join("client.key")).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots);
    builder.with_client_auth_cert(vec![read("client.crt")], key).unwrap()
}
