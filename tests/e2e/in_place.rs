//! SIGUSR2, and what a service manager is told. tests/package has the same under a real systemd.

use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Stdio};

use rustix::process::{Pid, kill_process};
use tokio::net::UnixDatagram;

use crate::handover::{FLAGS, traffic_in_every_mode};
use crate::prelude::*;

const BINARY: &str = env!("CARGO_BIN_EXE_messina");

/// A proxy that was started through the symlink `messina`, under a stand-in for a service manager.
struct Service {
    first: Messina,
    manager: UnixDatagram,
    backend: Backend,
    /// They are not our children, so nothing else ends them.
    successors: Vec<Pid>,
}

impl Service {
    async fn start(flags: &str) -> Self {
        let backend = Backend::new();
        let sandbox = Sandbox::new(&routes(&[("a.test", &[backend.address])]));
        let manager = UnixDatagram::bind(sandbox.path("notify")).unwrap();
        symlink(BINARY, sandbox.path("messina")).unwrap();
        let usual = sandbox.command(&format!("run {flags}"));
        let mut command = Command::new(sandbox.path("messina"));
        command.args(usual.get_args()).current_dir(sandbox.path("")).stdin(Stdio::null());
        command.env_clear().envs(usual.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.env("NOTIFY_SOCKET", sandbox.path("notify"));

        let first = sandbox.launch(command);
        let service = Self { first, manager, backend, successors: Vec::new() };
        assert_eq!(service.told("READY=1").await, serving(service.first.pid()));
        service
    }

    async fn next_message(&self) -> String {
        let mut buffer = [0; 4096];
        let length = with_timeout("a message", self.manager.recv(&mut buffer)).await.unwrap();
        String::from_utf8(buffer[..length].into()).unwrap()
    }

    async fn told(&self, text: &str) -> String {
        loop {
            let message = self.next_message().await;
            if message.contains(text) {
                return message;
            }
        }
    }

    /// Puts a script at the proxy's path.
    fn install(&self, script: &str) {
        // A shell writes it. A file that we had open could pass to another test's child, and be busy.
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"printf '#!/bin/sh\n%s\n' "$0" >next"#, script]);
        assert!(shell.current_dir(self.first.path("")).status().unwrap().success());
        std::fs::set_permissions(self.first.path("next"), PermissionsExt::from_mode(0o755))
            .unwrap();
        std::fs::rename(self.first.path("next"), self.first.path("messina")).unwrap();
    }

    /// Sends SIGUSR2, and returns the process that it starts.
    async fn start_successor(&mut self, of: Pid) -> Pid {
        let starts = || self.first.logged("started a successor");
        let before = starts().len();
        kill_process(of, Signal::USR2).unwrap();
        until("a successor", async || starts().len() > before).await;
        let pid = starts()[before].rsplit_once("pid=").unwrap().1.parse().unwrap();
        let pid = Pid::from_raw(pid).unwrap();
        self.successors.push(pid);
        pid
    }

    /// Each side names the successor, in either order.
    async fn expect_main(&self, pid: Pid) {
        let mut messages = [self.next_message().await, self.next_message().await];
        messages.sort();
        assert_eq!(messages, [format!("MAINPID={pid}\n"), serving(pid)]);
    }

    fn first_pid(&self) -> Pid {
        Pid::from_raw(self.first.pid() as i32).unwrap()
    }

    fn is_running(&self, pid: Pid) -> bool {
        let directory = std::fs::read_link(format!("/proc/{pid}/cwd"));
        directory.is_ok_and(|directory| directory == self.first.path("").canonicalize().unwrap())
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        for pid in self.successors.iter().filter(|pid| self.is_running(**pid)) {
            let _ = kill_process(*pid, Signal::KILL);
        }
    }
}

fn serving(pid: impl std::fmt::Display) -> String {
    format!("MAINPID={pid}\nREADY=1\nSTATUS=serving\n")
}

#[tokio::test]
async fn sigusr2_starts_what_is_now_at_the_path_and_keeps_every_connection() {
    let mut service = Service::start(FLAGS).await;
    let traffic = traffic_in_every_mode(&service.first, &service.backend).await;

    let second = service.start_successor(service.first_pid()).await;
    service.expect_main(second).await;
    assert!(service.first.exited().await);

    service.install(&format!(r#"echo "the new release" >&2; exec {BINARY} "$@""#));
    let third = service.start_successor(second).await;
    service.expect_main(third).await;
    service.first.expect_log("the new release").await;
    until("the second's exit", async || !service.is_running(second)).await;
    service.first.expect_metric("handovers_total result=success", 2).await;
    traffic.finish().await;

    kill_process(third, Signal::INT).unwrap();
    let stopping = service.next_message().await;
    let extension = stopping.strip_prefix("STOPPING=1\nSTATUS=draining\nEXTEND_TIMEOUT_USEC=");
    assert!(extension.unwrap().trim().parse::<u64>().unwrap() > 30_000_000, "{stopping}");
}

#[tokio::test]
async fn the_old_process_carries_on_after_each_kind_of_failure() {
    let mut service = Service::start(FLAGS).await;
    let traffic = traffic_in_every_mode(&service.first, &service.backend).await;
    let expect_failure = async |attempt, cause| {
        service.first.signal(Signal::USR2);
        let message = service.next_message().await;
        let status = format!("STATUS=serving; upgrade {attempt} failed");
        assert!(message.starts_with(&status), "{message}");
        assert!(message.contains(cause), "{message}");
    };

    service.first.configure("routes: [");
    expect_failure(1, "exit status: 1").await;
    service.first.configure(&routes(&[("a.test", &[service.backend.address])]));
    service.install("kill -KILL $$");
    expect_failure(2, "SIGKILL").await;
    std::fs::remove_file(service.first.path("messina")).unwrap();
    expect_failure(3, "No such file").await;
    service.first.expect_log("upgrade failed; still serving: can't start").await;

    symlink(BINARY, service.first.path("messina")).unwrap();
    service.first.signal(Signal::USR2);
    let ready = service.told("READY=1").await;
    let pid = ready.lines().next().unwrap().strip_prefix("MAINPID=").unwrap();
    service.successors.push(Pid::from_raw(pid.parse().unwrap()).unwrap());
    assert!(service.first.exited().await);
    traffic.finish().await;
}

#[tokio::test]
async fn a_successor_that_is_still_starting_is_the_only_one_and_stops_with_us() {
    let mut service = Service::start(&format!("{FLAGS} --drain-delay 0s")).await;
    service.install("exec /bin/sleep 600");
    let hung = service.start_successor(service.first_pid()).await;
    service.first.signal(Signal::USR2);
    service.first.expect_log(&format!("SIGUSR2 ignored: process {hung} is still starting")).await;

    service.first.signal(Signal::TERM);
    assert!(service.first.exited().await);
    until("the successor's exit", async || !service.is_running(hung)).await;
    assert!(!service.first.has_logged("upgrade failed"));
}

#[tokio::test]
async fn a_lingering_process_is_the_main_one_again_once_it_has_taken_back() {
    let mut service = Service::start(&format!("{FLAGS} --linger")).await;
    let traffic = traffic_in_every_mode(&service.first, &service.backend).await;
    let second = service.start_successor(service.first_pid()).await;
    service.expect_main(second).await;
    service.first.signal(Signal::USR2);
    service.first.expect_log("SIGUSR2 ignored: this process is not the one serving").await;

    kill_process(second, Signal::TERM).unwrap();
    service.expect_main(service.first_pid()).await;
    traffic.finish().await;
}

#[tokio::test]
async fn sigusr2_is_ignored_with_the_reason_when_no_successor_could_serve() {
    let service = Service::start("").await;
    service.first.signal(Signal::USR2);
    service.first.expect_log("SIGUSR2 ignored: an upgrade needs --handover").await;
    service.told("upgrade 1 failed: an upgrade needs --handover").await;

    let sandbox = Sandbox::new("");
    let mut command = sandbox.command(&format!("run {FLAGS} --config /dev/stdin"));
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"routes: []").unwrap();
    drop(writer);
    command.stdin(reader);
    let proxy = sandbox.launch(command).serving().await;
    proxy.signal(Signal::USR2);
    proxy.expect_log("SIGUSR2 ignored: --config is a pipe").await;
}
