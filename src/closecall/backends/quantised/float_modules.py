"""Making a quantised module compute in floats, in place and for a while."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from closecall.quantisation.libraries.found import Forward, Found, comes_from
from closecall.shadow import pytrees


class _FloatModule(nn.Module):
    """Takes the place of a quantised module's class. The module's plain attributes stay."""

    float_forward: Forward

    def forward(self, input: Tensor) -> Tensor:
        return self.float_forward(self, input)


@functools.cache
def _float_class(kind: type) -> type[_FloatModule]:
    """Python changes an object's class only to one that gets its `__dict__` from the same base."""
    while kind.__dictoffset__ and kind.__base__:
        kind = kind.__base__
    return type("FloatModule", (type("Base", (kind,), {}), _FloatModule), {})


@contextlib.contextmanager
def holding(
    module: nn.Module, tensors: Mapping[str, Tensor | None], found: Found | None
) -> Iterator[None]:
    """The module with these float tensors, and with a float forward if it needs one.

    It gets a new `__dict__`, so nothing that happens in the block touches the original one.
    """
    kind, attributes = type(module), vars(module)
    changed = attributes | {name: dict(attributes[name]) for name in ("_parameters", "_buffers")}
    if found and found.forward:
        tensors = {**found.floats(), **tensors}
        # Empty registries drop its packed weights, its children and the hooks that quantise.
        changed |= vars(nn.Module()) | {"training": module.training, "float_forward": found.forward}
        changed.pop("forward", None)
        module.__class__ = _float_class(kind)  # type: ignore[arg-type]
    for name, tensor in tensors.items():
        if name in changed["_buffers"]:
            changed["_buffers"][name] = tensor
        else:
            parameter = None if tensor is None else nn.Parameter(tensor.detach(), False)
            changed["_parameters"][name] = parameter
    object.__setattr__(module, "__dict__", changed)
    try:
        yield
    finally:
        object.__setattr__(module, "__dict__", attributes)
        module.__class__ = kind


def call_in_floats(module: nn.Module, found: Found, input: Tensor, weight: Tensor | None) -> Tensor:
    """In float32, with `weight` in the place of its own."""
    held = found.floats() if found.forward else dict(module.named_parameters(recurse=False))
    if weight is not None:
        held = {**held, found.attribute: weight}
    floats = {name: tensor.float() for name, tensor in held.items() if tensor is not None}
    with holding(module, floats, found), torch.no_grad():
        output: Tensor = module(input)
    return output


def dequantised(value: Any) -> Any:
    """With floats for the quantised activations in it."""
    floats = {
        id(leaf): leaf.dequantize()
        for _, leaf in pytrees.leaves(value, "")
        if isinstance(leaf, Tensor) and (leaf.is_quantized or comes_from(leaf, "optimum.quanto"))
    }
    return pytrees.rebuilt(value, floats) if floats else value
