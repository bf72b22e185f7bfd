"""What the saved files hold, read without a browser."""

import dataclasses
import math
import re
import runpy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import closecall
from closecall.report.markdown import as_markdown
from closecall.report.page import report_page
from closecall.report.page.chart import BOTTOM, TOP, Scale, Series
from closecall.report.report import Report
from closecall.types.finding import Culprit, Finding, Table, TensorFinding, Verdict
from tests.report import kinds

PORT = """import torch

def port(x):
    doubled = 2 * x
    return torch.sin(doubled)  # {}
"""
SIZES = st.none() | st.floats(min_value=0) | st.just(math.nan)
MARKUP = st.lists(
    st.sampled_from(["`", "```", "~~~", "\n", "\r", "</details>", "<b>", "@a", "|", "\ud800", "."])
).map("".join)


def saved(report, path):
    report.save(path)
    return path.read_text()


def test_markdown_has_the_answer_the_source_and_the_environment(tmp_path):
    text = saved(kinds.different(), tmp_path / "report.md")
    assert str(kinds.different()) in text
    assert re.search(r"self\.act\(.*  # <-- here", text)
    assert re.search(r"^blocks\.0\.qkv\.weight +gradient +different", text, re.MULTILINE)
    assert re.search(rf"^torch +{re.escape(torch.__version__)}$", text, re.MULTILINE)
    assert "torch" in saved(kinds.sweep(), tmp_path / "sweep.md").partition("Environment")[2]


def test_source_and_environment_are_those_of_the_run(tmp_path, monkeypatch):
    source = tmp_path / "port.py"
    source.write_text(PORT.format("as it ran"))
    monkeypatch.setenv("MKL_CBWR", "AUTO")
    report = closecall.compare(
        lambda x: (2 * x).cos(), runpy.run_path(source)["port"], torch.randn(5)
    )
    source.write_text(PORT.format("edited later"))
    monkeypatch.delenv("MKL_CBWR")
    for name in ("report.md", "report.html"):
        text = saved(report, tmp_path / name)
        assert "as it ran" in text
        assert "MKL_CBWR" in text


def test_only_code_that_ran_here_is_quoted(tmp_path):
    (named := tmp_path / "named.py").write_text("private = 1\n")
    finding = Finding(verdict=Verdict.DIFFERENT, summary="", culprit=Culprit(source=f"{named}:1"))
    assert "private" not in saved(Report(finding), tmp_path / "report.html")
    # A recording may be of another version of a file that has run here too.
    ran = dataclasses.replace(finding, culprit=kinds.different().culprit)
    assert "self.act(" in saved(Report(ran), tmp_path / "report.md")
    recorded = dataclasses.replace(ran, environments={"reference": {"torch": "2.8"}})
    assert "self.act(" not in saved(Report(recorded), tmp_path / "report.md")


def finding_with(text, sizes=(1.0, 2.0, 3.0)):
    tensors = tuple(
        TensorFinding(
            name=text, kind="gradient", verdict=Verdict.DIFFERENT, difference=size, detail=text
        )
        for size in sizes
    )
    return Finding(
        verdict=Verdict.DIFFERENT,
        summary=text,
        culprit=Culprit(module=text, tensor=text, stage=text, source=text),
        notes=(text,),
        tensors=tensors,
        tables=(Table(title=text, columns=(text,), rows=((text,),)),),
        environments={text: {text: text}, "other": {}},
    )


@given(MARKUP)
def test_no_text_becomes_markup(text):
    def structure(finding):
        tokens = MarkdownIt().parse(as_markdown(finding).encode().decode())
        return [token.type if token.type == "fence" else token.content for token in tokens]

    assert structure(finding_with(text)) == structure(finding_with("plain"))
    page = report_page(finding_with(f"<u>{text}")).encode().decode()
    assert "<u>" not in page
    assert page.count("<details") == page.count("</details>")


@given(st.lists(SIZES, max_size=8))
def test_any_sizes_are_drawn_inside_the_plot(sizes):
    page = report_page(finding_with("a.weight", sizes))
    assert all(TOP <= float(y) <= BOTTOM for y in re.findall(r' cy="(.*?)"', page))


def test_zero_and_infinity_lie_apart_from_every_number():
    values = [0.0, 5e-324, 1.0, 1e308, math.inf]
    scale = Scale([Series("observed", "", values)])
    zero, tiny, one, huge, infinite = map(scale.y, values)
    assert zero - 10 > tiny > one > huge > infinite + 10
    assert scale.y(math.nan) == infinite
    lanes = {text: y for y, text, style in scale.ticks() if style == "lane"}
    assert lanes == {"0": zero, "NaN, ∞": infinite}


@pytest.mark.parametrize("values", [[1.0, None, 1.0], [1.0, None, None, 1e-9]])
def test_nothing_is_drawn_where_nothing_was_measured(values):
    series = [Series("observed", "", values)]
    (line,) = Scale(series).lines(range(len(values)), series)
    assert [x for x, _, _ in line.dots] == [0, len(values) - 1]
    assert not line.path


@pytest.mark.parametrize(("candidate", "hidden"), [(torch.sin, 25), (torch.cos, 10)])
def test_a_long_table_is_cut_shorter_under_a_pass(candidate, hidden):
    finding = closecall.compare(torch.sin, candidate, torch.ones(3))._finding
    table = Table(title="Steps", columns=("step",), rows=tuple((n,) for n in range(30)))
    assert str(Report(dataclasses.replace(finding, tables=(table,)))).endswith(f"and {hidden} more")
