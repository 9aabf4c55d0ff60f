"""The Gateway API on a real API server: what reaches which backend, and what a change does to connections."""

import json
import socket
import time
from collections import Counter

import pytest
from cluster import apply, create_namespace, get, ingress, kubectl, resource
from gateway_installation import Client, Installation, answer, expect_answer
from gateway_objects import API, KINDS, gateway, gateway_status, install_crds, route, services_of, tcp, tls
from harness import BUILD_DIR, run, split, until

MAIN = [{"name": "main"}]


@pytest.fixture(scope="module")
def crds(api):
    install_crds()


def test_without_the_crds_all_else_is_served_and_they_are_picked_up(sandbox, api):
    kubectl("delete", "crd", "--ignore-not-found", *(f"{kind}.gateway.networking.k8s.io" for kind in KINDS))
    ours = Installation(sandbox, "late", start=False)
    apply(*(each for each in ours.objects if each["kind"] != "GatewayClass"))
    ours.start_controller()
    proxy = ours.start_proxy()
    backend = ours.add_backend("db")
    apply(ingress(ours.tenant, "db", "late.test", "db"))
    expect_answer(proxy.listen, "late.test", "db")
    until("the end of the doubt", lambda: proxy.json("/routes/explain?name=late.test")["inDoubt"], False)
    assert proxy.is_ready() and proxy.metric("watch_errors_total") == 0

    install_crds()
    apply(*ours.objects, route(ours.tenant, "db", MAIN, [backend], "late.test"))
    ours.add_gateway("main", tls())
    expect_answer(ours.address("main"), "late.test", "db")
    until("the news", lambda: "CRDs have come" in proxy.log())
    assert proxy.log().count("CRDs are missing") == 1


def test_each_gateway_sees_its_own_routes_and_no_addition_or_upgrade_closes_a_connection(sandbox, crds):
    ours = Installation(sandbox, "apart")
    for name in ("main", "other"):
        ours.add_gateway(name, tls())
        apply(route(ours.tenant, name, [{"name": name}], [ours.add_backend(name)], "db.apart.test"))
    ours.add_backend("shared")
    apply(ingress(ours.tenant, "shared", "shared.apart.test", "shared"))
    main, other = ours.address("main"), ours.address("other")
    expect_answer(main, "db.apart.test", "main")
    expect_answer(other, "db.apart.test", "other")
    expect_answer(ours.proxy.listen, "shared.apart.test", "shared")
    # A Gateway closes with no TLS alert, and the shared listener sends one.
    assert answer(main, "shared.apart.test") == ""
    assert answer(ours.proxy.listen, "db.apart.test").startswith("\x15")
    held = [Client(main, "db.apart.test")]

    # The backend speaks first, and the client sends nothing.
    ours.add_gateway("main", tls(), tcp())
    apply(route(ours.tenant, "plain", MAIN, [ours.add_backend("plain")]))
    plain = ours.address("main", 9042)
    expect_answer(plain, None, "plain")
    held.append(Client(plain))

    successor = ours.start_proxy()
    ours.proxy.process.wait()
    assert [client.is_open() for client in held] == [True, True]
    assert (answer(main, "db.apart.test"), answer(plain)) == ("main", "plain")
    assert (ours.address("main"), successor.metric("drain_connections_remaining")) == (main, 0)
    explained = run(BUILD_DIR / "messina", "routes", "db.apart.test:443", "--admin", successor.admin).stdout
    assert f"port 443 of Gateway {ours.tenant}/main, who arrive on port {split(main)[1]}" in explained


def test_weights_divide_new_clients_and_an_invalid_backends_share_is_refused(sandbox, crds):
    ours = Installation(sandbox, "weights")
    ours.add_gateway("main", tls())
    old, new = ours.add_backend("old"), ours.add_backend("new")
    apply(route(ours.tenant, "db", MAIN, [old], "*.test"))
    main = ours.address("main")
    expect_answer(main, "a.b.test", "old")
    held = Client(main, "a.b.test")

    missing = {"name": "missing", "port": 1, "weight": 1}
    apply(route(ours.tenant, "db", MAIN, [old | {"weight": 0}, new | {"weight": 3}, missing], "*.test"))
    expect_answer(main, "a.b.test", "new")
    counts = Counter(answer(main, "a.b.test") for _ in range(400))
    # A fair draw is outside these bounds less than once in a million runs.
    assert set(counts) == {"new", ""} and 55 < counts[""] < 150, counts
    assert held.is_open() and ours.proxy.metric("drain_connections_remaining") == 0


