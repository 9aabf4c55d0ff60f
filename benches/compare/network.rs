//! What lies between the load and the proxy.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use rustix::time::{ClockId, clock_gettime};

use crate::support::measure::{Cores, cpu_time};
use crate::support::private_loopback;

pub(crate) enum Network {
    Loopback,
    /// The two namespaces that benches/veth makes.
    Veth {
        proxy: File,
        load: File,
    },
}

impl Network {
    pub(crate) fn veth(proxy_namespace: &Path) -> Self {
        let [proxy, load] = [proxy_namespace, Path::new("/proc/self/ns/net")].map(File::open);
        Self::Veth { proxy: proxy.unwrap(), load: load.unwrap() }
    }

    /// Each is new, so that no measurement meets another's closed ports.
    pub(crate) fn proxy_address(&self) -> IpAddr {
        self.address(18)
    }

    pub(crate) fn backend_address(&self) -> IpAddr {
        self.address(19)
    }

    /// Processes that `spawn` starts inherit the proxy's namespace.
    pub(crate) fn for_proxy<T>(&self, spawn: impl FnOnce() -> T) -> T {
        let Self::Veth { proxy, load } = self else {
            return spawn();
        };
        enter(proxy);
        let spawned = spawn();
        enter(load);
        spawned
    }

    /// Across veth, the proxy's packets are received on its core, but on no process's time.
    pub(crate) fn proxy_cpu_time(&self, pid: u32, cores: &Cores) -> Duration {
        match self {
            Self::Loopback => cpu_time(pid),
            Self::Veth { .. } => {
                let uptime = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap();
                uptime.saturating_sub(cores.proxy_idle_time())
            }
        }
    }

    fn address(&self, veth_network: u8) -> IpAddr {
        match self {
            Self::Loopback => private_loopback(),
            Self::Veth { .. } => {
                Ipv4Addr::new(198, veth_network, fastrand::u8(1..255), fastrand::u8(1..255)).into()
            }
        }
    }
}

fn enter(namespace: &File) {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}
