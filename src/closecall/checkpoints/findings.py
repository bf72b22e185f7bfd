"""One finding from those on a checkpoint's weights, settings and other files."""

from dataclasses import replace
from functools import reduce
from operator import or_

from closecall.types.coverage import Coverage
from closecall.types.finding import Finding, Verdict


def of_coverage(coverage: Coverage) -> Finding:
    """For a part in which nothing was seen to differ. A gap makes it `inconclusive`."""
    return Finding(verdict=Verdict.IDENTICAL, summary="", coverage=coverage)


def combined(findings: list[Finding]) -> Finding:
    """The first of the worst leads, and the others add what they found and what they covered."""
    lead = max(findings, key=lambda finding: (finding.verdict.severity, bool(finding.cause)))
    if lead.verdict is Verdict.IDENTICAL:
        lead = findings[0]
    causes = [finding.cause for finding in (lead, *findings) if finding.cause]
    return replace(
        lead,
        cause=" ".join(dict.fromkeys(causes)) or None,
        coverage=reduce(or_, (finding.coverage for finding in findings)),
        notes=tuple(dict.fromkeys(note for finding in findings for note in finding.notes)),
        tensors=tuple(tensor for finding in findings for tensor in finding.tensors),
    )
