"""Whose fault an ONNX side's is: the exporter's, the runtime optimiser's, or a kernel's."""

import dataclasses

from closecall.backends.onnx import as_onnx_file
from closecall.backends.trial import Trial
from closecall.types.finding import Finding, Verdict
from closecall.types.roles import CANDIDATE, REFERENCE


def diagnose(finding: Finding, trial: Trial) -> Finding | None:
    files = {side: as_onnx_file(trial.given[side]) for side in (CANDIDATE, REFERENCE)}
    if not any(files.values()) or not finding.worst:
        return None
    if finding.culprit and finding.culprit.phase == "state":
        return None
    # These import onnx, which is there if a side has run on it.
    from closecall.backends.onnx.diagnosis import kernels, optimiser
    from closecall.backends.onnx.diagnosis.suspect import Suspect

    suspects = [Suspect(trial, side, file) for side, file in files.items() if file]
    in_the_graph = not finding.in_runtime and finding.worst.exact_difference is not None
    if not in_the_graph:
        for suspect in suspects:
            if found := optimiser.blame(finding, suspect) or kernels.blame(finding, suspect):
                return found
    if finding.in_runtime:
        return None
    nodes = next(filter(None, (suspect.nodes_at(finding.culprit) for suspect in suspects)), None)
    notes, advice = [f"in the graph this is {nodes}"] if nodes else [], finding.advice
    if in_the_graph and finding.verdict is Verdict.DIFFERENT:
        notes.append(
            "the graph in the file differs even in float64, so ONNX Runtime is not at fault"
            + ("" if all(files.values()) else ": the exporter is, or the model has changed since")
        )
        if not all(files.values()):
            advice = (
                "export again with optimize=False, to tell the exporter's clean-up from its "
                "translation; or spell this step with other ops",
            )
    return dataclasses.replace(finding, notes=(*notes, *finding.notes), advice=advice)
