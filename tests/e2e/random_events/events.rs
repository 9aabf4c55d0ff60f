//! What happens to the processes. Each event ends with one process, which serves.

use std::cell::Cell;
use std::net::SocketAddr;

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::clients::{POOL_SIZE, Tolerance};
use crate::limits::under_ulimit;
use crate::prelude::*;

/// A drain that should not have begun never ends, and fails the test.
const FLAGS: &str = "--handover handover.sock --linger --drain-delay 1h --drain-window 1day";

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Event {
    Upgrade,
    Rollback,
    TwoRollbacks,
    PredecessorIsStopped,
    PredecessorPauses,
    SuccessorPauses,
    SuccessorCrashes,
    SuccessorRunsShort,
    BadSuccessor,
    BadReload,
    Shortage,
}

impl Event {
    /// A kind is listed more than once to make it more likely.
    pub(super) const ALL: [Self; 23] = {
        use Event::*;
        [
            Upgrade,
            Upgrade,
            TwoRollbacks,
            TwoRollbacks,
            TwoRollbacks,
            Rollback,
            Rollback,
            Rollback,
            Rollback,
            Rollback,
            PredecessorIsStopped,
            PredecessorIsStopped,
            PredecessorPauses,
            SuccessorPauses,
            SuccessorPauses,
            SuccessorCrashes,
            SuccessorCrashes,
            SuccessorCrashes,
            SuccessorRunsShort,
            BadSuccessor,
            BadSuccessor,
            BadReload,
            Shortage,
        ]
    };
}

pub(super) struct Deployment {
    pub(super) sandbox: Sandbox,
    /// The process that has the listeners.
    current: Messina,
    /// The routes that every version of the config has.
    routes: Vec<Value>,
    rng: Rng,
}

impl Deployment {
    pub(super) async fn start(backend: SocketAddr, echo: SocketAddr, rng: Rng) -> Self {
        let routes = vec![
            json!({"host": "a.test", "backends": [backend], "tenant": "a"}),
            json!({"host": "b.test", "backends": [echo], "tenant": "b"}),
        ];
        let sandbox = Sandbox::new(&json!({"routes": routes}).to_string());
        std::fs::write(sandbox.path("secret"), "another secret").unwrap();
        std::fs::write(sandbox.path("empty.yaml"), "routes: []").unwrap();
        Self { current: sandbox.start(FLAGS).await, sandbox, routes, rng }
    }