def test_a_revoked_grant_and_a_lost_label_each_drain_their_connections(sandbox, crds):
    ours = Installation(sandbox, "revoke")
    create_namespace("revoke-guest", guest="yes")
    namespaces = {"from": "Selector", "selector": {"matchLabels": {"guest": "yes"}}}
    ours.add_gateway("main", tls(allowedRoutes={"namespaces": namespaces}))
    parents = [{"namespace": ours.tenant, "name": "main"}]
    granted = {
        "from": [{"group": "gateway.networking.k8s.io", "kind": "TLSRoute", "namespace": "revoke-guest"}],
        "to": [{"group": "", "kind": "Service", "name": "lent"}],
    }
    apply(
        route("revoke-guest", "own", parents, [ours.add_backend("own", "revoke-guest")], "own.test"),
        route("revoke-guest", "lent", parents, [ours.add_backend("lent") | {"namespace": ours.tenant}], "lent.test"),
        resource(API, "ReferenceGrant", ours.tenant, "grant", spec=granted),
    )
    main = ours.address("main")
    expect_answer(main, "own.test", "own")
    expect_answer(main, "lent.test", "lent")
    own, lent = Client(main, "own.test"), Client(main, "lent.test")
    ours.proxy.expect_metric("connections_open tenant=revoke-guest", 2)

    ours.delete("referencegrant/grant")
    until("the close", lent.is_open, False)
    assert own.is_open() and answer(main, "lent.test") == ""
    kubectl("label", "namespace/revoke-guest", "guest-")
    until("the close", own.is_open, False)


def test_mistakes_and_a_denial_close_nothing_and_no_mistake_keeps_a_tenant_that_was_put_out(sandbox, crds):
    create_namespace("holds-guest")
    ours = Installation(sandbox, "holds", "discovery.namespaces={holds-shop,holds-guest}")
    everyone = {"allowedRoutes": {"namespaces": {"from": "All"}}}
    listeners = [tls("kept", 443, **everyone), tls("lost", 444, **everyone)]
    ours.add_gateway("main", *listeners)
    parents = [{"namespace": ours.tenant, "name": "main"}]
    backend = ours.add_backend("db", "holds-guest")
    apply(route("holds-guest", "db", parents, [backend], "db.test"))
    addresses = [ours.address("main", port) for port in (443, 444)]
    for address in addresses:
        expect_answer(address, "db.test", "db")
    kept, lost = (Client(address, "db.test") for address in addresses)

    apply(route("holds-guest", "db", parents, [backend | {"name": "bd"}], "db.test"))
    expect_answer(addresses[0], "db.test", "")
    ours.add_gateway("main", listeners[0], tls("lost", 444), addresses=[{"value": "198.51.100.1"}])
    until("the close", lost.is_open, False)
    ours.proxy.expect_metric("drain_connections_remaining", 0)
    assert kept.is_open()

    apply(route("holds-guest", "db", parents, [backend], "db.test"))
    ours.add_gateway("main", *listeners)
    expect_answer(addresses[0], "db.test", "db")
    kubectl("delete", "-n", ours.tenant, "rolebindings", "--all")
    expect_answer(addresses[0], "db.test", None)
    # A drain that does begin shows that the proxy has looked at every connection since.
    apply(ingress("holds-guest", "db", "holds.test", "db"))
    expect_answer(ours.proxy.listen, "holds.test", "db")
    control = Client(ours.proxy.listen, "holds.test")
    kubectl("delete", "-n", "holds-guest", "ingress/db")
    until("the close", control.is_open, False)
    assert kept.is_open()


def test_a_deleted_gateways_service_outlasts_its_drain_and_its_port_rests(sandbox, crds):
    ours = Installation(sandbox, "rest", "gateway.ports=28000-28000")
    ours.add_gateway("main", tls())
    apply(route(ours.tenant, "db", MAIN, [ours.add_backend("db")], "db.test"))
    main = ours.address("main")
    expect_answer(main, "db.test", "db")

    # The controller makes a deleted Service again, with the same port.
    first = ours.service("main")["metadata"]
    kubectl("delete", "-n", ours.name, f"service/{first['name']}")
    assert ours.service("main")["metadata"]["uid"] != first["uid"] and ours.address("main") == main
    expect_answer(main, "db.test", "db")
    held = Client(main, "db.test")

    ours.delete("gateway/main")
    deleted_at = time.monotonic()
    until("the close", held.is_open, False)
    until("the Service", lambda: services_of(ours.name, ours.tenant, "main"), [])
    assert time.monotonic() > deleted_at + 5 and answer(main, "db.test") is None

    # Neither a Gateway of the same name nor a new controller gets the port.
    ours.controller.kill()
    ours.start_controller()
    ours.add_gateway("main", tls())
    until("status", lambda: gateway_status(ours.tenant, "main").get("Programmed"), "False NoResources")
    record = json.loads(get("-n", ours.name, "configmap/messina-gateways")["data"]["ports"])
    assert list(record["targets"]["28000"]["state"]) == ["resting"]


