"""Ruling on every pair of results, each by the sharpest test that its evidence allows."""

from collections.abc import Sequence

from closecall.align.results import Pair
from closecall.judge.accuracy import ACCURACY
from closecall.judge.asks import Inquiry
from closecall.judge.end_to_end import END_TO_END, anchor_and_subject, imprecise_anchor
from closecall.judge.evidence import Evidence, Ruling, Shadow, Test
from closecall.judge.exact import EXACT
from closecall.judge.noise import NOISE_SOURCES
from closecall.judge.noise.source import NoiseSource
from closecall.judge.wider_run import look_under_the_noise
from closecall.types.finding import Verdict
from closecall.types.precision import is_float
from closecall.types.roles import CANDIDATE
from closecall.types.trace import Capability, Kind

Sources = Sequence[NoiseSource]

# A test that would miss a difference of this share of an output has shown nothing.
TOO_BLUNT = 0.5
# A near-tie in a quantiser moves one element by one level. Once such flips add up to a level's
# worth of a whole output they have spread through the model, and would hide a wrong scale.
_ONE_LEVEL = 2.0**-8


def rule(evidence: Evidence, further: Sources = ()) -> Inquiry[Evidence]:
    """`further` are noise sources that only one kind of study has."""
    sources = (*NOISE_SOURCES, *further)
    pairs = evidence.pairing.pairs
    # The end-to-end test needs reruns. Without them, even a partial shadow is the best there is.
    reruns = evidence.can(Capability.RERUNS)
    unshadowed = [p for p in pairs if reruns and evidence.weaker_shadow(p) is Shadow.MISSING]
    shadowed = [p for p in pairs if not reruns or evidence.weaker_shadow(p) is not Shadow.MISSING]
    evidence = yield from rule_on_maths(evidence, shadowed, sources)
    evidence = evidence.with_rulings({pair: _untested(evidence, pair) for pair in unshadowed})
    if evidence.damaged:
        return evidence
    if different := evidence.ruled(Verdict.DIFFERENT):
        if any(pair.kind is not Kind.GRADIENT for pair in different):
            return evidence
        # The fault may start earlier, in outputs that have not been tested yet.
        outputs = [pair for pair in unshadowed if pair.kind is Kind.OUTPUT]
        return (yield from _end_to_end(evidence, outputs, sources))

    unequal = [pair for pair in shadowed if not evidence.unchanged(pair)]
    # Another runtime's near-ties cannot be followed, so its error would hold their flips.
    if not any(runs.other_runtime for runs in evidence.sides):
        measurable = [
            pair
            for pair in unequal
            if is_float(pair.real(CANDIDATE, evidence.plain[CANDIDATE]))
            and not evidence.rulings[pair].beyond_flip
        ]
        evidence = yield from _apply(ACCURACY, evidence, measurable, sources)
    replayed = [
        pair
        for pair in unequal
        if evidence.rulings[pair].verdict is Verdict.ROUNDING
        and evidence.weaker_shadow(pair) is Shadow.REPLAYED
    ]
    return (yield from _end_to_end(evidence, replayed + unshadowed, sources))


def rule_on_maths(
    evidence: Evidence, pairs: list[Pair], sources: Sources = NOISE_SOURCES
) -> Inquiry[Evidence]:
    """`rounding` here says only that the maths is the same."""
    evidence = yield from _apply(EXACT, evidence, pairs, sources)
    detail = "even in float64 it is mostly noise, so a bug could not be seen"
    return _unless_too_blunt(evidence, pairs, detail)


def _apply(
    test: Test, evidence: Evidence, pairs: list[Pair], sources: Sources
) -> Inquiry[Evidence]:
    """The test, and then each of its noise sources for as long as some pair fails."""
    evidence = evidence.with_rulings({pair: test.rule(evidence, pair, None) for pair in pairs})
    for source in sources:
        failing = [
            pair
            for pair in pairs
            if evidence.rulings[pair].test is test and not evidence.rulings[pair].verdict.safe
        ]
        if failing and source.test is test and evidence.can(source.needs):
            evidence = yield from source.explain(evidence, failing)
    return evidence


def _end_to_end(evidence: Evidence, pairs: list[Pair], sources: Sources) -> Inquiry[Evidence]:
    by_anchor: dict[int, list[Pair]] = {}
    for pair in pairs:
        by_anchor.setdefault(anchor_and_subject(evidence, pair)[0].side, []).append(pair)
    for group in by_anchor.values():
        unequal = [pair for pair in group if not evidence.unchanged(pair)]
        evidence = yield from _apply(END_TO_END, evidence, unequal, sources)
        if all(evidence.rulings[pair].verdict.safe for pair in group):
            evidence = yield from look_under_the_noise(evidence, group)
        passed = [pair for pair in unequal if evidence.rulings[pair].verdict is Verdict.ROUNDING]
        evidence = evidence.with_rulings(
            {pair: ruling for pair in passed if (ruling := imprecise_anchor(evidence, pair))}
        )
    unshadowed = [pair for pair in pairs if evidence.weaker_shadow(pair) is Shadow.MISSING]
    detail = "it is mostly rounding noise, in which a bug could not be seen"
    return _unless_too_blunt(evidence, unshadowed, detail)


def _untested(evidence: Evidence, pair: Pair) -> Ruling:
    verdict = Verdict.IDENTICAL if evidence.unchanged(pair) else Verdict.INCONCLUSIVE
    return Ruling(verdict, real_only=True)


def _unless_too_blunt(evidence: Evidence, pairs: list[Pair], detail: str) -> Evidence:
    line = TOO_BLUNT
    if any(runs.other_runtime and runs.quantises for runs in evidence.sides):
        pairs = [pair for pair in pairs if not evidence.unchanged(pair)]
        line, detail = _ONE_LEVEL, "flipped quantisation levels could hide a bug of this size"
    return evidence.with_rulings(
        {
            pair: ruling.but(Verdict.INCONCLUSIVE, detail=detail)
            for pair in pairs
            if (ruling := evidence.rulings[pair]).verdict is Verdict.ROUNDING
            and pair.kind is Kind.OUTPUT
            and ruling.limit > line
        }
    )
