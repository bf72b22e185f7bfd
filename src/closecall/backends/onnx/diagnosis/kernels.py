"""A kernel of ONNX Runtime that is wrong, or loses digits."""

import math

from closecall.backends.onnx.diagnosis.suspect import Suspect, blamed
from closecall.backends.onnx.file import Level
from closecall.backends.onnx.graph import Step
from closecall.backends.onnx.machines import Stepwise
from closecall.backends.onnx.walk import plain, walk
from closecall.shadow.audit import SOUND_KERNEL, KernelCheck
from closecall.types.finding import Finding
from closecall.types.wording import some


def blame(finding: Finding, suspect: Suspect) -> Finding | None:
    """A kernel is to blame if the fault shows node by node, and goes with that node in float64."""
    audits = faulty_kernels(suspect)
    if not audits or suspect.passes(stepwise=True, level=Level.NONE) is not False:
        return None
    ranked = sorted(audits, key=lambda step: (not audits[step].persists, -audits[step].error))
    alike = [step for step in ranked if step.op == ranked[0].op]
    for steps in dict.fromkeys(map(tuple, (ranked[:1], alike, ranked))):
        keys = frozenset(step.key for step in steps)
        if suspect.passes(stepwise=True, level=Level.NONE, in_float64=keys):
            break
    else:
        return None
    step, audit = steps[0], audits[steps[0]]
    kernel = f"ONNX Runtime's {step.op} kernel (node {step.name})"
    if audit.persists:
        fault = "is wrong even on inputs that leave nothing to round"
        advice = "try another version of onnxruntime, or spell this step with other ops"
    else:
        far = (
            f"is {audit.error:,.0f} roundings from exact" if audit.error < math.inf else "overflows"
        )
        fault = f"{far} on its own inputs, and right on ones that leave nothing to round"
        advice = "do this step in a wider dtype, or in a form that is stable, before exporting"
    widened = some(step.name for step in steps) if len(steps) > 1 else "that node"
    cause = f"{kernel} {fault}; with {widened} in float64 the sides agree"
    return blamed(finding, step, cause, advice)


def faulty_kernels(suspect: Suspect) -> dict[Step, KernelCheck]:
    runtime, audits = suspect.runtime, dict[Step, KernelCheck]()
    inputs = list(map(plain, suspect.feeds.values()))
    try:
        walk(Stepwise(runtime.kernels, checks=audits), runtime.model.body, inputs)
    except Exception:
        # The side has already noted that this graph cannot be run node by node.
        return {}
    return {step: audit for step, audit in audits.items() if audit.error > SOUND_KERNEL}
