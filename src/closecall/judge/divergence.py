"""Where other maths starts: the first value that the other side lacks and that reaches a result."""

from collections.abc import Sequence
from dataclasses import dataclass

from closecall.judge.matching import Matching
from closecall.model.graph import Node, Origin

# A twin is looked for only near the start of the other side's unmatched values.
_TWINS_TRIED = 200


@dataclass(frozen=True)
class Divergence:
    """The node to blame, with what is needed to explain it."""

    node: Node
    # The node is the reference's: the candidate leaves that step out.
    omitted: bool = False
    # The same op on the other side, where there is one.
    twin: Node | None = None
    # It moves the right values to the wrong positions.
    rearranges: bool = False
    # It wrote over a tensor that autograd had saved.
    overwrites_saved: bool = False
    # Each side's unmatched values that lead to the first wrong one or share its module.
    ours: tuple[Node, ...] = ()
    theirs: tuple[Node, ...] = ()


class Suspects:
    """One side's unexplained values upstream of its differing results, in the order they ran."""

    def __init__(
        self, matching: Matching, results: Sequence[Sequence[int]], backward: bool
    ) -> None:
        self.matching, self.nodes = matching, matching.ours.nodes
        self.unexplained = matching.unexplained()
        reach = [0] * len(self.nodes)
        for bit, nodes in enumerate(results):
            for node in nodes:
                reach[node] |= 1 << bit
        for index in reversed(range(len(self.nodes))):
            for parent in self.nodes[index].parents:
                reach[parent] |= reach[index]
        self.all = [index for index, bits in enumerate(reach) if bits and self.unexplained[index]]
        ops = [index for index in self.all if not self.nodes[index].origin.stored]
        if backward:
            ops = [i for i in ops if self.nodes[i].place.phase == "backward"] or ops
        # Masks and tables are often built long before their use, and spelled differently for no
        # harm. They are blamed only once the first wrong activation points at them.
        self.active = [
            i for i in ops if backward or (self.nodes[i].live and self.nodes[i].from_input)
        ] or ops
        # A harmless partial sum that feeds one wrong gradient may run before the fault that feeds all.
        self.first = max(self.active, key=lambda index: reach[index].bit_count(), default=None)

    def upstream(self, index: int) -> list[int]:
        """The unexplained values that a node is computed from, itself included."""
        found, pending = {index}, [index]
        while pending:
            for parent in self.nodes[pending.pop()].parents:
                if self.unexplained[parent] and parent not in found:
                    found.add(parent)
                    pending.append(parent)
        return sorted(found)

    def region(self) -> tuple[Node, ...]:
        if self.first is None:
            return ()
        place = self.nodes[self.first].place
        alongside = [
            i for i in self.active if i > self.first and self.nodes[i].place[:2] == place[:2]
        ]
        return tuple(self.nodes[index] for index in (*self.upstream(self.first), *alongside))


def find_divergence(ours: Suspects, theirs: Suspects) -> Divergence | None:
    """`ours` is the candidate."""
    context = {"ours": ours.region(), "theirs": theirs.region()}
    if ours.first is None or _is_omitted(ours, theirs):
        if theirs.first is None:
            return None
        return Divergence(theirs.nodes[theirs.first], omitted=True, **context)  # type: ignore[arg-type]
    index, twin = _narrow(ours, theirs, ours.first)
    node = ours.nodes[index]
    found: dict[str, object] = {"node": node, "twin": None if twin is None else theirs.nodes[twin]}
    if writer := _overwriter(ours, node):
        found = {"node": writer, "overwrites_saved": True}
    elif twin is not None and (mover := _mover(ours, theirs, index, twin)):
        found = {"node": mover, "rearranges": True}
    elif node.origin is Origin.VIEW and node.parents[0] not in ours.matching.partners:
        # Another slice of this tensor was right, which cleared an op that is wrong in part.
        while node.origin is Origin.VIEW:
            node = ours.nodes[node.parents[0]]
        found = {"node": node if not node.origin.stored else ours.nodes[index]}
    return Divergence(**found, **context)  # type: ignore[arg-type]


