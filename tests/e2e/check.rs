//! The mistakes that `messina check` finds in a file that is well formed.

use crate::prelude::*;

const ROUTE: &str = "routes:\n- {host: a.test, tenant: shop, backends: [192.0.2.1:1]}\n";

#[tokio::test]
async fn each_likely_mistake_gets_one_warning() {
    let sandbox = Sandbox::new("routes: []");
    let listen = sandbox.listen;
    let with_route = |fields: &str| format!("{ROUTE}- {{{fields}}}");
    let with_tenant = |settings: &str| format!("{ROUTE}tenants: {{shpo: {{{settings}}}}}");
    let misspelt = r#"tenant "shpo" has settings, but no route; did you mean "shop"?"#;
    for (config, flags, words) in [
        (with_tenant("maxConnections: 5"), "", misspelt),
        (with_tenant("allowSources: []"), "", misspelt),
        (with_tenant("suspended: true"), "--kubernetes", misspelt),
        (with_route(&format!("host: b.test, backends: ['{listen}']")), "", "own listeners"),
        (
            with_route("host: b.test, backends: ['localhost:29142']"),
            "--listen 0.0.0.0:29142",
            "own listeners",
        ),
        (format!("clusters: [{{domain: b.test, seeds: ['{listen}']}}]"), "", "own listeners"),
        (with_route("port: 29142, backends: [192.0.2.1:1]"), "", "29142"),
        (with_route("port: 29143, backends: [192.0.2.1:1]"), "", "29143"),
        (with_route("host: b.test, port: 1234, backends: [192.0.2.1:1]"), "", "1234"),
        (with_route("host: b.test, backends: [n:1, N:1]"), "", "n:1 is listed twice"),
        (with_route("host: b.test, tenant: Shop, backends: [n:1]"), "", "are two tenants"),
        (with_route("host: b.test, tenant: shop., backends: [n:1]"), "", "are two tenants"),
        (ROUTE.into(), "--route a.test=192.0.2.2:1", "a.test is already routed by --route"),
        (ROUTE.into(), &format!("--listen {listen},{listen}"), "is given twice"),
        (
            "clusters: [{domain: b.test, seeds: [n:1], login: {ca: nope.crt}}]".into(),
            "",
            "nope.crt",
        ),
    ] {
        sandbox.configure(&config);
        let (ok, said) = sandbox.cli(&format!("check {flags}")).await;
        assert!(ok && said.starts_with("warning: ") && said.contains(words), "{config}: {said}");
        assert!(said.ends_with(", 1 warning\n"), "{config}: {said}");
    }

    sandbox.configure("clusters: [{domain: b.test, seeds: [n:1], metadata: {cert: c, key: k}}]");
    let (ok, said) = sandbox.cli("check").await;
    assert!(
        ok && said.contains("no --metadata-listen") && said.ends_with("2 warnings\n"),
        "{said}"
    );
}

#[tokio::test]
async fn a_tenant_with_no_route_in_the_file_may_be_a_namespace() {
    let sandbox = Sandbox::new("tenants: {blog: {maxRate: 5}}");
    assert_eq!(sandbox.cli("check --kubernetes").await, (true, "ok: 0 routes\n".into()));
    for flags in ["", "--kubernetes --namespace shop"] {
        let said = sandbox.cli(&format!("check {flags}")).await.1;
        assert!(said.contains(r#"tenant "blog" has settings, but no route"#), "{flags}: {said}");
    }
}

#[tokio::test]
async fn a_running_proxy_points_out_a_misspelt_tenant_too() {
    let proxy = Messina::start(&format!("{ROUTE}tenants: {{shpo: {{maxRate: 5}}}}"), "").await;
    proxy.expect_log(r#"no route yet tenant="shpo" nearest="shop""#).await;
    for command in ["routes", "routes --tenant shop"] {
        assert!(proxy.cli(command).await.1.contains(r#"did you mean "shop"?"#), "{command}");
    }
    proxy.reconfigure(&format!("{ROUTE}tenants: {{' shop ': {{maxConnections: '5'}}}}")).await;
    assert!(!proxy.cli("routes").await.1.contains("WARNING"));
    assert_eq!(proxy.metric("tenant_connections_limit tenant=shop").await, 5.0);
}

#[tokio::test]
async fn a_port_that_is_used_twice_is_an_error() {
    let sandbox = Sandbox::new(ROUTE);
    for (flags, is_clash) in [
        ("--listen 127.0.0.1:1 --admin 127.0.0.1:1", true),
        ("--listen [::]:1 --admin 127.0.0.1:1", true),
        ("--listen 0.0.0.0:1,127.0.0.1:1", true),
        ("--listen [::]:1,0.0.0.0:1", false),
        ("--listen 127.0.0.1:1,127.0.0.2:1 --admin 127.0.0.3:1", false),
        ("--listen 127.0.0.1:0 --admin 127.0.0.1:0", false),
    ] {
        let (ok, said) = sandbox.cli(&format!("check {flags}")).await;
        assert_eq!((!ok, said.contains("port 1 is used twice")), (is_clash, is_clash), "{flags}");
    }
}

#[tokio::test]
async fn what_it_quotes_is_escaped_and_cut_short() {
    let huge = "x".repeat(200_000);
    for config in [
        format!("tenants: {{? \"\u{202e}{huge}\": {{maxRate: 1}}}}"),
        format!("tenants: {{? \"\u{202e}{huge}\": {{ownPort: 1}}}}"),
        format!("? \"\u{202e}{huge}\"\n: 1"),
        format!("maxConnections: \"\u{202e}{huge}\""),
        format!("logFormat: \"\u{202e}{huge}\""),
    ] {
        let said = Sandbox::new(&config).cli("check").await.1;
        assert!(said.len() < 2000 && said.is_ascii(), "{config:.40}: {said:.300}");
        assert!(said.contains(r"\u{202e}xxx"), "{config:.40}: {said}");
    }
}

#[tokio::test]
async fn a_value_that_yaml_misreads_without_quotes_says_so() {
    let sandbox = Sandbox::new("routes: []");
    for (config, words) in [
        ("routes:\n- host: *.example.com\n  backends: [n:1]", "a name that begins with *"),
        ("listen: [::]:9142", "an IPv6 address"),
        ("listen: [[::]:9142]", "an IPv6 address"),
    ] {
        sandbox.configure(config);
        let (ok, said) = sandbox.cli("check").await;
        assert!(!ok && said.contains(&format!("put quotes around {words}")), "{config}: {said}");
    }
}
