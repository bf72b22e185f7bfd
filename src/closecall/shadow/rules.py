"""Evaluating one op in float64, with rules for the built-in ops that have no plain twin."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from closecall.model.errors import SideError
from closecall.shadow import private
from closecall.shadow.call import Call, is_float
from closecall.shadow.registry import user_rule

# A rule gets the widened call and the real one, and returns what the op would.
Rule = Callable[[Call, Call], Any]

_RULES: dict[str, Rule] = {}


def evaluate(wide: Call, real: Call) -> Any:
    if rule := user_rule(wide.op):
        try:
            return rule(*wide.args, **wide.kwargs)
        except Exception as error:
            raise SideError(f"The exact_rule of {wide.plan.label} raised {error!r}") from error
    if builtin := _RULES.get(wide.plan.family):
        return builtin(wide, real)
    if any(map(is_float, wide.tensors())):
        return wide.run()
    # With no float operand to follow, as in `arange(n) / 2`, the result takes the default dtype.
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        return wide.run()
    finally:
        torch.set_default_dtype(default)


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        assert not _RULES.keys() & set(names)
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@_rule("softplus", "softplus_backward")
def _softplus(wide: Call, real: Call) -> Any:
    """Its switch to a straight line at 20 is exact in float32; in float64 that takes 40."""
    return (wide.replace(threshold=40) if wide["threshold"] == 20 else wide).run()


@_rule("_nnpack_spatial_convolution")
def _nnpack_convolution(wide: Call, real: Call) -> Any:
    return F.conv2d(wide["input"], wide["weight"], wide["bias"], wide["stride"], wide["padding"])


def _lstm_layer(operands: list[Tensor], call: Call) -> tuple[Tensor, Tensor, Tensor]:
    frames, input_weight, hidden_weight, input_bias, hidden_bias, hidden, cell = operands
    biases = (input_bias, hidden_bias) if call["has_biases"] else ()
    outputs = []
    for frame in frames.flip(0) if call["reverse"] else frames:
        hidden, cell = torch.lstm_cell(frame, (hidden, cell), input_weight, hidden_weight, *biases)
        outputs.append(hidden)
    return torch.stack(outputs[::-1] if call["reverse"] else outputs), hidden, cell


@_rule("mkldnn_rnn_layer")
def _onednn_lstm(wide: Call, real: Call) -> Any:
    return *_lstm_layer(list(wide.args[:7]), wide), None


@_rule("mkldnn_rnn_layer_backward")
def _onednn_lstm_backward(wide: Call, real: Call) -> Any:
    with private.autograd_inside_dispatch():
        operands = [operand.detach().requires_grad_() for operand in wide.args[:7]]
        pairs = zip(_lstm_layer(operands, wide), wide.args[10:13], strict=True)
        total = sum(
            (out * upstream.detach()).sum() for out, upstream in pairs if upstream is not None
        )
        return torch.autograd.grad(total, operands, materialize_grads=True)  # type: ignore[arg-type]
