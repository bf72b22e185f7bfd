"""What ties the candidate's tensors to the reference's, and carries values across."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from closecall.align.names import Names, pair_by_name
from closecall.align.weights import Arrangement, Match, Relation, match_weights
from closecall.shadow import pytrees
from closecall.training.models import LOSS_KEY, Model, Pass, TrainState
from closecall.training.screen import within_roundings
from closecall.types.bits import same_bits
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Key, Kind, Trace


class WeightSync:
    def __init__(self, first: tuple[Trace, Trace], names: Names | None) -> None:
        matches = match_weights(*first, names)
        self.matches = [match for match in matches if match.relation is not Relation.DIFFERS]
        self._ties = [trace.state.ties for trace in first]

    def extend(self, moments: tuple[TrainState, TrainState]) -> None:
        """Buffers that a pass has registered are paired by name."""
        ours, theirs = (moment.values.keys() - self._linked(s) for s, moment in enumerate(moments))
        for other, name in pair_by_name(ours, theirs).items():
            if within_roundings(moments[REFERENCE].values[name], moments[CANDIDATE].values[other]):
                self.matches.append(
                    Match((Arrangement((name,)), Arrangement((other,))), Relation.EQUAL)
                )

    def loose(self, passes: tuple[Pass, Pass], models: tuple[Model, Model]) -> Iterator[str]:
        """Parameters that train and have no counterpart."""
        for side, (done, model) in enumerate(zip(passes, models, strict=True)):
            for name in sorted(
                model.parameters.keys() & done.gradients.keys() - self._linked(side)
            ):
                yield f"the {ROLES[side]}'s {name}"

    def across(self, values: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Values for the reference's tensors, in the names and shapes of the candidate's."""
        values, carried = self._with_aliases(values, REFERENCE), {}
        for ours, theirs in (match.sides for match in self.matches):
            if all(name in values for name in ours.names) and all(n in like for n in theirs.names):
                carried.update(theirs.split(ours.join(values.__getitem__)))
        carried = self._with_aliases(carried, CANDIDATE)
        return {n: t for n, t in carried.items() if n in like and t.shape == like[n].shape}

    def back(self, values: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The other way."""
        values, carried = self._with_aliases(values, CANDIDATE), {}
        for ours, theirs in (match.sides for match in self.matches):
            if all(name in values for name in theirs.names) and all(n in like for n in ours.names):
                carried.update(ours.split(theirs.join(values.__getitem__)))
        return self._with_aliases(carried, REFERENCE)

    def force(self, model: Model, own: TrainState, lead: TrainState) -> TrainState:
        """The candidate's moment, with the reference's weights and buffers in it."""
        own.restore()
        tensors = model.holdings.state().tensors
        for name, value in self.across(lead.values, tensors).items():
            overwrite(tensors[name], value)
        # A hidden state in a plain attribute is shared too, unless it is more than rounding apart.
        attributes = model.holdings.attribute_tensors()
        for other, name in pair_by_name(lead.attributes, attributes).items():
            held, value = attributes[other], lead.attributes[name]
            if not held.requires_grad and within_roundings(value, held):
                overwrite(held, value)
        return model.now()

    def paired(self, traces: tuple[Trace, Trace]) -> dict[Key, tuple[Tensor, Tensor]]:
        """What both passes gave, under the reference's names."""
        pairs = {LOSS_KEY: (traces[0].results[LOSS_KEY].real, traces[1].results[LOSS_KEY].real)}
        for key in (key for trace in traces for key in trace.results):
            if key.kind is Kind.GRADIENT and key.name.startswith("args["):
                ours, theirs = (trace.results.get(key) for trace in traces)
                given = ours or theirs
                assert given is not None
                zeros = torch.zeros_like(given.real)
                pairs[key] = ours.real if ours else zeros, theirs.real if theirs else zeros
        for match in self.matches:
            for kind in (Kind.GRADIENT, Kind.AFTER):
                sides = list(zip(match.sides, traces, strict=True))
                if any(Key(kind, name) in t.results for s, t in sides for name in s.names):
                    first, second = (_result(kind, *side) for side in sides)
                    pairs[Key(kind, match.name)] = first, second
        return pairs

    def _linked(self, side: int) -> set[str]:
        linked = {name for match in self.matches for name in match.sides[side].names}
        return linked | {name for tie in self._ties[side] if linked & set(tie) for name in tie}

    def _with_aliases(self, values: Mapping[str, Tensor], side: int) -> dict[str, Tensor]:
        found = dict(values)
        for tie in self._ties[side]:
            if given := [name for name in tie if name in values]:
                found.update(dict.fromkeys(tie, values[given[0]]))
        return found


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Only where that changes it: a write would mend a cache that goes by the version counter."""
    value = value.to(tensor.device, tensor.dtype)
    if not same_bits(pytrees.dense(tensor), pytrees.dense(value)):
        with torch.no_grad():
            tensor.copy_(value)


def _result(kind: Kind, assembly: Arrangement, trace: Trace) -> Tensor:
    def get(name: str) -> Tensor:
        if result := trace.results.get(Key(kind, name)):
            return result.real
        before = pytrees.dense(trace.state.tensors[name])
        return before if kind is Kind.AFTER else torch.zeros_like(before)

    return assembly.join(get)
