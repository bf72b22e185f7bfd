"""Real and float64 runs of a side. The ground truth rests on these, never on closecall."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.accuracy.side import Side

Results = dict[str, Tensor]

# Gradients that are zero in theory are all noise, so no tensor's scale is taken to be below
# this share of the largest result.
SCALE_FLOOR = 1e-3


def loss(output: Tensor) -> Tensor:
    """A fixed, uneven weighting, with weights that every dtype holds exactly."""
    weights = torch.randint(-64, 65, output.shape, generator=torch.Generator().manual_seed(0))
    return (output * (weights.to(output.device) / 64)).sum()


def run(side: Side, inputs: tuple[Tensor, ...]) -> Results:
    """The output and every gradient. The side and the random state stay as they were."""
    leaves = {f"input {i}": x for i, x in enumerate(inputs)} | dict(side.named_parameters())
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    buffers = [(buffer, buffer.clone()) for buffer in side.buffers()]
    with torch.random.fork_rng(devices=[inputs[0].device] if inputs[0].is_cuda else []):
        torch.manual_seed(0)
        output = side(*inputs)
        gradients = torch.autograd.grad(loss(output), [*leaves.values()], materialize_grads=True)
    for buffer, before in buffers:
        buffer.copy_(before)
    return {"output": output.detach()} | dict(zip(leaves, gradients, strict=True))


class _StayWide(TorchDispatchMode):
    """Turns a model's own casts, such as the `.float()` in a norm, into casts to float64."""

    def __torch_dispatch__(
        self, op: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if (dtype := kwargs.get("dtype")) is not None and dtype.is_floating_point:
            kwargs["dtype"] = torch.float64
        return op(*args, **kwargs)


def run_float64(side: Side, inputs: tuple[Tensor, ...], *, keep_casts: bool = False) -> Results:
    wide = copy.deepcopy(side).double()
    wide.autocast = None
    inputs = tuple(x.detach().double().requires_grad_() if x.requires_grad else x for x in inputs)
    with nullcontext() if keep_casts else _StayWide():
        return run(wide, inputs)


def completed(results: Results, like: Results) -> Results:
    """`results`, with a gradient of zero for each parameter that its side lacks."""
    return {name: results.get(name, torch.zeros_like(like[name])) for name in like}


def is_finite(results: Results) -> bool:
    return all(tensor.isfinite().all() for tensor in results.values())


def same_bits(first: Results, second: Results) -> bool:
    return all(map(torch.equal, first.values(), completed(second, first).values()))


def gap(expected: Results, actual: Results) -> float:
    """The largest difference in any tensor, relative to that tensor's largest element."""
    scales = {name: tensor.abs().max().item() for name, tensor in expected.items()}
    floor = SCALE_FLOOR * max(scales.values())
    return max(
        (tensor.double() - expected[name]).abs().max().item() / max(scales[name], floor)
        for name, tensor in completed(actual, expected).items()
    )
