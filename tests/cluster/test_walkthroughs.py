"""Follows the manual's two walk-throughs for Kubernetes. Each page ends with a list of what is replaced here."""

import json

import pytest
import yaml
from balancer import IP, Balancer
from cassandra_cluster import DOMAIN, RIG, logged_host_id
from cluster import apply, get, kubectl, resource
from harness import Sandbox, run
from release import NAMESPACE, PROXY, Release, container_status, is_ready
from scylla_operator import ScyllaCluster
from waiting import eventually
from walkthrough import Walkthrough, Workstation

IMAGE = "registry.example.com/messina:0.1.0"
SHOP = "--namespace=shop"
SKIPPED = "docker build", "python3 -m venv", "pip install"


class Site:
    """What both pages expect of a cluster: a registry, a balancer and a DNS record."""

    def __init__(self, sandbox, pool):
        self.sandbox, self.pool, self.release = sandbox, pool, Release(pool)
        self.workstation = Workstation(sandbox)

    def push_image(self):
        for node in self.pool:
            node.tag_image("localhost/messina:current", IMAGE)

    def start_balancer(self):
        Balancer(self.sandbox, self.pool, cuts=False)
        self.workstation.add_dns_record(DOMAIN, IP)

    def await_routes(self, host_ids):
        """The pages allow a few seconds for this."""
        names = {DOMAIN, *(f"{host_id}.{DOMAIN}" for host_id in host_ids)}
        for pod in self.release.pod_names(PROXY):
            eventually("the names with no healthy backend", lambda pod=pod: names - healthy_names(pod), set())


def healthy_names(pod):
    answer = kubectl(NAMESPACE, "exec", pod, "--", "/messina", "routes", "--json", "--admin=/run/messina/admin.sock")
    routes = json.loads(answer)["routes"]
    return {route["host"] for route in routes if {backend["health"] for backend in route["backends"]} == {"up"}}


def delete_namespaces():
    kubectl(SHOP, "delete", "statefulsets,pods", "--all", "--now")
    kubectl("delete", "namespaces", "messina", "shop", "--ignore-not-found")
    kubectl("delete", "persistentvolumes", "--all")


@pytest.fixture
def site(pool, tmp_path, request):
    pool.restore()
    delete_namespaces()
    failures = request.session.testsfailed
    with Sandbox(tmp_path) as sandbox:
        site = Site(sandbox, pool)
        yield site
        if request.session.testsfailed > failures:
            site.release.print_state()
            print(kubectl(SHOP, "events"), kubectl(SHOP, "logs", "--selector=app", "--tail=60", check=False))
    site.release.remove()
    delete_namespaces()


@pytest.mark.brief
def test_scylla_operator(site):
    page = Walkthrough("walkthrough-scylla-operator.md", site.workstation)
    service, ingress = map(yaml.safe_load, page.excerpts())
    site.workstation.use_python("python")
    host_ids = set()

    def operate():
        cluster = ScyllaCluster(site.sandbox, yaml.safe_load(page.file("scylla.yaml")), service, ingress)
        host_ids.update(cluster.host_ids)

    page.follow(
        skip=[*SKIPPED, "wait --for=condition=Available"],
        replace={f"docker push {IMAGE}": site.push_image, "apply -f scylla.yaml": operate},
        before={
            "get service messina": site.start_balancer,
            "messina routes": lambda: site.await_routes(host_ids),
        },
    )
    page.expect_every_node(host_ids)


def test_cassandra(site):
    page = Walkthrough("walkthrough-cassandra.md", site.workstation)
    provide_cassandra_image(site)
    provide_volumes(site)
    site.workstation.use_python("cassandra-driver")

    page.follow(
        skip=SKIPPED,
        replace={f"docker push {IMAGE}": site.push_image},
        before={
            "rollout status statefulset/cassandra": lambda: await_seed(site),
            "get service messina": site.start_balancer,
            "messina routes": lambda: site.await_routes(logged_host_ids()),
        },
    )
    page.expect_every_node(logged_host_ids())


def provide_cassandra_image(site):
    archive = site.sandbox.directory / "cassandra.tar"
    run(RIG / "build-image.sh", archive, "docker.io/library/cassandra:5.0")
    for node in site.pool:
        node.import_image(archive)
    archive.unlink()


def provide_volumes(site):
    for node in site.pool:
        path = site.sandbox.directory / node.name
        path.mkdir()
        on_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node.name]}
        spec = {
            "capacity": {"storage": "10Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": str(path)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
        }
        apply(resource("v1", "PersistentVolume", None, node.name, spec=spec))


def await_seed(site):
    """Answers for the first pod's name, as a cluster's DNS does, and fails early if that pod can't start."""
    for condition in ("create", "jsonpath={.status.podIP}"):
        kubectl(SHOP, "wait", f"--for={condition}", "--timeout=90s", "pod/cassandra-0")
    pod = get(SHOP, "pod/cassandra-0")
    record = f"cassandra-0.{pod['spec']['subdomain']}.shop.svc.cluster.local,{pod['status']['podIP']}"
    flags = "--no-daemon", "--conf-file", "--no-resolv", "--no-hosts", "--bind-interfaces", "--local=/cluster.local/"
    site.sandbox.spawn("dnsmasq", *flags, f"--listen-address={IP}", f"--host-record={record}")

    def is_serving():
        seed = get(SHOP, "pod/cassandra-0")
        assert not container_status(seed).get("restartCount"), "Cassandra has exited"
        return is_ready(seed)

    eventually("the seed", is_serving)


def logged_host_ids():
    return {logged_host_id(kubectl(SHOP, "logs", f"cassandra-{ordinal}")) for ordinal in range(3)}
