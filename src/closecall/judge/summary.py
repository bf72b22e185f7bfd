"""Writing the finding: the verdict, and what was and was not measured on the way to it."""

import dataclasses
import math
import textwrap
from collections.abc import Iterator

from closecall.align.results import Pair, Pairing
from closecall.align.weights import Match
from closecall.judge import remarks
from closecall.judge.accuracy import IMPRECISE
from closecall.judge.asks import Traces
from closecall.judge.evidence import Evidence
from closecall.judge.location.locator import Blame, tensor_culprit
from closecall.judge.tensor_findings import described, measured, with_pattern
from closecall.measure import sizes
from closecall.types.coverage import Coverage
from closecall.types.finding import Culprit, Finding, TensorFinding, Verdict
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Key, Kind
from closecall.types.wording import count, some

_SUMMARIES = {
    Verdict.IDENTICAL: "Every compared bit is equal.",
    Verdict.ROUNDING: "Same maths; the sides differ only by rounding.",
    Verdict.IMPRECISE: "Same maths, but the candidate loses far more digits.",
    Verdict.DIFFERENT: "The two sides compute different functions.",
    Verdict.INCONCLUSIVE: "The evidence cannot tell rounding from a bug.",
}
# Float32 noise stays below this, and half-precision noise never does.
_WORTH_WIDENING = 1e-3
_DIFFERENT_IN = {
    "state": "The two sides differ in their state.",
    "backward": "The outputs agree, but the gradients are different functions.",
}


def unlike_results(traces: Traces, *, gradients_required: bool) -> Finding | None:
    """The finding for results that cannot even be laid side by side."""
    ours, theirs = ([k.name for k in t.results if k.kind is Kind.OUTPUT] for t in traces)
    phase, advice = "forward", ("pass select= to pick the part of the result that both sides have",)
    if alone := [name for name in (*ours, *theirs) if (name in ours) != (name in theirs)]:
        cause = "; ".join(
            f"the {role} returns {count(len(names), 'tensor')} ({some(names)})"
            for role, names in zip(ROLES, (ours, theirs), strict=True)
        )
    elif (
        list(traces[0].labels.values()) != list(traces[1].labels.values())
        and traces[0].labels != traces[1].labels
    ):
        first, second = (trace.labels for trace in traces)
        alone = [name for name in (*first, *second) if first.get(name) != second.get(name)]
        told = [textwrap.shorten(labels.get(alone[0], "absent"), 80) for labels in (first, second)]
        cause = f"it is {told[REFERENCE]} in the reference and {told[CANDIDATE]} in the candidate"
    elif gradients_required and traces[0].backward != traces[1].backward:
        alone, phase, advice = (
            ours,
            "backward",
            ("look for detach(), no_grad or frozen parameters",),
        )
        cause = f"the {ROLES[traces[0].backward]}'s results have no gradient"
    else:
        return None
    return Finding(
        verdict=Verdict.DIFFERENT,
        summary="The two sides return different things.",
        culprit=Culprit(phase=phase, tensor=alone[0]),  # type: ignore[arg-type]
        cause=cause,
        advice=advice,
    )


def frozen_on_one_side(pairing: Pairing, traces: Traces) -> Finding | None:
    """Where gradients are required, a tensor that gets one on one side only is a fault."""
    for match in pairing.matches:
        trained = [
            any(Key(Kind.GRADIENT, name) in trace.results for name in side.names)
            for side, trace in zip(match.sides, traces, strict=True)
        ]
        if trained[REFERENCE] != trained[CANDIDATE]:
            return Finding(
                verdict=Verdict.DIFFERENT,
                summary="The two sides train different tensors.",
                culprit=tensor_culprit(match.name, "backward"),
                cause=f"it requires no gradient in the {ROLES[trained[REFERENCE]]}",
                advice=("call requires_grad_() on it; without backward=True this is only a note",),
            )
    return None


def identical(pairing: Pairing, traces: Traces) -> Finding:
    tensors = [described(pair, traces, Verdict.IDENTICAL) for pair in pairing.pairs]
    return Finding(
        verdict=Verdict.IDENTICAL,
        summary=_SUMMARIES[Verdict.IDENTICAL],
        coverage=Coverage(
            checked=(_counts(pairing, traces), "a second call of the candidate gave the same bits")
        ),
        notes=(*remarks.on_plain_runs(pairing, traces), *pairing.notes),
        tensors=tuple(tensors),
    )


def unrepeatable(evidence: Evidence) -> Finding:
    traces = evidence.plain
    tensors = [
        dataclasses.replace(described(pair, traces, ruling.verdict), detail=ruling.detail)
        for pair, ruling in evidence.rulings.items()
    ]
    worst = max(tensors, key=lambda tensor: tensor.verdict.severity)
    return Finding(
        verdict=worst.verdict,
        summary="A side gives other results each time, from the same inputs and seed.",
        culprit=evidence.varying or Culprit(tensor=worst.name),
        worst=worst,
        cause="a cache, counter or optimizer outside any module, an unseeded generator, or "
        "unwritten memory; closecall puts back only modules and arguments",
        advice=("build such state inside the side, or pass it as an argument",),
        tensors=tuple(tensors),
    )


