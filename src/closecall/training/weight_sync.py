"""Carries values between the reference's tensors and the candidate's that match them."""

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

    def extend(self, states: tuple[TrainState, TrainState]) -> None:
        """Buffers that a pass has registered are paired by name."""
        reference, candidate = (
            state.values.keys() - self._matched(s) for s, state in enumerate(states)
        )
        for other, name in pair_by_name(reference, candidate).items():
            if within_roundings(states[REFERENCE].values[name], states[CANDIDATE].values[other]):
                self.matches.append(
                    Match((Arrangement((name,)), Arrangement((other,))), Relation.EQUAL)
                )

    def unmatched(self, passes: tuple[Pass, Pass], models: tuple[Model, Model]) -> Iterator[str]:
        """Parameters that train and have no match."""
        for side, (done, model) in enumerate(zip(passes, models, strict=True)):
            for name in sorted(
                model.parameters.keys() & done.gradients.keys() - self._matched(side)
            ):
                yield f"the {ROLES[side]}'s {name}"

    def to_candidate(
        self, values: Mapping[str, Tensor], like: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Values for the reference's tensors, in the names and shapes of the candidate's."""
        values, carried = self._with_aliases(values, REFERENCE), {}
        for reference, candidate in (match.sides for match in self.matches):
            if all(name in values for name in reference.names) and all(
                n in like for n in candidate.names
            ):
                carried.update(candidate.split(reference.join(values.__getitem__)))
        carried = self._with_aliases(carried, CANDIDATE)
        return {n: t for n, t in carried.items() if n in like and t.shape == like[n].shape}

    def to_reference(
        self, values: Mapping[str, Tensor], like: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Values for the candidate's tensors, in the names and shapes of the reference's."""
        values, carried = self._with_aliases(values, CANDIDATE), {}
        for reference, candidate in (match.sides for match in self.matches):
            if all(name in values for name in candidate.names) and all(
                n in like for n in reference.names
            ):
                carried.update(reference.split(candidate.join(values.__getitem__)))
        return self._with_aliases(carried, REFERENCE)

    def synced(self, model: Model, own: TrainState, reference: TrainState) -> TrainState:
        """The candidate's state, with the reference's weights and buffers in it."""
        own.restore()
        tensors = model.holdings.state().tensors
        for name, value in self.to_candidate(reference.values, tensors).items():
            overwrite(tensors[name], value)
        # A hidden state in a plain attribute is shared too, unless it is more than rounding apart.
        attributes = model.holdings.attribute_tensors()
        for other, name in pair_by_name(reference.attributes, attributes).items():
            held, value = attributes[other], reference.attributes[name]
            if not held.requires_grad and within_roundings(value, held):
                overwrite(held, value)
        return model.now()

    def paired(self, traces: tuple[Trace, Trace]) -> dict[Key, tuple[Tensor, Tensor]]:
        """What both passes gave, under the reference's names."""
        pairs = {LOSS_KEY: (traces[0].results[LOSS_KEY].real, traces[1].results[LOSS_KEY].real)}
        for key in (key for trace in traces for key in trace.results):
            if key.kind is Kind.GRADIENT and key.name.startswith("args["):
                reference, candidate = (trace.results.get(key) for trace in traces)
                given = reference or candidate
                assert given is not None
                zeros = torch.zeros_like(given.real)
                pairs[key] = (
                    reference.real if reference else zeros,
                    candidate.real if candidate else zeros,
                )
        for match in self.matches:
            for kind in (Kind.GRADIENT, Kind.AFTER):
                sides = list(zip(match.sides, traces, strict=True))
                if any(Key(kind, name) in t.results for s, t in sides for name in s.names):
                    first, second = (_result(kind, *side) for side in sides)
                    pairs[Key(kind, match.name)] = first, second
        return pairs

    def _matched(self, side: int) -> set[str]:
        matched = {name for match in self.matches for name in match.sides[side].names}
        return matched | {name for tie in self._ties[side] if matched & set(tie) for name in tie}

    def _with_aliases(self, values: Mapping[str, Tensor], side: int) -> dict[str, Tensor]:
        found = dict(values)
        for tie in self._ties[side]:
            if given := [name for name in tie if name in values]:
                found.update(dict.fromkeys(tie, values[given[0]]))
        return found


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Only if that changes it: a write would refresh a cache keyed on the version counter."""
    value = value.to(tensor.device, tensor.dtype)
    if not same_bits(pytrees.dense(tensor), pytrees.dense(value)):
        with torch.no_grad():
            tensor.copy_(value)


def _result(kind: Kind, arrangement: Arrangement, trace: Trace) -> Tensor:
    def get(name: str) -> Tensor:
        if result := trace.results.get(Key(kind, name)):
            return result.real
        before = pytrees.dense(trace.state.tensors[name])
        return before if kind is Kind.AFTER else torch.zeros_like(before)

    return arrangement.join(get)
