//! Signals that come at awkward moments, or that mean nothing to us.

use std::fs::File;
use std::io::Write;

use rustix::fs::{CWD, FileType, Mode};

use crate::prelude::*;

/// Returns once the process is reading its config, which ends when the file is dropped.
async fn held_at_its_config(sandbox: &Sandbox) -> (Messina, File) {
    let path = sandbox.path("fifo");
    rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RWXU, 0).unwrap();
    let proxy = sandbox.spawn("--config fifo");
    let opening = tokio::task::spawn_blocking(|| File::create(path));
    (proxy, with_timeout("a reader", opening).await.unwrap().unwrap())
}

#[tokio::test]
async fn sighup_and_the_user_signals_kill_nothing_during_the_start_or_after_it() {
    let sandbox = Sandbox::new("");
    let (proxy, mut config) = held_at_its_config(&sandbox).await;
    for signal in [Signal::HUP, Signal::USR1, Signal::USR2] {
        proxy.signal(signal);
    }
    config.write_all(b"routes: []").unwrap();
    drop(config);

    let proxy = proxy.serving().await;
    proxy.signal(Signal::USR2);
    proxy.expect_log("SIGUSR2 ignored: an upgrade needs").await;
    assert!(proxy.is_ready().await);
}

#[tokio::test]
async fn a_stop_signal_ends_a_start_that_is_still_reading_its_config() {
    for signal in [Signal::TERM, Signal::INT] {
        let (mut proxy, _config) = held_at_its_config(&Sandbox::new("")).await;
        proxy.signal(signal);
        assert!(proxy.exited().await);
    }
}
