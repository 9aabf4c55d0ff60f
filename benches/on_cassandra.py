"""on_cassandra.py PROGRAM ARGUMENT...: starts a Cassandra cluster, and runs the comparison on it."""

import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from cassandra_cluster import Cassandra
from harness import Sandbox


def main(command: list[str]) -> None:
    # The sandbox prints the nodes' logs at its end, and they are no part of the table.
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr), Sandbox(Path(directory)) as sandbox:
        cluster = Cassandra(sandbox)
        load_core = str(max(os.sched_getaffinity(0)))
        for node in cluster.nodes:
            pin = ["taskset", "--all-tasks", "--pid", "--cpu-list", load_core, str(node.process.pid)]
            subprocess.run(pin, check=True, stdout=subprocess.DEVNULL)
        subprocess.run([*command, "--cassandra", directory], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
