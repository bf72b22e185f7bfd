"""The notes of a finding: whatever would make its verdict misleading if it went unsaid."""

import math
from collections.abc import Iterator

from torch import Tensor

from closecall.align.results import Pair, Pairing
from closecall.align.weights import Relation
from closecall.judge.accuracy import IMPRECISE
from closecall.judge.asks import Traces
from closecall.judge.evidence import Evidence
from closecall.judge.location import precision_loss
from closecall.judge.observed import Observed
from closecall.judge.state import lost_ties, unlike_modes
from closecall.measure import sizes
from closecall.types.finding import TensorFinding, Verdict
from closecall.types.graph import Node
from closecall.types.precision import is_float
from closecall.types.roles import REFERENCE, ROLES
from closecall.types.trace import Kind
from closecall.types.wording import count, dtype_name, size, some


def on_plain_runs(pairing: Pairing, traces: Traces) -> Iterator[str]:
    yield from (note for trace in traces for note in trace.notes)
    outputs = [pair for pair in pairing.pairs if pair.kind is Kind.OUTPUT]
    reals = {pair: [pair.real(*side) for side in enumerate(traces)] for pair in pairing.pairs}
    if broken := [p.name for p, both in reals.items() if all(map(_has_nan, both))]:
        yield f"both sides have NaN in {some(dict.fromkeys(broken))}; nothing can be compared there"
    for pair in outputs:
        reference, candidate = (dtype_name(tensor.dtype) for tensor in reals[pair])
        if reference != candidate:
            yield f"{pair.name} is {reference} in the reference and {candidate} in the candidate"
            break
    for side, role in enumerate(ROLES):
        modes = unlike_modes(traces).items()
        if alone := [
            name or "the model" for name, in_reference in modes if in_reference != bool(side)
        ]:
            yield f"in training mode only in the {role}: {some(alone)}"
    unmatched = [pairing.unmatched(side, trace) for side, trace in enumerate(traces)]
    hint = "; names= pairs tensors that were renamed" * (len(unmatched[0]) == len(unmatched[1]))
    for role, own in zip(ROLES, unmatched, strict=True):
        if own:
            yield f"only the {role} has {some(own)}{hint}"
    for side, names in lost_ties(pairing.matches, traces):
        yield f"{' and '.join(names)} are one tensor only in the {ROLES[side]}"


def _has_nan(tensor: Tensor) -> bool:
    # A sum is ten times as quick, but 8-bit floats and half-precision complex numbers have none.
    summable = tensor.is_floating_point() and tensor.element_size() > 1
    if not is_float(tensor) or (summable and not tensor.sum().isnan()):
        return False
    return bool(tensor.isnan().any())


def on_evidence(
    evidence: Evidence, tensors: dict[Pair, TensorFinding], verdict: Verdict
) -> Iterator[str]:
    matches = evidence.pairing.matches
    for side, relation in enumerate((Relation.REFERENCE_ROUNDED, Relation.CANDIDATE_ROUNDED)):
        if rounded := sum(match.relation is relation for match in matches):
            yield f"the {ROLES[side]} holds {count(rounded, 'state tensor')} in a rounded form"
    if verdict is Verdict.DIFFERENT:
        return
    stored_otherwise = [match.name for match in matches if not match.settled]
    if stored_otherwise and verdict.safe:
        yield f"{some(stored_otherwise)}: other values in the candidate, whose code expects them"
    if verdict.safe and (
        node := precision_loss.first_in_tf32(evidence.sides[REFERENCE].pinned.nodes)
    ):
        yield (
            f"the reference runs {_named(node)} in TF32, so the candidate may be as coarse; "
            f"{precision_loss.without_tf32(node)} holds both to float32"
        )
    for runs in evidence.sides:
        yield from _flips(runs)
        yield from _narrowing(runs)
    if any(runs.pinned.flips for runs in evidence.sides):
        yield from _cost_of_flips(list(tensors.values()))
    yield from _errors([tensor for tensor in tensors.values() if tensor.kind == Kind.OUTPUT])


def _flips(runs: Observed) -> Iterator[str]:
    if runs.pinned.flips:
        decided = [n for n in runs.pinned.nodes if n.flips and 0 < n.relative_error < 1]
        first = next((n for n in decided if n.place.phase == "forward"), None)
        where = (
            f", first after {_named(first)}, within {size(first.relative_error)} of a tie"
            if first
            else ""
        )
        flips = count(runs.pinned.flips, "near-tie")
        yield f"rounding flips {flips} in the {ROLES[runs.side]}{where}"


def _cost_of_flips(tensors: list[TensorFinding]) -> Iterator[str]:
    def unexplained(tensor: TensorFinding) -> bool:
        parts = tensor.exact_difference, tensor.reference_error, tensor.candidate_error
        return None not in parts and (tensor.difference or 0.0) > 2 * sum(filter(None, parts))

    if worst := max(filter(unexplained, tensors), key=lambda t: t.difference or 0.0, default=None):
        what = f"the gradient of {worst.name}" if worst.kind == Kind.GRADIENT else worst.name
        yield f"the flips move {what} by {_error(worst.difference or 0.0)}; errors leave them out"


def _narrowing(runs: Observed) -> Iterator[str]:
    trace = runs.pinned
    narrow = (
        n
        for n in trace.nodes
        if n.roundoff > trace.precision.roundoff and not n.origin.stored and n.error
    )
    if node := next(narrow, None):
        yield (
            f"the {ROLES[runs.side]} rounds to {node.dtype} at {_named(node)}; "
            "that counts as rounding error, not as part of the maths"
        )


def _errors(outputs: list[TensorFinding]) -> Iterator[str]:
    for tensor in outputs:
        reference, candidate = tensor.reference_error, tensor.candidate_error
        if reference is None or candidate is None:
            continue
        errors = f"reference {_error(reference)}, candidate {_error(candidate)}"
        if min(reference, candidate) > sizes.FAR_OFF:
            yield f"both sides are far from exact in {tensor.name} ({errors})"
        elif reference > IMPRECISE * candidate and reference:
            yield f"the candidate is the more accurate in {tensor.name} ({errors})"
        else:
            continue
        return


def _error(value: float) -> str:
    return size(value) if math.isfinite(value) else "an overflow"


def _named(node: Node) -> str:
    return f"{node.name or node.op}" + (f" in {node.place.module}" if node.place.module else "")


def top_prediction(pairing: Pairing, traces: Traces) -> str | None:
    """For outputs named logits, or else the first output that could be scores over classes."""
    outputs = [pair for pair in pairing.pairs if pair.kind is Kind.OUTPUT]
    for pair in sorted(outputs, key=lambda pair: "logits" not in pair.name):
        reference, candidate = (pair.real(*side) for side in enumerate(traces))
        scores = (
            reference.is_floating_point()
            and candidate.is_floating_point()
            and reference.ndim in (2, 3)
        )
        if (
            scores
            and reference.shape == candidate.shape
            and reference.shape[-1] > 1
            and reference.numel()
        ):
            moved = sizes.wide(reference).argmax(-1) != sizes.wide(candidate, reference).argmax(-1)
            rows, changed = count(moved.numel(), "row"), int(moved.sum())
            if changed:
                return f"the largest entry of {pair.name} moved in {changed:,} of {rows}"
            where = f" in all {rows}" if moved.numel() > 1 else ""
            return f"the largest entry of {pair.name} is the same{where}"
    return None
