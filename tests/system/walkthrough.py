"""Follows a walk-through of the manual from top to bottom, and compares what it shows with what is printed.

A code block is one of these:

- A file, if the sentence before it ends with its name, as in "Save this as `values.yaml`:".
- Commands, if it is marked `sh`. Each runs in a shell of its own.
- What the commands before it print, if it is marked `text`.
- An excerpt, which the test must take with `excerpts`.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from harness import BUILD_DIR, ROOT, run

Actions = Mapping[str, Callable[[], object]]

BLOCK = re.compile(r"(?:`(?P<file>[\w.-]+)`:\n\n)?^```(?P<language>\w*)\n(?P<text>.*?)^```", re.M | re.S)
HOST_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# These differ from one run to the next.
UNSTABLE = {
    r"\d+\.\d ms": "DURATION",
    r"\d{4}-\d\d-\d\dT[\d:]+Z": "TIME",
    r"198\.18\.10\d\.\d+": "POD_IP",
    r"198\.19\.\d+\.\d+": "CLUSTER_IP",
    r":3\d{4}/TCP": ":NODE_PORT/TCP",
    r" (\d+m)?\d+s$": " AGE",
}
# These would change the machine itself, or need the internet.
NEVER_RUN = re.compile(r"\b(systemctl|apt|apt-get|dpkg|docker|pip)\b")
# The tests run as root.
SUDO = 'sudo() { "$@"; }'


@dataclass
class Block:
    file: str | None
    language: str
    text: str


class Walkthrough:
    def __init__(self, page: str, directory: Path) -> None:
        self.directory = directory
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

    def printed_by(self, words: str) -> str:
        [printed] = (printed for command, printed in self._printed.items() if words in command)
        return printed

    def follow(self, *, replace: Actions, before: Actions) -> None:
        """`replace` acts in place of a whole command, and `before` ahead of any command that has those words."""
        unused, differences, printed = {*replace, *before}, [], ""
        for block in self._blocks:
            if block.file:
                (self.directory / block.file).write_text(block.text)
            elif block.language == "sh":
                printed = ""
                for command in re.split(r"(?<!\\)\n+", block.text.strip()):
                    for words in (words for words in before if words in command):
                        before[words]()
                        unused.discard(words)
                    if command in replace:
                        replace[command]()
                        unused.discard(command)
                    else:
                        printed += self._run(command)
            else:
                assert block.language == "text", f"no test uses this block:\n{block.text}"
                if missing := lines_not_printed(block.text, printed):
                    differences.append("\n".join(["The page shows:", *missing, "The commands printed:", printed]))
        assert not differences, "\n".join(differences)
        assert not unused, f"the page has no such commands: {unused}"

    def expect_every_node(self, host_ids: set[str]) -> None:
        """The page's host ids are those of another run, so this checks the real ones."""
        assert len(host_ids) == 3
        for words in ("messina probe", "query.py"):
            assert set(HOST_ID.findall(self.printed_by(words))) == host_ids, words

    def use_python(self, name: str, environment: str) -> None:
        """Puts one of the tools' environments where the page would make its own."""
        (self.directory / name).symlink_to(Path(os.environ["TOOLS"]) / environment)

    def _run(self, command: str) -> str:
        assert not NEVER_RUN.search(command), f"the test must replace: {command}"
        env = os.environ | {"PATH": f"{BUILD_DIR}:{os.environ['PATH']}"}
        script = f"exec 2>&1; {SUDO}\n{command}"
        printed = run("bash", "-eo", "pipefail", "-c", script, cwd=self.directory, env=env).stdout
        print(f"$ {command}\n{printed}", end="")
        self._printed[command] = printed
        return printed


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
