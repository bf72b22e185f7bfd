"""What a script is made of: inputs, and a program for each side."""

import dataclasses
import keyword
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from closecall.shadow.call import widen
from closecall.shrinking.program import Program, tidied, widened

# Names that a script has other uses for.
_RESERVED = re.compile(
    r"t\d+|torch|aten|data|reference|candidate|expected|actual|forward|gradient|compiled|exported"
    r"|function|inputs|self|float|complex|range|print|bytearray|partial|stored|load_kernels"
)


@dataclass(frozen=True)
class Runner:
    """What runs the reference's own program for the candidate."""

    kind: Literal["compile", "onnx"]
    options: Mapping[str, Any] = field(default_factory=dict)
    # The input whose gradient is compared, and the input that is the cotangent.
    gradient: tuple[str, str] | None = None


@dataclass(frozen=True, kw_only=True)
class Snippet:
    inputs: Mapping[str, Tensor]
    # The reference's and the candidate's; one alone if there is a runner.
    programs: tuple[Program, ...]
    runner: Runner | None = None
    wide: bool = False
    # No input was computed from another.
    unrelated: bool = False

    @property
    def ops(self) -> int:
        return sum(len(program.steps) for program in self.programs)

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in self.inputs.values())

    @property
    def alike(self) -> bool:
        """With the same ops on both sides, no constant can stand for a size on one side only."""
        return self._shared and len({tuple(s.op for s in p.steps) for p in self.programs}) == 1

    @property
    def free(self) -> bool:
        """Whether the sides should agree on any values, not just on those that were recorded."""
        return self.alike or (self._shared and self.unrelated)

    @property
    def _shared(self) -> bool:
        return len({frozenset(program.inputs.values()) for program in self.programs}) == 1

    def parameters(self, side: int) -> list[str]:
        read = self.inputs if self.runner else self.programs[side].inputs.values()
        return [name for name in self.inputs if name in read]

    def tensors(self) -> dict[str, Tensor]:
        """The inputs as the programs get them."""
        return {name: widen(t) if self.wide else t.clone() for name, t in self.inputs.items()}

    def with_inputs(self, changes: Mapping[str, Tensor]) -> "Snippet":
        return dataclasses.replace(self, inputs={**self.inputs, **changes})

    def in_float64(self) -> "Snippet":
        programs = tuple(
            dataclasses.replace(program, steps=tuple(map(widened, program.steps)))
            for program in self.programs
        )
        return dataclasses.replace(self, programs=programs, wide=True)

    def tidied(self) -> "Snippet":
        programs = tuple(tidied(program, self.tensors()) for program in self.programs)
        return dataclasses.replace(self, programs=programs)


def input_name(hint: str | None, taken: Container[str]) -> str:
    """A plain identifier, whatever the user called the tensor."""
    word = "x" if not hint or hint.startswith("args") else hint.rpartition(".")[2]
    if (
        not re.fullmatch(r"[a-z][a-z0-9_]{0,23}", word)
        or keyword.iskeyword(word)
        or _RESERVED.fullmatch(word)
    ):
        word = "x"
    name, number = word, 1
    while name in taken:
        number += 1
        name = f"{word}_{number}"
    return name
