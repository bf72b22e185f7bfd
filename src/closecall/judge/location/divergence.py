"""Where other maths starts: which of the two sides' suspects is to blame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from closecall.align.structure import base_of, is_copy
from closecall.judge.location import orderings
from closecall.judge.location.op_words import differing_settings
from closecall.judge.location.reordering import Reordering, find_reordering, moved_op
from closecall.judge.location.spans import Span, SpanFinder
from closecall.judge.location.suspects import Suspects, only_moves
from closecall.types.graph import Node, Origin
from closecall.types.roles import CANDIDATE, REFERENCE

# The same op is looked for only near the start of the other side's suspects.
_SUSPECTS_TRIED = 200
# Norms guard their division with 1e-12 to 1e-3; scales and rates are larger.
LARGEST_EPSILON = 1e-3
# Two spellings of one formula take fewer ops than this. Beyond it, the alignment has a hole.
LONGEST_SPAN = 40


class Fault(Enum):
    COMPUTES = auto()
    # The node is the reference's: the candidate leaves that step out.
    OMITTED = auto()
    # It moves the right values to the wrong positions.
    REARRANGES = auto()
    # It takes another part of the right value.
    SELECTS = auto()
    # It writes over a tensor that autograd has saved.
    OVERWRITES = auto()
    # It puts together what the same op gave for each slice, and gets another whole.
    COMBINES = auto()
    # It belongs to one of two steps that the reference runs in the other order.
    REORDERS = auto()


@dataclass(frozen=True)
class Divergence:
    node: Node
    fault: Fault
    # The same op in the reference, where there is one.
    match: Node | None
    # Each side's unmatched values around the first wrong one.
    candidate: tuple[Node, ...]
    reference: tuple[Node, ...]
    span: Span | None = None
    # For each side, the nodes from the last values that match to the end of the span.
    steps: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    reordering: Reordering | None = None


def find_divergence(
    reference: Suspects, candidate: Suspects, spans: SpanFinder | None
) -> Divergence | None:
    """Without `spans`, nothing but their values relates the two sides."""
    span = spans.first() if spans else None
    if spans and span:
        reference, candidate = spans.suspects(span, REFERENCE), spans.suspects(span, CANDIDATE)
    if (blamed := _blamed(reference, candidate, span)) is None:
        return None
    index, fault, match = blamed
    regions = candidate.region(), reference.region()
    if spans and match is None and (swap := find_reordering(reference, candidate)):
        node, span = moved_op(candidate.nodes, swap), spans.at(swap.ends)
        return Divergence(node, Fault.REORDERS, None, *regions, span, swap.steps, swap)
    steps = _steps(reference, span, REFERENCE), _steps(candidate, span, CANDIDATE)
    readers = spans.readers(span.ends) if spans and span else []
    writers = (_overwriter(candidate.nodes, reader) for _, reader in readers)
    if (writer := next(filter(None, writers), None)) is not None:
        index, fault, match = writer, Fault.OVERWRITES, None
    elif spans and match is None and (parts := orderings.other_part(reference, candidate)):
        (match, index), fault = parts, Fault.SELECTS
        span, steps = spans.at(parts), ((match,), (index,))
    elif spans and match is None and (moved := orderings.misordered_input(candidate)):
        (match, index), fault = moved, Fault.REARRANGES
        span, steps = spans.at(moved), orderings.moves_to(candidate.matching, moved)
    elif fault is Fault.REARRANGES and match is not None:
        reader = match, candidate.first or index
        if spans and (earlier := orderings.first_misordered(candidate.matching, reader)) != reader:
            reader, span, match = earlier, spans.at(earlier), earlier[REFERENCE]
            index = orderings.misordered_operand(candidate.matching, *reader) or index
        steps = orderings.moves_into(candidate.matching, *reader, index)
    elif spans and match is not None and any(map(_is_long, (reference, candidate))):
        span = spans.at((match, index)) if fault is Fault.COMPUTES else None
        steps = tuple(reference.upstream(match)), tuple(candidate.upstream(index))
    node = (reference if fault is Fault.OMITTED else candidate).nodes[index]
    other = None if match is None else reference.nodes[match]
    return Divergence(node, fault, other, *regions, span, steps)


def odd_constants(
    candidate: Sequence[Node], reference: Sequence[Node]
) -> tuple[Node, float, float] | None:
    """If each side has just one epsilon and those differ: the candidate's node, and both values.

    A fused op matches no op of its spelled-out form, but both must hold the same small constant.
    """
    own, others = (
        {
            v: node
            for node in reversed(nodes)
            for _, v in node.settings
            if isinstance(v, float) and 0 < v <= LARGEST_EPSILON
        }
        for nodes in (candidate, reference)
    )
    if len(own) != 1 or len(others) != 1:
        return None
    (value, node), other = own.popitem(), next(iter(others))
    return None if math.isclose(value, other, rel_tol=1e-6) else (node, other, value)


def _blamed(
    reference: Suspects, candidate: Suspects, span: Span | None
) -> tuple[int, Fault, int | None] | None:
    """The node, what is wrong with it, and the same op in the reference."""
    index = _first_that_acts(candidate, reference) if span else candidate.first
    if index is None or _reference_differs_earlier(reference, candidate):
        if (omitted := _first_that_acts(reference, candidate) or reference.first) is None:
            return None if candidate.first is None else (candidate.first, Fault.COMPUTES, None)
        if (setter := _set_otherwise(candidate.nodes, reference.nodes[omitted])) is not None:
            return setter, Fault.COMPUTES, omitted
        return omitted, Fault.OMITTED, None
    if (writer := _overwriter(candidate.nodes, index)) is not None:
        return writer, Fault.OVERWRITES, None
    match = _same_op(candidate, reference, index, span)
    if match is None:
        odd = odd_constants(candidate.region(), reference.region())
        holder = next((i for i in candidate.all if odd and candidate.nodes[i] is odd[0]), None)
        return holder or _hand_written_user(candidate, index) or index, Fault.COMPUTES, None
    if differing_settings(reference.nodes[match], candidate.nodes[index]):
        return index, Fault.COMPUTES, match
    if (mover := orderings.misordered_operand(candidate.matching, match, index)) is not None:
        return mover, Fault.REARRANGES, match
    if (combiner := _combiner(candidate, reference, index, match)) is not None:
        return combiner, Fault.COMBINES, match
    # Of a chunk's table, no part is paired with the whole. It is to blame if that whole is right.
    computes = (i for i in reference.upstream(match)[:-1] if not only_moves(reference.nodes[i]))
    resized = candidate.nodes[index].shape != reference.nodes[match].shape
    if span is None or span.ends[CANDIDATE] != index or (resized and not any(computes)):
        # Both sides run this op alike, so the fault came in through a mask, table or weight.
        for earlier in candidate.upstream(index)[:-1]:
            node = candidate.nodes[earlier]
            made = not node.origin.stored and (node.parents or node.fingerprint.energy)
            if made and (span is None or not only_moves(node)):
                return earlier, Fault.COMPUTES, _same_op(candidate, reference, earlier, None)
    return index, Fault.COMPUTES, match


def _first_that_acts(own: Suspects, other: Suspects) -> int | None:
    """The first op that computes. If none does, the movement itself is the fault."""
    if own.first is None:
        return None
    if not only_moves(own.nodes[own.first]):
        # A table starts with a harmless `arange`, so it is known by its last step.
        made = [index for index in own.active if not only_moves(own.nodes[index])]
        return own.first if own.in_flow(own.first) or own.nodes[own.first].live else made[-1]
    moves = [i for i in own.active if not is_copy(own.nodes, i) and own.nodes[i].parents]
    gathers = [index for index in moves if own.nodes[index].origin is Origin.MOVED]
    if other.first is not None and not only_moves(other.nodes[other.first]):
        # A view cannot stand for a computation, so that step is left out. But a slice of the
        # same op's result is the wrong slice.
        op = other.nodes[other.first].op
        slices = (i for i in moves if own.nodes[base_of(own.nodes, i)].op == op)
        return next(iter(gathers), next(slices, None))
    shared = {(other.nodes[i].op, other.nodes[i].shape, other.nodes[i].settings) for i in other.all}
    unlike = [
        i
        for i in gathers
        if (own.nodes[i].op, own.nodes[i].shape, own.nodes[i].settings) not in shared
    ]
    return next(iter(unlike or moves), None)


def _is_long(suspects: Suspects) -> bool:
    return sum(not only_moves(suspects.nodes[index]) for index in suspects.active) > LONGEST_SPAN


def _steps(suspects: Suspects, span: Span | None, side: int) -> tuple[int, ...]:
    """Of a long stretch, only the start."""
    if span and not suspects.all and span.ends[side] not in suspects.matching.partners:
        # The other side has only a part of this value right.
        return tuple(sorted({base_of(suspects.nodes, span.ends[side]), span.ends[side]}))
    if span and not _is_long(suspects):
        return tuple(suspects.all)
    if suspects.first is None:
        return ()
    place = suspects.nodes[suspects.first].place
    here = (
        i
        for i in suspects.active
        if i >= suspects.first and suspects.nodes[i].place[:3] == place[:3]
    )
    return tuple(suspects.upstream(list(here)[:LONGEST_SPAN][-1]))


def _set_otherwise(nodes: list[Node], omitted: Node) -> int | None:
    """The candidate's one run of that op in that module, if only its settings differ."""
    wanted = omitted.op, omitted.output, omitted.place[:2]
    like = [i for i, node in enumerate(nodes) if (node.op, node.output, node.place[:2]) == wanted]
    return like[0] if len(like) == 1 and differing_settings(omitted, nodes[like[0]]) else None


