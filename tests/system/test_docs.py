"""The links in the manual resolve, and so do those into it from the code, the chart and the alerts."""

import re
from urllib.parse import unquote

import pytest
from harness import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCE_DIRECTORIES = [".ci", "benches", "config", "deploy", "examples", "packaging", "src"]


def prose(page):
    """The page without its code blocks, in which `#` begins a comment and brackets make no link."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    found = set()
    for heading in re.findall(r"^#+ (.+)$", prose(page), re.M):
        shown = re.sub(r"\]\([^)]*\)", "]", heading)
        name = re.sub(r"[^\w -]", "", shown.strip().lower()).replace(" ", "-")
        anchor, repeats = name, 0
        while anchor in found:
            repeats += 1
            anchor = f"{name}-{repeats}"
        found.add(anchor)
    return found


def resolves(link, source, base):
    path, _, anchor = unquote(link).partition("#")
    target = base / path if path else source
    if not target.exists():
        return False
    return not anchor or target.suffix != ".md" or anchor in anchors(target)


def links(page):
    """The page's relative links, written inline or as references."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    found = re.findall(r"\]\(([^)\s]+)", text) + re.findall(r"^\[[^\]]+\]: +(\S+)", text, re.M)
    return [link for link in found if not re.match(r"[a-z]+:", link)]


def broken_links(page):
    return [link for link in links(page) if not resolves(link, page, page.parent)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_resolve(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    linked = {link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} - linked == set()


def test_the_pages_that_code_and_alerts_name_exist():
    files = [file for name in SOURCE_DIRECTORIES for file in (ROOT / name).rglob("*") if file.is_file()]
    named = [
        (file, link)
        for file in files
        for link in re.findall(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text(errors="replace"))
    ]
    assert any("#" in link for _, link in named), "the alerts link to their runbooks"
    assert [f"{file.relative_to(ROOT)}: {link}" for file, link in named if not resolves(link, file, ROOT)] == []


def test_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `--flag`, /metadata\n## Twice\n## [Twice](page.md)\n```sh\n# a comment\n[code](gone.md)\n```\n"
        "[a](#the---flag-metadata) [b](page.md#twice-1) [c](https://example.com/gone.md)\n"
        "[d](gone.md) [e](#a-comment) [f][g]\n\n[g]: page.md#twice-2\n"
    )
    assert broken_links(page) == ["gone.md", "#a-comment", "page.md#twice-2"]
