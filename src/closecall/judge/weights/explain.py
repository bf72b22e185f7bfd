"""The order in which explanations are tried on tensors that both sides have."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from closecall.judge.weights import drift, layout, values
from closecall.judge.weights.casts import cast_story
from closecall.judge.weights.copies import copy_stories
from closecall.judge.weights.offsets import offset_stories
from closecall.judge.weights.pair import Pair
from closecall.judge.weights.story import Story
from closecall.types.bits import same_bits
from closecall.types.finding import Verdict
from closecall.types.wording import dtype_name

# Rounding has patterns of its own: one rounded reciprocal scales a whole tensor by a roundoff or
# two, and the errors of a few elements can line up by chance.
_FAINT_ROUNDOFFS, _FEWEST_FOR_A_FAINT_PATTERN = 4, 32

# Each holds for every element or not at all. The more particular come first.
_EXACT_TESTS = (
    values.filled,
    values.reinterpreted,
    layout.permuted,
    values.partly_zeroed,
)
_FITS = (values.scaled, values.clamped, values.scaled_by_slice, values.quantised)


def explain(
    reference: Mapping[str, Tensor], candidate: Mapping[str, Tensor], outputs: bool
) -> dict[str, Story]:
    """A story for each candidate tensor whose bits differ from its namesake's."""
    stories: dict[str, Story] = {}
    unexplained = []
    for name, new in candidate.items():
        if not same_bits(old := reference[name], new):
            stories[name], certain = _own_story(old, new, outputs)
            if not certain:
                unexplained.append(name)
    damaged = {
        name: candidate[name]
        for name, story in stories.items()
        if story.verdict is Verdict.DIFFERENT
    }
    found = copy_stories(reference, damaged)
    strangers = {name: damaged[name] for name in unexplained if name not in found}
    for name, story in (found | offset_stories(reference, strangers)).items():
        stories[name] = replace(story, difference=stories[name].difference)
    for name in damaged:
        old_dtype, new_dtype = (dtype_name(side[name].dtype) for side in (reference, candidate))
        if old_dtype != new_dtype and new_dtype not in stories[name].kind:
            rest = f"{stories[name].rest}; also cast from {old_dtype} to {new_dtype}"
            stories[name] = replace(stories[name], rest=rest)
    return stories


def _own_story(reference: Tensor, candidate: Tensor, outputs: bool) -> tuple[Story, bool]:
    """What the pair shows alone, and whether that leaves no room for foreign bytes."""
    if reference.shape != candidate.shape:
        if story := layout.other_shape(reference, candidate):
            return story, True
        shapes = f": {list(reference.shape)} became {list(candidate.shape)}"
        return Story("another shape, with other values", shapes), False
    if story := cast_story(reference, candidate):
        return story, True
    pair = Pair(reference, candidate)
    story, certain = _story_of(pair, outputs)
    return replace(story, difference=pair.difference), certain


def _story_of(pair: Pair, outputs: bool) -> tuple[Story, bool]:
    faint = (
        pair.numel < _FEWEST_FOR_A_FAINT_PATTERN
        or (pair.difference or 0) <= _FAINT_ROUNDOFFS * pair.roundoff
    )
    if faint and drift.could_be_rounding(pair, outputs=False):
        return drift.undecided(pair, outputs), True
    for test in _EXACT_TESTS:
        if story := test(pair):
            return story, True
    if story := values.not_finite(pair):
        return story, pair.nans + pair.infinities == pair.changed
    for test in _FITS:
        if story := test(pair):
            return story, True
    if drift.could_be_rounding(pair, outputs):
        return drift.undecided(pair, outputs), True
    return drift.drift_story(pair), pair.changed == pair.numel and drift.is_related(pair)
