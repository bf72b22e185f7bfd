"""Runs without a shadow. They give the results that the user really gets."""

import contextlib
import dataclasses
import math

from closecall.align.labels import unequal_floats, unlike_caches
from closecall.align.results import Pair, Pairing
from closecall.align.weights import Relation
from closecall.judge.asks import Ask, Inquiry, Traces
from closecall.judge.observed import Observed
from closecall.measure import sizes
from closecall.types.bits import same_bits
from closecall.types.errors import SideError
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Capability, Key, Kind, RunRequest, Side, Trace

FIRST_CALL = RunRequest()


def first_runs(
    sides: tuple[Side, Side], backward: bool | None, call: RunRequest = FIRST_CALL
) -> Inquiry[tuple[RunRequest, Traces]]:
    """The candidate's request, which names the outputs as the reference does, and both traces."""
    request = dataclasses.replace(call, backward=backward is not False)
    reference = yield Ask(sides[REFERENCE], request, "the reference (plain run)")
    # Until a distributed side has been laid out, each of its ranks has outputs of its own.
    unmerged = Capability.RANKS in sides[REFERENCE].capabilities
    results = (reference.ranks[0] if unmerged else reference).results
    request = dataclasses.replace(
        request,
        output_names=tuple(key.name for key in results if key.kind is Kind.OUTPUT),
        backward=reference.backward or bool(backward),
    )
    candidate = yield Ask(sides[CANDIDATE], request, "the candidate (plain run)")
    if caches := unlike_caches(reference, candidate):
        names = tuple(name for name in request.output_names or () if not _is_inside(name, caches))
        request = dataclasses.replace(request, left_out=frozenset(caches), output_names=names)
        reference = yield Ask(sides[REFERENCE], request, "the reference (plain run)")
        candidate = yield Ask(sides[CANDIDATE], request, "the candidate (plain run)")
    if floats := unequal_floats(reference.labels, candidate.labels):
        request = dataclasses.replace(request, attributes=floats)
        reference = yield Ask(sides[REFERENCE], request, "the reference (plain run)")
        candidate = yield Ask(sides[CANDIDATE], request, "the candidate (plain run)")
    return request, (reference, candidate)


def _is_inside(name: str, objects: list[str]) -> bool:
    return name.startswith(tuple(f"{own}{mark}" for own in objects for mark in ".["))


def second_calls(
    sides: tuple[Side, Side], request: RunRequest, traces: Traces
) -> Inquiry[list[RunRequest]]:
    """The ways in which a first call leads to another one that is worth judging."""
    calls = []
    if (yield from _uses_its_cache(sides, request, traces)):
        calls.append(RunRequest(warm=True))
    if any(trace.writes_state for trace in traces):
        twice = dataclasses.replace(request, twice=True, backward=False)
        # If the reference cannot be called again, as with a full cache, there is no second call.
        with contextlib.suppress(SideError):
            yield Ask(sides[REFERENCE], twice, "the reference (two calls)")
            calls.append(RunRequest(twice=True))
    if (yield from _gradients_depend_on_state(sides, request, traces)):
        calls.append(RunRequest(warm=True, carry=True))
    return calls


def _gradients_depend_on_state(
    sides: tuple[Side, Side], request: RunRequest, traces: Traces
) -> Inquiry[bool]:
    """Only the candidate's do, as where a backward kernel does not clear its workspace.

    Two calls in one run cannot show that, because no backward pass lies between them.
    """
    first = traces[CANDIDATE]
    if not (request.backward and first.writes_state) or traces[REFERENCE].writes_state:
        return False
    carried = dataclasses.replace(request, warm=True, carry=True)
    second = yield Ask(sides[CANDIDATE], carried, "the candidate (second call)")
    return any(
        key not in second.results or not same_bits(result.real, second.results[key].real)
        for key, result in first.results.items()
        if key.kind is Kind.GRADIENT
    )


def _uses_its_cache(sides: tuple[Side, Side], request: RunRequest, traces: Traces) -> Inquiry[bool]:
    warm = dataclasses.replace(request, warm=True)
    for side, role, first in zip(sides, ROLES, traces, strict=True):
        if first.remembers:
            second = yield Ask(side, warm, f"the {role} (second call)")
            grows = any(old != new for old, new in second.cached.values())
            if grows or second.reused != first.reused or not repeats(first, second):
                return True
    return False


def all_bits_equal(pairing: Pairing, traces: Traces) -> bool:
    same_state = all(
        match.relation is Relation.EQUAL and match.settled for match in pairing.matches
    )
    return same_state and all(pair.same_bits(*enumerate(traces)) for pair in pairing.pairs)


def second_look(
    sides: tuple[Side, Side], request: RunRequest, traces: Traces
) -> Inquiry[tuple[Trace, bool]]:
    """Equal bits can be luck: unwritten memory that was right, or a fault that rounds away.

    Returns the candidate's call on poisoned memory, and whether both sides run the same program.
    """
    first, listing = traces[CANDIDATE], dataclasses.replace(request, dispatched=True, list_ops=True)
    repeated = same_program = False
    with contextlib.suppress(SideError):
        poisoned = dataclasses.replace(listing, poison=True)
        second = yield Ask(sides[CANDIDATE], poisoned, "the candidate (list of ops)")
        # Listing sets compiled code and some fast paths aside. Otherwise it is a second call too.
        program, repeated = second.program, not first.compiled and repeats(first, second)
        # Its gradients make room for those of the next run.
        del second
        if program is not None:
            reference = yield Ask(sides[REFERENCE], listing, "the reference (list of ops)")
            same_program = program == reference.program
    if repeated:
        return first, same_program
    poisoned = dataclasses.replace(request, poison=True)
    return (yield Ask(sides[CANDIDATE], poisoned, "the candidate (second call)")), same_program


def on_poisoned_memory(runs: Observed, pairing: Pairing, other: Trace) -> Inquiry[Observed]:
    """Code that the shadow cannot see into may read memory that happened to be right.

    It may also be wrong at its first call alone, so the call that is further from `other` counts.
    """
    if not any(runs.unshadowed):
        return runs
    first, second = runs.plain, (yield runs.ask("second call", poison=True))
    if _keys(second) != _keys(first, second.backward) or repeats(first, second):
        return runs
    second = dataclasses.replace(first, results=first.results | second.results)

    def gap(pair: Pair, trace: Trace) -> float:
        own, others = pair.real(runs.side, trace), pair.real(1 - runs.side, other)
        if own.shape != others.shape:
            return math.inf
        return sizes.relative(sizes.distance(others, own), others)

    varying = [p for p in pairing.pairs if not p.same_bits((runs.side, first), (runs.side, second))]
    worse = max((second, first), key=lambda t: max((gap(p, t) for p in varying), default=0.0))
    return dataclasses.replace(runs, plain=worse)


def repeats(first: Trace, second: Trace) -> bool:
    return _keys(first, second.backward) == _keys(second) and all(
        same_bits(first.results[key].real, result.real) for key, result in second.results.items()
    )


def _keys(trace: Trace, backward: bool = True) -> set[Key]:
    return {key for key in trace.results if backward or key.kind is not Kind.GRADIENT}
