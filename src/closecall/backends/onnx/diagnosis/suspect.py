"""An ONNX side under suspicion, and the ways in which it can be run again."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from closecall.backends.jax.arguments import with_tensors
from closecall.backends.onnx.file import OnnxFile
from closecall.backends.onnx.graph import Step
from closecall.backends.onnx.runtime import OnnxRuntime
from closecall.backends.trial import Trial
from closecall.types.errors import Error
from closecall.types.finding import Culprit, Finding, Verdict
from closecall.types.roles import CANDIDATE, ROLES
from closecall.types.wording import some


@dataclass
class Suspect:
    trial: Trial
    side: int
    file: OnnxFile

    @property
    def role(self) -> str:
        return ROLES[self.side]

    @cached_property
    def runtime(self) -> OnnxRuntime:
        return OnnxRuntime(self.file)

    @cached_property
    def feeds(self) -> dict[str, Tensor]:
        job = with_tensors(self.trial.job)
        return {name: t.detach() for name, t in self.runtime.bind(job.args, job.kwargs).items()}

    def is_cured(self, **changes: Any) -> bool | None:
        """Whether the comparison passes with the file run in this way. None if it cannot be."""
        changed = self.trial.with_side(self.side, dataclasses.replace(self.file, **changes))
        try:
            return changed.judge().verdict.safe
        except Error:
            return None

    def nodes_at(self, culprit: Culprit | None) -> str | None:
        names = [s.name for s in self.runtime.model.body.all_steps() if culprit_of(s) == culprit]
        return (
            ("node " if len(names) == 1 else "one of the nodes ") + some(names) if names else None
        )

    def blamed(
        self, finding: Finding, step: Step | None, cause: str, advice: str, *, lossy: bool | None
    ) -> Finding:
        """`lossy` corrects the kind of fault, where the experiments could tell it better."""
        finding = dataclasses.replace(
            finding,
            culprit=culprit_of(step) if step else finding.culprit,
            cause=cause,
            advice=(advice,),
        )
        if lossy is None:
            return finding
        if not lossy:
            return _ruled(finding, Verdict.DIFFERENT, "The two sides compute different functions.")
        if self.side == CANDIDATE:
            summary = "Same maths, but the candidate loses far more digits."
            return _ruled(finding, Verdict.IMPRECISE, summary)
        # One probe is too little to clear a difference that the judge did not take for rounding.
        summary = "The candidate agrees with the reference's graph, which seems to lose digits."
        return _ruled(finding, Verdict.INCONCLUSIVE, summary)


def culprit_of(step: Step) -> Culprit:
    at = step.place
    return Culprit(
        phase=at.phase, module=at.module, op=step.label, function=at.function, source=at.source
    )


def _ruled(finding: Finding, verdict: Verdict, summary: str) -> Finding:
    if verdict is finding.verdict:
        return finding
    tensors = {
        tensor: tensor if tensor.verdict.safe else dataclasses.replace(tensor, verdict=verdict)
        for tensor in finding.tensors
    }
    worst = finding.worst and tensors.get(finding.worst)
    return dataclasses.replace(
        finding,
        verdict=verdict,
        summary=summary,
        tensors=tuple(tensors.values()),
        worst=worst,
        bits_lost=None,
    )
