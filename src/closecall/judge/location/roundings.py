"""Where two sides with the same maths round otherwise, and how each computes that value."""

import dataclasses

from closecall.align.alignment import Alignment
from closecall.align.names import public_module, unwrapped
from closecall.align.structure import base_of, source_of
from closecall.align.values import Matching, ancestors
from closecall.judge.location.culprits import Blame
from closecall.judge.location.divergence import LONGEST_SPAN
from closecall.judge.location.expressions import Writer
from closecall.judge.location.op_words import differing_settings
from closecall.judge.location.suspects import only_moves
from closecall.types.explanation import Explanation
from closecall.types.finding import Culprit
from closecall.types.graph import Node, Origin
from closecall.types.roles import CANDIDATE, REFERENCE


def first_with_other_bits(alignment: Alignment, results: list[int]) -> Node | None:
    """The first value that is the same in exact arithmetic and not in real."""
    (reference, nodes), matching = alignment.nodes, alignment.by_value()
    for index in sorted(ancestors(nodes, results)):
        node = nodes[index]
        if index not in matching.partners or index in matching.sliced:
            continue
        other = reference[matching.partners[index][0]]
        # In float64 the shadow is the real value, so no error shows.
        rounded = node.error or other.error or node.roundoff == other.roundoff
        maker = nodes[made := base_of(nodes, index)]
        named = maker.name if maker.origin.stored else maker.place.source
        if other.bits != node.bits and rounded and named and node.scale:
            return _first_unlike(alignment, made) or maker
    return None


def with_computations(alignment: Alignment, blame: Blame) -> Blame:
    """For a loss of digits: both sides' way to the first value after it that they share."""
    (reference, nodes), matching = alignment.nodes, alignment.by_value()
    if blame.culprit is None or (start := _node_of(nodes, blame.culprit)) is None:
        return blame
    reached = {start}
    for index in range(start, len(nodes)):
        if index != start and reached.isdisjoint(nodes[index].parents):
            continue
        reached.add(index)
        if len(reached) > LONGEST_SPAN:
            break
        if index in matching.partners and nodes[index].origin is Origin.COMPUTED:
            end = source_of(reference, matching.partners[index][0])
            own = _unmatched_behind(matching, index) | (reached & ancestors(nodes, [index]))
            steps = sorted(_unmatched_behind(alignment.by_value(REFERENCE), end)), sorted(own)
            return _explained(alignment, blame, steps, nodes[start])
    return _explained(alignment, blame, ([], [start]), nodes[start])


def _explained(
    alignment: Alignment, blame: Blame, steps: tuple[list[int], list[int]], blamed: Node
) -> Blame:
    assert blame.culprit is not None
    computations = list(Writer(alignment, steps, casts=True).computations(None, blamed))
    dtypes = [
        nodes[own[-1]].dtype for nodes, own in zip(alignment.nodes, steps, strict=True) if own
    ]
    for at, (computation, dtype) in enumerate(zip(computations, dtypes, strict=True)):
        computations[at] = dataclasses.replace(
            computation, expression=f"{computation.expression}, in {dtype}"
        )
    explanation = Explanation(
        op=blame.culprit.op, source=blame.culprit.source, computations=tuple(computations)
    )
    return dataclasses.replace(blame, explanation=explanation)


def _node_of(nodes: list[Node], culprit: Culprit) -> int | None:
    """Of several runs of the culprit's line, the first that adds an error."""

    def fits(node: Node) -> bool:
        if culprit.op is None:
            return bool(node.name) and unwrapped(node.name or "") == unwrapped(culprit.tensor or "")
        place = node.place
        same = (node.op, place.phase, place.source) == (culprit.op, culprit.phase, culprit.source)
        return same and public_module(place.module) in (None, culprit.module)

    runs = [index for index, node in enumerate(nodes) if fits(node)]
    return next((index for index in runs if nodes[index].error), runs[0] if runs else None)


def _unmatched_behind(matching: Matching, end: int, most: float = LONGEST_SPAN) -> set[int]:
    """`end`, and the nearest values behind it that only this side has."""
    nodes, found = matching.own.nodes, [end]
    seen = {end}
    for index in found:
        for parent in nodes[index].parents:
            if parent not in matching.partners and parent not in seen and len(found) < most:
                found.append(parent)
                seen.add(parent)
    return seen


def _first_unlike(alignment: Alignment, end: int) -> Node | None:
    """Behind padding, bits can be compared only many modules later.

    They then differ from the first op on that the sides run with other settings or tables.
    """
    nodes, matching = alignment.nodes[CANDIDATE], alignment.by_value()
    stretch = _unmatched_behind(matching, end, most=len(nodes))
    computing = [i for i in sorted(stretch) if nodes[i].live and nodes[i].origin is Origin.COMPUTED]
    if len({nodes[index].place.module for index in computing}) < 2:
        return None
    paired = {
        c: r for r, c in alignment.by_structure if alignment.nodes[REFERENCE][r].op == nodes[c].op
    }
    for index in computing:
        node = nodes[index]
        if index not in paired or differing_settings(
            alignment.nodes[REFERENCE][paired[index]], node
        ):
            return node
        tables = (nodes[source_of(nodes, p)] for p in node.parents if p in stretch)
        if any(
            not (table.live or only_moves(table)) and table.precision.rounds for table in tables
        ):
            return node
    return None
