"""Both optimizers take the reference's gradients, from the same weights and state."""

from collections.abc import Mapping

import torch
from torch import Tensor

from closecall.training import shared_state
from closecall.training.bias import Rounding
from closecall.training.log import Check, Log
from closecall.training.models import Model, Pass, TrainState
from closecall.training.optimizers import Optimizer
from closecall.training.screen import Pairs, Screen, all_equal
from closecall.training.shared_state import WEIGHT, Tensors
from closecall.training.update_side import Start, UpdateSide, judge_update
from closecall.training.weight_sync import WeightSync, overwrite
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Key, Kind

Moments = tuple[TrainState, TrainState]


class Updates:
    def __init__(
        self,
        models: tuple[Model, Model],
        optimizers: tuple[Optimizer, Optimizer],
        tether: WeightSync,
        screen: Screen,
        min_effect: float,
    ) -> None:
        self._models, self._optimizers, self._tether = models, optimizers, tether
        self._screen, self._min_effect = screen, min_effect
        self._shared: dict[str, str] = {}
        first = [model.original.values for model in models]
        finest = first[REFERENCE], tether.across(first[REFERENCE], first[CANDIDATE])
        ours, theirs = map(shared_state.master_copies, self._state(), first, finest)
        # State that only one side has cannot be shared. Then exact values are carried from step to
        # step instead: they depend on nothing but the gradients, which are shared.
        self._carried = ours, theirs

    @property
    def rounding(self) -> Rounding:
        if self._optimizers[CANDIDATE].built_in:
            return Rounding.DROPS
        masters = any(name.startswith(WEIGHT) for name in self._shared.values())
        keeps = masters or shared_state.unshared(self._state(), self._shared)[CANDIDATE]
        return Rounding.MAY_KEEP if keeps else Rounding.UNKNOWN

    def take(self, moments: Moments, passes: tuple[Pass, Pass], seed: int, log: Log) -> Moments:
        gradients = self._gradients(passes)
        starts = self._starts(moments, passes)
        after = starts[0].step(gradients, seed), starts[1].step(gradients, seed)
        ours, theirs = (s.weights_of(m.values) for s, m in zip(starts, after, strict=True))
        pairs = {Key(Kind.OUTPUT, name): (weight, theirs[name]) for name, weight in ours.items()}
        state = self._state()
        targets = shared_state.with_weights(state[REFERENCE], ours)
        self._shared = shared_state.equal_state(state) or self._shared
        path = hash((*state[REFERENCE], *state[CANDIDATE], *gradients))
        if check := self._plain_check(pairs, targets, path):
            self._carried = {}, {}
        else:
            check = Check.JUDGED
            done = [optimizer.snapshot() for optimizer in self._optimizers]
            sides = UpdateSide(starts[0], gradients, seed), UpdateSide(starts[1], gradients, seed)
            finding = judge_update(sides, (ours, theirs), self._min_effect)
            log.record(finding)
            exact = [side.exact_after() for side in sides]
            for snapshot in done:
                snapshot.restore()
            self._match_state(exact, targets)
            if finding.verdict.safe:
                self._screen.learn(pairs | self._state_pairs(targets), path, ())
        log.updates[check] += 1
        for other, name in self._shared.items():
            overwrite(state[CANDIDATE][other], targets[name])
        return after

    def _state(self) -> tuple[Tensors, Tensors]:
        return self._optimizers[REFERENCE].tensors(), self._optimizers[CANDIDATE].tensors()

    def _state_pairs(self, targets: Tensors) -> dict[Key, tuple[Tensor, Tensor]]:
        own = self._optimizers[CANDIDATE].tensors()
        self._shared = {o: n for o, n in self._shared.items() if o in own and n in targets}
        return {Key(Kind.AFTER, o): (targets[n], own[o]) for o, n in self._shared.items()}

    def _plain_check(self, weights: Pairs, targets: Tensors, path: int) -> Check | None:
        pairs = {**weights, **self._state_pairs(targets)}
        if any(shared_state.unshared(self._state(), self._shared)):
            return None
        if all_equal(pairs):
            return Check.EQUAL
        return Check.SCREENED if self._screen.passes(pairs, path) else None

    def _match_state(self, exact: list[tuple[Tensors, Tensors, bool]], targets: Tensors) -> None:
        (weights, ours, seen), (_, theirs, also_seen) = exact
        state = self._state()
        exacts = (shared_state.with_weights(ours, weights), theirs) if seen and also_seen else None
        self._shared = shared_state.match_state((targets, state[CANDIDATE]), exacts)
        self._carried = {}, {}
        if any(shared_state.unshared(state, self._shared)):
            across = self._tether.across(weights, self._models[CANDIDATE].parameters)
            shared = {other: (exacts or (targets,))[0][n] for other, n in self._shared.items()}
            self._carried = weights | ours, across | theirs | shared

    def _gradients(self, passes: tuple[Pass, Pass]) -> Tensors:
        """Zeros where only the candidate has one: an optimizer tells those from none at all."""
        parameters, own = self._models[REFERENCE].parameters, passes[REFERENCE].gradients
        dense = {n: g for n, g in passes[CANDIDATE].gradients.items() if not g.is_sparse}
        extra = self._tether.back(dense, parameters)
        return {
            name: own[name] if name in own else torch.zeros_like(parameter)
            for name, parameter in parameters.items()
            if name in own or name in extra
        }

    def _starts(self, moments: Moments, passes: tuple[Pass, Pass]) -> tuple[Start, Start]:
        reference, candidate = (model.parameters for model in self._models)
        linked = self._tether.back(moments[CANDIDATE].values, reference)
        shared = [name for name in reference if name in linked]

        def our_gradients(gradients: Mapping[str, Tensor]) -> Tensors:
            return {n: g for n, g in gradients.items() if n in passes[REFERENCE].gradients}

        def their_gradients(gradients: Mapping[str, Tensor]) -> Tensors:
            own, given = passes[CANDIDATE].gradients, self._tether.across(gradients, candidate)
            return {name: _laid_out_as(own[name], g) for name, g in given.items() if name in own}

        def our_weights(weights: Mapping[str, Tensor]) -> Tensors:
            return {name: weights[name] for name in shared}

        def their_weights(weights: Mapping[str, Tensor]) -> Tensors:
            return our_weights(self._tether.back(weights, reference))

        weights = moments[REFERENCE].values
        targets = shared_state.with_weights(self._state()[REFERENCE], weights)
        # Copies, because the reference is about to write to its own.
        finer = {other: targets[name].clone() for other, name in self._shared.items()}
        finer |= self._tether.across(weights, candidate)
        exact = self._carried[REFERENCE], finer | self._carried[CANDIDATE]
        ways = (our_gradients, our_weights), (their_gradients, their_weights)
        ours, theirs = (
            Start(model, moment, optimizer, optimizer.snapshot(), *way, values)
            for model, moment, optimizer, way, values in zip(
                self._models, moments, self._optimizers, ways, exact, strict=True
            )
        )
        return ours, theirs


def _laid_out_as(own: Tensor, gradient: Tensor) -> Tensor:
    if own.is_sparse == gradient.is_sparse:
        return gradient
    return gradient.to_sparse(own.sparse_dim()) if own.is_sparse else gradient.to_dense()
