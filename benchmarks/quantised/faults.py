"""Faults to plant in a copy of one module. Each takes it, the float module and a `Random`."""

import torch
from torch import nn

from benchmarks.quantised.quantisers import rounded


def _stored(layer):
    """Its scales and its codes. A weight that was rounded by hand stands for both."""
    weight = layer.weight
    if hasattr(weight, "qdata"):
        return weight.scale, weight.qdata
    if hasattr(weight, "_scale"):
        return weight._scale, getattr(weight._data, "_data", weight._data)
    if state := getattr(weight, "quant_state", None):
        return state.offset.view(1) if state.nested else state.absmax, weight.data
    if hasattr(weight, "SCB"):
        return layer.state.SCB if weight.SCB is None else weight.SCB, weight.data
    return weight.data, weight.data


def _packed(change):
    """torch.ao hands out copies of its weights, and takes new ones."""

    def plant(layer, original, rng):
        if not callable(layer.weight):
            return change(*_stored(layer), rng)
        weight = layer.weight()
        codes = weight.int_repr()
        if weight.qscheme() == torch.per_tensor_affine:
            scales = torch.full((len(codes),), weight.q_scale(), dtype=torch.float64)
        else:
            scales = weight.q_per_channel_scales().clone()
        change(scales, codes, rng)
        zeros = torch.zeros(len(codes), dtype=torch.long)
        changed = torch._make_per_channel_quantized_tensor(codes, scales, zeros, 0)
        return layer.set_weight_bias(changed, layer.bias())

    return plant


@_packed
def wrong_scale(scales, codes, rng):
    scales.data.mul_(rng.choice([0.5, 0.9, 0.97, 1.03, 1.25]))


@_packed
def one_part_has_another_scale(scales, codes, rng):
    """As when two fused projections are read with one scale."""
    scales.data[len(scales) // 2 :] *= rng.choice([0.8, 1.2])


@_packed
def packing_order(scales, codes, rng):
    if codes.dtype is torch.uint8:
        codes.data.copy_(codes >> 4 | codes << 4)
    else:
        held = codes.data.view(torch.int8) if codes.element_size() == 1 else codes.data
        held.copy_(held.reshape(-1, 2).flip(1).view_as(held))


@_packed
def tail_never_written(scales, codes, rng):
    codes.data[-max(len(codes) // 50, 1) :] = 0


def _torchao_steps(layer, original):
    weight = layer.weight
    size = weight.shape[1] // weight.scale.reshape(len(weight.qdata), -1).shape[1]
    scale = weight.scale.reshape(len(weight.qdata), -1).repeat_interleave(size, 1)
    return (original.weight.data - weight.dequantize()) / scale


def rounds_down(layer, original, rng):
    if hasattr(layer.weight, "qdata"):
        codes = layer.weight.qdata
        codes -= ((_torchao_steps(layer, original) < 0) & (codes > codes.min())).to(codes.dtype)
    else:
        layer.weight.data = rounded(original.weight, to_code=torch.floor)


def zero_point(layer, original, rng):
    if hasattr(layer.weight, "qdata"):
        layer.weight.zero_point.add_(rng.choice([-1, 1]))
    else:
        groups = layer.weight.data.view(-1, 32)
        groups += (groups.amax(1, keepdim=True) - groups.amin(1, keepdim=True)) / 15


def top_code_wraps(layer, original, rng):
    codes = layer.weight.qdata
    codes.masked_fill_(codes == codes.max(), -1 - int(codes.max()))


def epsilon(norm, original, rng):
    name = "eps" if hasattr(norm, "eps") else "variance_epsilon"
    setattr(norm, name, 1e-6)


def activation(module, original, rng):
    module.forward = (nn.LeakyReLU() if isinstance(module, nn.ReLU) else nn.GELU("tanh")).forward


ANY_WEIGHT = [wrong_scale, one_part_has_another_scale, packing_order, tail_never_written]
# By the end of the class name of the modules that they fit.
IN_THE_CODE = {epsilon: ("Norm", "Norm2d"), activation: ("ReLU", "GELUActivation")}
