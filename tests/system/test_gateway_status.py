"""The controller's status. These stand for the conformance tests that need an HTTP listener, on TLS listeners."""

import json

import pytest
from cluster import apply, get, kubectl, resource
from gateway_installation import Installation, expect_answer
from gateway_objects import (
    API,
    gateway,
    gateway_status,
    install_crds,
    listener_status,
    route,
    route_status,
    services_of,
    summary,
    tcp,
    tls,
)
from harness import Sandbox, until

ACCEPTED = {"Accepted": "True Accepted", "ResolvedRefs": "True ResolvedRefs"}
SERVED = ACCEPTED | {"Programmed": "True Programmed", "Conflicted": "False NoConflicts", "kinds": ["TLSRoute"]}


@pytest.fixture(scope="module")
def ours(api, tmp_path_factory):
    install_crds()
    with Sandbox(tmp_path_factory.mktemp("status")) as sandbox:
        yield Installation(sandbox, "status")


def expect_listener(ours, name, listener, expected):
    def seen():
        status = listener_status(ours.tenant, name).get(listener, {})
        return {key: status.get(key) for key in expected}

    until(f"listener {listener} of {name}", seen, expected)


def expect_gateway(ours, name, accepted, programmed):
    until(name, lambda: gateway_status(ours.tenant, name), {"Accepted": accepted, "Programmed": programmed})


def test_every_class_with_our_controllers_name_is_accepted_and_no_other(ours):
    apply(
        resource(API, "GatewayClass", None, "theirs", spec={"controllerName": "example.com/theirs"}),
        resource(API, "GatewayClass", None, "second", spec={"controllerName": "messina/status"}),
    )
    until("status", lambda: summary(get("gatewayclass/second")["status"], 1), {"Accepted": "True Accepted"})
    features = [each["name"] for each in get("gatewayclass/second")["status"]["supportedFeatures"]]
    assert features == ["Gateway", "ReferenceGrant", "TCPRoute", "TLSRoute"]
    assert summary(get("gatewayclass/theirs")["status"], 1) == {}


def test_status_follows_each_generation_as_listeners_come_and_go(ours):
    ours.add_gateway("changing", tls("first"))
    apply(route(ours.tenant, "changing", [{"name": "changing"}], [ours.add_backend("changing")], "db.test"))
    expect_gateway(ours, "changing", "True Accepted", "False AddressNotAssigned")
    ours.give_address("changing", hostname="balancer.example.com")
    expect_gateway(ours, "changing", "True Accepted", "True Programmed")
    addresses = get("-n", ours.tenant, "gateway/changing")["status"]["addresses"]
    assert addresses == [{"type": "Hostname", "value": "balancer.example.com"}]

    ours.add_gateway("changing", tls("first"), tls("second", 444), tls("other", 444, hostname="other.test"))
    expected = {"first": SERVED | {"routes": 1}, "second": SERVED | {"routes": 1}, "other": SERVED | {"routes": 0}}
    until("listeners", lambda: listener_status(ours.tenant, "changing"), expected)
    first, second = ours.address("changing"), ours.address("changing", 444)
    expect_answer(second, "db.test", "changing")

    ours.add_gateway("changing", tls("second", 444))
    until("listeners", lambda: listener_status(ours.tenant, "changing"), {"second": SERVED | {"routes": 1}})
    expect_gateway(ours, "changing", "True Accepted", "True Programmed")
    expect_answer(first, "db.test", None)


def test_a_listener_that_is_not_served_says_why_and_the_others_are_served(ours):
    # No certificate is ever read, so neither its absence nor a grant for it makes a difference.
    terminate = {"mode": "Terminate", "certificateRefs": [{"namespace": "default", "name": "missing"}]}
    refused = {
        "UnsupportedProtocol": [
            {"name": "http", "port": 80, "protocol": "HTTP"},
            {"name": "https", "port": 443, "protocol": "HTTPS", "tls": terminate},
            {"name": "unknown", "port": 81, "protocol": "INVALID"},
        ],
        "UnsupportedValue": [tls("terminate", 444, tls=terminate)],
        "ProtocolConflict": [tls("shared-tls", 445), tcp("shared-tcp", 445)],
    }
    listeners = [listener for group in refused.values() for listener in group]
    ours.add_gateway("none", *listeners)
    ours.add_gateway("some", *listeners, tls("good", 446, tls=terminate | {"mode": "Passthrough"}))
    ours.give_address("some", ip="198.51.100.7")
    expect_gateway(ours, "none", "False ListenersNotValid", "False Invalid")
    expect_gateway(ours, "some", "True ListenersNotValid", "True Programmed")
    for reason, group in refused.items():
        conflicted = "True ProtocolConflict" if reason == "ProtocolConflict" else "False NoConflicts"
        expected = {"Accepted": f"False {reason}", "Programmed": "False Invalid", "Conflicted": conflicted}
        for listener in group:
            expect_listener(ours, "some", listener["name"], expected)
    expect_listener(ours, "some", "good", SERVED)
    assert list(ours.targets("some")) == [446] and services_of(ours.name, ours.tenant, "none") == []


def test_a_gateway_that_turns_invalid_says_why_and_keeps_its_service(ours):
    ours.add_gateway("invalid", tls())
    uid = ours.service("invalid")["metadata"]["uid"]
    parameters = {"parametersRef": {"group": "example.com", "kind": "Settings", "name": "a"}}
    for spec, reason in [
        ({"addresses": [{"value": "198.51.100.1"}]}, "UnsupportedAddress"),
        ({"infrastructure": parameters}, "InvalidParameters"),
    ]:
        ours.add_gateway("invalid", tls(), **spec)
        expect_gateway(ours, "invalid", f"False {reason}", "False Invalid")
    record = json.loads(get("-n", ours.name, "configmap/messina-gateways")["data"]["ports"])
    assert record["targets"][str(ours.targets("invalid")[443])]["state"] == "inUse"
    assert ours.service("invalid")["metadata"]["uid"] == uid


