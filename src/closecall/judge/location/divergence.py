"""Where other maths starts: which of the two sides' suspects is to blame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from closecall.judge.location.suspects import Suspects
from closecall.types.graph import Node, Origin

# A twin is looked for only near the start of the other side's suspects.
_TWINS_TRIED = 200
# Norms guard their division with 1e-12 to 1e-3; scales and rates are larger.
LARGEST_EPSILON = 1e-3
_SIZES = ("size", "shape", "input_sizes")


class Fault(Enum):
    COMPUTES = auto()
    # The node is the reference's: the candidate leaves that step out.
    OMITTED = auto()
    # It moves the right values to the wrong positions.
    REARRANGES = auto()
    # It writes over a tensor that autograd has saved.
    OVERWRITES = auto()
    # It puts together what the same op gave for each slice, and gets another whole.
    COMBINES = auto()


@dataclass(frozen=True)
class Divergence:
    node: Node
    fault: Fault
    # The same op on the other side, where there is one.
    twin: Node | None
    # Each side's unmatched values around the first wrong one.
    candidate: tuple[Node, ...]
    reference: tuple[Node, ...]


def find_divergence(candidate: Suspects, reference: Suspects) -> Divergence | None:

    def blaming(node: Node, fault: Fault, twin: int | None = None) -> Divergence:
        other = None if twin is None else reference.nodes[twin]
        return Divergence(node, fault, other, candidate.region(), reference.region())

    if candidate.first is None or _parts_earlier(reference, candidate):
        if reference.first is None:
            return None
        if (
            setter := _set_otherwise(candidate.nodes, reference.nodes[reference.first])
        ) is not None:
            return blaming(setter, Fault.COMPUTES, reference.first)
        return blaming(reference.nodes[reference.first], Fault.OMITTED)
    if writer := _overwriter(candidate.nodes, candidate.first):
        return blaming(writer, Fault.OVERWRITES)
    index, twin = _narrow(candidate, reference, candidate.first)
    if twin is not None and (mover := _mover(candidate, reference, index, twin)):
        return blaming(mover, Fault.REARRANGES)
    if twin is not None and (combiner := _combiner(candidate, reference, index, twin)):
        return blaming(combiner, Fault.COMBINES)
    if twin is None and (odd := odd_constants(candidate.region(), reference.region())):
        return blaming(odd[0], Fault.COMPUTES)
    if twin is None and (by_hand := _hand_written_user(candidate, index)):
        return blaming(by_hand, Fault.COMPUTES)
    return blaming(candidate.nodes[index], Fault.COMPUTES, twin)


def odd_constants(
    candidate: Sequence[Node], reference: Sequence[Node]
) -> tuple[Node, float, float] | None:
    """Our node, their value and candidate, if each side has just one epsilon and those differ.

    A fused op has no twin in its spelled-out form, but both must hold the same small constant.
    """
    mine, others = (
        {
            v: node
            for node in reversed(nodes)
            for _, v in node.settings
            if isinstance(v, float) and 0 < v <= LARGEST_EPSILON
        }
        for nodes in (candidate, reference)
    )
    if len(mine) != 1 or len(others) != 1:
        return None
    (value, node), other = mine.popitem(), next(iter(others))
    return None if math.isclose(value, other, rel_tol=1e-6) else (node, other, value)


def differing_settings(candidate: Node, reference: Node) -> list[tuple[str, object, object]]:
    """Name, the other side's value and candidate."""

    def harmless(name: str, value: object) -> bool:
        # Sizes differ between a whole and its slices.
        return name in _SIZES or (type(value) is int and candidate.shape != reference.shape)

    other = dict(reference.settings)
    return [
        (name, other[name], value)
        for name, value in candidate.settings
        if name in other and repr(other[name]) != repr(value) and other[name] != value
        if not harmless(name, value)
    ]


def _set_otherwise(nodes: list[Node], reference: Node) -> Node | None:
    """Our one run of their op in their module, if its settings differ: nothing was left out."""
    like = [
        n
        for n in nodes
        if (n.op, n.output, n.place[:2]) == (reference.op, reference.output, reference.place[:2])
    ]
    return like[0] if len(like) == 1 and differing_settings(like[0], reference) else None


def _parts_earlier(reference: Suspects, candidate: Suspects) -> bool:
    """They run our first wrong op too, on something from another module that we do not have."""
    if candidate.first is None or reference.first is None:
        return False
    mine = candidate.nodes[candidate.first]
    if mine.place.module == reference.nodes[reference.first].place.module:
        return False
    here = (
        index for index in reference.active if reference.nodes[index].place[:2] == mine.place[:2]
    )
    counterpart = next((index for index in here if reference.nodes[index].op == mine.op), None)
    return counterpart is not None and reference.first in reference.upstream(counterpart)