def _is_omitted(ours: Suspects, theirs: Suspects) -> bool:
    """The candidate's first wrong op is one that the reference runs too, after one that it lacks."""
    if ours.first is None or theirs.first is None:
        return False
    mine, other = ours.nodes[ours.first], theirs.nodes[theirs.first]
    if mine.place.module == other.place.module:
        return False
    sites = [{(n.place.phase, n.place.module, n.op) for n in s.nodes} for s in (ours, theirs)]
    later = {
        (n.place.phase, n.place.module, n.op) for n in (theirs.nodes[i] for i in theirs.active)
    }
    return (mine.place.phase, mine.place.module, mine.op) in later and (
        (other.place.phase, other.place.module, other.op) not in sites[0]
        or (
            _count(ours, other) < _count(theirs, other)
            and _count(ours, mine) == _count(theirs, mine)
        )
    )


def _count(side: Suspects, like: Node) -> int:
    return sum(node.op == like.op and node.place[:2] == like.place[:2] for node in side.nodes)


def _twin(ours: Suspects, theirs: Suspects, index: int) -> int | None:
    node = ours.nodes[index]
    start = [i for i in theirs.all if theirs.nodes[i].place.phase == node.place.phase][
        :_TWINS_TRIED
    ]
    for other in start:
        twin = theirs.nodes[other]
        if (twin.op, twin.output) == (node.op, node.output):
            shared = [
                parent
                for parent in node.parents
                if any(ours.matching.same_value(parent, p) for p in twin.parents)
            ]
            if any(ours.nodes[p].live for p in shared) or (
                not node.live and twin.place.module == node.place.module
            ):
                return other
    return None


def _narrow(ours: Suspects, theirs: Suspects, index: int) -> tuple[int, int | None]:
    """Where both sides run this op alike, the fault came in through a mask, table or weight."""
    twin = _twin(ours, theirs, index)
    if twin is None or differing_settings(ours.nodes[index], theirs.nodes[twin]):
        return index, twin
    earlier = [i for i in ours.upstream(index)[:-1] if not ours.nodes[i].origin.stored]
    earlier = [
        i for i in earlier if ours.nodes[i].fingerprint.energy or ours.nodes[i].parents
    ] or earlier
    return (earlier[0], _twin(ours, theirs, earlier[0])) if earlier else (index, twin)


def differing_settings(ours: Node, theirs: Node) -> list[tuple[str, object, object]]:
    """Name, the other side's value and ours. Sizes differ for no harm between whole and slice."""
    other = dict(theirs.settings)
    return [
        (name, other[name], value)
        for name, value in ours.settings
        if name in other
        and other[name] != value
        and value == value
        and not (
            name in ("size", "shape", "input_sizes")
            or (
                ours.shape != theirs.shape
                and isinstance(value, int)
                and not isinstance(value, bool)
            )
        )
    ]


def _overwriter(ours: Suspects, node: Node) -> Node | None:
    if node.forward_index is None:
        return None
    for parent in node.parents:
        writer = ours.nodes[parent]
        while writer.origin is Origin.VIEW:
            writer = ours.nodes[(parent := writer.parents[0])]
        if writer.overwrites is not None and writer.place.phase == "forward":
            made = ours.nodes[writer.overwrites]
            saved_by_then = writer.overwrites <= node.forward_index or made.origin.stored
            if (
                saved_by_then
                and parent > node.forward_index
                and writer.place[1:3] != node.place[1:3]
            ):
                return writer
    return None


def _mover(ours: Suspects, theirs: Suspects, index: int, twin: int) -> Node | None:
    """With the same op, settings and values, only the order of an operand is left to differ."""
    node, other = ours.nodes[index], theirs.nodes[twin]
    operands = list(zip(node.parents, other.parents, strict=False))
    if differing_settings(node, other) or node.shape != other.shape:
        return None
    if not all(ours.matching.same_value(*pair) for pair in operands):
        return None
    for mine, its in operands:
        arrangements = [theirs.nodes[i] for i in _moves_behind(theirs, its)]
        chain = [ours.nodes[i] for i in _moves_behind(ours, mine)]
        if not _arranged_alike(chain[0], arrangements[0]):
            strays = [n for n in chain[:-1] if not any(_arranged_alike(n, a) for a in arrangements)]
            if strays:
                return strays[-1]
    return None


def _moves_behind(side: Suspects, index: int) -> list[int]:
    chain = [index]
    while (node := side.nodes[chain[-1]]).origin in (Origin.VIEW, Origin.MOVED) and node.parents:
        chain.append(node.parents[0])
    return chain


def _arranged_alike(ours: Node, theirs: Node) -> bool:
    same_order = abs(ours.ordering - theirs.ordering) <= 1e-9 * (ours.scale + abs(ours.ordering))
    return same_order and (ours.shape, ours.strides) == (theirs.shape, theirs.strides)
