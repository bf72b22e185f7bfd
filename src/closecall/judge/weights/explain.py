"""The order in which explanations are tried on tensors that both sides have."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from closecall.judge.weights import drift, layout, values
from closecall.judge.weights.casts import explain_cast, lost_second_moments
from closecall.judge.weights.copies import explain_copies
from closecall.judge.weights.explanation import Explanation
from closecall.judge.weights.offsets import explain_offsets
from closecall.judge.weights.pair import Pair
from closecall.types.bits import same_bits
from closecall.types.finding import Verdict
from closecall.types.wording import dtype_name

# Rounding has patterns of its own: one rounded reciprocal scales a whole tensor by a roundoff or
# two, and the errors of a few elements can line up by chance.
_FAINT_ROUNDOFFS, _FEWEST_FOR_A_FAINT_PATTERN = 4, 32

# Patterns that match exactly or not at all. The more specific come first.
_EXACT_TESTS = (
    values.filled,
    values.reinterpreted,
    layout.permuted,
    values.partly_zeroed,
)
_FITS = (values.scaled, values.clamped, values.scaled_by_slice, values.quantised)


def explain(
    reference: Mapping[str, Tensor], candidate: Mapping[str, Tensor], outputs: bool
) -> dict[str, Explanation]:
    """An explanation for each candidate tensor whose bits differ from its namesake's."""
    explanations: dict[str, Explanation] = {}
    unexplained = []
    for name, new in candidate.items():
        if not same_bits(old := reference[name], new):
            explanations[name], certain = _explain_alone(old, new, outputs)
            if explanations[name].verdict.safe:
                explanations[name] = lost_second_moments(name, old, new) or explanations[name]
            if not certain:
                unexplained.append(name)
    damaged = {
        name: candidate[name]
        for name, explanation in explanations.items()
        if explanation.verdict is Verdict.DIFFERENT
    }
    found = explain_copies(reference, damaged)
    untraced = {name: damaged[name] for name in unexplained if name not in found}
    for name, explanation in (found | explain_offsets(reference, untraced)).items():
        explanations[name] = replace(explanation, difference=explanations[name].difference)
    for name in damaged:
        old_dtype, new_dtype = (dtype_name(side[name].dtype) for side in (reference, candidate))
        if old_dtype != new_dtype and new_dtype not in explanations[name].kind:
            rest = f"{explanations[name].rest}; also cast from {old_dtype} to {new_dtype}"
            explanations[name] = replace(explanations[name], rest=rest)
    return explanations


def _explain_alone(reference: Tensor, candidate: Tensor, outputs: bool) -> tuple[Explanation, bool]:
    """From the pair alone. The flag is false if the bytes might be another tensor's."""
    if reference.shape != candidate.shape:
        if explanation := layout.other_shape(reference, candidate):
            return explanation, True
        shapes = f": {list(reference.shape)} became {list(candidate.shape)}"
        return Explanation("another shape, with other values", shapes), False
    if explanation := explain_cast(reference, candidate):
        return explanation, True
    pair = Pair(reference, candidate)
    explanation, certain = _explain_values(pair, outputs)
    return replace(explanation, difference=pair.difference), certain


def _explain_values(pair: Pair, outputs: bool) -> tuple[Explanation, bool]:
    faint = (
        pair.numel < _FEWEST_FOR_A_FAINT_PATTERN
        or (pair.difference or 0) <= _FAINT_ROUNDOFFS * pair.roundoff
    )
    if faint and drift.could_be_rounding(pair, outputs=False):
        return drift.undecided(pair, outputs), True
    for test in _EXACT_TESTS:
        if explanation := test(pair):
            return explanation, True
    if explanation := values.not_finite(pair):
        return explanation, pair.nans + pair.infinities == pair.changed
    for test in _FITS:
        if explanation := test(pair):
            return explanation, True
    if drift.could_be_rounding(pair, outputs):
        return drift.undecided(pair, outputs), True
    return drift.explain_drift(pair), pair.changed == pair.numel and drift.is_related(pair)
