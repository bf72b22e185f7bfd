"""Which of the entries beside a model count: an average, a head, an optimizer, an epoch.

What both sides hold is compared. Weights that one side lacks are missing there, unless that side
is bare weights and the other a training checkpoint.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from closecall.align.names import pair_by_name
from closecall.checkpoints.parts import Part
from closecall.checkpoints.readers.contents import Keys
from closecall.checkpoints.training_state import is_training_state


@dataclass
class Selection:
    """All that is compared of one side, under the names that the report uses."""

    part: Part
    role: str
    # The entries beside the model that are compared -> their names in the report.
    included: dict[Keys, str] = field(default_factory=dict)
    # Those that hold tensors, and have nothing to be compared with.
    left_out: list[Keys] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    keys: dict[str, Keys] = field(default_factory=dict)

    def path(self, keys: Keys) -> Keys | None:
        """What the report calls `keys`, or None if they are not compared."""
        if not (entry := self.part.entry_of(keys)):
            return self.part.within(keys)
        return (self.included[entry], *keys[len(entry) :]) if entry in self.included else None

    def values(self) -> dict[Keys, Any]:
        found = ((self.path(keys), value) for keys, value in self.part.contents.values.items())
        return {path: value for path, value in found if path}

    def is_training_state(self, entry: Keys) -> bool:
        return is_training_state(self.part.contents, entry[-1], self.part.beside[entry])

    def is_copy(self, entry: Keys) -> bool:
        """Whether it repeats the model's tensors, as an average does."""
        # By shape, because averages wrap the names, or keep a list.
        own, held = (
            Counter(self.part.contents.tensors[keys].shape for keys in group)
            for group in (self.part.tensors.values(), self.part.beside[entry])
        )
        return 2 * (own & held).total() > own.total()


def select(reference: Part, candidate: Part) -> tuple[Selection, Selection]:
    sides = Selection(reference, "reference"), Selection(candidate, "candidate")
    if not (reference.chosen or candidate.chosen):
        _include_shared(*sides)
    for side, other in (sides, sides[::-1]):
        for entry in [entry for entry in side.part.beside if entry not in side.included]:
            if not side.part.beside[entry] and not other.part.chosen:
                side.included[entry] = entry[-1]
            elif not other.part.chosen and _counts_alone(entry, side, other):
                side.included[entry] = _name(entry, sides)
            elif side.part.beside[entry]:
                side.left_out.append(entry)
    for side in sides:
        side.keys = dict(side.part.tensors)
        for entry, name in side.included.items():
            for keys in side.part.beside[entry]:
                side.keys[".".join((name, *keys[len(entry) :]))] = keys
        side.tensors = {name: side.part.contents.tensors[keys] for name, keys in side.keys.items()}
    return sides


def _include_shared(reference: Selection, candidate: Selection) -> None:
    """Entries match by name, and training state also by what it holds: `opt` and `optimizer`."""
    sides = reference, candidate
    # {"optimizer": None} is how trainers say that there is none.
    first, second = (
        [entry for entry in side.part.beside if side.part.contents.values.get(entry, 0) is not None]
        for side in sides
    )
    matches = [(own, other) for own in first for other in second if own[-1] == other[-1]]
    matches += [
        (own, other)
        for own in filter(reference.is_training_state, first)
        for other in filter(candidate.is_training_state, second)
        if _inner_names(own, reference) & _inner_names(other, candidate) - {()}
    ]
    for own, other in matches:
        if own not in reference.included and other not in candidate.included:
            reference.included[own] = candidate.included[other] = _name(own, sides)


def _inner_names(entry: Keys, side: Selection) -> set[Keys]:
    return {keys[len(entry) :] for keys in side.part.beside[entry]}


def _name(entry: Keys, sides: tuple[Selection, Selection]) -> str:
    """The entry's own key, with a slash in front where something else already goes by it."""
    name = entry[-1]
    for side in sides:
        taken = {own.partition(".")[0] for own in side.part.tensors} | {*side.included.values()}
        if entry in side.part.beside and name in taken:
            return "/" + ".".join(entry)
    return name


def _counts_alone(entry: Keys, side: Selection, other: Selection) -> bool:
    """Whether an entry that only this side has takes part in the comparison."""
    held = side.part.beside[entry]
    # The other side may keep it inside its model: head.weight beside body.weight.
    if pair_by_name((".".join(keys[len(entry) - 1 :]) for keys in held), other.part.tensors):
        return True
    if side.is_training_state(entry):
        return False
    # The other side has the dict that the entry lies in, so it is no bare weights.
    if other.part.depth > max(side.part.depth - len(entry), 0):
        return True
    is_training_checkpoint = any(map(side.is_training_state, side.part.beside))
    return not (is_training_checkpoint or side.is_copy(entry) or held == [entry])
