"""The installed Debian package, with no system manager. guest/ has the tests that need one."""

import json
import re
import shutil
from pathlib import Path

import pytest
from harness import Admin, Load, Standin, run, until, until_traffic

pytestmark = pytest.mark.usefixtures("installed")

CONFIG = Path("/etc/messina/messina.yaml")
UNIT = Path("/usr/lib/systemd/system/messina.service")
ENABLED = Path("/etc/systemd/system/multi-user.target.wants/messina.service")


def setting(name):
    return re.search(f"^{name}=(.*)$", UNIT.read_text(), re.M)[1]


def test_a_driver_queries_through_the_units_command_with_the_installed_config(sandbox):
    user, group, directory = setting("User"), setting("Group"), Path("/run", setting("RuntimeDirectory"))
    directory.mkdir()
    shutil.chown(directory, user, group)
    sandbox.spawn(*setting("ExecStart").split(), user=user, group=group, extra_groups=[], env={}, cwd="/")
    proxy = Admin("127.0.0.1:9143")
    until("the proxy", lambda: proxy.get("/healthz")[0], 200)

    cluster = Standin(sandbox, "shop", "127.0.0.1:9142", port=19142)
    with CONFIG.open("a") as config:
        config.write(f"routes: {json.dumps(cluster.routes)}\n")
    until("the routes", lambda: "cql.shop.example.com" in run("/usr/bin/messina", "routes").stdout)

    load = Load.python(sandbox, cluster)
    until_traffic(proxy)
    load.expect_undisturbed()


def test_each_command_has_a_man_page_and_is_completed():
    commands = set(re.findall(r"^  ([a-z]+)  ", run("/usr/bin/messina", "--help").stdout, re.M)) - {"help"}
    assert "run" in commands
    for command in commands:
        assert Path(f"/usr/share/man/man1/messina-{command}.1.gz").exists()
    assert "--handover" in run("man", "messina-run").stdout

    complete = """source /usr/share/bash-completion/completions/messina
        COMP_WORDS=(messina ""); COMP_CWORD=1; _messina messina "" messina; echo "${COMPREPLY[@]}" """
    assert commands <= set(run("bash", "-c", complete).stdout.split())


def test_systemd_finds_the_unit_valid_and_confined():
    verdict = run("systemd-analyze", "verify", UNIT)
    assert "messina" not in verdict.stdout + verdict.stderr
    # The threshold is in tenths of a point, on a scale where 10 is unconfined.
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", UNIT)


def test_removal_keeps_the_config_and_a_purge_keeps_only_added_files(deb):
    assert ENABLED.is_symlink()
    edited = CONFIG.read_text() + "drainDelay: 1s\n"
    CONFIG.write_text(edited)
    key = CONFIG.with_name("server.key")
    key.touch()

    run("dpkg", "--remove", "messina")
    assert not Path("/usr/bin/messina").exists() and not UNIT.exists()
    run("dpkg", "--install", deb)
    assert CONFIG.read_text() == edited and ENABLED.exists()

    run("dpkg", "--purge", "messina")
    assert list(CONFIG.parent.iterdir()) == [key]
    assert not ENABLED.is_symlink()


def test_a_disabled_service_stays_disabled(deb):
    run("systemctl", "--root=/", "disable", "messina")
    run("dpkg", "--install", deb)
    assert not ENABLED.is_symlink()
