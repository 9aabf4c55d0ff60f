"""The Gateway API's official suite. `on-cluster --conformance` builds it and runs this."""

import ipaddress
import json
import re
import subprocess
import threading

from cluster import get, kubectl
from gateway_objects import TOOLS
from harness import run
from release import NAMESPACE

FEATURES = "Gateway,ReferenceGrant,TLSRoute,TCPRoute"
ADDRESSES = "198.18.200.0/24"
APPLICABLE = 16
NEED_HTTP = [
    "GatewayInvalidRouteKind",
    "GatewayInvalidTLSConfiguration",
    "GatewayListenerUnsupportedProtocol",
    "GatewayModifyListeners",
    "GatewayObservedGenerationBump",
    "GatewaySecretInvalidReferenceGrant",
    "GatewaySecretMissingReferenceGrant",
    "GatewaySecretReferenceGrantAllInNamespace",
    "GatewaySecretReferenceGrantSpecific",
    "TCPRouteInvalidNonTCPListener",
    "TLSRouteInvalidNoMatchingListener",
]


def give_addresses(stopping: threading.Event) -> None:
    """Does what a cloud does for each LoadBalancer Service. The first node's kube-proxy then serves the address."""
    addresses = map(str, ipaddress.ip_network(ADDRESSES).hosts())
    while not stopping.wait(0.5):
        for service in get(NAMESPACE, "services")["items"]:
            if not service["status"]["loadBalancer"]:
                status = json.dumps({"status": {"loadBalancer": {"ingress": [{"ip": next(addresses)}]}}})
                target = f"service/{service['metadata']['name']}"
                kubectl(NAMESPACE, "patch", target, "--subresource=status", "--type=merge", "-p", status, check=False)


def test_every_test_that_needs_no_http_listener_passes(sandbox, pool, release):
    kubectl("apply", "--server-side", f"--filename={TOOLS}/crds")
    kubectl("wait", "--for=condition=Established", f"--filename={TOOLS}/crds")
    for node in pool:
        node.import_image(TOOLS / "echo.tar")
    release.install("gateway.enabled=true")
    entry = pool.running[0]
    run("ip", "route", "replace", ADDRESSES, "via", entry.ip)
    # A dial that comes before kube-proxy's rules must fail. Passed on, it would be tracked with no NAT, and hang.
    entry.ip_command("route", "replace", "unreachable", ADDRESSES)
    stopping = threading.Event()
    threading.Thread(target=give_addresses, args=[stopping], daemon=True).start()
    sandbox.callback(stopping.set)

    flags = ["-gateway-class=messina", f"-supported-features={FEATURES}", f"-skip-tests={','.join(NEED_HTTP)}"]
    command = [TOOLS / "conformance", "-test.v", "-test.timeout=10m", *flags]
    suite = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    results = re.findall(r"^    --- (PASS|FAIL): TestConformance/(\w+) ", suite.stdout, re.M)
    print(*results, sep="\n")
    log = TOOLS / "conformance.log"
    log.write_text(suite.stdout)
    assert suite.returncode == 0, f"see {log}"
    assert [outcome for outcome, _ in results] == ["PASS"] * APPLICABLE