    /// Runs the event beside a smaller one, and returns a few words on how it went.
    pub(super) async fn run(&mut self, event: Event, tolerance: &Cell<Tolerance>) -> &'static str {
        let sandbox = self.sandbox.clone();
        let routes = self.routes.clone();
        let mut rng = self.rng.fork();
        let beside = async {
            sleep(Duration::from_millis(rng.u64(..100))).await;
            match rng.u8(..3) {
                // These two events refuse clients, and a bad file must stay until it has been read.
                0 if !matches!(event, Event::SuccessorCrashes | Event::Shortage) => {
                    burst(&sandbox).await
                }
                1 if event != Event::BadReload => change_routes(&sandbox, routes, &mut rng),
                _ => {}
            }
        };
        let main = async {
            match event {
                Event::Upgrade => self.upgrade().await,
                Event::Rollback => self.rollback().await,
                Event::TwoRollbacks => self.two_rollbacks().await,
                Event::PredecessorIsStopped => self.stop_predecessor(tolerance).await,
                Event::PredecessorPauses => self.pause_predecessor().await,
                Event::SuccessorPauses => self.pause_successor().await,
                Event::SuccessorCrashes => self.crash_successor(tolerance).await,
                Event::SuccessorRunsShort => self.starve_successor().await,
                Event::BadSuccessor => self.bad_successor().await,
                Event::BadReload => self.bad_reload().await,
                Event::Shortage => self.shortage(tolerance).await,
            }
        };
        let result = tokio::join!(main, beside).0;
        until("readiness", async || self.sandbox.is_ready().await).await;
        result
    }

    async fn upgrade(&mut self) -> &'static str {
        let successor = self.successor_at_a_random_moment().await;
        for process in [&successor, &self.current] {
            process.signal(self.rng.choice([Signal::HUP, Signal::USR1]).unwrap());
        }
        self.replace_with(successor.serving().await).await
    }

    async fn rollback(&mut self) -> &'static str {
        let mut successor = self.successor_at_a_random_moment().await;
        successor.signal(self.rng.choice([Signal::TERM, Signal::INT]).unwrap());
        assert!(successor.exited().await);
        successor.expect_log("stopped").await;
        if successor.has_logged("took over") {
            return "everything was taken back";
        }
        if successor.has_logged("gave the connections back") {
            return "given back half-way";
        }
        "nothing had moved"
    }

    /// The second successor may meet the first one's take-over, or follow it.
    async fn two_rollbacks(&mut self) -> &'static str {
        let mut successors =
            [self.successor_at_a_random_moment().await, self.successor_at_a_random_moment().await];
        self.rng.shuffle(&mut successors);
        for successor in &successors {
            // One that was refused has exited, but its id stays ours until we wait for it.
            successor.signal(Signal::TERM);
            sleep(Duration::from_millis(self.rng.u64(..200))).await;
        }
        let mut result = "both stopped";
        for successor in &mut successors {
            if !successor.exited().await {
                successor.expect_log("messina: can't take over").await;
                result = "one was refused";
            }
        }
        result
    }

    async fn stop_predecessor(&mut self, tolerance: &Cell<Tolerance>) -> &'static str {
        let successor = self.successor_at_a_random_moment().await;
        tolerance.update(|tolerance| Tolerance { unready: true, ..tolerance });
        self.current.signal(Signal::TERM);
        self.replace_with(successor.serving().await).await
    }

    async fn pause_predecessor(&mut self) -> &'static str {
        let successor = self.successor_at_a_random_moment().await;
        pause(&self.current, self.rng.u64(..300)).await;
        self.replace_with(successor.serving().await).await
    }

    async fn pause_successor(&mut self) -> &'static str {
        let mut successor = self.successor_at_a_random_moment().await;
        // The longer pause outlasts the predecessor's wait for an acknowledgement.
        pause(&successor, self.rng.choice([20, 200, 2200]).unwrap()).await;
        let has_settled = |successor: &mut Messina| {
            successor.has_logged(" serving ver") || successor.exit_status().is_some()
        };
        until("a result", async || has_settled(&mut successor)).await;
        if successor.exit_status().is_some() {
            return "called off before anything moved";
        }
        let has_retried = successor.has_logged("trying again");
        let result = self.replace_with(successor).await;
        if has_retried { "called off half-way, and taken up again" } else { result }
    }

    async fn crash_successor(&mut self, tolerance: &Cell<Tolerance>) -> &'static str {
        let handed_over = "connections_ended_total tenant=b outcome=handed_over";
        let before = self.sandbox.metric(handed_over).await;
        let finished_before = self.finished_handovers().await;
        let successor = self.successor_at_a_random_moment().await;
        inject(tolerance, async { drop(successor) }).await;

        // An acknowledgement may still be in the socket, so wait until the predecessor has let go.
        until("the predecessor to serve", async || self.is_alone().await).await;
        // Only a hand-over that broke off counts its connections.
        let broken_off = (self.sandbox.metric(handed_over).await - before) as usize;
        let has_finished = self.finished_handovers().await > finished_before;
        let acknowledged = if has_finished { POOL_SIZE } else { broken_off };
        tolerance.update(|tolerance| Tolerance { lost_connections: acknowledged, ..tolerance });
        if acknowledged == 0 { "nothing had moved" } else { "some had moved" }
    }

    /// A signal that is logged shows that every earlier line has reached us.
    async fn finished_handovers(&self) -> usize {
        let markers = || self.current.logged("SIGUSR1 ignored").len();
        let before = markers();
        self.current.signal(Signal::USR1);
        until("the log", async || markers() > before).await;
        self.current.logged("handed over connections=").len()
    }

    async fn starve_successor(&mut self) -> &'static str {
        self.current.signal(Signal::STOP);
        let mut successor = self.sandbox.spawn(FLAGS);
        successor.expect_log("routes loaded").await;
        successor.limit_descriptors(successor.descriptors() + self.rng.usize(10..400));
        self.current.signal(Signal::CONT);
        assert!(!successor.exited().await);
        successor.expect_log("messina: ").await;
        if successor.has_logged("gave the connections back") {
            "given back"
        } else {
            "nothing had moved"
        }
    }

    async fn bad_successor(&mut self) -> &'static str {
        let mut successor = match self.rng.u8(..5) {
            0 => under_ulimit(&self.sandbox, "-n 300", FLAGS),
            1 => self.sandbox.spawn(&format!("{FLAGS} --listen 192.0.2.77:29142")),
            2 => self.sandbox.spawn(&format!("{FLAGS} --config empty.yaml")),
            3 => self.sandbox.spawn(&format!("{FLAGS} --config secret")),
            _ => self.sandbox.spawn(&format!("{FLAGS} --handover-secret-file secret")),
        };
        assert!(!successor.exited().await);
        "refused"
    }

    async fn bad_reload(&mut self) -> &'static str {
        self.sandbox.configure(self.rng.choice(["", "routes: [{", "routes:\n", "\0"]).unwrap());
        self.current.signal(Signal::HUP);
        self.sandbox.expect_metric("config_last_reload_successful", 0).await;
        change_routes(&self.sandbox, self.routes.clone(), &mut self.rng);
        self.sandbox.expect_metric("config_last_reload_successful", 1).await;
        "the last good table stayed"
    }

    async fn shortage(&mut self, tolerance: &Cell<Tolerance>) -> &'static str {
        // A new process has no gaps among its descriptors, so a lower limit leaves it none.
        self.upgrade().await;
        inject(tolerance, async {
            self.current.limit_descriptors(self.current.descriptors() - 100);
            until("unreadiness", async || self.sandbox.http("GET /readyz").await.0 == 503).await;
        })
        .await;
        if self.rng.bool() {
            self.current.limit_descriptors(4096);
            return "recovered";
        }
        self.upgrade().await
    }

    /// Returns it just before its take-over, in the middle of it, or just after it.
    async fn successor_at_a_random_moment(&mut self) -> Messina {
        let workers = self.rng.u8(1..4);
        let successor = self.sandbox.spawn(&format!("{FLAGS} --workers {workers}"));
        let loaded = async {
            while !successor.has_logged("routes loaded") {
                sleep(Duration::from_millis(1)).await;
            }
        };
        with_timeout("the routes", loaded).await;
        let longest = self.rng.choice([10, 60, 300]).unwrap();
        sleep(Duration::from_millis(self.rng.u64(..longest))).await;
        successor
    }

    async fn replace_with(&mut self, successor: Messina) -> &'static str {
        let mut predecessor = std::mem::replace(&mut self.current, successor);
        if predecessor.exit_status().is_none() {
            predecessor.signal(Signal::TERM);
        }
        assert!(predecessor.exited().await);
        "upgraded"
    }

    /// Whether it answers a caller on the hand-over socket, which it does only once it has dealt
    /// with everything that an earlier caller sent.
    async fn is_alone(&self) -> bool {
        let Ok(mut caller) =
            tokio::net::UnixStream::connect(self.sandbox.path("handover.sock")).await
        else {
            return false;
        };
        with_timeout("a challenge", caller.read_u8()).await.is_ok() && self.sandbox.is_ready().await
    }
}

