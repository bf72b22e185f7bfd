"""Further experiments for a fault in a compiler or another runtime, where no shadow can follow."""

from closecall.model.finding import Finding
from closecall.studies.trial import Trial


def diagnose(finding: Finding, trial: Trial) -> Finding:
    if finding.verdict.safe:
        return finding
    return finding
