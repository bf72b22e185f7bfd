"""Writing the finding: the verdict, and what was and was not measured on the way to it."""

import math
import textwrap
from collections.abc import Iterator

from closecall.align.labels import unequal_labels
from closecall.align.results import Pair, Pairing
from closecall.judge import coverage, remarks
from closecall.judge.accuracy import IMPRECISE
from closecall.judge.asks import Traces
from closecall.judge.evidence import Evidence
from closecall.judge.location.culprits import Blame
from closecall.judge.tensor_findings import described, measured, with_pattern
from closecall.measure import sizes
from closecall.types.coverage import Coverage
from closecall.types.finding import Culprit, Finding, TensorFinding, Verdict
from closecall.types.graph import Origin
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Kind
from closecall.types.wording import count, some

SUMMARIES = {
    Verdict.IDENTICAL: "Every compared bit is equal.",
    Verdict.ROUNDING: "Same maths; the sides differ only by rounding.",
    Verdict.IMPRECISE: "Same maths, but the candidate loses far more digits.",
    Verdict.DIFFERENT: "The two sides compute different functions.",
    Verdict.INCONCLUSIVE: "The evidence cannot tell rounding from a bug.",
}
# Float32 noise stays below this, and half-precision noise never does.
WORTH_WIDENING = 1e-3


def unlike_results(traces: Traces) -> Finding | None:
    """The finding for results that cannot even be laid side by side."""
    names = [[key.name for key in trace.results if key.kind is Kind.OUTPUT] for trace in traces]
    reference, candidate = (trace.labels for trace in traces)
    common = set(names[REFERENCE]) & set(names[CANDIDATE])
    if alone := [name for own in names for name in own if name not in common]:
        cause = "; ".join(
            f"the {role} returns {count(len(own), 'tensor')} ({some(own)})"
            for role, own in zip(ROLES, names, strict=True)
        )
    elif alone := unequal_labels(reference, candidate, names[REFERENCE]):
        told = [textwrap.shorten(own.get(alone[0], "absent"), 80) for own in (reference, candidate)]
        cause = f"it is {told[REFERENCE]} in the reference and {told[CANDIDATE]} in the candidate"
    else:
        return None
    return Finding(
        verdict=Verdict.DIFFERENT,
        summary="The two sides return different things.",
        culprit=Culprit(phase="forward", tensor=alone[0]),
        cause=cause,
        advice=("pass select= to pick the part of the result that both sides have",),
    )


def identical(pairing: Pairing, traces: Traces, *checked: str) -> Finding:
    return Finding(
        verdict=Verdict.IDENTICAL,
        summary=SUMMARIES[Verdict.IDENTICAL],
        coverage=Coverage(checked=(coverage.counts(pairing, traces), *checked)),
        notes=tuple(remarks.on_plain_runs(pairing, traces)),
        tensors=tuple(described(pair, traces, Verdict.IDENTICAL) for pair in pairing.pairs),
    )


def conclude(evidence: Evidence, blame: Blame, min_effect: float) -> Finding:
    pairing, traces, verdict = evidence.pairing, evidence.plain, blame.verdict or evidence.verdict
    tensors = {pair: measured(evidence, pair, blame.verdict) for pair in pairing.pairs}
    if worst := _worst(evidence, tensors):
        tensors[worst] = with_pattern(evidence, worst, tensors[worst])
    excess = blame.excess or (evidence.rulings[worst].excess if worst else math.inf)
    lossy = verdict is Verdict.IMPRECISE and 1 < excess < math.inf
    bits_lost = math.log2(excess) if lossy else None
    tolerated = verdict is Verdict.DIFFERENT and not evidence.damaged
    tolerated = tolerated and _below(min_effect, list(tensors.values()))
    notes = (
        *(f"passed: the effect is below min_effect={min_effect:g} times the rounding noise",)
        * tolerated,
        *remarks.on_plain_runs(pairing, traces),
        *remarks.on_evidence(evidence, tensors, verdict),
        *evidence.notes,
        *blame.notes,
    )
    damaged = (
        TensorFinding(name=m.name, kind="state", verdict=verdict, detail=blame.damage.get(m.name))
        for m in evidence.damaged
    )
    return Finding(
        verdict=verdict,
        summary=_summary(evidence, verdict, blame, bits_lost, tensors),
        culprit=blame.culprit,
        cause=blame.cause,
        explanation=blame.explanation,
        worst=tensors[worst] if worst else None,
        bits_lost=bits_lost,
        detection_limit=_detection_limit(evidence) if verdict is Verdict.ROUNDING else None,
        prediction=remarks.top_prediction(pairing, traces),
        coverage=Coverage(
            checked=(coverage.counts(pairing, traces), *coverage.of_shadows(evidence))
        ),
        notes=tuple(dict.fromkeys(notes)),
        advice=blame.advice or tuple(_advice(evidence, verdict, list(tensors.values()))),
        tensors=(*damaged, *tensors.values()),
        in_runtime=blame.in_runtime,
        tolerated=tolerated,
    )


