"""One side against exact maths: where does it lose digits, or overflow, in its own dtype?"""

import dataclasses
import math

from closecall.judge import losses, sizes
from closecall.judge.accuracy import IMPRECISE
from closecall.judge.asks import Ask, Inquiry
from closecall.judge.location import culprit_at
from closecall.judge.losses import Loss
from closecall.judge.matching import VANISHING, ancestors
from closecall.judge.pairs import is_float
from closecall.model.bits import same_bits
from closecall.model.dtypes import FLOAT64_ROUNDOFF
from closecall.model.finding import Finding, Table, TensorFinding, Verdict
from closecall.model.graph import Node, Origin
from closecall.model.trace import Key, Kind, Result, RunRequest, Trace, Watch
from closecall.model.wording import count, dtype_name, some

# Enough places to work through; the kernel audit replays the op of each.
_PLACES_RANKED = 10
# Every rounding costs up to a bit.
_ORDINARY_BITS = 1.0


def audit_side(*, backward: bool) -> Inquiry[Finding]:
    request = RunRequest(backward=backward)
    plain = yield Ask(0, request, "plain run")
    request = dataclasses.replace(request, watch=Watch.PINNED)
    trace = yield Ask(0, request, "float64 shadow")
    results = {
        key: r for key, r in trace.results.items() if is_float(r.real) and r.node is not None
    }
    tensors = {key: _measured(key, result, trace) for key, result in results.items()}
    upstream = ancestors(trace.nodes, [r.node for r in results.values() if r.node is not None])
    ranked = losses.ranked_losses(trace.nodes, upstream, trace.roundoff)
    ranked = [loss for loss in ranked if loss.bits > _ORDINARY_BITS][:_PLACES_RANKED]
    audited = trace.nodes
    if ranked:
        asked = frozenset(loss.index - loss.node.output for loss in ranked)
        replay = yield Ask(0, dataclasses.replace(request, check_kernels=asked), "kernel audit")
        audited = replay.nodes if len(replay.nodes) == len(trace.nodes) else audited
    reasons = [
        losses.explain_loss(
            loss, trace.nodes, trace.declared, trace.roundoff, audited[loss.index].kernel_error
        )
        for loss in ranked
    ]

    # A deep model is many roundings from exact without a fault, and a loss that no result feels
    # is none. So both must be large: one place's loss, and the error of a result that it reaches.
    harmed = [key for key, tensor in tensors.items() if tensor.verdict is Verdict.IMPRECISE]
    reaching = ancestors(
        trace.nodes, [node for key in harmed if (node := results[key].node) is not None]
    )
    guilty = [
        i for i, loss in enumerate(ranked) if loss.index in reaching and 2**loss.bits > IMPRECISE
    ]
    unseen = _unseen(plain, trace)
    verdict = Verdict.IMPRECISE if guilty else Verdict.INCONCLUSIVE if unseen else Verdict.ROUNDING
    if not guilty:
        tensors = {k: dataclasses.replace(t, verdict=Verdict.ROUNDING) for k, t in tensors.items()}
    top = guilty[0] if guilty else None
    summaries = {
        Verdict.ROUNDING: f"No place loses more digits than {trace.declared} leads one to expect.",
        Verdict.IMPRECISE: f"It loses far more digits than {trace.declared} leads one to expect.",
        Verdict.INCONCLUSIVE: "Some of it has no exact values to be measured against.",
    }
    kinds = [key.kind for key in results]
    return Finding(
        verdict=verdict,
        summary=summaries[verdict],
        culprit=None if top is None else culprit_at(ranked[top].node, trace.nodes),
        cause=None if top is None else reasons[top],
        worst=max(tensors.values(), key=_badness, default=None),
        bits_lost=None if top is None else ranked[top].bits,
        checked=(
            f"{count(kinds.count(Kind.OUTPUT), 'output')}, {count(kinds.count(Kind.GRADIENT), 'gradient')}",
        ),
        notes=(
            *unseen,
            *(
                [
                    f"rounding decides {count(trace.flips, 'near-tie')} otherwise than exact arithmetic; that is left out of the errors"
                ]
                if trace.flips
                else []
            ),
        ),
        advice=("do this step in a wider dtype, or in a form that is stable",) if guilty else (),
        tensors=tuple(tensors.values()),
        tables=(_table(ranked, reasons, trace.nodes),) if ranked else (),
    )


def _measured(key: Key, result: Result, trace: Trace) -> TensorFinding:
    exact = result.real if result.exact is None else result.exact
    error = sizes.relative(sizes.distance(exact, result.real), exact)
    zero_in_theory = math.inf > error > VANISHING
    return TensorFinding(
        name=key.name,
        kind=key.kind.value,
        verdict=Verdict.IMPRECISE
        if error > IMPRECISE * trace.roundoff and not zero_in_theory
        else Verdict.ROUNDING,
        shape=tuple(result.real.shape),
        dtype=dtype_name(result.real.dtype),
        candidate_error=None if zero_in_theory else error,
        detail="zero in theory, so it holds only noise" if zero_in_theory else None,
    )


def _badness(tensor: TensorFinding) -> tuple[int, bool, float]:
    return tensor.verdict.severity, tensor.kind == Kind.OUTPUT, tensor.candidate_error or 0.0


def _unseen(plain: Trace, trace: Trace) -> list[str]:
    notes = []
    if trace.roundoff <= FLOAT64_ROUNDOFF:
        notes.append("a float64 shadow cannot show float64's own error; audit a float32 copy")
    if opaque := dict.fromkeys(node.op for node in trace.nodes if node.origin is Origin.OPAQUE):
        notes.append(f"no float64 shadow for {some(opaque)}; exact_rule gives a custom op one")
    watched = plain.results.keys() == trace.results.keys() and all(
        same_bits(result.real, trace.results[key].real) for key, result in plain.results.items()
    )
    if trace.uncompiled and not watched:
        notes.append("this is the source program; compare it with its compiled form to judge that")
    return notes


def _table(ranked: list[Loss], reasons: list[str], nodes: list[Node]) -> Table:
    rows = []
    for loss, reason in zip(ranked, reasons, strict=True):
        place = culprit_at(loss.node, nodes)
        source = place.source and place.source.replace("\\", "/").rpartition("/")[2]
        rows.append(
            (round(loss.bits, 1), place.module or place.function, place.phase, source, reason)
        )
    return Table(
        title="Places, by bits lost",
        columns=("bits", "where", "phase", "source", "how"),
        rows=tuple(rows),
    )
