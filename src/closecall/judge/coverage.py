"""What a comparison's results cover. `gradients` does the same for the backward pass."""

from collections.abc import Iterator

from torch import Tensor

from closecall.align.labels import one_sided_attributes, unlike_caches
from closecall.align.results import Pair, Pairing
from closecall.judge.asks import Traces
from closecall.judge.evidence import Evidence
from closecall.measure import sizes
from closecall.types.bits import same_bits
from closecall.types.coverage import Coverage, Gap
from closecall.types.errors import SideError
from closecall.types.graph import Origin
from closecall.types.precision import is_float
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Key, Kind, is_argument
from closecall.types.wording import count, some


def counts(pairing: Pairing, traces: Traces) -> str:
    kinds = [pair.kind for pair in pairing.pairs]
    gradients = count(kinds.count(Kind.GRADIENT), "gradient")
    if not any(trace.differentiable for trace in traces):
        gradients = "no gradients"
    parts = [count(kinds.count(Kind.OUTPUT), "output"), gradients]
    parts.append(count(len(pairing.matches), "state tensor"))
    if changed := kinds.count(Kind.AFTER):
        parts.append(f"{count(changed, 'tensor')} that the call changes")
    return ", ".join(parts)


def of_results(pairing: Pairing, traces: Traces, chooser: str = "select=") -> Coverage:
    """`chooser` is what the user picks the results with."""
    given = [t for trace in traces for t in (*trace.state.tensors.values(), *trace.inputs.values())]
    results = (result.real for trace in traces for result in trace.results.values())
    integers_only = any(map(is_float, given)) and not any(map(is_float, results))
    scope = "Integers only, which hide a small bug: return the scores behind them."
    caches = [
        f"Without {name}, a {traces[0].caches[name]} against a {traces[1].caches[name]}."
        for name in unlike_caches(*traces)
    ]
    return Coverage(
        scope=(*(scope,) * integers_only, *caches),
        skipped=(*_unpaired_changes(pairing, traces), *_unpaired_attributes(traces)),
        gaps=(
            *dict.fromkeys(gap for trace in traces for gap in trace.gaps),
            *_nothing_to_compare(pairing, traces, chooser),
            *_lost_statistics(pairing, traces),
            *_unlike_growth(traces),
            *_added_to_arguments(pairing, traces),
            *_unlike_edits(traces),
            *_reused_outputs(traces),
        ),
    )


def of_shadows(evidence: Evidence) -> Iterator[str]:
    """How sharply the results were compared."""
    missing = []
    for runs in evidence.sides:
        ops = dict.fromkeys(n.op for n in runs.pinned.nodes if n.origin is Origin.UNSHADOWED)
        if runs.pinned.compiled:
            ops["compiled code"] = None
        if ops:
            missing.append(f"{some(ops)} in the {ROLES[runs.side]}")
    if missing:
        yield f"no float64 shadow for {' or '.join(missing)}"
        return
    yield "every op has a float64 shadow"
    if any(runs.other_runtime for runs in evidence.sides):
        yield "a fault of the runtime itself shows only above its noise"


def of_draws(evidence: Evidence) -> Coverage:
    """Each call is seeded anew, which hides a side that would draw the same numbers every time."""
    for runs, other in zip(evidence.sides, evidence.plain[::-1], strict=True):
        stands_still = runs.plain.advanced_streams is False and other.advanced_streams
        if stands_still and any(node.origin is Origin.RANDOM for node in runs.pinned.nodes):
            what = (
                f"only the {ROLES[runs.side]} leaves the global random generator where it was, "
                "so its next call may draw the same numbers again"
            )
            advice = "look for fork_rng, set_rng_state or a generator that is seeded at each call"
            return Coverage(gaps=(Gap(what, advice),))
    return Coverage()


def unobserved(error: SideError) -> Coverage:
    what = f"the bits are equal, but they could hide other maths, and no shadow could run: {error}"
    return Coverage(gaps=(Gap(what, "compare a part of the program that can be observed"),))


