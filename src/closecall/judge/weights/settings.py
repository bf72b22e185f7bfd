"""Numbers and strings that a state_dict holds among its tensors, such as a module's extra state."""

from collections.abc import Mapping
from dataclasses import replace

from closecall.types.finding import Culprit, Finding, TensorFinding, Verdict
from closecall.types.wording import count, some

# Longer values, such as a whole config as JSON, would bury the report.
_LETTERS_SHOWN = 40


def brief(text: str) -> str:
    return text if len(text) <= _LETTERS_SHOWN else f"{text[:_LETTERS_SHOWN]}..."


def with_settings(
    finding: Finding, reference: Mapping[str, str], candidate: Mapping[str, str]
) -> Finding:
    """Most formats cannot hold such values, so one that only one side has is just a note."""
    if alone := sorted(reference.keys() ^ candidate.keys()):
        note = f"Not tensors, and only on one side: {some(alone)}."
        finding = replace(finding, notes=(*finding.notes, note))
    changed = [
        TensorFinding(
            name=name,
            kind="state",
            verdict=Verdict.DIFFERENT,
            detail=f"changed from {brief(text)} to {brief(candidate[name])}",
        )
        for name, text in reference.items()
        if candidate.get(name, text) != text
    ]
    if not changed:
        return finding
    cause = some(f"{value.name}: {value.detail}" for value in changed) + "."
    finding = replace(
        finding,
        cause=" ".join(filter(None, (finding.cause, cause))),
        tensors=(*finding.tensors, *changed),
    )
    if finding.verdict is Verdict.DIFFERENT:
        return finding
    return replace(
        finding,
        verdict=Verdict.DIFFERENT,
        summary=f"The two sides differ in {count(len(changed), 'value')} among their tensors.",
        culprit=Culprit(phase="state", tensor=changed[0].name),
        worst=None,
        detection_limit=None,
    )