def _summary(
    evidence: Evidence,
    verdict: Verdict,
    blame: Blame,
    bits_lost: float | None,
    tensors: dict[Pair, TensorFinding],
) -> str:
    nodes = (node for runs in evidence.sides for node in runs.pinned.nodes)
    if verdict is Verdict.ROUNDING and any(node.origin is Origin.UNSHADOWED for node in nodes):
        # Without a shadow, nothing has shown that the maths is the same.
        return "The sides differ by no more than rounding explains."
    if bits_lost:
        return f"Same maths, but the candidate loses {bits_lost:.0f} bits more than it should."
    phase = blame.culprit.phase if blame.culprit and verdict is Verdict.DIFFERENT else None
    outputs_agree = all(t.verdict.safe for pair, t in tensors.items() if pair.kind is Kind.OUTPUT)
    if phase == "state":
        return "The two sides differ in their state."
    if phase == "backward" and outputs_agree:
        return "The outputs agree, but the gradients are different functions."
    return SUMMARIES[verdict]


def _worst(evidence: Evidence, tensors: dict[Pair, TensorFinding]) -> Pair | None:
    """Outputs go before gradients, and logits before a cache. What is mostly noise goes last."""

    def rank(pair: Pair) -> tuple[int, bool, bool, bool, int, float]:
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
        is_output = pair.kind is Kind.OUTPUT
        # A model returns its main result at the top level, and the rest in containers.
        nesting = (pair.name.count(".") + pair.name.count("[")) * is_output
        return tensor.verdict.severity, main, is_output, meaningful, -nesting, weight or 0.0

    worst = max(tensors, key=rank, default=None)
    return worst if worst and tensors[worst].verdict is not Verdict.IDENTICAL else None


def _below(min_effect: float, tensors: list[TensorFinding]) -> bool:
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
    return bool(unsafe) and all(map(small, unsafe))


def _detection_limit(evidence: Evidence) -> float:
    limits = [(pair.kind, ruling.limit) for pair, ruling in evidence.rulings.items()]
    # A gradient that is zero in theory has no size for a limit to be relative to.
    return max(
        (limit for kind, limit in limits if kind is Kind.OUTPUT or limit < sizes.FAR_OFF),
        default=0.0,
    )


def _advice(evidence: Evidence, verdict: Verdict, tensors: list[TensorFinding]) -> Iterator[str]:
    real_only = any(ruling.real_only for ruling in evidence.rulings.values())
    if verdict is Verdict.DIFFERENT and not evidence.damaged and _below(1, tensors):
        yield "if this change is meant, min_effect=1 accepts it"
    elif verdict is Verdict.INCONCLUSIVE:
        told = (ruling.advice for ruling in evidence.rulings.values() if ruling.advice)
        yield (
            next(told, None)
            or "compare in a wider dtype, with constants derived in it, or on milder inputs"
        )
    elif verdict is Verdict.ROUNDING and real_only and _detection_limit(evidence) > WORTH_WIDENING:
        yield "a smaller bug would hide in this noise; compare float32 copies too, to rule one out"
