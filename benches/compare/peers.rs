//! The ways from a client to a backend. Each proxy has one worker, no access log, half-close, and
//! keepalive on both sides.

use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::slice;

use tokio::net::TcpStream;

use crate::support::process::{self, Sandbox};
use crate::support::until;
use crate::{Bench, bare};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Path {
    Messina,
    Haproxy,
    HaproxySplice,
    Nginx,
    Traefik,
    Bare,
    Direct,
}

pub(crate) struct Route {
    name: String,
    backend: SocketAddr,
}

pub(crate) struct Running {
    /// Where the clients of each route connect.
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) sandbox: Sandbox,
    child: Option<Child>,
}

impl Route {
    pub(crate) fn new(name: impl Into<String>, backend: SocketAddr) -> Self {
        Self { name: name.into(), backend }
    }
}

impl Path {
    pub(crate) const ALL: [Self; 7] = [
        Self::Messina,
        Self::Haproxy,
        Self::HaproxySplice,
        Self::Nginx,
        Self::Traefik,
        Self::Bare,
        Self::Direct,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Messina => "messina",
            Self::Haproxy => "haproxy",
            Self::HaproxySplice => "haproxy, splice",
            Self::Nginx => "nginx",
            Self::Traefik => "traefik",
            Self::Bare => "bare relay",
            Self::Direct => "direct",
        }
    }

    pub(crate) fn is_peer(self) -> bool {
        !matches!(self, Self::Messina | Self::Bare | Self::Direct)
    }

    pub(crate) async fn start(self, routes: &[Route], bench: &Bench) -> Running {
        let mut sandbox = Sandbox::new("");
        sandbox.listen.set_ip(bench.network.proxy_address());
        let address = |(route, offset): (&Route, u16)| match self {
            Self::Direct => route.backend,
            Self::Bare => sandbox.on_port(sandbox.listen.port() + offset),
            _ => sandbox.listen,
        };
        let addresses: Vec<_> = routes.iter().zip(0..).map(address).collect();

        let child = self.command(&sandbox, routes, &addresses).map(|mut command| {
            command.current_dir(sandbox.path("")).stdout(Stdio::null()).stderr(Stdio::null());
            let child = bench.cores.for_proxy(|| bench.network.for_proxy(|| command.spawn()));
            child
                .unwrap_or_else(|error| panic!("{}: {error}; benches/run installs it", self.name()))
        });
        let running = Running { addresses, sandbox, child };
        until(self.name(), async || TcpStream::connect(running.addresses[0]).await.is_ok()).await;
        running
    }

    fn command(
        self,
        sandbox: &Sandbox,
        routes: &[Route],
        fronts: &[SocketAddr],
    ) -> Option<Command> {
        let listen = sandbox.listen;
        let program = |name, arguments: &str| {
            let mut command = Command::new(name);
            command.args(arguments.split(' '));
            command
        };
        let haproxy = program("haproxy", "-db -f config.yaml");
        let (config, command) = match self {
            Self::Messina => (messina_config(routes), sandbox.command("run --workers 1")),
            Self::Haproxy => (haproxy_config(listen, routes, ""), haproxy),
            Self::HaproxySplice => {
                let splice = "option splice-request\n  option splice-response";
                (haproxy_config(listen, routes, splice), haproxy)
            }
            Self::Nginx => {
                (nginx_config(listen, routes), program("nginx", "-p . -c config.yaml -e stderr"))
            }
            Self::Traefik => {
                (traefik_config(listen, routes), program("traefik", "--configFile config.yaml"))
            }
            Self::Bare => {
                let backends = routes.iter().map(|route| route.backend);
                return Some(bare::command(fronts.iter().copied().zip(backends)));
            }
            Self::Direct => return None,
        };
        sandbox.configure(&config);
        Some(command)
    }
}

fn each(routes: &[Route], text: impl Fn(usize, &str, SocketAddr) -> String) -> String {
    routes.iter().enumerate().map(|(number, it)| text(number, &it.name, it.backend)).collect()
}

fn messina_config(routes: &[Route]) -> String {
    let routes = routes.iter().map(|route| (&*route.name, slice::from_ref(&route.backend)));
    process::routes(&routes.collect::<Vec<_>>())
}

fn haproxy_config(listen: SocketAddr, routes: &[Route], options: &str) -> String {
    let backends =
        each(routes, |_, name, backend| format!("backend {name}\n  server a {backend}\n"));
    format!(
        "global
  nbthread 1
  maxconn 8100
  maxpipes 1700
  tune.bufsize 65536
  tune.pipesize 1048576
defaults
  mode tcp
  option tcpka
  option tcp-smart-accept
  option tcp-smart-connect
  timeout connect 4s
  timeout client 1h
  timeout server 1h
  {options}
frontend cql
  bind {listen}
  tcp-request inspect-delay 10s
  tcp-request content accept if {{ req.ssl_hello_type 1 }}
  use_backend %[req.ssl_sni,lower]
{backends}"
    )
}

fn nginx_config(listen: SocketAddr, routes: &[Route]) -> String {
    let upstreams =
        each(routes, |_, name, backend| format!("  upstream {name} {{ server {backend}; }}\n"));
    format!(
        "load_module /usr/lib/nginx/modules/ngx_stream_module.so;
daemon off;
master_process off;
pid nginx.pid;
worker_rlimit_nofile 19000;
events {{ worker_connections 18000; }}
stream {{
{upstreams}
  server {{
    listen {listen} backlog=4096 so_keepalive=on;
    ssl_preread on;
    proxy_socket_keepalive on;
    proxy_half_close on;
    proxy_buffer_size 64k;
    proxy_timeout 1h;
    proxy_pass $ssl_preread_server_name;
  }}
}}"
    )
}

fn traefik_config(listen: SocketAddr, routes: &[Route]) -> String {
    let routers = each(routes, |number, name, _| {
        let rule = format!("'HostSNI(`{name}`)'");
        format!("    r{number}: {{rule: {rule}, service: s{number}, tls: {{passthrough: true}}}}\n")
    });
    let services = each(routes, |number, _, backend| {
        format!("    s{number}: {{loadBalancer: {{servers: [{{address: '{backend}'}}]}}}}\n")
    });
    format!(
        "global: {{checkNewVersion: false, sendAnonymousUsage: false}}
entryPoints: {{cql: {{address: '{listen}'}}}}
providers: {{file: {{filename: config.yaml}}}}
tcp:
  routers:
{routers}
  services:
{services}"
    )
}

impl Running {
    /// Zero where there is no proxy.
    pub(crate) fn pid(&self) -> u32 {
        self.child.as_ref().map_or(0, Child::id)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
