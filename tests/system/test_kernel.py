"""Behaviour that only a namespace, another user or strace can show."""

import os
import re
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import BUILD_DIR, Admin, Backend, Messina, connect, free_address, hello, run, until
from network import tcp_sockets

NOBODY = ["setpriv", "--reuid=59142", "--regid=59142", "--clear-groups"]
STREAM = os.urandom(1 << 20) * 32


def expect_stream(client, server):
    with ThreadPoolExecutor() as pool:
        pool.submit(server.sendall, STREAM)
        assert client.makefile("rb").read(len(STREAM)) == STREAM


@pytest.fixture
def unprivileged(sandbox):
    """The arguments that run the proxy as another user."""
    return {"wrap": NOBODY, "binary": shutil.copy(BUILD_DIR / "messina", sandbox.directory)}


def test_splice_carries_a_stream_and_nothing_is_corked_or_delayed(sandbox):
    backend, trace = Backend(sandbox), sandbox.file()
    proxy = Messina(sandbox, routes=backend.routes)
    calls = "trace=splice,setsockopt,sendto"
    strace = sandbox.spawn("strace", "-f", "-s0", "-e", calls, "-o", trace, "-p", proxy.process.pid)
    until("strace", lambda: "attached" in strace.log.read_text())
    expect_stream(*backend.pair(proxy.listen))
    strace.send_signal(signal.SIGINT)
    strace.wait()

    spliced = sum(map(int, re.findall(r"splice.* = (\d+)$", trace.read_text(), re.M)))
    # Each byte is spliced twice: into the pipe and out of it.
    assert spliced > 2 * 0.9 * len(STREAM)
    assert "_MORE" not in trace.read_text()

    # The accepted socket has inherited its options from the listener.
    options = [
        (
            theirs.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY),
            theirs.getsockopt(socket.IPPROTO_TCP, socket.TCP_CORK),
        )
        for theirs in tcp_sockets(proxy)
        if not theirs.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    ]
    assert options == [(1, 0), (1, 0)]


def test_out_of_ephemeral_ports_traffic_goes_on_and_recovery_is_unaided(sandbox):
    backend = Backend(sandbox)
    proxy = Messina(sandbox, routes=backend.routes)
    established = backend.pair(proxy.listen)
    waiting = [sandbox.enter_context(connect(proxy.listen)) for _ in range(100)]

    setting = Path("/proc/sys/net/ipv4/ip_local_port_range")
    usual = setting.read_text()
    sandbox.callback(setting.write_text, usual)
    setting.write_text("61000 61003")
    for client in waiting:
        client.sendall(hello("a.test"))
    until("refusals", lambda: run("ss", "-Htn", "state", "established", "src", proxy.listen).stdout.count("\n"), 5)
    expect_stream(*established)

    setting.write_text(usual)
    assert proxy.metric("connections_ended_total outcome=out_of_resources") == 96
    assert proxy.metric("dial_failures_total") == 0 and proxy.log().count("out_of_resources") <= 10
    for _ in range(4):
        backend.listener.accept()[0].close()
    backend.pair(proxy.listen)


def test_a_user_over_its_pipe_quota_copies_and_then_splices_again(sandbox, unprivileged):
    backend = Backend(sandbox)
    proxy = Messina(sandbox, routes=backend.routes, **unprivileged)
    pipe_holder = """import fcntl, os, sys
os.setuid(59142)
for _ in range(5000):
    pipe = os.pipe()[0]
    if fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) < 65536:
        print("over quota", flush=True)
        sys.exit(sys.stdin.read())
"""
    pipe_holder = sandbox.spawn(sys.executable, "-c", pipe_holder)
    assert pipe_holder.stdout.readline() == "over quota\n"
    pair = backend.pair(proxy.listen)
    expect_stream(*pair)
    assert proxy.metric("pipe_shortages_total") > 0

    def shortages_in_a_stream():
        before = proxy.metric("pipe_shortages_total")
        expect_stream(*pair)
        return proxy.metric("pipe_shortages_total") - before

    pipe_holder.kill()
    until("pipes again", shortages_in_a_stream, 0)


def test_neither_side_of_a_handover_accepts_another_user(sandbox, unprivileged):
    for name, first, second in [("@one", {}, unprivileged), ("@two", unprivileged, {})]:
        old = Messina(sandbox, "--handover", name, **first)
        with pytest.raises(AssertionError, match="the peer runs as user"):
            Messina(sandbox, "--handover", name, listen=old.listen, admin=old.admin, **second)
        until("the refusal", lambda old=old: "the peer runs as user" in old.log())
        assert old.is_ready()


def test_an_upgrade_can_change_which_families_a_listener_takes(sandbox):
    backend, admin = Backend(sandbox), free_address()
    for listen in ["0.0.0.0:9142,[::]:9142", "[::]:9142", "0.0.0.0:9142,[::]:9142"]:
        Messina(sandbox, "--handover=@families", routes=backend.routes, listen=listen, admin=admin)
        backend.pair("127.0.0.1:9142")
        backend.pair("[::1]:9142")


def test_a_real_client_gets_through_beside_9000_silent_ones(sandbox):
    backend = Backend(sandbox)
    proxy = Messina(sandbox, "--hello-timeout=1h", "--max-waiting-hellos=4096", routes=backend.routes)
    for _ in range(9000):
        sandbox.enter_context(connect(proxy.listen))
    proxy.expect_metric("connections_ended_total outcome=shed_count", 9000 - 4096)
    backend.pair(proxy.listen)


def test_by_default_both_families_are_served_and_only_loopback_gets_more_than_health_and_metrics(sandbox):
    backend = Backend(sandbox, "[::1]")
    sandbox.spawn(BUILD_DIR / "messina", "run", "--route", f"a.test={backend.address}", "--admin", "0.0.0.0:9143")
    near, far = Admin("127.0.0.1:9143"), Admin("198.18.0.1:9143")
    until("readiness", near.is_ready)
    backend.pair("127.0.0.1:9142")
    backend.pair("[::1]:9142")
    assert "a.test" in run(BUILD_DIR / "messina", "connections").stdout

    paths = ["/healthz", "/readyz", "/metrics", "/routes", "/connections", "/drain", "/drain/plan"]
    assert [near.get(path)[0] for path in paths] == [200] * 7
    assert [far.get(path)[0] for path in paths] == [200] * 3 + [403] * 4
    assert "loopback callers only" in run(BUILD_DIR / "messina", "drain", "--admin", far.admin, check=False).stderr


def test_a_backends_name_is_refreshed_and_keeps_its_addresses_while_it_fails(sandbox):
    port = free_address().split(":")[1]
    first, second = (Backend(sandbox, ip, int(port)) for ip in ("198.18.0.21", "198.18.0.22"))
    hosts = sandbox.file()
    run("mount", "--bind", hosts, "/etc/hosts")
    sandbox.callback(run, "umount", "--lazy", "/etc/hosts")
    proxy = Messina(sandbox, "--route", f"a.test=node.internal:{port}")

    for backend in (first, second):
        hosts.write_text(f"{backend.address.split(':')[0]} node.internal\n")
        until("the address", lambda: proxy.json("/routes")["routes"][0]["backends"][0]["address"], backend.address)
        backend.pair(proxy.listen)
    failures = proxy.log().count("does not resolve")
    hosts.write_text("")
    until("the failure", lambda: proxy.log().count("does not resolve") > failures)
    second.pair(proxy.listen)
