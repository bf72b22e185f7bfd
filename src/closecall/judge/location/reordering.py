"""Two steps that both sides run, in opposite orders, such as a norm and a rotation."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from closecall.align.names import public_module
from closecall.align.structure import NodePair, is_copy, source_of
from closecall.align.values import Matching
from closecall.judge.location.op_words import SIZES, op_list, op_name
from closecall.judge.location.suspects import Suspects
from closecall.types.graph import Node, Origin
from closecall.types.roles import CANDIDATE, REFERENCE

# Room for a whole attention block as one of the two steps.
_MOST_OPS = 60
# A step of more ops than this is called by its function.
_OPS_LISTED = 3


class Reordering(NamedTuple):
    # Where both sides have run both steps.
    ends: NodePair
    # For each side, its nodes from the value that both start from to its end.
    steps: tuple[tuple[int, ...], tuple[int, ...]]
    # The candidate's ops of the step that it runs first, and of the other.
    early: tuple[int, ...]
    late: tuple[int, ...]


def find_reordering(reference: Suspects, candidate: Suspects) -> Reordering | None:
    """The same ops, with the same settings and tables, on the same value, in another order."""
    nodes, matching = (reference.nodes, candidate.nodes), candidate.matching
    if (start := _shared_start(reference, candidate)) is None:
        return None
    known: dict[object, tuple[int, ...]] = {}
    for path in _paths(nodes[REFERENCE], start[REFERENCE]):
        known.setdefault(_tally(_signatures(nodes[REFERENCE], path, start[REFERENCE])), path)
    for path in _paths(nodes[CANDIDATE], start[CANDIDATE]):
        own = _signatures(nodes[CANDIDATE], path, start[CANDIDATE])
        if (other := known.get(_tally(own))) is None or matching.same_value(path[-1], other[-1]):
            continue
        expected = _signatures(nodes[REFERENCE], other, start[REFERENCE])
        order, wanted = list(own.values()), list(expected.values())
        for cut in range(1, len(order)):
            if order != wanted == order[cut:] + order[:cut]:
                early, late = tuple(own)[:cut], tuple(own)[cut:]
                if _is_swap(nodes, (tuple(expected), tuple(own)), cut):
                    return Reordering((other[-1], path[-1]), (other, path), early, late)
    return None


def moved_op(nodes: list[Node], found: Reordering) -> Node:
    """The end of the step that lies in a deeper module, since the other is the code around it."""
    step = max(found.early, found.late, key=lambda step: min(len(_path(nodes[i])) for i in step))
    return nodes[step[-1]]


def reordering_cause(nodes: list[Node], found: Reordering) -> str:
    steps = [[nodes[index] for index in step] for step in (found.early, found.late)]
    early, late = _title(*steps), _title(*steps[::-1])
    return f"the reference runs {early} after {late}, and the candidate before it"


def _shared_start(reference: Suspects, candidate: Suspects) -> NodePair | None:
    """The right value that the first wrong op is given."""
    for side, own in ((CANDIDATE, candidate), (REFERENCE, reference)):
        if (start := _right_operand(own)) is not None:
            equal = _equal(own.matching, start)
            if equal is not None:
                return (equal, start) if side == CANDIDATE else (start, equal)
    return None


def _right_operand(own: Suspects) -> int | None:
    if own.first is None or own.nodes[own.first].place.phase != "forward":
        return None
    operands = (p for index in own.upstream(own.first) for p in own.nodes[index].parents)
    right = [p for p in operands if p in own.matching.partners and own.in_flow(p)]
    largest = max(right, key=lambda index: own.nodes[index].fingerprint.numel, default=None)
    return None if largest is None else source_of(own.nodes, largest)


def _equal(matching: Matching, index: int) -> int | None:
    return min((source_of(matching.other.nodes, i) for i in matching.equal_to(index)), default=None)


def _paths(nodes: list[Node], start: int) -> Iterator[tuple[int, ...]]:
    """For each value that is computed from `start`, the nodes between them."""
    between: dict[int, set[int]] = {start: set()}
    for index in range(start + 1, len(nodes)):
        if behind := [between[parent] for parent in nodes[index].parents if parent in between]:
            between[index] = {index}.union(*behind)
            if sum(_acts(nodes, step) for step in between[index]) > _MOST_OPS:
                return
            if nodes[index].origin is Origin.COMPUTED:
                yield tuple(sorted(between[index]))


def _acts(nodes: list[Node], index: int) -> bool:
    return nodes[index].origin is not Origin.VIEW and not is_copy(nodes, index)


def _signatures(nodes: list[Node], path: tuple[int, ...], start: int) -> dict[int, object]:
    """Each op with its settings, and the sizes of the weights and tables that it reads."""
    inside = {start, *path}

    def signature(node: Node) -> object:
        read = (nodes[parent].fingerprint for parent in node.parents if parent not in inside)
        settings = [setting for setting in node.settings if setting[0] not in SIZES]
        return op_name(node.op), node.output, repr(settings), *(f"{f.energy:.9g}" for f in read)

    return {index: signature(nodes[index]) for index in path if _acts(nodes, index)}


def _tally(signatures: dict[int, object]) -> object:
    return frozenset(Counter(signatures.values()).items())


def _is_swap(
    nodes: tuple[list[Node], list[Node]], ops: tuple[tuple[int, ...], tuple[int, ...]], cut: int
) -> bool:
    """On each side the second step reads the first. Branches may run in any order."""

    def reads(own: list[Node], first: tuple[int, ...], second: tuple[int, ...]) -> bool:
        return any(source_of(own, p) == first[-1] for index in second for p in own[index].parents)

    cuts = len(ops[REFERENCE]) - cut, cut
    return all(
        reads(own, run[:at], run[at:]) for own, run, at in zip(nodes, ops, cuts, strict=True)
    )


def _title(step: list[Node], other: list[Node]) -> str:
    """Its modules, and for its other ops their function or their names."""
    paths = [_path(node) for node in (*step, *other)]
    levels = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))
    depth = len(list(levels))
    # An index alone would name nothing.
    modules = [
        ".".join(path[: depth + 1]) if path[depth].isdecimal() else path[depth]
        for path in map(_path, step)
        if len(path) > depth
    ]
    loose = [node for node in step if len(_path(node)) == depth]
    function = loose[-1].place.function if len(loose) > _OPS_LISTED else None
    if not function or function in {node.place.function for node in other}:
        function = op_list(loose)
    text = ", ".join(filter(None, dict.fromkeys((*modules, function))))
    return f"[{text}]" if ", " in text else text


def _path(node: Node) -> list[str]:
    return module.split(".") if (module := public_module(node.place.module)) else []
