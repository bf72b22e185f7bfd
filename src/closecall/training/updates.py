"""Both optimizers take the reference's gradients, from the same weights and state."""

from collections.abc import Mapping

import torch
from torch import Tensor

from closecall.training import shared_state
from closecall.training.bias import Rounding
from closecall.training.log import Log
from closecall.training.models import Model, Pass, TrainState
from closecall.training.optimizers import Optimizer
from closecall.training.screen import Check, Pairs, Programs, Screen
from closecall.training.shared_state import WEIGHT, Tensors
from closecall.training.update_side import Start, UpdateSide, judge_update
from closecall.training.weight_sync import WeightSync, overwrite
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Key, Kind

States = tuple[TrainState, TrainState]


class Updates:
    def __init__(
        self,
        models: tuple[Model, Model],
        optimizers: tuple[Optimizer, Optimizer],
        sync: WeightSync,
        screen: Screen,
        min_effect: float,
    ) -> None:
        self._models, self._optimizers, self._sync = models, optimizers, sync
        self._screen, self._min_effect = screen, min_effect
        self._shared: dict[str, str] = {}
        first = [model.original.values for model in models]
        finest = first[REFERENCE], sync.to_candidate(first[REFERENCE], first[CANDIDATE])
        reference, candidate = map(shared_state.master_copies, self._state(), first, finest)
        # State that only one side has cannot be shared. Then exact values are carried from step to
        # step instead: they depend on nothing but the gradients, which are shared.
        self._carried = reference, candidate

    @property
    def rounding(self) -> Rounding:
        if self._optimizers[CANDIDATE].built_in:
            return Rounding.DROPS
        masters = any(name.startswith(WEIGHT) for name in self._shared.values())
        keeps = masters or shared_state.unshared(self._state(), self._shared)[CANDIDATE]
        return Rounding.MAY_KEEP if keeps else Rounding.UNKNOWN

    def take(self, states: States, passes: tuple[Pass, Pass], seed: int, log: Log) -> States:
        gradients = self._gradients(passes)
        starts = self._starts(states, passes)
        after, digests = zip(*(start.step(gradients, seed) for start in starts), strict=True)
        reference, candidate = (s.weights_of(m.values) for s, m in zip(starts, after, strict=True))
        pairs = {
            Key(Kind.OUTPUT, name): (weight, candidate[name]) for name, weight in reference.items()
        }
        state = self._state()
        targets = shared_state.with_weights(state[REFERENCE], reference)
        self._shared = shared_state.equal_state(state) or self._shared
        programs = Programs(*digests)
        if (check := self._check(pairs, targets, programs)) is not Check.JUDGED:
            self._carried = {}, {}
        else:
            done = [optimizer.snapshot() for optimizer in self._optimizers]
            sides = UpdateSide(starts[0], gradients, seed), UpdateSide(starts[1], gradients, seed)
            finding = judge_update(sides, (reference, candidate), self._min_effect)
            log.record(finding)
            exact = [side.exact_after() for side in sides]
            for snapshot in done:
                snapshot.restore()
            self._match_state(exact, targets)
            if finding.verdict.safe:
                self._screen.learn(pairs | self._state_pairs(targets), programs, ())
        log.updates[check] += 1
        log.unlike_state = self._unlike_state(state)
        for other, name in self._shared.items():
            overwrite(state[CANDIDATE][other], targets[name])
        return after[REFERENCE], after[CANDIDATE]

    def _state(self) -> tuple[Tensors, Tensors]:
        return self._optimizers[REFERENCE].tensors(), self._optimizers[CANDIDATE].tensors()

    def _unlike_state(self, state: tuple[Tensors, Tensors]) -> list[str]:
        """In one class, a name has one meaning. No update reads an average of the weights."""
        if self._optimizers[REFERENCE].name != self._optimizers[CANDIDATE].name:
            return []
        return shared_state.unlike(state)

    def _state_pairs(self, targets: Tensors) -> dict[Key, tuple[Tensor, Tensor]]:
        own = self._optimizers[CANDIDATE].tensors()
        self._shared = {o: n for o, n in self._shared.items() if o in own and n in targets}
        return {Key(Kind.AFTER, o): (targets[n], own[o]) for o, n in self._shared.items()}

    def _check(self, weights: Pairs, targets: Tensors, programs: Programs) -> Check:
        pairs = {**weights, **self._state_pairs(targets)}
        if any(shared_state.unshared(self._state(), self._shared)):
            return Check.JUDGED
        return self._screen.check(pairs, programs)

    def _match_state(self, exact: list[tuple[Tensors, Tensors, bool]], targets: Tensors) -> None:
        (weights, reference, shadowed), (_, candidate, also_shadowed) = exact
        state = self._state()
        exacts = (
            (shared_state.with_weights(reference, weights), candidate)
            if shadowed and also_shadowed
            else None
        )
        self._shared = shared_state.match_state((targets, state[CANDIDATE]), exacts)
        self._carried = {}, {}
        if any(shared_state.unshared(state, self._shared)):
            across = self._sync.to_candidate(weights, self._models[CANDIDATE].parameters)
            shared = {other: (exacts or (targets,))[0][n] for other, n in self._shared.items()}
            self._carried = weights | reference, across | candidate | shared

    def _gradients(self, passes: tuple[Pass, Pass]) -> Tensors:
        """Zeros where only the candidate has one: an optimizer tells those from none at all."""
        parameters, own = self._models[REFERENCE].parameters, passes[REFERENCE].gradients
        dense = {n: g for n, g in passes[CANDIDATE].gradients.items() if not g.is_sparse}
        extra = self._sync.to_reference(dense, parameters)
        return {
            name: own[name] if name in own else torch.zeros_like(parameter)
            for name, parameter in parameters.items()
            if name in own or name in extra
        }

    def _starts(self, states: States, passes: tuple[Pass, Pass]) -> tuple[Start, Start]:
        reference_parameters, candidate_parameters = (model.parameters for model in self._models)
        matched = self._sync.to_reference(states[CANDIDATE].values, reference_parameters)
        shared = [name for name in reference_parameters if name in matched]

        def reference_gradients(gradients: Mapping[str, Tensor]) -> Tensors:
            return {n: g for n, g in gradients.items() if n in passes[REFERENCE].gradients}

        def candidate_gradients(gradients: Mapping[str, Tensor]) -> Tensors:
            own, given = (
                passes[CANDIDATE].gradients,
                self._sync.to_candidate(gradients, candidate_parameters),
            )
            return {name: _laid_out_as(own[name], g) for name, g in given.items() if name in own}

        def reference_weights(weights: Mapping[str, Tensor]) -> Tensors:
            return {name: weights[name] for name in shared}

        def candidate_weights(weights: Mapping[str, Tensor]) -> Tensors:
            return reference_weights(self._sync.to_reference(weights, reference_parameters))

        weights = states[REFERENCE].values
        targets = shared_state.with_weights(self._state()[REFERENCE], weights)
        # Copies, because the reference is about to write to its own.
        finer = {other: targets[name].clone() for other, name in self._shared.items()}
        finer |= self._sync.to_candidate(weights, candidate_parameters)
        first, second = self._optimizers
        exact = (
            self._carried[REFERENCE] | first.finer_settings(second),
            finer | self._carried[CANDIDATE] | second.finer_settings(first),
        )
        translations = (
            (reference_gradients, reference_weights),
            (candidate_gradients, candidate_weights),
        )
        reference, candidate = (
            Start(model, state, optimizer, optimizer.snapshot(), *translation, values)
            for model, state, optimizer, translation, values in zip(
                self._models, states, self._optimizers, translations, exact, strict=True
            )
        )
        return reference, candidate


def _laid_out_as(own: Tensor, gradient: Tensor) -> Tensor:
    if own.is_sparse == gradient.is_sparse:
        return gradient
    return gradient.to_sparse(own.sparse_dim()) if own.is_sparse else gradient.to_dense()
