"""The report as JSON data."""

import dataclasses
import math
from typing import Any

from closecall.report.lines import advice, headline
from closecall.types.finding import Finding
from closecall.types.pictures import Pictures

# Raised only when a field changes its meaning or goes; new fields keep it.
SCHEMA = 1


def as_data(finding: Finding) -> dict[str, Any]:
    fields = dataclasses.asdict(dataclasses.replace(finding, pictures=Pictures(), environments={}))
    del fields["tolerated"], fields["in_runtime"], fields["pictures"], fields["environments"]
    del fields["coverage"]
    coverage = finding.coverage
    fields |= {
        "summary": headline(finding),
        "advice": advice(finding),
        "explanation": fields["explanation"] if finding.explained else None,
        "checked": coverage.checked,
        "skipped": coverage.skipped,
        "unchecked": [gap.what for gap in coverage.gaps],
    }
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
