"""The metrics, alerts and dashboard, checked with promtool and a real Prometheus."""

import json
import re
from urllib.parse import urlencode

import pytest
import yaml
from cluster import service_account
from harness import BUILD_DIR, ROOT, Messina, Standin, free_address, get, run, until

ALERTS = ROOT / "deploy/prometheus/alerts.yaml"
DASHBOARD = ROOT / "deploy/grafana/messina.json"


@pytest.fixture
def proxy(sandbox, api):
    """A proxy that exports every family of metrics."""
    listen = free_address()
    shop = Standin(sandbox, "shop", listen)
    routes = [*shop.routes, {"host": "loop.test", "backends": [listen]}]
    kubeconfig = service_account(sandbox, "monitoring")
    flags = ["--kubernetes", "--route-metrics", "--max-tenant-bandwidth=1GB/s"]
    flags += ["--cluster", f"cql.other.test={shop.ips[0]}:{shop.port}"]
    flags += ["--cluster-ca", shop.directory / "ca.crt"]
    flags += ["--metadata-cert", shop.directory / "server.crt", "--metadata-key", shop.directory / "server.key"]
    proxy = Messina(sandbox, *flags, routes=routes, listen=listen, KUBECONFIG=kubeconfig)
    shop.probe(f"cql.{shop.domain}", listen)
    return proxy


def test_the_alerts_fire_when_they_should_and_each_has_a_case_and_a_runbook_entry():
    cases = ALERTS.with_suffix(".test.yaml")
    run("promtool", "test", "rules", cases)
    for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]:
        page, anchor = rule["annotations"]["runbook_url"].split("#")
        assert f"### {anchor}\n" in (ROOT / page).read_text().lower()
        assert f"alertname: {rule['alert']}\n" in cases.read_text()


def test_metrics_pass_promtool_and_are_the_ones_that_alerts_dashboard_and_manual_name(proxy):
    text = proxy.get("/metrics")[1]
    run("promtool", "check", "metrics", input=text)
    exported = set(re.findall(r"^messina_\w+", text, re.M))
    assert set(re.findall(r"(?<!:)messina_\w+", ALERTS.read_text() + DASHBOARD.read_text())) <= exported

    manual = (ROOT / "docs/metrics.md").read_text()
    families = set(re.findall(r"^# TYPE (messina_(?!route_|process_)\w+)", text, re.M))
    assert families == set(re.findall(r"^\| `(messina_\w+)`", manual, re.M))
    assert all(f"`{outcome}`" in manual for outcome in re.findall(r'outcome="(\w+)"', text))


def test_openssl_reports_the_alert_for_an_unknown_name(sandbox):
    proxy = Messina(sandbox, routes=[{"host": "a.test", "backends": [free_address()]}])
    for version in ["-tls1_2", "-tls1_3"]:
        command = ["openssl", "s_client", version, "-connect", proxy.listen, "-servername", "typo.test"]
        assert "unrecognized name" in run(*command, input="", check=False).stderr


def test_the_manual_lists_every_flag():
    flags = set(re.findall(r"^ +(--[a-z-]+)", run(BUILD_DIR / "messina", "run", "--help").stdout, re.M))
    assert flags == set(re.findall(r"^\| `(--[a-z-]+)", (ROOT / "docs/configuration.md").read_text(), re.M))


def test_a_real_prometheus_scrapes_the_proxy_and_answers_every_query_of_the_dashboard(sandbox, proxy):
    address = free_address()
    job = {"job_name": "messina", "scrape_interval": "500ms", "static_configs": [{"targets": [proxy.admin]}]}
    config = sandbox.file(
        {"global": {"evaluation_interval": "1s"}, "scrape_configs": [job], "rule_files": [str(ALERTS)]}
    )
    sandbox.spawn(
        "prometheus",
        f"--config.file={config}",
        f"--storage.tsdb.path={sandbox.directory}/tsdb",
        f"--web.listen-address={address}",
    )

    def has_data(expression):
        query = urlencode({"query": expression.replace("$tenant", ".*").replace("$__rate_interval", "1m")})
        status, body = get(f"http://{address}/api/v1/query?{query}")
        return status == 200 and bool(json.loads(body)["data"]["result"])

    for panel in json.loads(DASHBOARD.read_text())["panels"]:
        for target in panel["targets"]:
            until(target["expr"], lambda target=target: has_data(target["expr"]))

    # Prometheus must hold the digest exactly, or replicas that differ could seem to agree.
    assert has_data(f"messina_routes_digest == {proxy.json('/routes')['digest']}")
    assert has_data("process_resident_memory_bytes")
