"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_guide_runs():
    namespace = {}
    for block in blocks(ROOT / "docs" / "compare.md", "python"):
        exec(block, namespace)
    assert namespace["report"].verdict == "imprecise"


def test_the_readme_shows_what_its_code_prints(capsys):
    exec(blocks(ROOT / "README.md", "python")[0], {})
    printed, shown = capsys.readouterr().out, blocks(ROOT / "README.md", "text")[0]
    for line in shown.splitlines():
        if line.startswith(("DIFFERENT", "  Starts in", "  Cause", "  Checked")):
            assert line in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
