"""Further experiments for a fault in a compiler or another runtime, where no shadow can follow."""

from closecall.model.finding import Finding
from closecall.studies.diagnosis.compiled import diagnose_compiled
from closecall.studies.diagnosis.onnx import diagnose_onnx
from closecall.studies.trial import Trial


def diagnose(finding: Finding, trial: Trial) -> Finding:
    if finding.verdict.safe:
        return finding
    return diagnose_onnx(finding, trial) or diagnose_compiled(finding, trial) or finding
