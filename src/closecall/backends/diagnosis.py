"""Further experiments for a fault in a compiler or another runtime, where no shadow can follow."""

from closecall.backends.compile.diagnosis import diagnose_compiled
from closecall.backends.onnx.diagnosis import diagnose_onnx
from closecall.backends.trial import Trial
from closecall.types.finding import Finding


def diagnose(finding: Finding, trial: Trial) -> Finding:
    if finding.verdict.safe:
        return finding
    return diagnose_onnx(finding, trial) or diagnose_compiled(finding, trial) or finding
