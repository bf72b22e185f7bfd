"""Checking compiled code while recording.

A shadow can follow only the source program. So at each call the compiled code is really run too,
on the same inputs, and judged against its source as `compare` would judge it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from closecall.backends.compile import private as dynamo
from closecall.backends.trial import Trial
from closecall.comparison.arguments import make_job, make_options
from closecall.recordings.records import CompilerFault
from closecall.shadow import private
from closecall.shadow.escapes import compiled_again
from closecall.types.coverage import Gap
from closecall.types.errors import Error
from closecall.types.finding import Finding, Verdict

_ADVICE = "record without torch.compile, and check the compiler with closecall.compare"


class CompiledCalls:
    def __init__(self, is_watching: Callable[[], bool], step: Callable[[], int]) -> None:
        self._is_watching, self._step = is_watching, step
        self.checked = 0
        self.fault: CompilerFault | None = None
        self.gaps: dict[Gap, None] = {}

    def noticing(self) -> AbstractContextManager[None]:
        return dynamo.before_compiled_calls(self._check)

    def _check(self, source: Any, compiled: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if not self._is_watching() or self.fault or self.gaps:
            return
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # Its reruns would start collectives that the other ranks do not join.
            self._unchecked("it runs in a process group")
            return
        try:
            with private.unwatched(), private.without_global_hooks(), compiled_again():
                finding = _judged(source, compiled, args, kwargs)
        except Error as error:
            self._unchecked(str(error))
            return
        self.checked += 1
        if finding.verdict is Verdict.INCONCLUSIVE:
            gaps = "; ".join(gap.what for gap in finding.coverage.gaps)
            self._unchecked(gaps or finding.cause or finding.summary)
        elif not finding.passed:
            phase = finding.culprit.phase if finding.culprit else None
            name = getattr(source, "__qualname__", type(source).__name__)
            self.fault = CompilerFault(finding.verdict, self._step(), phase == "backward", name)

    def _unchecked(self, why: str) -> None:
        self.gaps[Gap(f"the code of torch.compile could not be checked: {why}", _ADVICE)] = None


def _judged(source: Any, compiled: Any, args: Any, kwargs: dict[str, Any]) -> Finding:
    backward = None if torch.is_grad_enabled() else False
    job = make_job(args, kwargs, loss=None, select=None, backward=backward, seed=0)
    options = make_options(backward=backward, names=None, min_effect=0.0)
    return Trial((source, compiled), job, options).judge()
