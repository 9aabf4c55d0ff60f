"""Draws the charts of docs/. benches/charts runs it.

charts.py drain OUT.svg          measures HAProxy's hard stop and messina's drain, and plots both
charts.py table PAGE.md OUT.svg  plots the table that benches/run printed, from the page that holds it
"""

import json
import math
import subprocess
import sys
from pathlib import Path
from typing import TypedDict

import matplotlib.pyplot as plt

PEERS = ["haproxy", "haproxy, splice", "nginx", "traefik", "bare relay"]
BLUE, RED, GREY = "#1f6fb2", "#c8372d", "#9aa0a6"


class Run(TypedDict):
    """Times are seconds from the signal."""

    closed: list[float]
    failed: list[float]
    ok: int


def drain(out: str) -> None:
    measure = Path(__file__).parents[1] / "tests/system/drain_timeline.py"
    runs: dict[str, Run] = json.loads(subprocess.check_output([sys.executable, measure]).splitlines()[-1])
    end = math.ceil(max(time for run in runs.values() for time in run["closed"])) + 3
    figure, rows = plt.subplots(len(runs), figsize=(8, 4.6), sharex=True, layout="constrained")
    for axes, (name, run) in zip(rows, runs.items(), strict=True):
        title = f"{name}: {len(run['closed'])} connections closed, {len(run['failed'])} queries failed"
        print(f"{title}, {run['ok']} succeeded")
        bins = [half / 2 for half in range(2 * end + 1)]
        axes.hist([run["closed"], run["failed"]], bins, color=[BLUE, RED], label=["closes", "failed queries"], rwidth=1)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_yscale("symlog", linthresh=10)
        axes.set_ylim(0, 1000)
        axes.set_yticks([0, 5, 10, 100, 1000], ["0", "5", "10", "100", "1,000"])
        axes.set_ylabel("in each half second")
        axes.spines[["top", "right"]].set_visible(False)
    rows[0].legend(frameon=False)
    rows[-1].set_xlabel("seconds from the signal")
    figure.savefig(out, metadata={"Date": None})


def table(page: str, out: str) -> None:
    lines = Path(page).read_text().split("| Workload | messina |")[1].split("\n\n")[0].splitlines()[2:]
    figure, grid = plt.subplots(math.ceil(len(lines) / 2), 2, figsize=(9, 12), layout="constrained")
    for spare in grid.flat[len(lines) :]:
        spare.remove()
    for axes, line in zip(grid.flat, lines, strict=False):
        title, *cells = (cell.strip() for cell in line.strip("|").split("|"))
        figures = [float(cell) for cell in cells[: 1 + len(PEERS)]]
        axes.bar_label(axes.barh(["messina", *PEERS], figures, color=[BLUE] + [GREY] * len(PEERS)), padding=2)
        axes.set_title(title, loc="left", fontsize=9)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Lower is better", fontsize=10)
    figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "messina", "font.size": 9})
    match sys.argv[1:]:
        case ["drain", out]:
            drain(out)
        case ["table", page, out]:
            table(page, out)
        case _:
            sys.exit(__doc__)
