"""Runs that nothing pulls back to the reference: the candidate, and the control beside it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from closecall.measure import sizes
from closecall.shadow import pytrees
from closecall.training.models import LOSS_KEY, Model
from closecall.training.optimizers import Factory, Optimizer
from closecall.training.passes import Step

Gaps = Mapping[str, tuple[Tensor, Tensor]]


class FreeRun:
    def __init__(self, model: Model, factory: Factory, other: Model) -> None:
        self._model = model
        model.original.restore()
        self.optimizer = Optimizer(factory, model, other)
        self.moment = model.now()

    def advance(
        self, step: Step, gradients: Gaps | None = None, weights: Gaps | None = None
    ) -> float:
        """Returns the loss. A control is given how far the two sides' results of this step are
        apart, and errs by as much with random signs: by rounding that has no direction."""
        done = self._model.run_pass(self.moment, step.batch, step.seed)
        generator = torch.Generator().manual_seed(step.seed)
        for name, gap in (gradients or {}).items():
            if name in done.gradients and not done.gradients[name].is_sparse:
                done.gradients[name] = done.gradients[name] + _noise(gap, generator)
        self.optimizer.step(done.gradients, step.seed)
        with torch.no_grad():
            for name, gap in (weights or {}).items():
                self._model.parameters[name].add_(_noise(gap, generator))
        self.moment = self._model.now()
        return float(done.trace.results[LOSS_KEY].real)


def _noise(pair: tuple[Tensor, Tensor], generator: torch.Generator) -> Tensor:
    ours, theirs = map(pytrees.dense, pair)
    gap = sizes.finite(theirs.to(ours.device) - ours)
    signs = torch.randint(0, 2, gap.shape, generator=generator, device="cpu") * 2 - 1
    return (gap * signs.to(gap.device)).to(ours.dtype)
