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
from closecall.backends.runtime_side import RuntimeSide
from closecall.backends.trial import Trial
from closecall.types.errors import Error
from closecall.types.finding import Culprit, Finding
from closecall.types.roles import ROLES
from closecall.types.trace import Side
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

    def passes(self, **changes: Any) -> bool | None:
        """Whether the comparison passes with the file run in this way. None if it cannot be."""
        changed = self.trial.with_side(self.side, dataclasses.replace(self.file, **changes))
        try:
            return changed.judge().verdict.safe
        except Error:
            return None

    def opened(self, **changes: Any) -> Side:
        runtime = OnnxRuntime(dataclasses.replace(self.file, **changes))
        return RuntimeSide(self.role, runtime, self.trial.job)

    def nodes_at(self, culprit: Culprit | None) -> str | None:
        names = [s.name for s in self.runtime.model.body.all_steps() if culprit_of(s) == culprit]
        return (
            ("node " if len(names) == 1 else "one of the nodes ") + some(names) if names else None
        )


def blamed(finding: Finding, step: Step | None, cause: str, advice: str) -> Finding:
    culprit = culprit_of(step) if step else finding.culprit
    return dataclasses.replace(finding, culprit=culprit, cause=cause, advice=(advice,))


def culprit_of(step: Step) -> Culprit:
    at = step.place
    return Culprit(
        phase=at.phase, module=at.module, op=step.label, function=at.function, source=at.source
    )