/// From here on the proxy may be unready, and while `fault` runs it may not know yet that it is.
async fn inject(tolerance: &Cell<Tolerance>, fault: impl Future<Output = ()>) {
    tolerance.update(|old| Tolerance {
        unready: true,
        is_injecting: true,
        injections: old.injections + 1,
        ..old
    });
    fault.await;
    tolerance.update(|old| Tolerance { is_injecting: false, ..old });
}

async fn pause(process: &Messina, milliseconds: u64) {
    process.signal(Signal::STOP);
    sleep(Duration::from_millis(milliseconds)).await;
    process.signal(Signal::CONT);
}

/// Real clients all at once, among some that stay silent.
async fn burst(sandbox: &Sandbox) {
    let _silent = many(30, async || sandbox.connect().await).await;
    ping_all(&mut join_all((0..150).map(|_| sandbox.connect_echo("b.test"))).await).await;
}

/// Other tenants' names and ports come and go.
fn change_routes(sandbox: &Sandbox, mut routes: Vec<Value>, rng: &mut Rng) {
    for number in 0..rng.u16(..20) {
        routes.push(
            json!({"host": format!("n{number}.test"), "backends": [refusing()], "tenant": "c"}),
        );
        routes.push(json!({"port": 29300 + number, "backends": [refusing()], "tenant": "c"}));
    }
    sandbox.configure(&json!({"routes": routes}).to_string());
}
