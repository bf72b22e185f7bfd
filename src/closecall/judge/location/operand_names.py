"""What an expression calls the values that it starts from."""

import itertools
import math
import re
import string
from array import array
from collections.abc import Sequence

from closecall.align.alignment import Alignment
from closecall.align.names import public_module, unwrapped
from closecall.align.structure import source_of
from closecall.judge.location.op_words import number
from closecall.types.graph import Node
from closecall.types.roles import CANDIDATE, REFERENCE

# Stands for an operand until it is known to be written, and gets its letter.
_UNNAMED = re.compile("\0[0-9]+\0")


class OperandNames:
    """Values that both sides have get one name: a weight's, a module's, or else a letter."""

    def __init__(self, alignment: Alignment, steps: tuple[Sequence[int], Sequence[int]]) -> None:
        self._alignment, self._nodes, self._steps = alignment, alignment.nodes, steps
        self._names: dict[object, str] = {}

    def with_letters(self, text: str) -> str:
        """Letters go to the operands that are written, in the order in which they are read."""
        keys = {mark: key for key, mark in self._names.items()}
        for mark in dict.fromkeys(_UNNAMED.findall(text)):
            self._names[keys[mark]] = self._letter()
            text = text.replace(mark, self._names[keys[mark]])
        return text

    def of(self, side: int, index: int) -> str:
        nodes = self._nodes[side]
        node, source = nodes[index], nodes[source_of(nodes, index)]
        if node.fingerprint.numel == 1 and node.sample and not (node.live or source.name):
            return number(array("d", node.sample)[-1])
        key = identity(node)
        if source.name and _is_uniform(source):
            # Fresh gains are all ones and fresh biases all zeros, so values do not tell them apart.
            return self._own_name(side, source) or source.name
        if side == CANDIDATE and key not in self._names:
            # A padded value has other sums than the one that it stands for.
            others = (
                self._nodes[REFERENCE][r] for r, c in self._alignment.by_structure if c == index
            )
            resized = (n for n in others if n.fingerprint.numel != node.fingerprint.numel)
            key = next((k for k in map(identity, resized) if k in self._names), key)
            if key in self._names and index in self._alignment.by_value().sliced:
                return self._names[key] + "[part]" * (node.fingerprint.numel < key[0])
        if key not in self._names:
            is_part = node.fingerprint.numel < source.fingerprint.numel
            name = None if is_part else self._own_name(side, source)
            free = name not in self._names.values()
            self._names[key] = name if name and free else f"\0{len(self._names)}\0"
        return self._names[key]

    def _own_name(self, side: int, source: Node) -> str | None:
        if source.origin.stored:
            parts = unwrapped(source.name or "").split(".")
            return ".".join(parts[-3 if "".join(parts[-2:-1]).isdecimal() else -2 :]) or None
        module = public_module(source.place.module)
        side = side if self._steps[side] else 1 - side
        around = (public_module(self._nodes[side][i].place.module) for i in self._steps[side])
        if not module or source.place.phase != "forward":
            return None
        if any(f"{inner}.".startswith(f"{module}.") for inner in around):
            return None
        return None if (last := module.rpartition(".")[2]).isdecimal() else last

    def _letter(self) -> str:
        numbered = (f"v{number}" for number in itertools.count(1))
        letters = itertools.chain(string.ascii_lowercase, numbered)
        return next(letter for letter in letters if letter not in self._names.values())


def _is_uniform(node: Node) -> bool:
    numel, total, _, energy, _ = node.fingerprint
    return math.isclose(total**2, energy * numel)


def identity(node: Node) -> tuple[int, str, float]:
    numel, total, _, energy, _ = node.fingerprint
    return numel, f"{energy:.9g}", round(total / (energy**0.5 or 1), 6)
