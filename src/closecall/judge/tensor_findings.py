"""The numbers that a report gives for each compared tensor."""

import dataclasses
import math

from torch import Tensor

from closecall.align.results import Pair
from closecall.judge.asks import Traces
from closecall.judge.evidence import Evidence, Shadow, exact_gap, rounding_error
from closecall.judge.location.extents import extent
from closecall.judge.observed import Observed
from closecall.measure import sizes
from closecall.measure.profiles import norm_of_difference
from closecall.types.finding import TensorFinding, Verdict
from closecall.types.precision import is_float
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Kind
from closecall.types.wording import count, dtype_name

# A gap is local if this share of the elements holds it, and the rest are a million times nearer.
_LOCAL_SHARE = 0.8
_LOCAL_CONTRAST = 1e-6


def described(pair: Pair, traces: Traces, verdict: Verdict) -> TensorFinding:
    real = pair.real(CANDIDATE, traces[CANDIDATE])
    shape, dtype = tuple(real.shape), dtype_name(real.dtype)
    return TensorFinding(
        name=pair.name, kind=pair.kind.value, verdict=verdict, shape=shape, dtype=dtype
    )


def measured(evidence: Evidence, pair: Pair, corrected: Verdict | None) -> TensorFinding:
    """`corrected` replaces an unsafe verdict that the culprit has shown to be of the wrong kind."""
    ruling = evidence.rulings[pair]
    traces = evidence.plain
    verdict = corrected if corrected and not ruling.verdict.safe else ruling.verdict
    if verdict.safe and pair.same_bits(*enumerate(traces)):
        verdict = Verdict.IDENTICAL
    finding = described(pair, traces, verdict)
    reference, candidate = (pair.real(side, trace) for side, trace in enumerate(traces))
    if reference.shape != candidate.shape:
        detail = (
            f"shape {list(reference.shape)} in the reference "
            f"and {list(candidate.shape)} in the candidate"
        )
        return dataclasses.replace(finding, detail=detail)
    if not ruling.real_only and (large := _from_profiles(evidence, pair, finding)):
        return large
    difference = sizes.distance(reference, candidate)
    if not (is_float(candidate) or is_float(reference)):
        unequal = (
            f"{int(difference.count_nonzero()):,} of {count(candidate.numel(), 'integer')} differ"
        )
        return dataclasses.replace(finding, detail=unequal if difference.any() else None)

    def relative(gap: Tensor | None) -> float | None:
        fits = gap is not None and gap.shape == difference.shape
        return sizes.relative(gap, reference) if gap is not None and fits else None

    gap = None if ruling.real_only else exact_gap(pair, evidence.sides)
    return dataclasses.replace(
        finding,
        difference=relative(difference),
        exact_difference=relative(gap),
        reference_error=relative(_error(evidence, pair, evidence.sides[REFERENCE])),
        candidate_error=relative(_error(evidence, pair, evidence.sides[CANDIDATE])),
        detail=ruling.detail,
    )


def _from_profiles(evidence: Evidence, pair: Pair, finding: TensorFinding) -> TensorFinding | None:
    values = evidence.values_profile(pair)
    errors = [evidence.error_profile(pair, side) for side in (REFERENCE, CANDIDATE)]
    norms = [part.norm for part in (evidence.gap_profile(pair), *errors) if part]
    if not values or len(norms) < 3:
        return None
    apart = norm_of_difference(*(pair.real(*source) for source in enumerate(evidence.plain)))
    if apart is None:
        return None
    difference, exact, reference, candidate = (sizes.ratio(n, values.norm) for n in (apart, *norms))
    return dataclasses.replace(
        finding,
        difference=difference,
        exact_difference=exact,
        reference_error=reference,
        candidate_error=candidate,
        detail=evidence.rulings[pair].detail,
    )


def with_pattern(evidence: Evidence, pair: Pair, finding: TensorFinding) -> TensorFinding:
    """Where in the tensor the difference lies. That takes several passes, so few tensors get it."""
    if finding.detail or finding.verdict is not Verdict.DIFFERENT or finding.difference is None:
        return finding
    real_only = evidence.rulings[pair].real_only
    gap = None if real_only else exact_gap(pair, evidence.sides)
    return dataclasses.replace(finding, detail=_pattern(pair, evidence.plain, gap))


def _error(evidence: Evidence, pair: Pair, runs: Observed) -> Tensor | None:
    """Against the side's own exact values or, if it has none, the other side's."""
    if not evidence.rulings[pair].real_only:
        return rounding_error(pair, runs)
    real = pair.real(runs.side, runs.plain)
    for source in (runs, evidence.sides[1 - runs.side]):
        if (
            pair.present(source.side, source.exact)
            and evidence.shadow(pair, source.side) is not Shadow.MISSING
        ):
            exact = pair.exact(source.side, source.exact)
            return sizes.distance(exact, real) if exact.shape == real.shape else None
    return None


def _pattern(pair: Pair, traces: Traces, gap: Tensor | None) -> str | None:
    reference, candidate = (pair.real(*side) for side in enumerate(traces))
    if (
        pair.kind is Kind.GRADIENT
        and bool(reference.any()) != bool(candidate.any())
        and gap is not None
    ):
        return f"zero or missing in the {ROLES[bool(reference.any())]} only"
    if gap is None or not gap.any():
        return None
    if broken := int((gap == math.inf).count_nonzero()):
        return f"NaN or infinite on one side only in {broken:,} of {count(gap.numel(), 'element')}"
    differing = gap > _LOCAL_CONTRAST * gap.max()
    where = extent(differing) if differing.count_nonzero() <= _LOCAL_SHARE * gap.numel() else None
    return where and f"differs {where}"
