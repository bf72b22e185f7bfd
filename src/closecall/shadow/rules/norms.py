"""The normalisation kernels of GPUs."""

import functools
from typing import Any

import torch
from torch import Tensor

from closecall.shadow.call import Call
from closecall.shadow.rules.table import InLayoutOf, rule


@rule("cudnn_batch_norm", "miopen_batch_norm")
def _batch_norm(wide: Call, real: Call) -> Any:
    output, mean, inverse_deviation = torch.native_batch_norm(*wide.args)
    return (output, mean, inverse_deviation) if wide["training"] else (output,)


@rule("cudnn_batch_norm_backward", "miopen_batch_norm_backward")
def _batch_norm_backward(wide: Call, real: Call) -> Any:
    """Autograd calls these kernels only in training."""
    names = "grad_output input weight running_mean running_var save_mean save_var"
    operands = [wide[name] for name in names.split()]
    return torch.ops.aten.native_batch_norm_backward(*operands, True, wide["epsilon"], [True] * 3)


@rule("_batch_norm_with_update", "_batch_norm_no_update")
def _batch_norm_of_any_backend(wide: Call, real: Call) -> Any:
    training = bool(wide.plan.written)
    results = torch.ops.aten.native_batch_norm(*wide.args[:5], training, *wide.args[5:])
    return results if training else results[:1]


@rule("batch_norm_backward")
def _batch_norm_of_any_backend_backward(wide: Call, real: Call) -> Any:
    return torch.ops.aten.native_batch_norm_backward(*wide.args[:10])


def _mean(values: Tensor, call: Call) -> Tensor:
    return values.mean(list(range(-len(call["normalized_shape"]), 0)), keepdim=True)


@rule("_fused_rms_norm")
def _rms_norm(wide: Call, real: Call) -> Any:
    values, weight, eps = wide["input"], wide["weight"], wide["eps"]
    if eps is None:
        eps = torch.finfo(torch.promote_types(real["input"].dtype, torch.float32)).eps
    scale = (_mean(values.square(), wide) + eps).rsqrt()
    return values * scale if weight is None else values * scale * weight, InLayoutOf(scale)


@rule("_fused_rms_norm_backward")
def _rms_norm_backward(wide: Call, real: Call) -> Any:
    mean = functools.partial(_mean, call=wide)
    values, weight, upstream = wide["input"], wide["weight"], wide["grad_out"]
    scale = wide["rstd"].reshape(mean(values).shape)
    normed = values * scale
    slope = upstream if weight is None else upstream * weight
    return (
        (slope - normed * mean(slope * normed)) * scale,
        None if weight is None else (upstream * normed).sum_to_size(weight.shape),
    )
