"""Follows a walk-through of the manual from top to bottom, and compares what it shows with what is printed.

A code block is one of these:

- A file, if the sentence before it ends with its name, as in "Save this as `values.yaml`:".
- Commands, if it is marked `sh`. Each runs in a shell of its own. They are for the workstation, unless the first line
  names other machines, as in "# On db1, then db2".
- What the commands before it print, if it is marked `text`.
- An excerpt, which the test must take with `excerpts`.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from harness import BUILD_DIR, ROOT, Sandbox, run

Actions = Mapping[str, Callable[[], object]]
Shell = Callable[[str], str]

WORKSTATION = "workstation"
BLOCK = re.compile(r"(?:`(?P<file>[\w.-]+)`:\n\n)?^```(?P<language>\w*)\n(?P<text>.*?)^```", re.M | re.S)
MACHINES = re.compile(r"# On (.+)")
HOST_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# These differ from one run to the next.
UNSTABLE = {
    r"\d+\.\d ms": "DURATION",
    r"\d{4}-\d\d-\d\dT[\d:]+Z": "TIME",
    r"198\.18\.10\d\.\d+": "POD_IP",
    r"198\.19\.\d+\.\d+": "CLUSTER_IP",
    r" at 198\.18\.1\.\d,": " at ANY_NODE,",
    r":3\d{4}/TCP": ":NODE_PORT/TCP",
    r":\d{5} to ": ":CLIENT_PORT to ",
    r" (\d+[ms])+$": " AGE",
}
# On the workstation these would change the machine itself, need the internet, or compile for minutes.
NEVER_RUN = re.compile(r"\b(sudo|systemctl|apt|apt-get|dpkg|docker|pip|curl|cargo|packaging/release)\b")


@dataclass
class Block:
    file: str | None
    language: str
    text: str

    def commands(self) -> list[str]:
        return [line for line in re.split(r"(?<!\\)\n+", self.text.strip()) if not MACHINES.match(line)]

    def machines(self) -> list[str]:
        comment = MACHINES.match(self.text)
        return comment[1].split(", then ") if comment else [WORKSTATION]


class Workstation:
    """The reader's directory, beside a source tree whose `target` is empty. A program in `bin` hides the real one."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self.directory, self.source, self.bin = (sandbox.directory / name for name in ("shop", "messina", "bin"))
        for directory in (self.directory, self.source, self.bin):
            directory.mkdir()
        for entry in ROOT.iterdir():
            if entry.name not in ("target", ".git"):
                (self.source / entry.name).symlink_to(entry)

    def run(self, command: str) -> str:
        assert not NEVER_RUN.search(command), f"the test must replace: {command}"
        env = os.environ | {"PATH": f"{self.bin}:{BUILD_DIR}:{os.environ['PATH']}"}
        return run(*bash(command), cwd=self.directory, env=env).stdout

    def add_dns_record(self, name: str, ip: str) -> None:
        run("mount", "--bind", self._sandbox.file(f"127.0.0.1 localhost\n{ip} {name}\n"), "/etc/hosts")
        self._sandbox.callback(run, "umount", "/etc/hosts")

    def use_python(self, environment: str) -> None:
        """Puts one of the tools' environments where the pages make their own."""
        (self.directory / "driver").symlink_to(Path(os.environ["TOOLS"]) / environment)


class Walkthrough:
    def __init__(self, page: str, workstation: Workstation, **machines: Shell) -> None:
        """Each of `machines` runs a command, and returns what it printed."""
        self._directory = workstation.directory
        self._shells = {WORKSTATION: workstation.run, **machines}
        text = (ROOT / "docs" / page).read_text()
        self._blocks = [Block(**match.groupdict()) for match in BLOCK.finditer(text)]
        self._printed: dict[str, str] = {}

    def file(self, name: str) -> str:
        [text] = (block.text for block in self._blocks if block.file == name)
        return text

    def excerpts(self) -> list[str]:
        """Takes the blocks that are no file, command or output, for the test to use."""
        taken = [block for block in self._blocks if not block.file and block.language not in ("sh", "text")]
        self._blocks = [block for block in self._blocks if block not in taken]
        return [block.text for block in taken]

    def follow(self, *, skip: Sequence[str], replace: Actions, before: Actions) -> None:
        """Each key is some words of one command. An action runs in place of that command, or ahead of it."""
        replacements = {self._command_with(words): action for words, action in replace.items()}
        replacements |= {self._command_with(words): lambda: None for words in skip}
        preparations = {self._command_with(words): action for words, action in before.items()}
        differences, printed = [], ""
        for block in self._blocks:
            if block.file:
                (self._directory / block.file).write_text(block.text)
            elif block.language == "sh":
                printed = self._run(block, replacements, preparations)
            else:
                assert block.language == "text", f"no test uses this block:\n{block.text}"
                if missing := lines_not_printed(block.text, printed):
                    differences.append("\n".join(["The page shows:", *missing, "The commands printed:", printed]))
        assert not differences, "\n".join(differences)

    def expect_every_node(self, host_ids: set[str]) -> None:
        """The page's host ids are those of another run, so this checks the real ones."""
        assert len(host_ids) == 3
        for words in ("messina routes", "messina probe", "python query.py"):
            assert set(HOST_ID.findall(self._printed[self._command_with(words)])) == host_ids, words

    def _command_with(self, words: str) -> str:
        commands = (command for block in self._blocks if block.language == "sh" for command in block.commands())
        found = [command for command in commands if words in command]
        assert len(found) == 1, f"the page must have one command with {words!r}, and has {found}"
        return found[0]

    def _run(self, block: Block, replacements: Actions, preparations: Actions) -> str:
        printed = ""
        for machine, command in product(block.machines(), block.commands()):
            print(f"{machine}$ {command}", flush=True)
            if command in preparations:
                preparations[command]()
            if command in replacements:
                replacements[command]()
                continue
            self._printed[command] = self._shells[machine](command)
            print(self._printed[command], end="", flush=True)
            printed += self._printed[command]
        return printed


def bash(command: str) -> list[str]:
    """Errors are printed among the output, as in a terminal."""
    return ["bash", "-eo", "pipefail", "-c", f"exec 2>&1\n{command}"]


def lines_not_printed(shown: str, printed: str) -> list[str]:
    """Each line that is shown needs a printed line of its own, which has its words in the same order.

    So a table may gain columns, and its rows may come in another order.
    """
    # A line could pass for a shorter one, so the longest choose first.
    wanted = sorted(filter(str.strip, shown.splitlines()), key=lambda line: -len(line.split()))
    unmatched = [stable_words(line) for line in printed.splitlines()]
    missing = []
    for line in wanted:
        if match := next((words for words in unmatched if is_within(stable_words(line), words)), None):
            unmatched.remove(match)
        else:
            missing.append(line)
    return missing


def stable_words(line: str) -> list[str]:
    """Host ids are numbered within the line, so that two that must be the same still are."""
    for number, host_id in enumerate(dict.fromkeys(HOST_ID.findall(line))):
        line = line.replace(host_id, f"HOST_ID_{number}")
    for pattern, name in UNSTABLE.items():
        line = re.sub(pattern, name, line)
    return line.split()


def is_within(words: list[str], line: list[str]) -> bool:
    rest = iter(line)
    return all(word in rest for word in words)
