"""One training run: a model's state and an optimizer. Four runs take turns on the two models."""

from collections.abc import Mapping

import torch
from torch import Tensor

from closecall.measure import sizes
from closecall.shadow import pytrees
from closecall.training.batches import StepInput
from closecall.training.models import LOSS_KEY, Model, Pass
from closecall.training.optimizers import Optimizer

# Name -> the reference's and the candidate's value.
Differences = Mapping[str, tuple[Tensor, Tensor]]


class Trainer:
    def __init__(self, model: Model, other: Model) -> None:
        self.model = model
        model.original.restore()
        self.optimizer = Optimizer(model, other)
        self.state = model.now()
        # How often the loss scaler has lowered its scale.
        self.overflows = 0

    def run_pass(self, step: StepInput) -> Pass:
        """Forward and backward, from `state`.

        A training loop drops a batch whose scaled gradients overflow. Here it is repeated at the
        lower scale, so that the sides stay in step and a NaN from a bug is not dropped with it.
        """
        scale = self.optimizer.loss_scale
        done = self.model.run_pass(self.state, step, scale)
        while scale > 1 and self._overflowed(done):
            self.state.restore()
            self.optimizer.report_overflow(done.gradients, step.seed)
            # If the optimizer has wrongly changed a weight, the judge will find it in the state.
            self.state, self.overflows = self.model.now(), self.overflows + 1
            earlier, scale = scale, self.optimizer.loss_scale
            done = self.model.run_pass(self.state, step, scale)
            if scale >= earlier:
                break
        return done

    def run_free(
        self,
        step: StepInput,
        gradients: Differences | None = None,
        updates: Differences | None = None,
    ) -> float:
        """A whole step that nothing is compared in. Returns the loss.

        The control is given the two sides' gradients and updates of this step. It adds their
        differences to its own with random signs, which is what unbiased rounding would do.
        """
        done = self.run_pass(step)
        generator = torch.Generator().manual_seed(step.seed)
        for name, pair in (gradients or {}).items():
            if name in done.gradients and not done.gradients[name].is_sparse:
                done.gradients[name] = done.gradients[name] + _noise(pair, generator)
        self.optimizer.step(done.gradients, step.seed)
        with torch.no_grad():
            for name, pair in (updates or {}).items():
                self.model.parameters[name].add_(_noise(pair, generator))
        self.state = self.model.now()
        return float(done.trace.results[LOSS_KEY].real)

    def _overflowed(self, done: Pass) -> bool:
        held = (done.gradients[name] for name in self.optimizer.trained().keys() & done.gradients)
        return not all(pytrees.dense(gradient).isfinite().all() for gradient in held)


def _noise(pair: tuple[Tensor, Tensor], generator: torch.Generator) -> Tensor:
    reference, candidate = map(pytrees.dense, pair)
    gap = sizes.finite(candidate.to(reference.device) - reference)
    signs = torch.randint(0, 2, gap.shape, generator=generator, device="cpu") * 2 - 1
    return (gap * signs.to(gap.device)).to(reference.dtype)
