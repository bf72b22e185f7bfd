"""Proof that two values which differ were meant to be equal."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from closecall.shadow import families
from closecall.shadow.call import plan_for
from closecall.shadow.tape import Step
from closecall.shrinking import gaps
from closecall.shrinking.bench import arithmetic
from closecall.shrinking.joints import Ends, Joint
from closecall.shrinking.program import replay
from closecall.shrinking.twins import Index, part_of
from closecall.types.precision import is_float

# One later value that agrees may be a coincidence of two spellings.
_WITNESSES = 2
# Witnesses come soon after the pair or not at all.
_LATER_STEPS = 60
# A harmless difference heals too, but hardly moves the result. One layer in a hundred does this.
_LEAST_SHARE = 0.003


class _Values(NamedTuple):
    reference: Mapping[int, Tensor]
    candidate: Mapping[int, Tensor]


def only_moves(step: Step) -> bool:
    plan = plan_for(step.op)
    return plan.view or plan.family in families.MOVES or plan.family == "_unsafe_view"


def heals(joint: Joint, ends: Ends, *, may_recur: bool) -> bool:
    """Whether the sides agree onward when either is given the other's value.

    One way would not do: a mask that is applied later also heals the unmasked value.
    Where the fault `may_recur` in a later layer, they need agree only for a while.
    """
    reference, candidate = joint.sides
    before = _Values(reference.values, candidate.values)
    whole = reference.values[ends.reference]
    infected = whole.clone()
    ends.part_of(infected, candidate.values).copy_(candidate.values[ends.candidate])

    def agree(values: _Values) -> bool:
        results = values.reference[reference.end], values.candidate[candidate.end]
        if gaps.gap(*results) <= joint.index.tolerance:
            return True
        earlier = before.reference[reference.end], before.candidate[candidate.end]
        moved = max(map(gaps.gap, earlier, results))
        matters = moved >= _LEAST_SHARE * min(gaps.gap(*earlier), 1.0)
        return may_recur and matters and _have_witnesses(joint, ends, before, values)

    try:
        healed = _patched(joint, 1, ends.candidate, ends.part_of(whole, candidate.values))
        if not agree(before._replace(candidate=healed)):
            return False
        return agree(before._replace(reference=_patched(joint, 0, ends.reference, infected)))
    except (RuntimeError, IndexError):
        return False


def _patched(joint: Joint, number: int, value: int, tensor: Tensor) -> dict[int, Tensor]:
    side = joint.sides[number]
    with arithmetic(wide=side.wide):
        return replay(side.tape, side.steps, side.start, wide=side.wide, patch=(value, tensor))


def _have_witnesses(joint: Joint, ends: Ends, before: _Values, after: _Values) -> bool:
    """Later values, in another module or function, that the patch has brought to agree."""
    reference, candidate = joint.sides
    tolerance = joint.index.tolerance
    index = (
        joint.index if after.reference is before.reference else Index(after.reference, tolerance)
    )

    def agrees(step: Step, values: _Values, index: Index) -> bool:
        tensor = values.candidate[step.outputs[0]]
        if ends.part is None:
            return is_float(tensor) and any(True for _ in index.equal_to(tensor))
        wholes = reference.made_by.get(step.op, ())
        return any(part_of(values.reference[whole], tensor, tolerance) for whole in wholes)

    made_at = candidate.tape.values[ends.candidate].step or 0
    home = candidate.made(ends.candidate).place
    later = (candidate.tape.steps[number] for number in candidate.steps if number > made_at)
    elsewhere = (s for s in later if s.outputs and s.place[:3] != home[:3] and not only_moves(s))
    witnesses = (
        step
        for step in itertools.islice(elsewhere, _LATER_STEPS)
        if agrees(step, after, index) and not agrees(step, before, joint.index)
    )
    return len(list(itertools.islice(witnesses, _WITNESSES))) == _WITNESSES
