"""Follows the manual's two walk-throughs for Kubernetes. Each page ends with a list of what is replaced here."""

import re

import pytest
import yaml
from balancer import IP, Balancer
from cassandra_cluster import DOMAIN, RIG
from cluster import apply, get, kubectl, resource
from harness import ROOT, Admin, Sandbox, run
from release import PROXY, Release
from scylla_operator import ScyllaCluster
from waiting import eventually
from walkthrough import HOST_ID, Walkthrough

IMAGE = "registry.example.com/messina:0.1.0"
SHOP = "--namespace=shop"


class Site:
    """What both pages expect of a cluster: a registry, a balancer and a DNS record."""

    def __init__(self, sandbox, pool):
        self.sandbox, self.pool, self.release = sandbox, pool, Release(pool)
        (sandbox.directory / "deploy").symlink_to(ROOT / "deploy")
        self.replace = {f"docker build -t {IMAGE} .": lambda: None, f"docker push {IMAGE}": self.push_image}

    def push_image(self):
        for node in self.pool:
            node.tag_image("localhost/messina:current", IMAGE)

    def start_balancer(self):
        Balancer(self.sandbox, self.pool, cuts=False)
        run("mount", "--bind", self.sandbox.file(f"127.0.0.1 localhost\n{IP} {DOMAIN}\n"), "/etc/hosts")
        self.sandbox.callback(run, "umount", "/etc/hosts")

    def await_routes(self, host_ids):
        """The pages allow a few seconds for this."""
        names = {DOMAIN, *(f"{host_id}.{DOMAIN}" for host_id in host_ids)}
        for pod in self.release.pods(PROXY):
            proxy = Admin(f"{pod['status']['podIP']}:9143")
            eventually("the names with no healthy backend", lambda proxy=proxy: names - healthy_names(proxy), set())


def healthy_names(proxy):
    routes = proxy.json("/routes")["routes"]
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
    page = Walkthrough("walkthrough-scylla-operator.md", site.sandbox.directory)
    service, ingress = map(yaml.safe_load, page.excerpts())
    host_ids = set()

    def operate():
        cluster = ScyllaCluster(site.sandbox, yaml.safe_load(page.file("scylla.yaml")), service, ingress)
        host_ids.update(cluster.host_ids)

    page.follow(
        replace={
            **site.replace,
            "kubectl apply -f scylla.yaml": operate,
            "kubectl -n shop wait --for=condition=Available --timeout=20m scyllacluster/shop": lambda: None,
            "python3 -m venv driver": lambda: None,
            "driver/bin/pip install scylla-driver==3.29.5": lambda: page.use_python("driver", "python"),
        },
        before={
            "get service messina": site.start_balancer,
            "messina routes": lambda: site.await_routes(host_ids),
        },
    )
    page.expect_every_node(host_ids)


def test_cassandra(site):
    page = Walkthrough("walkthrough-cassandra.md", site.sandbox.directory)
    provide_cassandra_image(site)
    provide_volumes(site)

    page.follow(
        replace={
            **site.replace,
            "python3 -m venv driver": lambda: None,
            "driver/bin/pip install cassandra-driver==3.30.1": lambda: page.use_python("driver", "cassandra-driver"),
        },
        before={
            "rollout status statefulset/cassandra": lambda: resolve_seed(site),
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


def resolve_seed(site):
    """Answers for the first pod's name, as a cluster's DNS does."""
    for condition in ("create", "jsonpath={.status.podIP}"):
        kubectl(SHOP, "wait", f"--for={condition}", "--timeout=90s", "pod/cassandra-0")
    pod = get(SHOP, "pod/cassandra-0")
    record = f"cassandra-0.{pod['spec']['subdomain']}.shop.svc.cluster.local,{pod['status']['podIP']}"
    flags = "--no-daemon", "--conf-file", "--no-resolv", "--no-hosts", "--bind-interfaces", "--local=/cluster.local/"
    site.sandbox.spawn("dnsmasq", *flags, f"--listen-address={IP}", f"--host-record={record}")


def logged_host_ids():
    """From the nodes' own logs, so that they owe nothing to the proxy."""
    logs = (kubectl(SHOP, "logs", f"cassandra-{ordinal}") for ordinal in range(3))
    return {re.search(rf"host ?id.*({HOST_ID.pattern})", log, re.I)[1] for log in logs}
