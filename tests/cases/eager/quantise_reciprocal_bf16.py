"""Per-row int8 quantisation of bfloat16 weights, dividing by the scale and multiplying by its
reciprocal. Some quotients lie exactly between two levels, where rounding error picks the side."""

import torch

SOURCE = None
VERDICT = "rounding"
WHERE = []
PHASE = None


def by_division(weight):
    scale = weight.abs().amax(-1, keepdim=True) / 127
    return (weight / scale).round().clamp(-127, 127).to(torch.int8) * scale


def by_reciprocal(weight):
    scale = weight.abs().amax(-1, keepdim=True) / 127
    return (weight * scale.reciprocal()).round().clamp(-127, 127).to(torch.int8) * scale


def case():
    torch.manual_seed(0)
    weight = torch.randn(256, 256).bfloat16()
    return {"reference": by_division, "candidate": by_reciprocal, "args": (weight,)}
