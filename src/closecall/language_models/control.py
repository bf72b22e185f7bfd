"""The control: the reference's own code in another precision. It shows what that should cost."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from closecall.language_models import running
from closecall.language_models.loading import Model
from closecall.quantisation.codes import NAMED
from closecall.quantisation.grid import Grid, as_matrix
from closecall.types.precision import BFLOAT16, FLOAT32, FLOAT64, Precision

# The finest groups in common use, as in GGUF's formats.
_GROUP = (1, 32)


def control_logits(
    model: Model, ids: Tensor, precision: Precision, kept: int = running.KEPT
) -> Tensor:
    """If the model is in that precision already, a wider run shows the same error from afar."""
    if precision.rounds and not precision.coarser_than(model.precision):
        precision = FLOAT32 if model.precision.is_half else FLOAT64
    with running.plainly(f"{model.role} in {precision}"), _in(model.module, precision):
        return running.full_pass(model.module, ids, kept=kept)[0].cpu()


@contextlib.contextmanager
def _in(module: nn.Module, precision: Precision) -> Iterator[None]:
    """Buffers stay as they are, as when transformers loads a model in a dtype."""
    codes = NAMED.get(precision.name)
    dtype = getattr(torch, (BFLOAT16 if codes else precision).name)
    # Quantisers leave the table of tokens alone, or give it more bits.
    tables = {id(own.weight) for own in module.modules() if isinstance(own, nn.Embedding)}
    before = [(own, own.data) for own in module.parameters() if own.is_floating_point()]
    try:
        for weight, values in before:
            if codes and values.ndim > 1 and id(weight) not in tables:
                values = Grid(codes, _GROUP).nearest(as_matrix(values)).reshape(values.shape)
            weight.data = values.to(dtype)
        yield
    finally:
        for weight, values in before:
            weight.data = values
