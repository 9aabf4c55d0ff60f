//! Kubernetes objects that were meant for the proxy, and that do nothing as they are written.

use crate::kubernetes::{cluster, table};
use crate::prelude::*;
use crate::support::objects::{Object, ingress, service};

fn with_class(id: &str, class: Value) -> Object {
    ingress(id, &format!("{}.test", id.replace('/', ".")), "db")
        .with("/spec/ingressClassName", class)
}

#[tokio::test]
async fn each_is_listed_with_the_right_spelling_and_can_be_found_by_its_name() {
    let cases = [
        (with_class("b/class", json!("mesina")), r#"did you mean "messina"?"#),
        (
            with_class("b/legacy", json!(null)).annotated("kubernetes.io/ingress-class", "messina"),
            "did you mean kubernetes.io/ingress.class?",
        ),
        (
            with_class("b/none", json!(null)).annotated("messina/proxy-protocol", "true"),
            "did you mean ingressClassName: messina?",
        ),
        (service("b/host").annotated("messina/host", "b.host.test"), "did you mean messina/hosts?"),
        (service("b/prefix").annotated("mesina/domain", "x.test"), "did you mean messina/domain?"),
        (service("b/io").annotated("messina.io/hosts", "x.test"), "did you mean messina/hosts?"),
        (service("b/label").labelled("messina/hosts", "x.test"), "belongs under annotations"),
        (ingress("a/kind", "a.test", "db").annotated("messina/hosts", "x.test"), "on a Service"),
    ];
    let (sandbox, api) = cluster();
    api.apply(cases.iter().map(|(object, _)| object.clone()));
    let proxy = sandbox.start("").await;

    let listing = proxy.cli("routes").await.1;
    for (Object(object), words) in &cases {
        let name = format!("/{} ", object["metadata"]["name"].as_str().unwrap());
        let is_its_row = |row: &str| [&name, "misspelt", words].iter().all(|it| row.contains(*it));
        assert!(listing.lines().any(is_its_row), "{name}: {listing}");
    }
    assert_eq!(proxy.metric("refused_objects reason=misspelt").await, cases.len() as f64);
    assert_eq!(table(&proxy).await, ["a.test 192.0.2.1:9142"]);
    for name in ["b.class.test", "b.host.test"] {
        let (ok, said) = proxy.cli(&format!("routes {name}")).await;
        assert!(!ok && said.contains("did you mean"), "{said}");
    }

    api.apply([service("b/host").annotated("messina/hosts", "b.host.test")]);
    proxy.expect_metric("refused_objects reason=misspelt", cases.len() as u32 - 1).await;
}

#[tokio::test]
async fn what_is_meant_for_another_controller_or_installation_is_left_alone() {
    let (sandbox, api) = cluster();
    api.apply([
        with_class("b/nginx", json!("nginx")),
        with_class("b/second", json!("messina2")),
        with_class("b/internal", json!("messina-internal")),
        with_class("b/default", json!(null)),
        service("b/dns").annotated("external-dns.alpha.kubernetes.io/hostname", "x.test"),
        service("b/note").annotated("messina/owner", "someone"),
    ]);
    let proxy = sandbox.start("").await;
    assert_eq!(proxy.json("/routes").await["refused"], json!([]));
}