def conclude(
    evidence: Evidence, verdict: Verdict, blame: Blame, damaged: list[Match], min_effect: float
) -> Finding:
    pairing, rulings = evidence.pairing, evidence.rulings
    traces = evidence.plain
    tensors = {pair: measured(evidence, pair, blame.verdict) for pair in pairing.pairs}
    if worst := _worst(evidence, tensors):
        tensors[worst] = with_pattern(evidence, worst, tensors[worst])
    excess = blame.excess or (rulings[worst].excess if worst else math.inf)
    bits_lost = (
        math.log2(excess) if verdict is Verdict.IMPRECISE and 1 < excess < math.inf else None
    )
    summary = _SUMMARIES[verdict]
    if bits_lost:
        summary = f"Same maths, but the candidate loses {bits_lost:.0f} bits more than it should."
    elif verdict is Verdict.DIFFERENT and blame.culprit:
        outputs_agree = all(t.verdict.safe for p, t in tensors.items() if p.kind is Kind.OUTPUT)
        if blame.culprit.phase != "backward" or outputs_agree:
            summary = _DIFFERENT_IN.get(blame.culprit.phase or "", summary)
    tolerated = verdict is Verdict.DIFFERENT and _below(min_effect, list(tensors.values()), damaged)
    notes = [
        *remarks.on_plain_runs(pairing, traces),
        *remarks.on_evidence(evidence, tensors, verdict),
    ]
    if tolerated:
        notes.insert(
            0, f"passed: the effect is below min_effect={min_effect:g} times the rounding noise"
        )
    return Finding(
        verdict=verdict,
        summary=summary,
        culprit=blame.culprit,
        cause=blame.cause,
        worst=tensors[worst] if worst else None,
        bits_lost=bits_lost,
        detection_limit=_detection_limit(evidence) if verdict is Verdict.ROUNDING else None,
        prediction=remarks.top_prediction(pairing, traces),
        coverage=Coverage(checked=(_counts(pairing, traces), *remarks.shadow_coverage(evidence))),
        notes=tuple(dict.fromkeys((*notes, *evidence.notes, *pairing.notes))),
        advice=tuple(blame.advice or _advice(evidence, verdict, blame)),
        tensors=(
            *(
                TensorFinding(
                    name=match.name,
                    kind="state",
                    verdict=verdict,
                    detail=blame.stories.get(match.name),
                )
                for match in damaged
            ),
            *tensors.values(),
        ),
        out_of_sight=blame.out_of_sight,
        tolerated=tolerated,
    )


def _worst(evidence: Evidence, tensors: dict[Pair, TensorFinding]) -> Pair | None:
    """Outputs speak before gradients, and a result that is mostly noise speaks last."""

    def rank(pair: Pair) -> tuple[int, bool, bool, bool, float]:
        tensor = tensors[pair]
        meaningful = (tensor.reference_error or 0.0) < sizes.FAR_OFF
        weight = (
            evidence.rulings[pair].excess
            if tensor.verdict is Verdict.IMPRECISE
            else tensor.difference
        )
        if tensor.verdict is Verdict.DIFFERENT and tensor.exact_difference is not None:
            weight = tensor.exact_difference
        main = tensor.verdict.safe and pair is evidence.pairing.pairs[0]
        return tensor.verdict.severity, main, pair.kind is Kind.OUTPUT, meaningful, weight or 0.0

    worst = max(tensors, key=rank, default=None)
    return worst if worst and tensors[worst].verdict is not Verdict.IDENTICAL else None


def _below(min_effect: float, tensors: list[TensorFinding], damaged: list[Match]) -> bool:
    def small(tensor: TensorFinding) -> bool:
        noise = tensor.reference_error
        effect = tensor.difference if tensor.exact_difference is None else tensor.exact_difference
        return (
            effect is not None
            and noise is not None
            and effect < min_effect * noise
            and (
                tensor.difference is not None
                and tensor.difference <= (min_effect + IMPRECISE) * noise
            )
        )

    unsafe = [tensor for tensor in tensors if not tensor.verdict.safe]
    return not damaged and bool(unsafe) and all(map(small, unsafe))


def _detection_limit(evidence: Evidence) -> float:
    limits = [(pair.kind, ruling.limit) for pair, ruling in evidence.rulings.items()]
    # A gradient that is zero in theory has no size for a limit to be relative to.
    return max(
        (limit for kind, limit in limits if kind is Kind.OUTPUT or limit < sizes.FAR_OFF),
        default=0.0,
    )


def _counts(pairing: Pairing, traces: Traces) -> str:
    kinds = [pair.kind for pair in pairing.pairs]
    gradients = count(kinds.count(Kind.GRADIENT), "gradient")
    if not any(trace.differentiable for trace in traces):
        gradients = "no gradients"
    parts = [count(kinds.count(Kind.OUTPUT), "output"), gradients]
    parts.append(count(len(pairing.matches), "state tensor"))
    if changed := kinds.count(Kind.AFTER):
        parts.append(f"{count(changed, 'tensor')} that the call changes")
    return ", ".join(parts)


def _advice(evidence: Evidence, verdict: Verdict, blame: Blame) -> Iterator[str]:
    blind = any(ruling.blind for ruling in evidence.rulings.values())
    if verdict is Verdict.DIFFERENT and blame.culprit and blame.culprit.op:
        if blame.culprit.phase == "backward":
            yield "run torch.autograd.gradcheck on this step, in float64"
        else:
            yield "compare this step with the reference's; if it is meant, min_effect= accepts it"
    elif verdict is Verdict.INCONCLUSIVE:
        yield "compare in a wider dtype, with constants derived in it, or on milder inputs"
    elif verdict is Verdict.ROUNDING and blind and _detection_limit(evidence) > _WORTH_WIDENING:
        yield "a smaller bug would hide in this noise; compare float32 copies too, to rule one out"
