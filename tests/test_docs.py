"""The manual's code runs and prints what is shown, and its links lead somewhere.

The blocks of a page run in order, in one namespace and one empty folder:

- `python` is run, and a `text` block right after it is what it prints. If its first line is
  `# NAME.py`, it is written to that file instead; if `# src/...` or `# tests/...`, it must be a
  quote from there.
- `console` holds commands after `$ `, each followed by what it prints.
- Any other kind, such as `sh`, is not run.

In output, `...` stands for any text. Spacing, measured sizes and source positions may vary.
"""

import doctest
import inspect
import os
import re
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import typer

import closecall
from closecall.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MXNET = ".venv-mxnet"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$(?:\s*^```text\n(.*?)^```$)?", re.DOTALL | re.MULTILINE)
VARYING = re.compile(r"\S+\.(py|md|yaml):\d+|(?<![\w.])(\d\.\de-?\d+|\d+\.\d+)(?!\w|\.\d)")


class Block(NamedTuple):
    language: str
    code: str
    output: str | None
    line: int


def blocks(page):
    text = page.read_text()
    return [
        Block(*found.groups(), text.count("\n", 0, found.start(2)))
        for found in FENCE.finditer(text)
    ]


def shows(shown, printed):
    want, got = (VARYING.sub("#", text) for text in (shown, printed))
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(want, got, flags)


def run_python(page, block, namespace, capsys):
    heading, _, rest = block.code.partition("\n")
    if heading.startswith(("# src/", "# tests/")):
        assert rest in (ROOT / heading[2:]).read_text()
    elif re.fullmatch(r"# \w+\.py", heading):
        Path(heading[2:]).write_text(block.code)
    else:
        exec(compile("\n" * block.line + block.code, page, "exec"), namespace)
        printed = capsys.readouterr().out
        assert block.output is None or shows(block.output, printed), printed


def run_console(block):
    for entry in re.split(r"^\$ ", block.code, flags=re.MULTILINE)[1:]:
        command, _, shown = entry.partition("\n")
        done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=600)
        everything = done.stdout + done.stderr
        if shown.strip():
            assert shows(shown, done.stdout) or shows(shown, everything), everything
        else:
            assert done.returncode == 0, everything


def pages_with_code():
    for page in PAGES:
        if any(block.language in ("python", "console") for block in blocks(page)):
            quick = page.name in ("README.md", "compare.md")
            yield pytest.param(page, id=page.name, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize("page", list(pages_with_code()))
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name in ("examples", MXNET):
        Path(name).symlink_to(ROOT / name)
    namespace = {"__name__": "__main__"}
    try:
        for block in blocks(page):
            if block.language == "python":
                if MXNET in block.code and not (ROOT / MXNET).exists():
                    pytest.skip("the rest of the page needs MXNet: run `make mxnet`")
                run_python(page, block, namespace, capsys)
            elif block.language == "console":
                run_console(block)
    finally:
        if "torch.compile" in page.read_text():
            torch.compiler.reset()


def test_output_may_vary_only_in_what_is_measured():
    shown = "DIFFERENT in h.3.ln at port.py:4\n  eps is 1e-05, by 4.2e-6\n  ...\n"
    printed = "DIFFERENT in h.3.ln at a/b.py:71 eps is 1e-05, by 0.013\n  Checked all\n"
    assert shows(shown, printed)
    for old, new in (("DIFFERENT", "ROUNDING"), ("h.3", "h.2"), ("1e-05", "1e-06")):
        assert not shows(shown, printed.replace(old, new))


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), (target, anchor)
    named = re.findall(r"\b(?:examples|benchmarks|tests)/[\w/]+\.py", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_every_page_is_in_the_index():
    index = ROOT / "docs" / "README.md"
    assert set(PAGES[1:]) - {target for target, _ in links(index)} == {index}


REFERENCE = (ROOT / "docs" / "reference.md").read_text()


@pytest.mark.parametrize("name", closecall.__all__)
def test_the_reference_has_every_public_name_and_argument(name):
    assert f"`{name}" in REFERENCE
    if call := re.search(rf"^\| `{name}(\(.*?\))`", REFERENCE, re.MULTILINE):
        options = re.search(r"## Options(.*?)##", REFERENCE, re.DOTALL)[1]
        listed = call[1] + options * ("..." in call[1])
        arguments = inspect.signature(getattr(closecall, name)).parameters.values()
        named = {argument.name for argument in arguments if argument.kind != argument.VAR_KEYWORD}
        assert named <= set(re.findall(r"[`(*, ](\w+)(?=[`=,)])", listed))


def test_the_reference_has_every_flag():
    for name, command in typer.main.get_command(app).commands.items():
        (row,) = re.findall(rf"^\| `closecall {name}\b.*", REFERENCE, re.MULTILINE)
        flags = {flag for option in command.params for flag in option.opts if flag[:2] == "--"}
        assert set(re.findall(r"--[\w-]+", row)) == flags


def test_the_reference_has_every_json_field():
    case = {"reference": torch.sin, "candidate": torch.cos, "args": torch.ones(3)}
    report = closecall.compare(**case).to_dict()
    sweep = closecall.sweep(lambda size: case, {"size": [1]}, isolate=False).to_dict()
    fields = [*report, *report["culprit"], *report["worst"], *sweep]
    assert [field for field in fields if f"`{field}`" not in REFERENCE] == []
