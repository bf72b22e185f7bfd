"""Large ops, evaluated a piece at a time, so that no operand is ever widened whole."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from closecall.host import allocation
from closecall.shadow import private, rules
from closecall.shadow.call import Call, widen
from closecall.shadow.memory import ShadowMemory
from closecall.types.bits import block_length
from closecall.types.devices import float64_device
from closecall.types.precision import is_float

# 16 MB in float64: long enough for a product to run at full speed, and small enough for the
# allocator to reuse one block instead of mapping fresh pages for each piece.
_PIECE = 2**21
_ALONG_ONE_AXIS = (
    "_softmax",
    "_log_softmax",
    "_softmax_backward_data",
    "_log_softmax_backward_data",
)


class _Cut(NamedTuple):
    """An axis along which the op's parts do not depend on each other."""

    length: int
    # The elements that the op works on, along all of that length.
    elements: int
    # Where that axis is in each argument that has it.
    arguments: dict[str, int]
    # And in each output. None for one that is the sum over the pieces.
    outputs: tuple[int | None, ...]


def piece_by_piece(
    call: Call, returned: Any, memory: ShadowMemory, widened: Callable[[Call], Call]
) -> list[Tensor | None] | None:
    """The exact outputs of an op that decides nothing. None if it is small, or cannot be cut."""
    reals = list(returned) if isinstance(returned, tuple) else [returned]
    outputs = [real for real in reals if real is not None]
    if call.plan.written or not all(isinstance(t, Tensor) and is_float(t) for t in outputs):
        return None
    if call.plan.family == "embedding":
        return _looked_up(call, memory)
    if not outputs or any(t.is_complex() for t in outputs) or not (cut := _cut(call, outputs[0])):
        return None
    piece = max(_PIECE, block_length(outputs[0]))
    step = max(piece * cut.length // max(cut.elements, 1), 1)
    if step >= cut.length or float64_device(outputs[0].device) != outputs[0].device:
        return None
    exacts = [
        None if real is None else allocation.empty_like(real, torch.float64) for real in reals
    ]
    for start in range(0, cut.length, step):
        length = min(step, cut.length - start)
        part = call.replace(
            **{n: call[n].narrow(a, start, length) for n, a in cut.arguments.items()}
        )
        found = rules.evaluate(widened(part), part)
        results = found if isinstance(found, tuple) else (found,)
        for exact, axis, result in zip(exacts, cut.outputs, results, strict=True):
            if exact is not None and axis is not None:
                exact.narrow(axis, start, length).copy_(result)
            elif exact is not None:
                (exact.add_ if start else exact.copy_)(result)
    return [exact for exact in exacts if exact is not None]


def _looked_up(call: Call, memory: ShadowMemory) -> list[Tensor | None] | None:
    """Only the rows that are asked for are widened."""
    table = call["weight"]
    if table.numel() <= _PIECE or not memory.knows(table):
        return None
    if (shadow := memory.shadow_of(table)).exact is not None or shadow.dtype != table.dtype:
        return None
    finer = shadow.peek(table)
    rows = (table if finer is None else finer)[call["indices"].flatten()]
    return [widen(rows).reshape(*call["indices"].shape, table.shape[1])]


def _cut(call: Call, output: Tensor) -> _Cut | None:
    family = call.plan.family
    if family in ("mm", "addmm"):
        return _of_product(call, output)
    if family in ("convolution", "convolution_backward"):
        return _of_convolution(call)
    if family in _ALONG_ONE_AXIS and output.ndim:
        return _of_elements(call, output, whole=call["dim"] % output.ndim)
    is_single = call.plan.pointwise and not call.plan.label.startswith("aten._foreach_")
    return (
        _of_elements(call, output)
        if is_single and len(private.schema(call.op).returns) == 1
        else None
    )


def _of_elements(call: Call, output: Tensor, whole: int | None = None) -> _Cut | None:
    """The outermost axis that is long enough to give pieces of the right size."""
    axes = sorted(set(range(output.ndim)) - {whole}, key=output.stride, reverse=True)
    if output.numel() <= _PIECE or not axes:
        return None
    fine = (axis for axis in axes if output.shape[axis] * _PIECE >= output.numel())
    axis = next(fine, max(axes, key=output.size))
    arguments = _sharing(call, list(call.named), output, axis)
    return _Cut(output.shape[axis], output.numel(), arguments, (axis,)) if arguments else None


def _sharing(call: Call, names: list[str], output: Tensor, axis: int) -> dict[str, int]:
    """The arguments that are not broadcast along an axis of the output."""
    from_end = axis - output.ndim
    return {
        name: from_end
        for name in names
        if isinstance(value := call[name], Tensor) and value.ndim >= -from_end
        if value.shape[from_end] == output.shape[axis]
    }


def _of_product(call: Call, output: Tensor) -> _Cut:
    """Along the longest of its three axes, which the two largest matrices have."""
    left = "self" if call.plan.family == "mm" else "mat1"
    (rows, terms), columns = call[left].shape, output.shape[1]
    added = ["self"] * (call.plan.family == "addmm")
    if terms > max(rows, columns) and not added:
        return _Cut(terms, terms * max(rows, columns), {left: 1, "mat2": 0}, (None,))
    # Without a cut along the terms, it is the larger operand that must be cut.
    if rows > columns:
        arguments = {left: 0} | _sharing(call, added, output, 0)
        return _Cut(rows, rows * max(terms, columns), arguments, (0,))
    arguments = {"mat2": 1} | _sharing(call, added, output, 1)
    return _Cut(columns, columns * max(terms, rows), arguments, (1,))


def _of_convolution(call: Call) -> _Cut:
    """By samples. In float64, the CPU kernel copies each input element once for every tap."""
    batch = call["input"]
    elements = batch.numel() * call["weight"].shape[2:].numel()
    if call.plan.family == "convolution":
        return _Cut(len(batch), elements, {"input": 0}, (0,))
    return _Cut(len(batch), elements, {"input": 0, "grad_output": 0}, (0, None, None))
