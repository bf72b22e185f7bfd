"""The HTML report: one file that loads nothing, and that needs no script to be read."""

import base64
import functools
import hashlib
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from closecall.report import lines, sweep
from closecall.report.lines import headline
from closecall.report.page.along import across_the_tensors, along_the_model
from closecall.report.page.drift import drift_charts
from closecall.report.page.heat import heat
from closecall.report.page.quantised import quantised_layers
from closecall.report.page.tokens import shaded
from closecall.report.page.tree import module_tree
from closecall.report.tables import environment_table, tensor_table
from closecall.types.finding import Finding, Table, Verdict
from closecall.types.pictures import Environments
from closecall.types.wording import printable


def report_page(finding: Finding) -> str:
    pictures = finding.pictures
    along, layers = along_the_model(finding), quantised_layers(finding)
    main = list(filter(None, [along, layers] if along or layers else [across_the_tensors(finding)]))
    drift = drift_charts(finding)
    return _page(
        "report.html",
        finding.environments,
        verdict=finding.verdict,
        summary=headline(finding),
        facts=lines.labelled_lines(finding),
        finding=finding,
        # A fault shows in its step; the drift before it is harmless.
        charts=main + drift if pictures.curve and not finding.passed else drift + main,
        heat=pictures.error_map and heat(pictures.error_map),
        text=shaded(pictures.passages),
        tree=module_tree(finding),
        tensors=tensor_table(finding.tensors),
    )


def sweep_page(
    sheet: sweep.Sheet, grid: sweep.Picture | None, cells: Table, environments: Environments
) -> str:
    return _page(
        "sweep.html",
        environments,
        verdict=sheet.verdict,
        summary=sheet.summary,
        facts=lines.labelled_once(sheet.lines),
        grid=grid,
        cells=cells,
    )


def framed(page: str, text: str) -> str:
    """For a notebook. The frame keeps styles and scripts in; some viewers show only the text."""
    return _templates().get_template("frame.html").render(page=page, text=text.split("\n"))


def _page(template: str, environments: Environments, **content: Any) -> str:
    table = environment_table(environments)
    return _templates().get_template(template).render(environment=table, **content)


def _as_text(value: object) -> object:
    """Escaping leaves control characters alone, and those can reorder or hide what is shown."""
    return printable(value) if type(value) is str else value


def _asset(name: str) -> tuple[Markup, str]:
    """Its text, and the hash by which the page's security policy allows it and nothing else."""
    text = (resources.files(__name__) / "templates" / name).read_text(encoding="utf-8")
    return Markup(text), base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["cell"] = lines.cell
    templates.tests["verdict"] = lambda value: isinstance(value, Verdict)
    marks = {label: mark for label, (mark, _) in sweep.MARKS.items()}
    templates.globals |= {"style": _asset("page.css"), "script": _asset("page.js"), "marks": marks}
    return templates
