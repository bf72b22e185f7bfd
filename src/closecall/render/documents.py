"""The report as JSON data, Markdown and HTML."""

import dataclasses
import html
import math
import re
from typing import Any

from closecall.model.finding import Finding
from closecall.model.pictures import Pictures
from closecall.render.terminal import plain

# Raised only when a field changes its meaning or goes; new fields keep it.
SCHEMA = 1


def as_data(finding: Finding) -> dict[str, Any]:
    fields = dataclasses.asdict(dataclasses.replace(finding, pictures=Pictures(), environments={}))
    del fields["tolerated"], fields["out_of_sight"], fields["pictures"], fields["environments"]
    head = {"schema": SCHEMA, "verdict": None, "passed": finding.passed, "culprit": None}
    data: dict[str, Any] = _strict(head | fields)
    return data


def _strict(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so those sizes become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return str(value) if isinstance(value, str) else value


def as_markdown(finding: Finding) -> str:
    text = plain(finding)
    # A fence longer than any run of backticks inside keeps the user's names from closing it.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"## closecall: {finding.verdict}\n\n{fence}text\n{text}\n{fence}\n"


def as_html_fragment(finding: Finding) -> str:
    return f"<pre>{html.escape(plain(finding))}</pre>"


def as_html(finding: Finding) -> str:
    return (
        f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        f"<title>closecall: {finding.verdict}</title>\n{as_html_fragment(finding)}\n</html>\n"
    )
