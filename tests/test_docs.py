"""The manual's code runs, and its links lead somewhere."""

import re
import shlex

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name
)
def test_python_code(page, capsys):
    exec("\n".join(blocks(page, "python")), {})
    assert capsys.readouterr().out


@pytest.mark.slow
def test_the_readmes_commands(command):
    lines = [line for block in blocks(PAGES[0], "sh") for line in block.splitlines()]
    # doctor has a test of its own.
    lines = [line for line in lines if line.startswith("imr-fast") and "doctor" not in line]
    printed = [command(*shlex.split(line)[1:]) for line in lines]
    assert "solved at depth" in printed[0] and "Extrapolated" in printed[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