def test_a_kind_of_route_that_cannot_attach_is_named(ours):
    def allowing(*kinds):
        return {"kinds": [{"kind": kind} for kind in kinds]}

    only, both = allowing("InvalidRoute"), allowing("InvalidRoute", "TLSRoute")
    ours.add_gateway("kinds", tls("only", allowedRoutes=only), tls("both", 444, allowedRoutes=both))
    expect_listener(ours, "kinds", "only", {"ResolvedRefs": "False InvalidRouteKinds", "kinds": []})
    expect_listener(ours, "kinds", "both", {"ResolvedRefs": "False InvalidRouteKinds", "kinds": ["TLSRoute"]})


def test_a_route_that_no_listener_takes_says_why_and_is_not_counted(ours):
    ours.add_gateway("picky", tls(hostname="*.example.com"), tcp())
    backends = [ours.add_backend("picky")]
    for name, parent, hostnames, reason in [
        ("section", {"sectionName": "missing"}, ["a.example.com"], "NoMatchingParent"),
        ("port", {"sectionName": "tls", "port": 9042}, ["a.example.com"], "NoMatchingParent"),
        ("tls-on-tcp", {"sectionName": "tcp"}, ["a.example.com"], "NotAllowedByListeners"),
        ("tcp-on-tls", {"sectionName": "tls"}, [], "NotAllowedByListeners"),
        ("hostname", {}, ["example.com"], "NoMatchingListenerHostname"),
    ]:
        made = route(ours.tenant, name, [{"name": "picky"} | parent], backends, *hostnames)
        apply(made)
        expected = [ACCEPTED | {"Accepted": f"False {reason}"}]
        until(name, lambda made=made, name=name: route_status(ours.tenant, f"{made['kind']}/{name}"), expected)
    assert [each["routes"] for each in listener_status(ours.tenant, "picky").values()] == [0, 0]


def test_an_annotation_that_refuses_every_client_shows_in_the_conditions(ours):
    closed = gateway(ours.tenant, "closed", ours.name, tls())
    closed["metadata"]["annotations"]["messina/allow-sources"] = "nonsense"
    mistaken = route(ours.tenant, "mistaken", [{"name": "closed"}], [ours.add_backend("mistaken")], "db.test")
    mistaken["metadata"]["annotations"]["messina/proxy-protocol"] = "maybe"
    apply(closed, mistaken)
    expect_gateway(ours, "closed", "True Accepted", "False Invalid")
    expected = [ACCEPTED | {"Accepted": "False UnsupportedValue"}]
    until("status", lambda: route_status(ours.tenant, "tlsroute/mistaken"), expected)
    ours.service("closed")


def test_other_controllers_entries_stay_and_nothing_is_written_while_nothing_changes(ours):
    ours.add_gateway("shared", tls())
    apply(gateway(ours.tenant, "theirs", "theirs", tls()))
    backends = [ours.add_backend("shared")]
    apply(route(ours.tenant, "shared", [{"name": "theirs"}, {"name": "shared"}], backends, "db.test"))
    until("status", lambda: route_status(ours.tenant, "tlsroute/shared"), [ACCEPTED])
    expect_listener(ours, "shared", "tls", {"routes": 1})

    condition = {"status": "True", "reason": "Theirs", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"}
    theirs = {
        "parentRef": {"group": "gateway.networking.k8s.io", "kind": "Gateway", "name": "theirs"},
        "controllerName": "example.com/theirs",
        "conditions": [condition | {"type": "Accepted"}],
    }
    extra = condition | {"type": "example.com/Extra"}
    for target, path, value in [("tlsroute/shared", "parents", theirs), ("gateway/shared", "conditions", extra)]:
        patch = json.dumps([{"op": "add", "path": f"/status/{path}/0", "value": value}])
        kubectl("patch", "-n", ours.tenant, target, "--subresource=status", "--type=json", "-p", patch)

    apply(route(ours.tenant, "shared", [{"name": "theirs"}], backends, "db.test"))
    until("the entries", lambda: get("-n", ours.tenant, "tlsroute/shared")["status"]["parents"], [theirs])
    expect_listener(ours, "shared", "tls", {"routes": 0})
    assert get("-n", ours.tenant, "gateway/shared")["status"]["conditions"][0] == extra
    assert gateway_status(ours.tenant, "theirs") == {}

    # A new controller remembers nothing, so it must find that all is as it should be.
    def is_settled():
        record = json.loads(get("-n", ours.name, "configmap/messina-gateways")["data"]["ports"])
        return not any("closing" in each["state"] for each in record["targets"].values())

    until("the last removal", is_settled)
    before = writes()
    ours.controller.kill()
    ours.start_controller()
    renewals = set()
    until("two terms", lambda: renewals.add(renewal(ours)) or len(renewals), 4, pause=0.5)
    assert writes() == before


def renewal(ours):
    return get("-n", ours.name, "lease/messina-gateways")["spec"]["renewTime"]


def writes():
    """The API server's count of patches to what the controller writes, even of those that changed nothing."""
    resources = ("gatewayclasses", "gateways", "tlsroutes", "tcproutes", "services", "configmaps")
    lines = kubectl("get", "--raw=/metrics").splitlines()
    return {
        line
        for line in lines
        if line.startswith("apiserver_request_total")
        and any(f'resource="{each}"' in line for each in resources)
        and any(f'verb="{verb}"' in line for verb in ("PATCH", "APPLY", "DELETE"))
    }
