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
    ours: tuple[Node, ...]
    theirs: tuple[Node, ...]


def find_divergence(ours: Suspects, theirs: Suspects) -> Divergence | None:
    """`ours` is the candidate."""

    def blaming(node: Node, fault: Fault, twin: int | None = None) -> Divergence:
        other = None if twin is None else theirs.nodes[twin]
        return Divergence(node, fault, other, ours.region(), theirs.region())

    if ours.first is None or _parts_earlier(theirs, ours):
        if theirs.first is None:
            return None
        if (setter := _set_otherwise(ours.nodes, theirs.nodes[theirs.first])) is not None:
            return blaming(setter, Fault.COMPUTES, theirs.first)
        return blaming(theirs.nodes[theirs.first], Fault.OMITTED)
    if writer := _overwriter(ours.nodes, ours.first):
        return blaming(writer, Fault.OVERWRITES)
    index, twin = _narrow(ours, theirs, ours.first)
    if twin is not None and (mover := _mover(ours, theirs, index, twin)):
        return blaming(mover, Fault.REARRANGES)
    if twin is not None and (combiner := _combiner(ours, theirs, index, twin)):
        return blaming(combiner, Fault.COMBINES)
    if twin is None and (odd := odd_constants(ours.region(), theirs.region())):
        return blaming(odd[0], Fault.COMPUTES)
    if twin is None and (by_hand := _hand_written_user(ours, index)):
        return blaming(by_hand, Fault.COMPUTES)
    return blaming(ours.nodes[index], Fault.COMPUTES, twin)


def odd_constants(ours: Sequence[Node], theirs: Sequence[Node]) -> tuple[Node, float, float] | None:
    """Our node, their value and ours, if each side has just one epsilon and those differ.

    A fused op has no twin in its spelled-out form, but both must hold the same small constant.
    """
    mine, others = (
        {
            v: node
            for node in reversed(nodes)
            for _, v in node.settings
            if isinstance(v, float) and 0 < v <= LARGEST_EPSILON
        }
        for nodes in (ours, theirs)
    )
    if len(mine) != 1 or len(others) != 1:
        return None
    (value, node), other = mine.popitem(), next(iter(others))
    return None if math.isclose(value, other, rel_tol=1e-6) else (node, other, value)


def differing_settings(ours: Node, theirs: Node) -> list[tuple[str, object, object]]:
    """Name, the other side's value and ours."""

    def harmless(name: str, value: object) -> bool:
        # Sizes differ between a whole and its slices.
        return name in _SIZES or (type(value) is int and ours.shape != theirs.shape)

    other = dict(theirs.settings)
    return [
        (name, other[name], value)
        for name, value in ours.settings
        if name in other and repr(other[name]) != repr(value) and other[name] != value
        if not harmless(name, value)
    ]


def _set_otherwise(nodes: list[Node], theirs: Node) -> Node | None:
    """Our one run of their op in their module, if its settings differ: nothing was left out."""
    like = [
        n
        for n in nodes
        if (n.op, n.output, n.place[:2]) == (theirs.op, theirs.output, theirs.place[:2])
    ]
    return like[0] if len(like) == 1 and differing_settings(like[0], theirs) else None


def _parts_earlier(theirs: Suspects, ours: Suspects) -> bool:
    """They run our first wrong op too, on something from another module that we do not have."""
    if ours.first is None or theirs.first is None:
        return False
    mine = ours.nodes[ours.first]
    if mine.place.module == theirs.nodes[theirs.first].place.module:
        return False
    here = (index for index in theirs.active if theirs.nodes[index].place[:2] == mine.place[:2])
    counterpart = next((index for index in here if theirs.nodes[index].op == mine.op), None)
    return counterpart is not None and theirs.first in theirs.upstream(counterpart)


def _twin(ours: Suspects, theirs: Suspects, index: int) -> int | None:
    """The same op on the same main operand; for a table, the same op in the same module."""
    node = ours.nodes[index]
    in_phase = [i for i in theirs.all if theirs.nodes[i].place.phase == node.place.phase]
    for other in in_phase[:_TWINS_TRIED]:
        twin = theirs.nodes[other]
        if (twin.op, twin.output) != (node.op, node.output):
            continue
        if not node.live and twin.place.module == node.place.module:
            return other
        for parent in node.parents:
            flows = ours.nodes[parent].live or ours.nodes[parent].place.phase == "backward"
            if flows and any(ours.matching.same_value(parent, its) for its in twin.parents):
                return other
    return None


def _narrow(ours: Suspects, theirs: Suspects, index: int) -> tuple[int, int | None]:
    """Where both sides run this op alike, the fault came in through a mask, table or weight."""
    twin = _twin(ours, theirs, index)
    if twin is None or differing_settings(ours.nodes[index], theirs.nodes[twin]):
        return index, twin
    for earlier in ours.upstream(index)[:-1]:
        node = ours.nodes[earlier]
        if not node.origin.stored and (node.parents or node.fingerprint.energy):
            return earlier, _twin(ours, theirs, earlier)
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


def _mover(ours: Suspects, theirs: Suspects, index: int, twin: int) -> Node | None:
    """With the same op, settings and values, only the order of an operand is left to differ."""
    node, other = ours.nodes[index], theirs.nodes[twin]
    operands = list(zip(node.parents, other.parents, strict=False))
    alike = node.shape == other.shape and len(node.parents) == len(other.parents)
    if not alike or differing_settings(node, other):
        return None
    if not all(ours.matching.exactly_equal(*pair) for pair in operands):
        return None
    for mine, its in operands:
        chain, arrangements = _moves_behind(ours.nodes, mine), _moves_behind(theirs.nodes, its)
        if not _arranged_alike(chain[0], arrangements[0]):
            strays = [n for n in chain[:-1] if not any(_arranged_alike(n, a) for a in arrangements)]
            if strays:
                return strays[-1]
    return None


def _combiner(ours: Suspects, theirs: Suspects, index: int, twin: int) -> Node | None:
    """A mean over a slice is not wrong for being unlike the mean over the whole."""
    node, other = ours.nodes[index], theirs.nodes[twin]
    on_slices = any(parent in ours.matching.sliced for parent in node.parents)
    if not on_slices or node.shape != other.shape or differing_settings(node, other):
        return None
    users = (ours.nodes[later] for later in ours.active if index in ours.nodes[later].parents)
    return next(users, None)


def _hand_written_user(ours: Suspects, index: int) -> Node | None:
    """A step of autograd's own that only leads into a hand-written backward is not to blame."""

    def by_hand(node: Node) -> bool:
        return node.place.phase == "backward" and str(node.place.function).endswith(".backward")

    node = ours.nodes[index]
    if node.place.phase != "backward" or node.place.module is None or by_hand(node):
        return None
    users = (user for user in ours.region() if index in user.parents)
    return next(filter(by_hand, users), None)


def _moves_behind(nodes: list[Node], index: int) -> list[Node]:
    chain = [nodes[index]]
    while chain[-1].origin in (Origin.VIEW, Origin.MOVED) and chain[-1].parents:
        chain.append(nodes[chain[-1].parents[0]])
    return chain


def _arranged_alike(ours: Node, theirs: Node) -> bool:
    # Another order changes the weighted sum by about the values' own size.
    same_order = abs(ours.ordering - theirs.ordering) <= 1e-6 * ours.scale
    return same_order and (ours.shape, ours.strides) == (theirs.shape, theirs.strides)
