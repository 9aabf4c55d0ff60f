//! Measuring tools for the benchmarks.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::io::{AsyncBufReadExt, BufReader};

/// The first CPU that we may use is the proxy's, and the last is the load's.
pub(crate) struct Cores {
    proxy: usize,
    load: usize,
}

impl Cores {
    /// Pins the calling thread to the load's CPU.
    pub(crate) fn claim() -> Self {
        let allowed = sched_getaffinity(None).unwrap();
        let allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect();
        let cores = Self { proxy: allowed[0], load: allowed[allowed.len() - 1] };
        pin_to(cores.load);
        cores
    }

    /// Processes that `spawn` starts inherit the proxy's CPU.
    pub(crate) fn for_proxy<T>(&self, spawn: impl FnOnce() -> T) -> T {
        pin_to(self.proxy);
        let spawned = spawn();
        pin_to(self.load);
        spawned
    }

    /// Keeps both CPUs from halting, until the result is dropped. Waking a halted CPU of a virtual
    /// machine takes longer than any proxy does, and varies with the host's load.
    pub(crate) fn keep_awake(&self) -> Arc<()> {
        let awake = Arc::new(());
        for cpu in [self.proxy, self.load] {
            let awake = Arc::downgrade(&awake);
            let (send_id, id) = mpsc::channel();
            thread::spawn(move || {
                pin_to(cpu);
                send_id.send(rustix::thread::gettid().to_string()).unwrap();
                // A pause instruction in this loop would make the host take the CPU away.
                while awake.strong_count() > 0 {
                    std::hint::black_box(());
                }
            });
            let id = id.recv().unwrap();
            let lowered = Command::new("chrt").args(["--idle", "--pid", "0", &id]).status();
            assert!(lowered.unwrap().success());
        }
        awake
    }

    /// The time that the proxy's CPU has been idle, to a hundredth of a second. The kernel measures
    /// it, where it only samples the other states.
    pub(crate) fn proxy_idle_time(&self) -> Duration {
        let stat = std::fs::read_to_string("/proc/stat").unwrap();
        let prefix = format!("cpu{} ", self.proxy);
        let states = stat.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap();
        let idle_and_waiting = states.split(' ').skip(3).take(2);
        idle_and_waiting.map(|ticks| Duration::from_millis(10) * ticks.parse().unwrap()).sum()
    }
}

fn pin_to(cpu: usize) {
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set).unwrap();
}

/// User and kernel time of all of a process's threads.
pub(crate) fn cpu_time(pid: u32) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    threads.map(|thread| thread_time(&thread.path())).sum()
}

pub(crate) fn named_thread_time(pid: u32, name: &str) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let has_name = |thread: &PathBuf| {
        std::fs::read_to_string(thread.join("comm")).is_ok_and(|comm| comm.trim_end() == name)
    };
    thread_time(&threads.map(|thread| thread.path()).find(has_name).expect("no such thread"))
}

/// Returns zero for a thread that has just ended.
fn thread_time(thread: &Path) -> Duration {
    let stat = std::fs::read_to_string(thread.join("schedstat")).unwrap_or("0".into());
    Duration::from_nanos(stat.split(' ').next().unwrap().parse().unwrap())
}

/// Counts the system calls that the process makes for one `action`. Actions run one at a time, so
/// that the process can batch none of them.
pub(crate) async fn system_calls(pid: u32, mut action: impl AsyncFnMut()) -> f64 {
    const ACTIONS: u32 = 100;
    let mut strace = tokio::process::Command::new("strace");
    strace.args(["-f", "-c", "-U", "calls", "-p", &pid.to_string()]).stderr(Stdio::piped());
    let mut strace = strace.kill_on_drop(true).spawn().unwrap();
    let mut output = BufReader::new(strace.stderr.take().unwrap()).lines();
    let attached = output.next_line().await.unwrap().unwrap();
    assert!(attached.contains("attached"), "{attached}");
    for _ in 0..ACTIONS {
        action().await;
    }
    kill_process(Pid::from_raw(strace.id().unwrap() as i32).unwrap(), Signal::INT).unwrap();
    loop {
        if let Some(calls) = output.next_line().await.unwrap().unwrap().strip_suffix("total") {
            return calls.trim().parse::<f64>().unwrap() / f64::from(ACTIONS);
        }
    }
}

pub(crate) async fn until_idle(pid: u32) {
    super::until("an idle proxy", async || {
        let before = cpu_time(pid);
        tokio::time::sleep(Duration::from_millis(400)).await;
        cpu_time(pid).saturating_sub(before) < Duration::from_millis(10)
    })
    .await;
}

pub(crate) fn micros(span: Duration) -> f64 {
    span.as_secs_f64() * 1e6
}
