"""What a layout's file says about one module of a state dict."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from closecall.quantisation.grid import Quantised

# By their names within the module.
Entries = Mapping[str, Tensor]
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Stored:
    # Two checkpoints with the same layouts are compared entry by entry, without dequantising.
    layout: str
    # From the original's shape, which some layouts do not keep. None if only its
    # activations are quantised.
    read: Callable[[torch.Size], Quantised] | None
    # The entries that only the quantised module has. Each also stands for `entry.anything`.
    parts: tuple[str, ...]
    # Float tensors among them, under the names that a float module has.
    floats: Entries = field(default_factory=dict)
