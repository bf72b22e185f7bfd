"""Comparing what a stage returned with the original, in state and in behaviour."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from closecall.align.names import names_that_fit, unwrapped
from closecall.backends.job import Job
from closecall.backends.registry import open_side
from closecall.backends.trial import Trial
from closecall.checkpoints import state_finding
from closecall.checkpoints.readers import contents_of, read_path
from closecall.judge.comparison import Options
from closecall.quantisation.libraries.found import comes_from
from closecall.shadow import pytrees
from closecall.stages.conclusion import Check
from closecall.stages.copies import faithful_copy, same_modules
from closecall.stages.products import Product
from closecall.types.bits import digest
from closecall.types.coverage import Coverage, Gap
from closecall.types.errors import Error, SideError
from closecall.types.finding import Culprit, Finding, Verdict
from closecall.types.trace import RunRequest, Trace


class Checker:
    def __init__(self, original: Product, job: Job, options: Options) -> None:
        self._original, self._job, self._options = original, job, options
        self.notes: list[str] = []
        # The values of earlier results that were plain casts of the original.
        self._casts: set[frozenset[bytes]] = set()
        self._diagnosed = False
        self.runs = original.side is not None
        if self.runs:
            try:
                self._run("model", original.side)
            except SideError:
                if job.args or job.kwargs or original.state is None:
                    raise
                self.runs = False

    def check(self, product: Product) -> Check:
        state = self.state(self._original, product)
        if state and state.verdict in (Verdict.ROUNDING, Verdict.IMPRECISE):
            values = _values(product.state)
            if state.verdict is Verdict.ROUNDING:
                self._casts.add(values)
            elif values in self._casts and self._round_the_original(product):
                state = self.state(self._original, product)
        behaviour = self._behaviour(product)
        decides = bool(state and behaviour and self._state_decides(product, state, behaviour))
        unrun = Coverage() if behaviour else self._not_run(product)
        return Check(state, behaviour, decides, unrun)

    def _not_run(self, product: Product) -> Coverage:
        """Equal tensors vouch for weights, but not for the code or the settings around them."""
        if self._original.side is None:
            return Coverage()
        if product.side is None and not product.holds_program:
            return Coverage(scope=("Tensors only: the last stage returns no model.",))
        if self.runs:
            what = f"the last stage returns a {product.label}, whose program was not run"
            return Coverage(gaps=(Gap(what, "add a stage that loads it"),))
        if same_modules(self._original.side, product.side):
            return Coverage(scope=("Tensors and settings only: pass args to run the model too.",))
        what = "the result has other code or settings than the original, and neither was run"
        return Coverage(gaps=(Gap(what, "pass args, to compare their behaviour"),))

    def state(self, reference: Product, product: Product) -> Finding | None:
        if reference.state is None or product.state is None:
            return None
        for names in dict.fromkeys((self._options.names is not None, False)):
            try:
                given = self._options.names if names else None
                return state_finding(reference.state, product.state, names=given)
            except Error:
                # The renaming may belong to a later stage, and a dict may hold no tensors.
                continue
        return None

    def _round_the_original(self, widened: Product) -> bool:
        """Widening what an earlier stage openly narrowed loses nothing more."""
        original = self._original.state
        if not isinstance(original, nn.Module) or self._original.side is not original:
            return False
        rounded = _tensors(widened.state)
        copied = faithful_copy(original)
        with torch.no_grad():
            for name, tensor in _tensors(copied).items():
                if name in rounded and tensor.is_floating_point():
                    tensor.copy_(rounded[name])
        self._original = self._original._replace(side=copied, state=copied)
        self.notes.append("once widened again, it is compared with the original as it was cast")
        return True

    def _behaviour(self, product: Product) -> Finding | None:
        if not self.runs or product.side is None:
            return None
        unjudged: type[Error] = SideError
        try:
            held = self._run("result", product.side).state.tensors
        except SideError as error:
            if product.state is None and isinstance(error.__cause__, TypeError):
                # Not every callable is a model: it may be a loader, for the next stage to call.
                return None
            culprit = Culprit(phase="forward")
            return Finding(verdict=Verdict.DIFFERENT, summary="", culprit=culprit, cause=str(error))
        except Error:
            # A quantised model opens only in a trial. For any other, the trial fails as well.
            held = {} if product.state is None else _tensors(product.state)
            unjudged = Error
        options = self._options
        if isinstance(options.names, Mapping):
            options = dataclasses.replace(
                options, names=names_that_fit(options.names, held) or None
            )
        trial = Trial((self._original.side, product.side), self._job, options)
        try:
            finding = trial.judge()
        except unjudged as error:
            return Finding(verdict=Verdict.INCONCLUSIVE, summary="", cause=str(error))
        if finding.passed or self._diagnosed:
            return finding
        # Only the first fault is reported in full, and a diagnosis can take minutes.
        self._diagnosed = True
        return trial.diagnosed(finding)

    def _run(self, role: str, side: object) -> Trace:
        with open_side(role, side, self._job) as opened:
            return opened.run(RunRequest(backward=False))

    def _state_decides(self, product: Product, state: Finding, behaviour: Finding) -> bool:
        """Folding and fusing change tensors rightly. These changes are never of that kind."""
        if state.verdict in (Verdict.ROUNDING, Verdict.IMPRECISE):
            return True
        reference, candidate = self._original.state, product.state
        if behaviour.verdict is not Verdict.IDENTICAL or not isinstance(candidate, nn.Module):
            return False
        before, after = _tensors(reference).keys(), _tensors(candidate).keys()
        # With equal names a tie was lost or gained. With fewer, tensors were dropped, unless
        # they have become constants of a graph.
        graph = isinstance(candidate, torch.jit.ScriptModule | torch.fx.GraphModule)
        return after == before or (
            after < before and type(reference) is type(candidate) and not graph
        )


def _tensors(state: object) -> dict[str, Tensor]:
    contents = read_path(state) if isinstance(state, Path) else contents_of(state)
    return {unwrapped(".".join(keys)): tensor for keys, tensor in contents.tensors.items()}


def _values(state: object) -> frozenset[bytes]:
    tensors = (tensor for tensor in _tensors(state).values() if not comes_from(tensor, "torchao"))
    floats = (tensor for tensor in tensors if tensor.is_floating_point())
    return frozenset(digest(pytrees.dense(tensor).cpu().double()) for tensor in floats)