def test_a_port_that_is_taken_affects_neither_readiness_nor_an_upgrade(sandbox, crds):
    ours = Installation(sandbox, "taken", "gateway.ports=28100-28100")
    with socket.create_server(("127.0.0.1", 28100)):
        ours.add_gateway("main", tls())
        apply(route(ours.tenant, "db", MAIN, [ours.add_backend("db")], "db.test"))
        ours.proxy.expect_metric(f"refused_objects tenant={ours.tenant} reason=port_unavailable", 1)
        assert ours.proxy.is_ready()
        successor = ours.start_proxy()
        ours.proxy.process.wait()
        until("readiness", successor.is_ready)
    expect_answer("127.0.0.1:28100", "db.test", "db")


def test_a_tenant_chooses_neither_its_port_nor_more_of_its_service_than_is_allowed(sandbox, crds):
    ours = Installation(
        sandbox,
        "trust",
        "discovery.namespaces={trust-shop,default}",
        "gateway.namespaces={trust-shop}",
        "gateway.infrastructureKeys={team,messina/gateway-uid}",
        "service.loadBalancerIP=198.51.100.1",
        "service.loadBalancerSourceRanges={203.0.113.0/24}",
        r"service.annotations.metallb\.io/loadBalancerIPs=198.51.100.1",
        "service.annotations.scheme=internal",
    )
    labels = {"team": "a", "messina/gateway-uid": "another"}
    ours.add_gateway("main", tls(), infrastructure={"labels": labels, "annotations": {"scheme": "public"}})
    service, chart = ours.service("main"), get("-n", ours.name, "service/messina")
    uid = get("-n", ours.tenant, "gateway/main")["metadata"]["uid"]
    assert service["metadata"]["labels"].items() >= {"team": "a", "messina/gateway-uid": uid}.items()
    annotations = service["metadata"]["annotations"]
    assert annotations["scheme"] == "internal" and "metallb.io/loadBalancerIPs" not in annotations
    for key in ("type", "selector", "externalTrafficPolicy", "loadBalancerSourceRanges"):
        assert service["spec"][key] == chart["spec"][key]
    assert "loadBalancerIP" not in service["spec"]

    ours.add_gateway("main", tls())
    until("the label's removal", lambda: "team" in ours.service("main")["metadata"]["labels"], False)

    apply(gateway("default", "banned", ours.name, tls()))
    until("status", lambda: gateway_status("default", "banned").get("Accepted"), "False NamespaceNotAllowed")
    assert services_of(ours.name, "default", "banned") == []
    kubectl("delete", "-n", "default", "gateway/banned")

    # Only a Service in the proxy's namespace counts, so the tenant's own copy opens nothing.
    ours.controller.kill()
    ours.add_gateway("forged", tls())
    uid = get("-n", ours.tenant, "gateway/forged")["metadata"]["uid"]
    labels = {"messina/installation": "messina", "messina/gateway-uid": uid}
    spec = {"ports": [{"name": "tls-443", "port": 443, "targetPort": 28999}]}
    apply(resource("v1", "Service", ours.tenant, "forged", labels, spec=spec))
    apply(route(ours.tenant, "db", [*MAIN, {"name": "forged"}], [ours.add_backend("db")], "db.test"))
    expect_answer(ours.address("main"), "db.test", "db")
    routes = ours.proxy.json(f"/routes?tenant={ours.tenant}")["routes"]
    assert [each["gateway"]["source"] for each in routes] == [f"Gateway {ours.tenant}/main"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gateway-api", "--gateway-api needs --kubernetes"),
        ("--kubernetes --gateway-api --gateway-ports=29000-30000", "with the node ports, but has 30000"),
        ("--kubernetes --gateway-api --gateway-ports=60000-62000", "with the ephemeral ports, but has 60000"),
        ("--kubernetes --gateway-api --port-range=27000-28005", "with --port-range, but has 28000"),
        ("--kubernetes --gateway-api --listen=[::]:28142", "with --listen, but has 28142"),
    ],
)
def test_ports_that_have_another_use_are_refused(sandbox, flags, cause):
    done = run(BUILD_DIR / "messina", "check", "--config", sandbox.file("routes: []"), *flags.split(), check=False)
    assert done.returncode == 1 and cause in done.stderr, done.stderr
