"""Measures closes and failed queries over time, for the plot in docs/drain.md. Its last line is JSON."""

import json
import signal
import tempfile
import time
from pathlib import Path

from harness import Lab, Load, Standin, free_address
from test_drain import Pair, terminate

SESSIONS = 8
WINDOW = 30
AFTERMATH = 5  # Seconds of recovery to record


def record(lab, cluster, stop):
    load = Load.python(lab, cluster, SESSIONS)
    signalled = time.time()
    stop()
    time.sleep(AFTERMATH)
    score = load.finish()
    return {kind: [at - signalled for at in times] for kind, times in score["times"].items()} | {"ok": score["ok"]}


def hard_stop(lab):
    """A reload: the new worker takes new connections, and the old one is stopped hard a window later."""
    address = free_address()
    cluster = Standin(lab, "shop", address)
    config = f"""frontend cql
         bind {address}
         tcp-request inspect-delay 5s
         tcp-request content accept if {{ req.ssl_hello_type 1 }}
         use_backend %[req.ssl_sni,lower]
        global
         hard-stop-after {WINDOW}s"""
    for route in cluster.routes:
        config += f"\nbackend {route['host']}" + "".join(
            f"\n server s{n} {it}" for n, it in enumerate(route["backends"])
        )
    old = lab.haproxy(address, config)

    def reload():
        lab.haproxy(address, config)
        old.send_signal(signal.SIGUSR1)
        old.wait()

    return record(lab, cluster, reload)


def drain(lab):
    pair = Pair(lab, WINDOW)
    return record(lab, pair.cluster, lambda: terminate(pair.first))


with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
    runs = {"HAProxy, hard stop": hard_stop(lab), "messina, drain": drain(lab)}
print(json.dumps(runs))