def _reference_differs_earlier(reference: Suspects, candidate: Suspects) -> bool:
    """It runs the candidate's first wrong op too, on a value from a module of its own."""
    if candidate.first is None or reference.first is None:
        return False
    wrong = candidate.nodes[candidate.first]
    if wrong.place.module == reference.nodes[reference.first].place.module:
        return False
    here = (i for i in reference.active if reference.nodes[i].place[:2] == wrong.place[:2])
    same = next((index for index in here if reference.nodes[index].op == wrong.op), None)
    return same is not None and reference.first in reference.upstream(same)


def _same_op(candidate: Suspects, reference: Suspects, index: int, span: Span | None) -> int | None:
    """The same op on the same main operand; for a table, the same op in the same module."""
    node = candidate.nodes[index]
    if span and span.ends[CANDIDATE] == index and span.ends[REFERENCE] == reference.first:
        return reference.first if reference.nodes[span.ends[REFERENCE]].op == node.op else None
    in_phase = [i for i in reference.all if reference.nodes[i].place.phase == node.place.phase]
    for other in in_phase[:_SUSPECTS_TRIED]:
        same = reference.nodes[other]
        if (same.op, same.output) != (node.op, node.output):
            continue
        if not node.live and span is None and same.place.module == node.place.module:
            return other
        for parent in node.parents:
            operand = candidate.nodes[parent]
            flows = operand.live == node.live or operand.place.phase == "backward"
            if flows and any(candidate.matching.same_value(parent, its) for its in same.parents):
                return other
    return None


