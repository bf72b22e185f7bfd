"""A GGUF file as a side is given. It keeps what several comparisons with one reference share."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from closecall.checkpoints.readers import Contents, read_path
from closecall.types.steps import Intermediates


@dataclass(eq=False)
class GgufFile:
    path: Path
    # Its quantised weights, once they have been held against the reference's.
    weights: Intermediates | None = None
    # Of its last plain run.
    logits: Tensor | None = None

    @cached_property
    def contents(self) -> Contents:
        return read_path(self.path)