def _nothing_to_compare(pairing: Pairing, traces: Traces, chooser: str) -> Iterator[Gap]:
    reals = {pair: pair.real(REFERENCE, traces[REFERENCE]) for pair in pairing.pairs}
    outputs = [pair for pair in reals if pair.kind is Kind.OUTPUT and reals[pair].numel()]
    inputs = [tensor for tensor in traces[REFERENCE].inputs.values() if tensor.ndim]
    # A recording may hold gradients alone.
    empty = not outputs and (not reals or any(pair.kind is Kind.OUTPUT for pair in reals))
    if empty or (inputs and not any(tensor.numel() for tensor in inputs)):
        what = f"every {'output' if empty else 'input'} is empty, so no values were compared"
        yield Gap(what, "give inputs for which the results have elements")
        return

    def is_sentinel(pair: Pair) -> bool:
        """As in `best_loss = inf`, beside other outputs."""
        return len(outputs) > 1 and reals[pair].numel() == 1 and bool(reals[pair].isinf())

    lost = [pair for pair, real in reals.items() if real.numel() and not has_finite_element(real)]
    if titles := [pair.title for pair in lost if pair not in outputs or not is_sentinel(pair)]:
        what = f"every element of {some(titles)} is NaN or infinite"
        yield Gap(
            what, f"give inputs that keep the results finite, or leave those out with {chooser}"
        )


def has_finite_element(tensor: Tensor) -> bool:
    if not (is_float(tensor) and tensor.numel()):
        return bool(tensor.numel())
    # One finite element settles it, and that is nearly always the first.
    first = tensor[(0,) * tensor.ndim]
    return bool(sizes.wide(first).isfinite().any() or sizes.wide(tensor).isfinite().any())


def _reused_outputs(traces: Traces) -> Iterator[Gap]:
    if names := sorted(traces[CANDIDATE].reused - traces[REFERENCE].reused):
        what = (
            f"only the candidate returns {some(names)} in a buffer that it keeps, "
            "so its next call overwrites this result"
        )
        yield Gap(what, "return a copy; if that is meant, make the copy in select=")


def _unpaired_attributes(traces: Traces) -> Iterator[str]:
    for role, own, other in zip(ROLES, traces, traces[::-1], strict=True):
        if names := one_sided_attributes(own.labels, other.labels):
            yield f"{some(names)}, which only the {role}'s result has"


def _lost_statistics(pairing: Pairing, traces: Traces) -> Iterator[Gap]:
    """They change no result in training mode, and every result in eval mode."""
    unpaired = [pairing.unpaired(Kind.AFTER, side, trace) for side, trace in enumerate(traces)]
    for side, names in enumerate(unpaired):
        running = [name for name in names if name.endswith(("running_mean", "running_var"))]
        if running and traces[1 - side].state.trainable and not unpaired[1 - side]:
            what = f"only the {ROLES[side]} keeps running statistics: {some(running)}"
            yield Gap(what, "keep them on both sides, or compare in eval mode")


def _unlike_growth(traces: Traces) -> Iterator[Gap]:
    """A cache that drops its history gives wrong results only at a later call."""
    for name, (before, after) in traces[REFERENCE].cached.items():
        also_before, other = traces[CANDIDATE].cached.get(name, (before, after))
        if before is not None and before == also_before and after != other:
            what = (
                f"{name} grows to {list(after)} in the reference and {list(other)} in the candidate"
            )
            yield Gap(what, "compare two functions that each call their module several times")


def _added_to_arguments(pairing: Pairing, traces: Traces) -> Iterator[Gap]:
    """As when one side forgets to append to a cache. What is also returned has been compared."""
    for side, trace in enumerate(traces):
        outputs = [result.real for key, result in trace.results.items() if key.kind is Kind.OUTPUT]
        added = [
            name
            for name in filter(is_argument, pairing.unpaired(Kind.AFTER, side, trace))
            if not any(same_bits(trace.results[Key(Kind.AFTER, name)].real, o) for o in outputs)
        ]
        if added:
            what = f"only the {ROLES[side]} adds {some(added)} to its arguments"
            yield Gap(what, "if that does not matter, wrap that side so that it gets a copy")


def _unlike_edits(traces: Traces) -> Iterator[Gap]:
    """Such as a cache that only one side trims, or a list of tokens that only one extends."""
    reference, candidate = (trace.edits for trace in traces)
    if reference is None or candidate is None:
        return
    if unlike := sorted({name for name, _ in reference.items() ^ candidate.items()}):
        what = f"the two calls do not leave the same in {some(unlike)}"
        yield Gap(what, "return it to have it compared, or wrap each side so that it gets a copy")


def _unpaired_changes(pairing: Pairing, traces: Traces) -> Iterator[str]:
    for side, role in enumerate(ROLES):
        if names := [
            n for n in pairing.unpaired(Kind.AFTER, side, traces[side]) if not is_argument(n)
        ]:
            yield f"what the call does to {some(names)} in the {role}, which nothing matches"