def _overwriter(nodes: list[Node], index: int) -> int | None:
    """A later forward op that wrote into a tensor which this backward op had saved."""
    reader = nodes[index]
    for operand in reader.parents if reader.forward_index is not None else ():
        parent = base_of(nodes, operand)
        writer, saved_at = nodes[parent], reader.forward_index or 0
        if writer.overwrites is None or writer.place.phase != "forward":
            continue
        existed = writer.overwrites <= saved_at or nodes[writer.overwrites].origin.stored
        if existed and parent > saved_at and writer.place[1:3] != reader.place[1:3]:
            return parent
    return None


def _combiner(candidate: Suspects, reference: Suspects, index: int, match: int) -> int | None:
    """A mean over a slice is not wrong for being unlike the mean over the whole."""
    node = candidate.nodes[index]
    on_slices = any(parent in candidate.matching.sliced for parent in node.parents)
    if not on_slices or node.shape != reference.nodes[match].shape:
        return None
    return next((i for i in candidate.active if index in candidate.nodes[i].parents), None)


def _hand_written_user(candidate: Suspects, index: int) -> int | None:
    """A step of autograd's own that only leads into a hand-written backward is not to blame."""
    node = candidate.nodes[index]
    if node.place.phase != "backward" or node.place.module is None or is_hand_written(node):
        return None
    users = (i for i in candidate.active if index in candidate.nodes[i].parents)
    return next((i for i in users if is_hand_written(candidate.nodes[i])), None)


def is_hand_written(node: Node) -> bool:
    return node.place.phase == "backward" and str(node.place.function).endswith(".backward")
