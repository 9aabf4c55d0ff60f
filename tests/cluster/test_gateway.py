"""The manual's Gateways, behind a balancer: they keep the chart's promises for rollouts and node drains."""

from collections.abc import Iterator

import pytest
from balancer import Balancer
from clients import Clients, Traffic
from cluster import get, kubectl
from database import NAMESPACE as SHOP
from database import Database
from gateway_objects import expose, gateway_status, install_crds, services_of
from harness import ROOT, Load, Sandbox
from nodes import Drain, Pool
from release import NAMESPACE, Release, helm
from snippets import snippets
from waiting import eventually

EXAMPLES = snippets(ROOT / "docs/gateway.md")


def service_of(gateway: str) -> str:
    eventually(f"the Service of {gateway}", lambda: len(services_of("messina", SHOP, gateway)), 1)
    return services_of("messina", SHOP, gateway)[0]["metadata"]["name"]


@pytest.fixture
def balancer(sandbox: Sandbox, database: Database, pool: Pool, release: Release) -> Iterator[Balancer]:
    """It leads to the example's Gateway, which sees none of the database's Ingresses."""
    install_crds()
    release.install("gateway.enabled=true")
    expose(SHOP, "shop-client", database.standin.ips, 9142)
    for index, ip in enumerate(database.standin.ips):
        expose(SHOP, f"shop-dc1-a-{index}", [ip], 9142)
    kubectl("apply", "-f", "-", input=EXAMPLES["An example"][1])
    yield Balancer(sandbox, pool, cuts=False, service=service_of("cql"))
    kubectl("delete", "-n", SHOP, "gateways,tlsroutes,tcproutes", "--all")
    kubectl("delete", "gatewayclasses", "--all")


@pytest.mark.brief
def test_a_driver_reaches_every_node_across_a_new_gateway_and_an_upgrade(sandbox, database, pool, release, balancer):
    eventually("status", lambda: gateway_status(SHOP, "cql").get("Programmed"), "True Programmed")
    command, shown = EXAMPLES["An example"][2].split("\n", 1)
    # The last word is the age.
    assert kubectl(*command.split()[2:]).split()[:-1] == shown.split()[:-1]
    eventually("the last route", lambda: database.answers(database.node_names[-1]))
    driver = Load.rust(sandbox, database.standin)
    traffic = Traffic(sandbox, database, balancer, pool)

    kubectl("apply", "-f", "-", input=EXAMPLES["A port for each node"][0])
    node_port = get(NAMESPACE, f"service/{service_of('by-port')}")["spec"]["ports"][0]["nodePort"]
    eventually("the TCPRoute", lambda: database.answers(database.any_node, f"{pool.running[0].ip}:{node_port}"))

    release.upgrade("image.tag=next")
    release.await_proxies()
    assert release.proxy_tags() == {"next"}
    traffic.expect_undisturbed()
    queries = driver.finish()
    assert (queries["failed"], queries["misrouted"]) == ({}, 0)
    assert len(queries["per_node"]) == len(database.standin.ips)


def test_a_node_drain_is_paced_and_an_uninstall_leaves_no_service(sandbox, database, pool, release, balancer):
    eventually("the last route", lambda: database.answers(database.node_names[-1]))
    going = release.controller_node()
    clients = {node: Clients(sandbox, database, balancer, node) for node in pool}
    staying = set(pool) - {going}

    drain = Drain(sandbox, going)
    clients[going].await_first_close()
    assert balancer.healthy() == staying
    drain.wait()
    assert clients[going].expect_paced()[1] < drain.returned_at
    assert [clients[node].count_closed() for node in staying] == [0, 0]

    helm("uninstall", "messina")
    eventually("the Gateway's Service", lambda: services_of("messina", SHOP, "cql"), [])
