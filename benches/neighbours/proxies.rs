//! The proxies that the two tenants share. Each has one worker.

use std::fmt::Write;
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use tokio::net::TcpStream;

use crate::noise::{NOISY, Noise, NoisyTenant};
use crate::support::fake_api::FakeApi;
use crate::support::measure::{Cores, until_idle};
use crate::support::process::{Sandbox, routes};
use crate::support::quiet::{QUIET, QuietTenant};
use crate::support::until;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Proxy {
    Messina,
    Haproxy,
    /// The quiet tenant goes round messina, which shows what the noisy one's load costs by itself.
    Direct,
}

pub(crate) struct Running {
    pub(crate) quiet_address: SocketAddr,
    pub(crate) sandbox: Sandbox,
    pub(crate) api: Option<Arc<FakeApi>>,
    child: Child,
}

impl Proxy {
    pub(crate) const ALL: [Self; 3] = [Self::Messina, Self::Haproxy, Self::Direct];

    /// HAProxy does not watch Kubernetes by itself.
    pub(crate) fn can_have(self, noise: Noise) -> bool {
        self != Self::Haproxy || noise != Noise::ObjectChurn
    }

    pub(crate) async fn start(
        self,
        quiet: &QuietTenant,
        noisy: &NoisyTenant,
        cores: &Cores,
    ) -> Running {
        let sandbox = Sandbox::new(&routes(&[(QUIET, &[quiet.address]), (NOISY, &noisy.backends)]));
        let api = (noisy.routes > 0).then(|| Arc::new(FakeApi::start(&sandbox)));
        let mut command = sandbox.command("run --workers 1");
        if let Some(api) = &api {
            api.apply(noisy.objects());
            command.arg("--kubernetes");
        }
        if self == Self::Haproxy {
            sandbox.configure(&haproxy_config(sandbox.listen, quiet, noisy));
            command = Command::new("haproxy");
            command.args(["-db", "-f", "config.yaml"]).current_dir(sandbox.path(""));
        }
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let child = cores.for_proxy(|| command.spawn()).expect("benches/run installs HAProxy");
        let quiet_address = if self == Self::Direct { quiet.address } else { sandbox.listen };
        let running = Running { quiet_address, sandbox, api, child };
        until("the proxy", async || TcpStream::connect(running.sandbox.listen).await.is_ok()).await;
        // The work of its start is not the noisy tenant's.
        until_idle(running.child.id()).await;
        running
    }
}

/// It retries on another backend three times, which is its default, and makes no checks.
fn haproxy_config(listen: SocketAddr, quiet: &QuietTenant, noisy: &NoisyTenant) -> String {
    let mut config = format!(
        "global
  nbthread 1
  maxconn 7000
defaults
  mode tcp
  option redispatch 1
  timeout connect 4s
  timeout client 1h
  timeout server 1h
frontend cql
  bind {listen}
  tcp-request inspect-delay 10s
  tcp-request content accept if {{ req.ssl_hello_type 1 }}
  use_backend %[req.ssl_sni,lower]
backend {QUIET}
  server only {}
backend {NOISY}
",
        quiet.address
    );
    for (number, address) in noisy.backends.iter().enumerate() {
        writeln!(config, "  server s{number} {address}").unwrap();
    }
    config
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
