"""Placing a fault in the loss, or in a step that the sides split or pad in different ways."""

from closecall.align.names import public_module
from closecall.judge.accuracy import IMPRECISE
from closecall.judge.evidence import Evidence
from closecall.judge.location import causes
from closecall.judge.location.culprits import Blame, culprit_at
from closecall.judge.location.divergence import Divergence, Fault, find_divergence
from closecall.judge.location.suspects import Suspects
from closecall.recordings.records import Recording, Recordings, step_of
from closecall.types.finding import Phase
from closecall.types.graph import Node, Origin
from closecall.types.precision import EQUAL_IN_FLOAT64
from closecall.types.roles import CANDIDATE, REFERENCE

_WEIGH_BY_TOKENS = (
    "sum the loss over each micro-batch, and divide by the number of targets in the whole step; "
    "a mean of means overweights the short ones"
)


def loss_ratio(recordings: Recordings, step: int, *, exact: bool) -> float | None:
    """The candidate's loss in a step over the reference's. None if they agree, or are unknown."""
    totals, errors = [], list[float]()
    for recording in recordings:
        nodes = [recording.nodes[index] for index in _losses(recording, step)]
        # Gradients add up over micro-batches, and are averaged over ranks.
        totals.append(sum(node.fingerprint.total for node in nodes) / recording.rank.world_size)
        errors += (max(node.relative_error, node.roundoff) for node in nodes)
    if not all(totals):
        return None
    ratio = totals[CANDIDATE] / totals[REFERENCE]
    return (
        None
        if abs(ratio - 1) <= (EQUAL_IN_FLOAT64 if exact else IMPRECISE * max(errors))
        else ratio
    )


def behind_the_loss(
    recordings: Recordings, evidence: Evidence, step: int, *, scalars: bool
) -> Blame | None:
    """Where the values behind the two losses part. Without `scalars`, only before the reduction."""
    candidate, reference = (
        Suspects(evidence.alignment.by_value(side), [_losses(recordings[side], step)], ())
        for side in (CANDIDATE, REFERENCE)
    )
    found = find_divergence(reference, candidate, None)
    if found is None or (found.node.fingerprint.numel <= 1 and not scalars):
        return None
    nodes = (reference if found.fault is Fault.OMITTED else candidate).nodes
    return Blame(culprit_at(found.node, nodes), causes.explain(found))


def at_the_loss(recordings: Recordings, step: int, ratio: float) -> Blame:
    losses = [_losses(recording, step) for recording in recordings]
    side = CANDIDATE if len(losses[CANDIDATE]) >= len(losses[REFERENCE]) else REFERENCE
    nodes, index = recordings[side].nodes, losses[side][0]
    # Back through the scalars, to the op that reduces the model's output to one.
    while (
        live := [p for p in nodes[index].parents if nodes[p].live and nodes[p].roundoff]
    ) and all(nodes[parent].fingerprint.numel == 1 for parent in live):
        index = live[0]
    cause = (
        f"over the step's batches, {len(losses[CANDIDATE])} in the candidate and "
        f"{len(losses[REFERENCE])} in the reference, the candidate's loss is {ratio:.6g} times the "
        "reference's"
    )
    return Blame(culprit_at(nodes[index], nodes), cause, (_WEIGH_BY_TOKENS,))


def by_modules(recordings: Recordings, step: int, phase: Phase) -> Blame | None:
    """Under other padding no activations are equal, so the ops of each module are compared."""
    ops = [_ops_by_module(recording, step, phase) for recording in recordings]
    for side, own in ((CANDIDATE, ops[CANDIDATE]), (REFERENCE, ops[REFERENCE])):
        for (module, op, settings), node in own.items():
            if (module, op, settings) in ops[1 - side]:
                continue
            same_op = (n for key, n in ops[1 - side].items() if key[:2] == (module, op))
            other = next(same_op, None)
            others = () if other is None else (other,)
            found = Divergence(node, Fault.COMPUTES, other, (node,), others)
            if side == REFERENCE:
                found = Divergence(node, Fault.OMITTED, None, (), (node,))
            return Blame(culprit_at(node, recordings[side].nodes), causes.explain(found))
    return None


def _losses(recording: Recording, step: int) -> list[int]:
    return [index for index, own in recording.losses.items() if own == step]


def _ops_by_module(recording: Recording, step: int, phase: Phase) -> dict[tuple[object, ...], Node]:
    """Whole numbers and switches are left out of the key: they hold sizes, and choose masks."""
    found: dict[tuple[object, ...], Node] = {}
    for index, node in enumerate(recording.nodes):
        computed = node.origin is Origin.COMPUTED and node.live and node.fingerprint.numel > 1
        if computed and node.place.phase == phase and step_of(recording.steps, index) == step:
            settings = tuple(item for item in node.settings if isinstance(item[1], float | str))
            module = public_module(node.place.module)
            if module and node.roundoff and not node.op.endswith(("add_", "mm")):
                found.setdefault((module, node.op, settings), node)
    return found
