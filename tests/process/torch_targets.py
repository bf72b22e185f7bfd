"""Torch sides, for workers to load."""

from dataclasses import dataclass

import torch
from torch import nn


def network(state=None, eps=1e-5):
    model = nn.Sequential(
        nn.Linear(24, 40), nn.LayerNorm(40), nn.GELU(), nn.LayerNorm(40, eps), nn.Linear(40, 8)
    )
    if state:
        model.load_state_dict(state)
    return model


@dataclass
class Batch:
    image: torch.Tensor
    corner: torch.Tensor


def reads_layout():
    def side(batch, *, gain):
        image, corner = batch.image, batch.corner
        shared = image.untyped_storage().data_ptr() == corner.untyped_storage().data_ptr()
        layout = f"{image.stride()} {corner.storage_offset()} {gain.dtype} {gain.is_leaf} {shared}"
        return {"scaled": image * gain.mul_(2), "corner": corner + 1, "layout": layout}

    return side
