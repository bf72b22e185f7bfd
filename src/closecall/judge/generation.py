"""Where two generated sequences part, and whether that is a near-tie."""

import dataclasses
import math

from torch import Tensor

from closecall.judge.accuracy import WITHIN_NOISE
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence
from closecall.judge.observed import Observed
from closecall.types.errors import SideError
from closecall.types.finding import Fork
from closecall.types.graph import Node
from closecall.types.precision import is_float
from closecall.types.roles import REFERENCE
from closecall.types.trace import Inspection, Kind, Watch

# The ops that pick a token. Only the first picks by a margin.
_GREEDY, _SAMPLED = "aten.argmax", "aten.multinomial"


def fork_of(step: int, tokens: tuple[int, int], margin: float, noise: float) -> Fork:
    near_tie = abs(margin) <= WITHIN_NOISE * noise
    return Fork(step=step + 1, tokens=tokens, margin=abs(margin), noise=noise, near_tie=near_tie)


def find_fork(evidence: Evidence) -> Inquiry[Fork | None]:
    """For an output of integers that ends in tokens which were picked one after another."""
    for pair in evidence.pairing.pairs:
        old, new = (pair.real(*side).cpu() for side in enumerate(evidence.plain))
        if pair.kind is not Kind.OUTPUT or is_float(old) or not old.ndim == new.ndim in (1, 2):
            continue
        old, new = (own[None] if own.ndim == 1 else own for own in (old, new))
        length = min(old.shape[1], new.shape[1])
        if len(old) != len(new) or not len(at := (old[:, :length] != new[:, :length]).T.nonzero()):
            continue
        column, row = at[0].tolist()
        picks = [_picks(runs, len(old)) for runs in evidence.sides]
        step = column - (old.shape[1] - len(picks[REFERENCE]))
        if not (1 < len(picks[REFERENCE]) <= old.shape[1] and step >= 0):
            continue
        tokens = int(old[row, column]), int(new[row, column])
        within = f"{pair.name}[{row}]" if len(old) > 1 else pair.name
        fork = yield from _with_margin(evidence, picks, step, row, tokens)
        return dataclasses.replace(fork, within=within)
    return None


def _picks(runs: Observed, rows: int) -> list[Node]:
    return [
        node
        for node in runs.pinned.nodes
        if node.op in (_GREEDY, _SAMPLED) and math.prod(node.shape) == rows and node.parents
    ]


def _with_margin(
    evidence: Evidence, picks: list[list[Node]], step: int, row: int, tokens: tuple[int, int]
) -> Inquiry[Fork]:
    bare = Fork(step=step + 1, tokens=tokens)
    if any(step >= len(own) or own[step].op != _GREEDY for own in picks):
        return bare
    errors = [
        runs.pinned.nodes[own[step].parents[0]].error
        for runs, own in zip(evidence.sides, picks, strict=True)
    ]
    scores = yield from _exact_scores(evidence.sides[REFERENCE], picks[REFERENCE][step], row)
    if scores is None or not all(0 <= token < len(scores) for token in tokens):
        return bare
    # A margin is the difference of two scores, and both sides round them.
    noise = math.sqrt(2) * math.hypot(*errors)
    if float(scores.max() - scores[tokens[REFERENCE]]) > WITHIN_NOISE * noise:
        # These scores are not what the token was picked from.
        return bare
    return fork_of(step, tokens, float(scores[tokens[0]] - scores[tokens[1]]), noise)


def _exact_scores(runs: Observed, pick: Node, row: int) -> Inquiry[Tensor | None]:
    """From one more run, which writes the same tokens as the real one."""
    index = pick.parents[0]
    inspection = Inspection(frozenset({index}))
    try:
        trace = yield runs.ask(
            "the scores of a token", watch=Watch.PINNED, fingerprints=False, inspection=inspection
        )
    except SideError:
        return None
    scores = trace.kept.get(index)
    if scores is None or scores.shape != runs.pinned.nodes[index].shape:
        return None
    return scores.reshape(math.prod(pick.shape), -1)[row]
