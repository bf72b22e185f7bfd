"""Running the checks in order, and one finding from theirs."""

import dataclasses
from functools import reduce
from operator import or_
from typing import NamedTuple

from closecall.host.progress import Progress
from closecall.language_models.checks import Checks, is_fault
from closecall.types.coverage import Coverage
from closecall.types.errors import SideError
from closecall.types.finding import Culprit, Finding, Table, Verdict


class Check(NamedTuple):
    name: str
    # What the first line says if it finds the sides different.
    failure: str
    # Later checks would only find this fault again.
    is_final: bool = True
    # It sets a side against itself, so its rounding is no difference between the sides.
    is_internal: bool = False

    @property
    def method(self) -> str:
        """Of `Checks`."""
        return self.name.replace(" ", "_")


ORDER = (
    Check("settings", "The settings differ.", is_final=False),
    Check("tokenizer", "The tokenizers differ.", is_final=False),
    Check("chat template", "The same conversation becomes other tokens.", is_final=False),
    Check("pooling", "Token vectors become a sentence's in another way.", is_final=False),
    Check("weights", "The weights differ."),
    Check("logits", "The same tokens give other results."),
    Check("cache", "Decoding with the cache differs from the full pass.", is_internal=True),
    Check("batch", "A prompt gives other results in a batch than alone.", is_internal=True),
)


def run_checks(checks: Checks, progress: Progress) -> Finding:
    # Bad prompts are refused before anything slow starts.
    _ = checks.given_prompts
    found: dict[Check, Finding | None] = {}
    order = [c for c in ORDER if getattr(type(checks), c.method) is not getattr(Checks, c.method)]
    measures = None
    try:
        for check in order:
            faults = [done for done, finding in found.items() if finding and is_fault(finding)]
            if any(done.is_final or check.is_internal for done in faults):
                break
            progress.say(f"checking the {check.name}")
            found[check] = getattr(checks, check.method)()
        progress.say("measuring")
        measures = checks.measures()
    except SideError:
        # A fault that has been found may well keep a side from running.
        if not any(finding and is_fault(finding) for finding in found.values()):
            raise
    findings = {check: finding for check, finding in found.items() if finding}
    finding = _lead(findings)
    # What each check covered stands in the table.
    details = finding.coverage.checked[1:] if finding.passed else ()
    if measures:
        # Beside a fault elsewhere, figures on logits that agree would only mislead.
        agree = any(check.name == "logits" and own.passed for check, own in findings.items())
        finding = measures.added_to(finding, as_text=not (agree and is_fault(finding)))
    rows = tuple(_row(check, found) for check in order if found.get(check, True))
    table = Table(title="Checks, in order", columns=("check", "verdict", "covered"), rows=rows)
    finding = dataclasses.replace(finding, tables=(table, *finding.tables), coverage=Coverage())
    coverage = reduce(or_, (own.coverage for own in findings.values()), checks.coverage)
    skipped = () if is_fault(finding) else coverage.skipped
    return finding.covering(dataclasses.replace(coverage, checked=details, skipped=skipped))


def _lead(findings: dict[Check, Finding]) -> Finding:
    """The first of the worst. Among passes, the one that says most: that on the logits."""
    check, finding = max(findings.items(), key=lambda item: _severity(item[1]))
    if finding.passed:
        between = [own for check, own in findings.items() if not check.is_internal]
        return max(reversed(between), key=_severity)
    if not is_fault(finding):
        return finding
    return dataclasses.replace(
        finding,
        summary=check.failure if finding.verdict is Verdict.DIFFERENT else finding.summary,
        culprit=dataclasses.replace(finding.culprit or Culprit(), stage=check.name),
    )


def _severity(finding: Finding) -> int:
    return finding.verdict.severity


def _row(check: Check, found: dict[Check, Finding | None]) -> tuple[str, str, str | None]:
    if (finding := found.get(check)) is None:
        return check.name, "not run", None
    covered = None if is_fault(finding) else next(iter(finding.coverage.checked), None)
    return check.name, finding.verdict, covered
