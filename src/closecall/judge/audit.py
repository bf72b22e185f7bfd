"""One side against exact maths: where does it lose digits, or overflow, in its own dtype?"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from pathlib import PurePath

from closecall.align.values import VANISHING, ancestors
from closecall.judge import gradients
from closecall.judge.accuracy import IMPRECISE
from closecall.judge.asks import Ask, Inquiry
from closecall.judge.location import precision_loss
from closecall.judge.location.culprits import culprit_at
from closecall.judge.location.precision_loss import Loss
from closecall.judge.pictures import illustrated_audit
from closecall.judge.single_side import accounted_alone
from closecall.measure import sizes
from closecall.types.bits import same_bits
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Finding, Table, TensorFinding, Verdict
from closecall.types.graph import Node, Origin
from closecall.types.trace import Key, Kind, RunRequest, Side, Trace, Watch
from closecall.types.wording import count, dtype_name, some

# Enough places to work through; the kernel audit replays the op of each.
_PLACES_RANKED = 10
# Every rounding costs up to a bit.
_ORDINARY_BITS = 1.0


def audit_side(side: Side, *, backward: bool | None) -> Inquiry[Finding]:
    request = RunRequest(backward=backward is not False)
    plain = yield Ask(side, request, "the model (plain run)")
    gradients.require_some(backward, plain)
    request = dataclasses.replace(request, watch=Watch.PINNED)
    trace = yield Ask(side, request, "the model (float64 shadow)")
    finding = yield from _judged(side, trace, request)
    finding = finding.covering(Coverage(gaps=tuple(_unmeasured(plain, trace))))
    return illustrated_audit(accounted_alone(finding, side, plain, backward), trace)


def _judged(side: Side, trace: Trace, request: RunRequest) -> Inquiry[Finding]:
    tensors = {key: _measured(key, trace) for key in trace.results}
    ranked = precision_loss.ranked_losses(
        trace.nodes, _upstream(trace, tensors), trace.precision.roundoff
    )
    ranked = [loss for loss in ranked if loss.bits > _ORDINARY_BITS][:_PLACES_RANKED]
    audited = yield from _audited(side, ranked, trace, request)
    reasons = [
        precision_loss.explain_loss(loss, trace.nodes, trace, node)
        for loss, node in zip(ranked, audited, strict=True)
    ]
    kinds = [key.kind for key in tensors]
    finding = Finding(
        verdict=Verdict.ROUNDING,
        summary=f"No place loses more digits than {trace.precision} leads one to expect.",
        worst=max(tensors.values(), key=_badness),
        coverage=Coverage(
            checked=tuple(count(kinds.count(kind), kind) for kind in (Kind.OUTPUT, Kind.GRADIENT))
        ),
        notes=tuple(_flips(trace)),
        tensors=tuple(tensors.values()),
        tables=(_table(ranked, reasons, trace),) if ranked else (),
    )
    # A deep model is many roundings from exact without a fault, and a loss that no result feels
    # is none. So both must be large: one place's loss, and the error of a result that it reaches.
    limit = IMPRECISE * trace.precision.roundoff
    harmed = [key for key, tensor in tensors.items() if (tensor.candidate_error or 0) > limit]
    reaching = _upstream(trace, harmed)
    for loss, reason, node in zip(ranked, reasons, audited, strict=True):
        if loss.index in reaching and _is_serious(loss, trace, node):
            for key in harmed:
                tensors[key] = dataclasses.replace(tensors[key], verdict=Verdict.IMPRECISE)
            return dataclasses.replace(
                finding,
                verdict=Verdict.IMPRECISE,
                summary=f"It loses far more digits than {trace.precision} leads one to expect.",
                culprit=culprit_at(loss.node, trace.nodes),
                cause=reason,
                worst=max(tensors.values(), key=_badness),
                bits_lost=loss.bits,
                advice=(precision_loss.advice(node),),
                tensors=tuple(tensors.values()),
            )
    return finding


def _upstream(trace: Trace, keys: Iterable[Key]) -> set[int]:
    nodes = (trace.results[key].node for key in keys)
    return ancestors(trace.nodes, [node for node in nodes if node is not None])


def _audited(
    side: Side, ranked: list[Loss], trace: Trace, request: RunRequest
) -> Inquiry[list[Node]]:
    if not ranked:
        return []
    asked = frozenset(loss.index - loss.node.output for loss in ranked)
    replay = yield Ask(side, dataclasses.replace(request, check_kernels=asked), "a kernel audit")
    audited = replay if len(replay.nodes) == len(trace.nodes) else trace
    return [audited.nodes[loss.index] for loss in ranked]


def _is_serious(loss: Loss, trace: Trace, audited: Node) -> bool:
    """Gradients cancel by their nature, so in backward only error that is made there counts."""
    if loss.node.place.phase == "backward" and not precision_loss.error_made(
        loss, trace.nodes, trace, audited
    ):
        return False
    return 2**loss.bits > IMPRECISE or loss.node.error == math.inf


def _measured(key: Key, trace: Trace) -> TensorFinding:
    result = trace.results[key]
    exact = result.real if result.exact is None else result.exact
    error = sizes.relative(sizes.distance(exact, result.real), exact)
    zero_in_theory = error > VANISHING and bool(result.real.isfinite().all())
    return TensorFinding(
        name=key.name,
        kind=key.kind.value,
        verdict=Verdict.ROUNDING,
        shape=tuple(result.real.shape),
        dtype=dtype_name(result.real.dtype),
        candidate_error=None if zero_in_theory else error,
        detail="zero in theory, so it holds only noise" if zero_in_theory else None,
    )


def _badness(tensor: TensorFinding) -> tuple[int, bool, float]:
    return tensor.verdict.severity, tensor.kind == Kind.OUTPUT, tensor.candidate_error or 0.0


def _flips(trace: Trace) -> Iterator[str]:
    if trace.flips:
        yield f"rounding flips {count(trace.flips, 'near-tie')}; the errors leave that out"


def _unmeasured(plain: Trace, trace: Trace) -> Iterator[Gap]:
    yield from trace.gaps
    if trace.precision.is_double:
        yield Gap("a float64 shadow cannot show float64's own error", "audit a float32 copy")
    if ops := dict.fromkeys(node.op for node in trace.nodes if node.origin is Origin.UNSHADOWED):
        yield Gap(f"no float64 shadow for {some(ops)}", "exact_rule gives a custom op one")
    watched = plain.results.keys() == trace.results.keys() and all(
        same_bits(result.real, trace.results[key].real) for key, result in plain.results.items()
    )
    if trace.compiled and not watched:
        what = "the source program was audited, and the compiled one gives other bits"
        yield Gap(what, "compare the model with its compiled form")


def _table(ranked: list[Loss], reasons: list[str], trace: Trace) -> Table:
    rows = []
    for loss, reason in zip(ranked, reasons, strict=True):
        place = culprit_at(loss.node, trace.nodes)
        where, source = place.module or place.function, place.source and PurePath(place.source).name
        rows.append((round(loss.bits, 1), where, place.phase, source, reason))
    columns = ("bits", "where", "phase", "source", "how")
    return Table(title="Places, by bits lost", columns=columns, rows=tuple(rows))
