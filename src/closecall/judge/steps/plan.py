"""Cutting the reference into steps, each of which ends at a value that the runtime gave."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from closecall.align.taps import TapMatch
from closecall.measure import sizes
from closecall.types.precision import FLOAT32, Precision, coarsest, precision_of
from closecall.types.steps import Site, StepNode, Tap


@dataclass(frozen=True, eq=False)
class Step:
    # The runtime's name for the value, or the name of the output.
    name: str
    # The runtime's real values, laid out as the reference has them.
    values: Tensor
    # None for an output.
    match: TapMatch | None
    # The reference's nodes that it is made of, in order, and the matches that they start from.
    nodes: tuple[int, ...]
    inputs: tuple[TapMatch, ...]
    precision: Precision
    # The runtime or the user has stated that precision.
    stated: bool


@dataclass(frozen=True)
class Layout:
    """What all plans of one comparison share."""

    nodes: Sequence[StepNode]
    taps: Sequence[Tap]
    # By the reference's name: the runtime's values, and the node that makes the reference's.
    outputs: Mapping[str, tuple[Tensor, int | None]]
    declared: Precision | None

    def upstream(self, ends: Iterable[int | None], cuts: Mapping[int, object]) -> set[int]:
        """The nodes that lead to `ends`, back to the nearest `cuts`, which are included."""
        found, pending = set[int](), [end for end in ends if end is not None]
        while pending:
            index = self.nodes[pending.pop()].owner
            if index not in found:
                found.add(index)
                pending += () if index in cuts else self.nodes[index].parents
        return found

    def steps(self, matches: Sequence[TapMatch]) -> list[Step]:
        cuts = {self.nodes[match.node].owner: match for match in matches}
        matched = {match.tap for match in matches}
        held = {m.tap: held_in(m.values) if m.score else None for m in matches}

        def step(
            name: str, values: Tensor, match: TapMatch | None, own: list[int], inside: set[int]
        ) -> Step:
            inputs = tuple(cuts[index] for index in sorted(inside) if index in cuts)
            nodes = (*sorted(inside - cuts.keys()), *own)
            if match and self.taps[match.tap].precision:
                found, stated = self._stated(match.tap, matched), True
            else:
                found = [held[match.tap] if match else held_in(values)]
                found += [held[source.tap] for source in inputs]
                stated = self.declared is not None
                if match is None and not all(self.nodes[index].moves for index in nodes):
                    found += self._stated(len(self.taps) - 1, matched)
            precision = coarsest(filter(None, (FLOAT32, self.declared, *found)))
            return Step(name, values, match, nodes, inputs, precision, stated)

        steps = []
        for owner, match in cuts.items():
            inside = self.upstream(self.nodes[owner].parents, cuts)
            steps.append(step(self.taps[match.tap].name, match.values, match, [owner], inside))
        for name, (values, node) in self.outputs.items():
            steps.append(step(name, values, None, [], self.upstream([node], cuts)))
        return steps

    def precisions(self, steps: Iterable[Step]) -> dict[Site, Precision]:
        """An op that serves several steps gets the coarsest of their precisions."""
        found: dict[Site, Precision] = {}
        for step in sorted(steps, key=lambda step: step.precision.roundoff):
            if step.precision.is_half:
                found |= {self.nodes[index].site: step.precision for index in step.nodes}
        return found

    def between(self, tap: int, matched: set[int]) -> list[int]:
        """The runtime's ops that lead from the matched taps to this one."""
        seen, pending = ({tap}, [tap]) if self.taps else (set[int](), [])
        while pending:
            fresh = set(self.taps[pending.pop()].inputs) - seen - matched
            seen |= fresh
            pending += fresh
        return sorted(seen)

    def _stated(self, tap: int, matched: set[int]) -> list[Precision | None]:
        return [self.taps[index].precision for index in self.between(tap, matched)]


def held_in(values: Tensor) -> Precision | None:
    """The dtype, or a narrower one that holds every value: a dump is often widened on its way."""
    if not values.is_floating_point():
        return None
    own = precision_of(values.dtype)
    if own.is_half:
        return own
    # Whole numbers and zeros fit any format.
    if int((values != values.round()).count_nonzero()) >= sizes.STEADY_FROM:
        for dtype in (torch.bfloat16, torch.float16):
            if torch.equal(values.to(dtype).to(values.dtype), values):
                return precision_of(dtype)
    return own
