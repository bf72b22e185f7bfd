"""Activation patching: give one side the other's value, and see if they agree from there on."""

import dataclasses
import itertools

from torch import Tensor

from closecall.shadow import families
from closecall.shadow.call import plan_for
from closecall.shadow.tape import TapeStep
from closecall.shrinking import assertion
from closecall.shrinking.program import replay
from closecall.shrinking.running import arithmetic
from closecall.shrinking.shared import AlignedReplays, Ends
from closecall.types.precision import is_float
from closecall.types.roles import CANDIDATE, REFERENCE

# One later value that agrees may be a coincidence of two spellings.
_AGREEING_VALUES = 2
# Such values come soon after the patch or not at all.
_LATER_STEPS = 60
# Patching a harmless difference helps too, but hardly moves the result. A fault in one layer of a
# hundred moves it by this share of the gap.
_LEAST_SHARE = 0.003


def explains_the_fault(before: AlignedReplays, ends: Ends, *, may_recur: bool) -> bool:
    """Whether the sides agree onward when either is given the other's value.

    One direction would not do: a mask that is applied later also hides the unmasked value.
    Where the fault `may_recur` in a later layer, they need agree only for a while.
    """
    reference, candidate = (side.values for side in before.sides)
    right = ends.part_of(reference[ends.reference], candidate)
    wrong = reference[ends.reference].clone()
    ends.part_of(wrong, candidate).copy_(candidate[ends.candidate])

    def agree(after: AlignedReplays) -> bool:
        earlier, results = _results(before), _results(after)
        if assertion.gap(*results) <= before.tolerance:
            return True
        moved = max(map(assertion.gap, earlier, results))
        matters = moved >= _LEAST_SHARE * min(assertion.gap(*earlier), 1.0)
        return may_recur and matters and _later_values_agree(ends, before, after)

    try:
        return agree(_patched(before, CANDIDATE, ends.candidate, right)) and agree(
            _patched(before, REFERENCE, ends.reference, wrong)
        )
    except (RuntimeError, IndexError):
        return False


def _results(aligned: AlignedReplays) -> list[Tensor]:
    return [side.values[side.end] for side in aligned.sides]


def _patched(aligned: AlignedReplays, number: int, value: int, tensor: Tensor) -> AlignedReplays:
    sides, side = list(aligned.sides), aligned.sides[number]
    with arithmetic(wide=side.wide):
        values = replay(side.tape, side.steps, side.start, wide=side.wide, patch=(value, tensor))
    sides[number] = dataclasses.replace(side, values=values)
    return AlignedReplays(sides, aligned.tolerance)


def _later_values_agree(ends: Ends, before: AlignedReplays, after: AlignedReplays) -> bool:
    """Whether the patch has made values equal in another module or function."""
    candidate = before.sides[CANDIDATE]
    made_at = candidate.tape.values[ends.candidate].step or 0
    home = candidate.made(ends.candidate).place
    later = (candidate.tape.steps[number] for number in candidate.steps if number > made_at)
    elsewhere = (s for s in later if s.outputs and s.place[:3] != home[:3] and not _only_moves(s))
    agreeing = (
        step
        for step in itertools.islice(elsewhere, _LATER_STEPS)
        if _agrees(step, ends, after, before) and not _agrees(step, ends, before, before)
    )
    return len(list(itertools.islice(agreeing, _AGREEING_VALUES))) == _AGREEING_VALUES


def _agrees(step: TapeStep, ends: Ends, aligned: AlignedReplays, unpatched: AlignedReplays) -> bool:
    candidate, value = aligned.sides[CANDIDATE], step.outputs[0]
    tensor = candidate.values[value]
    if ends.part is None:
        return is_float(tensor) and bool(aligned.equal_to(CANDIDATE, value))
    # A later value of the same chunk lies as far into its own whole as the patched one does.
    chunks_before = ends.part[1] / candidate.values[ends.candidate].shape[ends.part[0]]
    return any(
        aligned.agree(Ends(whole, value, (axis, round(chunks_before * tensor.shape[axis]))))
        for whole, axis in unpatched.wholes(value)
    )


def _only_moves(step: TapeStep) -> bool:
    plan = plan_for(step.op)
    return plan.view or plan.family in families.MOVES or plan.family == "_unsafe_view"