def _twin(candidate: Suspects, reference: Suspects, index: int) -> int | None:
    """The same op on the same main operand; for a table, the same op in the same module."""
    node = candidate.nodes[index]
    in_phase = [i for i in reference.all if reference.nodes[i].place.phase == node.place.phase]
    for other in in_phase[:_TWINS_TRIED]:
        twin = reference.nodes[other]
        if (twin.op, twin.output) != (node.op, node.output):
            continue
        if not node.live and twin.place.module == node.place.module:
            return other
        for parent in node.parents:
            flows = (
                candidate.nodes[parent].live or candidate.nodes[parent].place.phase == "backward"
            )
            if flows and any(candidate.matching.same_value(parent, its) for its in twin.parents):
                return other
    return None


def _narrow(candidate: Suspects, reference: Suspects, index: int) -> tuple[int, int | None]:
    """Where both sides run this op alike, the fault came in through a mask, table or weight."""
    twin = _twin(candidate, reference, index)
    if twin is None or differing_settings(candidate.nodes[index], reference.nodes[twin]):
        return index, twin
    for earlier in candidate.upstream(index)[:-1]:
        node = candidate.nodes[earlier]
        if not node.origin.stored and (node.parents or node.fingerprint.energy):
            return earlier, _twin(candidate, reference, earlier)
    return index, twin


def _overwriter(nodes: list[Node], index: int) -> Node | None:
    """A later forward op that wrote into a tensor which this backward op had saved."""
    reader = nodes[index]
    for parent in reader.parents if reader.forward_index is not None else ():
        while nodes[parent].origin is Origin.VIEW:
            parent = nodes[parent].parents[0]
        writer, saved_at = nodes[parent], reader.forward_index or 0
        if writer.overwrites is None or writer.place.phase != "forward":
            continue
        existed = writer.overwrites <= saved_at or nodes[writer.overwrites].origin.stored
        if existed and parent > saved_at and writer.place[1:3] != reader.place[1:3]:
            return writer
    return None


def _mover(candidate: Suspects, reference: Suspects, index: int, twin: int) -> Node | None:
    """With the same op, settings and values, only the order of an operand is left to differ."""
    node, other = candidate.nodes[index], reference.nodes[twin]
    operands = list(zip(node.parents, other.parents, strict=False))
    alike = node.shape == other.shape and len(node.parents) == len(other.parents)
    if not alike or differing_settings(node, other):
        return None
    if not all(candidate.matching.exactly_equal(*pair) for pair in operands):
        return None
    for mine, its in operands:
        chain, arrangements = (
            _moves_behind(candidate.nodes, mine),
            _moves_behind(reference.nodes, its),
        )
        if not _arranged_alike(chain[0], arrangements[0]):
            strays = [n for n in chain[:-1] if not any(_arranged_alike(n, a) for a in arrangements)]
            if strays:
                return strays[-1]
    return None


def _combiner(candidate: Suspects, reference: Suspects, index: int, twin: int) -> Node | None:
    """A mean over a slice is not wrong for being unlike the mean over the whole."""
    node, other = candidate.nodes[index], reference.nodes[twin]
    on_slices = any(parent in candidate.matching.sliced for parent in node.parents)
    if not on_slices or node.shape != other.shape or differing_settings(node, other):
        return None
    users = (
        candidate.nodes[later]
        for later in candidate.active
        if index in candidate.nodes[later].parents
    )
    return next(users, None)


def _hand_written_user(candidate: Suspects, index: int) -> Node | None:
    """A step of autograd's own that only leads into a hand-written backward is not to blame."""

    def by_hand(node: Node) -> bool:
        return node.place.phase == "backward" and str(node.place.function).endswith(".backward")

    node = candidate.nodes[index]
    if node.place.phase != "backward" or node.place.module is None or by_hand(node):
        return None
    users = (user for user in candidate.region() if index in user.parents)
    return next(filter(by_hand, users), None)


def _moves_behind(nodes: list[Node], index: int) -> list[Node]:
    chain = [nodes[index]]
    while chain[-1].origin in (Origin.VIEW, Origin.MOVED) and chain[-1].parents:
        chain.append(nodes[chain[-1].parents[0]])
    return chain


def _arranged_alike(candidate: Node, reference: Node) -> bool:
    # Another order changes the weighted sum by about the values' own size.
    same_order = abs(candidate.ordering - reference.ordering) <= 1e-6 * candidate.scale
    return same_order and (candidate.shape, candidate.strides) == (
        reference.shape,
        reference.strides,
    )
