"""What a comparison of two recordings covers, and what it leaves out."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from closecall.align.results import Pairing
from closecall.align.values import ancestors
from closecall.judge import coverage, gradients
from closecall.recordings.judging import values
from closecall.recordings.judging.optimizers import first_step
from closecall.recordings.judging.results import Results
from closecall.recordings.judging.schedules import schedule_coverage
from closecall.recordings.judging.side import RecordedSide
from closecall.recordings.judging.starts import Start
from closecall.recordings.records import Outcome, Recording, Recordings, Role, Value
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Finding, Verdict
from closecall.types.graph import Origin
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Key, Kind, Result, State, Trace
from closecall.types.wording import count, some

_IF_MEANT = "if that is meant, record both runs without calling backward"


def of_recordings(recordings: Recordings, starts: list[Start], results: Results) -> Coverage:
    own = Coverage(
        checked=tuple(_checked(recordings, starts, results)),
        scope=tuple(_scope(recordings, results)),
        skipped=(*_unpaired_changes(results), *_newly_recorded(results)),
        gaps=(
            *_unshared(results),
            *_lone_updates(recordings, results),
            *_unobserved(recordings, results),
        ),
    )
    return own | results.coverage | _of_values(recordings, results) | schedule_coverage(recordings)


def of_gradients(
    recordings: Recordings, starts: list[Start], results: Results
) -> Iterator[tuple[int, Finding]]:
    """For each step with a gradient that no row compares: what the judge makes of that."""
    unpaired = []
    for recording, own in zip(recordings, results.unpaired, strict=True):
        # To checkpoint a frozen model, an activation is made to require a gradient. Nobody uses it.
        constants = (source for source in recording.sources if source.role is Role.CONSTANT)
        computed = {s.name for s in constants if recording.nodes[s.node].parents}
        unpaired.append([o for o in own if o.kind is Kind.GRADIENT and o.name not in computed])
    pairing = Pairing(list(dict.fromkeys(start.match for start in starts)), [])
    for step in sorted({gradient.step for own in unpaired for gradient in own}):
        reference, candidate = (
            _outline(recording, step, [gradient for gradient in own if gradient.step == step])
            for recording, own in zip(recordings, unpaired, strict=True)
        )
        sides = RecordedSide(reference), RecordedSide(candidate)
        # Two runs that both call backward have asked for their gradients.
        asked = gradients.Asked(
            sides, (reference.backward and candidate.backward) or None, _IF_MEANT
        )
        clean = Finding(verdict=Verdict.IDENTICAL, summary="")
        yield step, gradients.accounted(clean, pairing, (reference, candidate), None, asked)


def _outline(recording: Recording, step: int, unpaired: list[Outcome]) -> Trace:
    """A step as a trace whose tensors have only a shape, a dtype, and whether they are zero."""
    sources = [source for source in recording.sources if source.role is not Role.DRAW]
    output = next((o.name for o in recording.outcomes if o.kind is Kind.OUTPUT), "output")
    results = {Key(Kind.GRADIENT, o.name): Result(_like(o.value)) for o in unpaired}
    backward = any((o.kind, o.step) == (Kind.GRADIENT, step) for o in recording.outcomes)
    buffers = {
        source.name
        for source in sources
        if source.role is Role.WEIGHT and recording.nodes[source.node].origin is Origin.CONSTANT
    }
    return Trace(
        results={Key(Kind.OUTPUT, output): Result(torch.zeros((), device="cpu")), **results},
        state=State(
            tensors={source.name: _like(source.value) for source in sources},
            parameters=frozenset(source.name for source in sources) - buffers,
            trainable=frozenset(source.name for source in sources if source.trainable),
        ),
        differentiable=backward,
        backward=backward,
        gradient_wanted=any(s.trainable and s.role is Role.INPUT for s in sources),
    )


def _like(value: Value) -> Tensor:
    dtype = torch.float32 if values.holds_floats(value) else torch.int64
    nonzero = values.zeros_like(value).digest != value.digest
    return torch.tensor(nonzero, dtype=dtype, device="cpu").expand(value.shape)


def _of_values(recordings: Recordings, results: Results) -> Coverage:
    """Empty results, and those with no finite element."""
    if not results.rows:
        return Coverage()
    reference, found = recordings[REFERENCE], dict(results.traces[REFERENCE].results)
    for pair, row in results.rows.items():
        outcome = row.sides[REFERENCE]
        sums = results.traces[REFERENCE].nodes[outcome.node].fingerprint
        # A sketch counts such elements in a band of their own, so it is finite all the same.
        if not row.is_whole and values.has_specials(outcome.value) and sums.extremes == sums.numel:
            found[Key(pair.kind, pair.name)] = Result(torch.tensor([math.nan], device="cpu"))
    given = {
        role: {s.name: _like(s.value) for s in reference.sources if s.role is role} for role in Role
    }
    trace = Trace(results=found, inputs=given[Role.INPUT], state=State(tensors=given[Role.WEIGHT]))
    pairing = Pairing([], list(results.rows))
    return coverage.of_results(pairing, (trace, results.traces[CANDIDATE]), "keep()")


def _scope(recordings: Recordings, results: Results) -> Iterator[str]:
    stopped = any(recording.stopped for recording in recordings)
    trained = any(step.optimizer for recording in recordings for step in recording.steps)
    if results.rows and (stopped or trained or first_step(recordings)):
        # What follows the last update, such as an evaluation, is no step of training.
        updates = [i for r in recordings for i, step in enumerate(r.steps) if step.optimizer]
        last = max(updates, default=len(recordings[REFERENCE].steps))
        steps = [first_step(recordings) + min(row.stage[0], last) for row in results.rows.values()]
        first, last = min(steps), max(steps)
        yield f"Covers step {first}." if first == last else f"Covers steps {first} to {last}."
    backward = any(o.kind is Kind.GRADIENT for r in recordings for o in r.outcomes)
    if stopped and not backward:
        yield "Forward only: no training began."


def _unshared(results: Results) -> Iterator[Gap]:
    alone = [
        f"only the {role} has {some(dict.fromkeys(names))}"
        for role, names in zip(ROLES, results.unshared, strict=True)
        if names
    ]
    if alone or not results.rows:
        what = "; ".join(alone) or "the recordings have no result in common"
        yield Gap(what, "keep the same names, over as many steps, in both runs")


def _newly_recorded(results: Results) -> Iterator[str]:
    if results.newly_recorded:
        yield f"{some(dict.fromkeys(results.newly_recorded))}, which a file of version 1 lacks"


def _unpaired_changes(results: Results) -> Iterator[str]:
    for role, own in zip(ROLES, results.unpaired, strict=True):
        if names := dict.fromkeys(o.name for o in own if o.kind is Kind.AFTER):
            yield f"what the {role} does to {some(names)}, which nothing matches"


def _lone_updates(recordings: Recordings, results: Results) -> Iterator[Gap]:
    """An average of the weights that is never updated is not in its recording at all."""
    changed = [[o.name for o in own if o.kind is Kind.AFTER] for own in results.unpaired]
    for side, recording in enumerate(recordings):
        shapes = {source.value.shape for source in recording.sources if source.trainable}
        copies = {
            source.name
            for source in recording.sources
            if source.value.shape in shapes
            if source.role is not Role.WEIGHT
            or recording.nodes[source.node].origin is Origin.PARAMETER
        }
        names = dict.fromkeys(name for name in changed[side] if name in copies)
        if names and not changed[1 - side]:
            what = f"only the {ROLES[side]} updates {some(names)}"
            yield Gap(what, "if that is meant, record both runs without that update")


def _unobserved(recordings: Recordings, results: Results) -> Iterator[Gap]:
    for side, (role, recording) in enumerate(zip(ROLES, recordings, strict=True)):
        yield from (Gap(f"in the {role}, {gap.what}", gap.advice) for gap in recording.gaps)
        if recording.uncompiled:
            what = f"in the {role}, torch.compile was set aside, and its code was not checked"
            yield Gap(what, "record without torch.compile, and check it with closecall.compare")
        if recording.compiler_fault:
            what = f"in the {role}, compiled code disagrees with its source program"
            yield Gap(what, "run closecall.compare on the model and its compiled form")
        if recording.other_threads:
            what = f"in the {role}, work on another thread was not recorded"
            yield Gap(what, "run the model on the thread that records")
        nodes = results.traces[side].nodes
        outputs = [
            row.sides[side] for pair, row in results.rows.items() if pair.kind is Kind.OUTPUT
        ]
        read = {parent for node in nodes for parent in node.parents}
        if early := dict.fromkeys(
            o.name
            for o in outputs
            if recording.nodes[o.node : o.node + 1] and recording.nodes[o.node].origin.stored
            if values.holds_floats(o.value) and o.node not in read
            if recording.nodes[o.node].origin is not Origin.PARAMETER
        ):
            what = f"in the {role}, no recorded op made or read {some(early)}"
            yield Gap(what, "compute the results inside the block, on its thread")


def _checked(recordings: Recordings, starts: list[Start], results: Results) -> Iterator[str]:
    kinds = [pair.kind for pair in results.rows]
    held = {(s.sides[REFERENCE].role, s.sides[REFERENCE].name) for s in starts}
    roles = [role for role, _ in held]
    parts = [
        count(kinds.count(Kind.OUTPUT), "output"),
        count(kinds.count(Kind.GRADIENT), "gradient"),
    ]
    parts += [count(kinds.count(Kind.AFTER), "changed tensor")] * (Kind.AFTER in kinds)
    parts += [
        count(roles.count(Role.INPUT), "input"),
        count(roles.count(Role.WEIGHT), "state tensor"),
    ]
    steps = len({row.stage[0] for row in results.rows.values()})
    ranks = max(recording.rank.world_size for recording in recordings)
    yield (
        ", ".join(parts) + f" over {steps} steps" * (steps > 1) + f" on {ranks} ranks" * (ranks > 1)
    )
    if sketched := sum(not row.is_whole for row in results.rows.values()):
        yield f"{sketched:,} of the results by their sketches"
    yield "the values come from an observed run on each side"
    for role, recording in zip(ROLES, recordings, strict=True):
        if calls := recording.compiled_calls:
            yield f"the {role}'s compiled code against its source, in {count(calls, 'call')}"
        behind = ancestors(recording.nodes, [outcome.node for outcome in recording.outcomes])
        nodes = (recording.nodes[index] for index in sorted(behind))
        if ops := dict.fromkeys(node.op for node in nodes if node.origin is Origin.UNSHADOWED):
            yield f"no float64 shadow for {some(ops)} in the {role}"
