//! What the command line and the metrics say about a cluster's login.

use crate::clusters::{blog, entry, expect_listed, expect_up, sandbox_for, shop, write};
use crate::prelude::*;
use crate::support::process::output;

#[tokio::test]
async fn check_reports_a_login_that_can_never_work_and_run_serves_the_other_clusters() {
    let (shop, blog) = (shop(1), blog());
    let sandbox = Sandbox::new("routes: []");
    let password = "username: m, passwordFile: pw";
    for (login, faults) in [
        (format!("{password}, ca: x, cert: x, key: x"), &[][..]),
        (format!("{password}, allowUnverifiedPassword: true"), &[]),
        ("key: x".into(), &["`cert` and `key`"]),
        ("ca: x, username: m".into(), &["`username` and"]),
        ("ca: x, passwordFile: pw".into(), &["`username` and"]),
        (format!("{password}, cert: x"), &["`cert` and `key`", "a password needs `ca`"]),
    ] {
        let entries = entry(&shop, "") + &entry(&blog, &format!("login: {{{login}}}"));
        sandbox.configure(&format!("clusters:\n{entries}"));
        let (is_ok, said) = sandbox.cli("check").await;
        assert_eq!(is_ok, faults.is_empty(), "{login}: {said}");
        for fault in faults {
            assert!(said.contains(&format!("cql.blog.test: login: {fault}")), "{said}");
        }
    }

    let proxy = sandbox.start("").await;
    expect_up(&proxy, 1).await;
    expect_listed(&proxy, "cql.blog.test: login").await;
}

#[tokio::test]
async fn help_does_not_print_a_secret_that_was_pasted_in_place_of_its_path() {
    let sandbox = Sandbox::new("routes: []");
    for line in ["run --help", "check --help", "controller --help"] {
        let mut command = sandbox.command(line);
        for name in [
            "CLUSTER_CERT",
            "CLUSTER_KEY",
            "CLUSTER_PASSWORD_FILE",
            "METADATA_CERT",
            "METADATA_KEY",
            "HANDOVER_SECRET_FILE",
        ] {
            command.env(format!("MESSINA_{name}"), "hunter2");
        }
        let (is_ok, said) = output(command).await;
        assert!(is_ok && said.contains("[env: MESSINA_"), "{said}");
        assert!(!said.contains("hunter2"), "{said}");
    }
}

#[tokio::test]
async fn the_expiry_of_a_logins_certificates_is_exported_and_follows_a_renewal() {
    const EXPIRY: &str = "login_certificate_expiry_timestamp_seconds domain=cql.shop.test";
    let cluster = shop(1);
    let sandbox = sandbox_for(&cluster, "login: {ca: ca.crt, cert: client.crt, key: client.key}");
    let proxy = sandbox.start("").await;
    for (year, timestamp) in [(2090, 3_786_912_000_u32), (2100, 4_102_444_800)] {
        let end = rcgen::date_time_ymd(year, 1, 1);
        let issued = cluster.pki.issue(&[], |params| params.not_after = end);
        write(&proxy, "client.crt", &issued.certificate);
        write(&proxy, "client.key", &issued.key);
        proxy.expect_metric(&format!("{EXPIRY} certificate=client"), timestamp).await;
    }
    let end_of_ca = rcgen::CertificateParams::default().not_after.unix_timestamp();
    assert_eq!(proxy.metric(&format!("{EXPIRY} certificate=ca")).await, end_of_ca as f64);
}
