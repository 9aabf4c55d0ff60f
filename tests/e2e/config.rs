//! Flags, environment variables, the config file and its reloads.

use std::os::unix::fs::symlink;

use crate::prelude::*;
use crate::support::process::{command, output};
use crate::support::traffic::{StreamMode, Traffic};

#[tokio::test]
async fn the_example_and_every_released_format_load() {
    for (file, verdict) in [
        ("config/messina.yaml", "ok: 4 routes\n"),
        ("tests/fixtures/config-v1.yaml", "ok: 3 routes\n"),
    ] {
        let mut check = command();
        check.args(["check", "--config", file]);
        assert_eq!(output(check).await, (true, verdict.into()));
    }
}

#[tokio::test]
async fn run_and_check_refuse_a_bad_file_in_the_same_words() {
    let sandbox = Sandbox::new("routes:\n- host: a.test\n  backend: [a:1]\n");
    let verdict = sandbox.cli("check").await;
    assert!(
        !verdict.0 && verdict.1.contains("config.yaml: line 3: unknown field `backend`"),
        "{verdict:?}"
    );
    assert_eq!(sandbox.cli("run").await, verdict);
}

#[tokio::test]
async fn bad_flags_and_busy_ports_are_errors_that_name_their_cause() {
    let sandbox = Sandbox::new("routes: []");
    let taken = Backend::new();
    for (flags, words) in [
        ("--route a.test", "HOST=ADDR"),
        ("--route a.test=node", "is not a backend"),
        ("--route a.test=n:1 --route A.test=n:2", "a.test twice"),
        ("--drain-delay 5", "not a duration"),
        ("--config missing.yaml", "missing.yaml: No such file"),
        ("--kubernetes", "no usable kubeconfig"),
        ("--handover config.yaml", "is not a socket"),
        (&format!("--listen {}", taken.address), "Address already in use"),
        (&format!("--admin {}", taken.address), "for --admin"),
    ] {
        let (ok, output) = sandbox.cli(&format!("run {flags}")).await;
        assert!(!ok && output.contains(words), "{flags}: {output}");
    }
}

#[tokio::test]
async fn a_flag_beats_the_environment_which_beats_the_file() {
    let sandbox = Sandbox::new("maxConnections: 10");
    for (environment, flags, expected) in
        [(None, "", 10.0), (Some("20"), "", 20.0), (Some("20"), "--max-connections 30", 30.0)]
    {
        let mut command = sandbox.command(&format!("run {flags}"));
        command.envs(environment.map(|value| ("MESSINA_MAX_CONNECTIONS", value)));
        assert_eq!(
            sandbox.launch(command).serving().await.metric("connections_limit").await,
            expected
        );
    }
}

#[tokio::test]
async fn a_configmaps_symlink_swap_is_followed() {
    let old = Backend::new();
    let new = Backend::new();
    let sandbox = Sandbox::new("");
    let project = |version: &str, backend: &Backend| {
        std::fs::create_dir(sandbox.path(version)).unwrap();
        std::fs::write(
            sandbox.path(version).join("m.yaml"),
            routes(&[("a.test", &[backend.address])]),
        )
        .unwrap();
        symlink(version, sandbox.path("..next")).unwrap();
        std::fs::rename(sandbox.path("..next"), sandbox.path("..data")).unwrap();
    };
    project("..1", &old);
    symlink("..data/m.yaml", sandbox.path("m.yaml")).unwrap();
    let proxy = sandbox.start("--config m.yaml").await;
    proxy.pair("a.test", &old).await;
    project("..2", &new);
    proxy.expect_metric("table_swaps_total", 2).await;
    proxy.pair("a.test", &new).await;
}

#[tokio::test]
async fn a_broken_empty_or_missing_file_keeps_the_last_table_and_is_logged_once() {
    let (proxy, backend) = one_route("").await;
    for (failures, (text, words)) in
        (1..).zip([(Some("routes: [{"), "line 1"), (Some(""), "is empty"), (None, "No such file")])
    {
        match text {
            Some(text) => proxy.configure(text),
            None => std::fs::remove_file(proxy.path("config.yaml")).unwrap(),
        }
        proxy.expect_metric("config_reloads_total result=failure", failures).await;
        assert!(proxy.expect_log(words).await.contains("keeping the last good routes"));
        proxy.pair("a.test", &backend).await;
    }
    assert_eq!(proxy.metric("config_last_reload_successful").await, 0.0);

    proxy.reconfigure("routes: []\ndrainDelay: 1s").await;
    assert_eq!(
        (proxy.metric("routes").await, proxy.metric("config_last_reload_successful").await),
        (0.0, 1.0)
    );
    proxy.expect_log("only at the next start").await;
    assert_eq!(proxy.logged("reload failed").len(), 3);
}

#[tokio::test]
async fn sighup_reloads_a_file_that_looks_unchanged_and_is_harmless_with_no_file() {
    let (proxy, _backend) = one_route("").await;
    for reloads in 1..=2 {
        proxy.signal(Signal::HUP);
        proxy.expect_metric("config_reloads_total result=success", reloads).await;
    }

    let sandbox = Sandbox::new("");
    let mut command = sandbox.command("run --route a.test=192.0.2.1:9142");
    command.env_remove("MESSINA_CONFIG");
    let proxy = sandbox.launch(command).serving().await;
    proxy.signal(Signal::HUP);
    proxy.expect_log("SIGHUP ignored").await;
    assert_eq!(proxy.metric("routes").await, 1.0);
}

#[tokio::test]
async fn a_thousand_table_swaps_close_no_connection() {
    let (proxy, backend) = one_route("--removal-grace 0s --drain-window 0s").await;
    let mut traffic = Traffic::new();
    for _ in 0..4 {
        traffic.add(proxy.pair("a.test", &backend).await, [StreamMode::Steady; 2]);
    }
    for swap in 0..1000 {
        let other = format!("b{swap}.test");
        proxy.configure(&routes(&[
            ("a.test", &[backend.address, refusing()]),
            (&other, &[refusing()]),
        ]));
        proxy.signal(Signal::HUP);
        while !proxy.http("GET /routes").await.1.contains(&other) {}
    }
    assert!(proxy.metric("table_swaps_total").await > 1000.0);
    assert_eq!(proxy.metric("connections_ended_total").await, 0.0);
    traffic.finish().await;
}

#[tokio::test]
async fn the_log_format_may_be_written_in_capitals() {
    for (config, flags) in [("logFormat: JSON", ""), ("routes: []", "--log-format JSON")] {
        Sandbox::new(config).spawn(flags).expect_log(r#""message":"serving""#).await;
    }
    let (ok, said) = Sandbox::new("\nlogFormat: xml").cli("check").await;
    assert!(!ok && said.contains(r#"line 2: "xml" is not a log format"#), "{said}");
}
