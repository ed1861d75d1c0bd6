"""The manual's code runs, and its links lead somewhere."""

import re
import shlex

import pytest

from tests.helpers import ROOT
from tests.language.small import from_the_hub
from tools import reference

PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
PAGES += sorted((ROOT / "docs").rglob("*.md"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name
)
def test_python_code(page, capsys):
    if page.name == "language-models.md":
        from_the_hub("distilbert/distilgpt2")
    exec("\n".join(blocks(page, "python")), {})
    assert capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "expected"),
    [("README.md", "Extrapolated"), ("docs/tutorial.md", "runs/expert/report.html")],
)
def test_commands(command, page, expected):
    lines = [line for block in blocks(ROOT / page, "sh") for line in block.splitlines()]
    # doctor has a test of its own.
    lines = [line for line in lines if line.startswith("imr-fast") and "doctor" not in line]
    printed = [command(*shlex.split(line)[1:]) for line in lines]
    assert "solved at depth" in printed[0] and expected in printed[1]


@pytest.mark.parametrize("path", reference.PAGES, ids=lambda path: path.name)
def test_the_reference_is_that_of_the_code(path):
    written = reference.PAGES[path]()
    assert written == path.read_text(encoding="utf-8"), "run `make docs`"
    assert "|  |\n" not in written, "a flag has no help"


def test_the_files_that_contributors_are_sent_to_exist():
    names = re.findall(r"`([\w/]+/\w+\.py)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert len(names) > 10
    for name in names:
        assert (ROOT / name).exists() or (ROOT / "imr_fast" / name).exists(), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
