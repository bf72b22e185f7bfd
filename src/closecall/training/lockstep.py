"""One step of all four runs: the reference, the candidate kept in step, and two free ones."""

import contextlib
from collections.abc import Iterator

from closecall.judge.comparison import Options
from closecall.training.batches import StepInput
from closecall.training.bias import Move
from closecall.training.log import Log
from closecall.training.models import LOSS_KEY, Model, Pass, TrainState
from closecall.training.passes import judge_pass, mostly_noise
from closecall.training.screen import Check, Pairs, Programs, Screen, all_equal
from closecall.training.trainer import Trainer
from closecall.training.updates import Updates
from closecall.training.weight_sync import WeightSync
from closecall.types.bits import same_bits
from closecall.types.coverage import Coverage, Gap
from closecall.types.errors import Error
from closecall.types.finding import Culprit, Finding, Verdict
from closecall.types.pictures import DriftPoint
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Key, Kind
from closecall.types.wording import some

States = tuple[TrainState, TrainState]


class Lockstep:
    def __init__(
        self, models: tuple[Model, Model], options: Options, log: Log, *, thorough: bool
    ) -> None:
        self._models, self._options, self._log = models, options, log
        reference, candidate, self._control, self._free = (
            Trainer(models[side], models[1 - side]) for side in (REFERENCE, CANDIDATE) * 2
        )
        reference.optimizer.require_apart_from(self._control.optimizer)
        candidate.optimizer.require_apart_from(self._free.optimizer)
        self._trainers = reference, candidate
        self._pass_screen, self._update_screen = (Screen(thorough=thorough) for _ in range(2))
        self._synced: tuple[WeightSync, Updates] | None = None
        self._earlier: StepInput | None = None
        self._changed_from_outside = False

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Keeps what the caller's code does to a model meanwhile, such as unfreezing a layer."""
        for trainer in self._trainers:
            trainer.state.restore()
        before = [model.now() for model in self._models]
        yield
        for trainer, state in zip(self._trainers, before, strict=True):
            if trainer.model.differs_from(state):
                trainer.state, self._changed_from_outside = trainer.model.now(), True

    def advance(self, step: StepInput) -> bool:
        """Whether there is any use in a further step."""
        log, (reference, candidate) = self._log, self._trainers
        passes, states = self._passes(step)
        sync, updates = self._synced = self._synced or self._match(passes)
        pairs = sync.paired((passes[REFERENCE].trace, passes[CANDIDATE].trace))
        self._check_passes(passes, pairs, step)
        if log.failed or self._cannot_go_on(passes, sync):
            return False
        sync.extend(states)
        if any(Key(Kind.AFTER, name) in pairs for name in reference.model.parameters):
            states = states[0], sync.synced(candidate.model, states[1], states[0])
        after = updates.take(states, passes, step.seed, log)
        if log.failed:
            return False
        moves = self._moves(states, after, passes[REFERENCE], sync)
        log.bias.add_update(moves, log.steps, updates.rounding)
        self._run_free(step, pairs, moves, sync)
        reference.state, candidate.state = (
            after[0],
            sync.synced(candidate.model, after[1], after[0]),
        )
        self._earlier = step
        self._count(pairs, moves)
        if broken := [name for name, move in moves.items() if not move.after[0].isfinite().all()]:
            log.record(_diverged(broken[0], log.steps))
        log.steps += 1
        return not broken

    def _passes(self, step: StepInput) -> tuple[tuple[Pass, Pass], States]:
        (reference, after_reference), (candidate, after_candidate) = (
            (trainer.run_pass(step), trainer.model.now()) for trainer in self._trainers
        )
        if not reference.trace.backward and not self._log.steps:
            raise Error(
                "The reference's loss has no gradient. Look for detach(), item() or no_grad in "
                "loss=, and check that it uses the model that it is given."
            )
        for model, done in zip(self._models, (reference, candidate), strict=True):
            unused = done.trace.backward and not model.parameters.keys() & done.gradients.keys()
            if unused and not self._log.steps:
                raise Error(
                    f"The loss depends on no parameter of the {model.role}. "
                    "Check that loss= uses the model that it is given."
                )
        return (reference, candidate), (after_reference, after_candidate)

    def _match(self, passes: tuple[Pass, Pass]) -> tuple[WeightSync, Updates]:
        sync = WeightSync((passes[REFERENCE].trace, passes[CANDIDATE].trace), self._options.names)
        optimizers = self._trainers[REFERENCE].optimizer, self._trainers[CANDIDATE].optimizer
        effect = self._options.min_effect
        return sync, Updates(self._models, optimizers, sync, self._update_screen, effect)

    def _check_passes(self, passes: tuple[Pass, Pass], pairs: Pairs, step: StepInput) -> None:
        log, screen = self._log, self._pass_screen
        programs = Programs(
            *(model.program(done, step) for model, done in zip(self._models, passes, strict=True))
        )
        overflows = self._trainers[REFERENCE].overflows, self._trainers[CANDIDATE].overflows
        # Only the judge compares the states that the two sides start from.
        new_state = not log.steps or self._changed_from_outside or overflows != log.overflows
        self._changed_from_outside, log.overflows = False, overflows
        check = Check.JUDGED if new_state else screen.check(pairs, programs)
        log.passes[check] += 1
        if check is Check.JUDGED:
            finding = judge_pass(self._models, passes, step, self._earlier, self._options)
            log.record(finding)
            if finding.verdict.safe:
                screen.learn(pairs, programs, mostly_noise(finding))
                log.bias.add_gradients(pairs, finding.tensors, log.steps)

    def _cannot_go_on(self, passes: tuple[Pass, Pass], sync: WeightSync) -> bool:
        unmatched = list(sync.unmatched(passes, self._models))
        if unmatched:
            self._log.record(
                Finding(
                    verdict=Verdict.INCONCLUSIVE,
                    summary="The losses agree, but the two sides' parameters cannot be paired.",
                    cause=f"nothing on the other side holds the values of {some(unmatched)}",
                    advice=("pass names= if they were renamed; compare() judges a single call",),
                )
            )
        return bool(unmatched)

    def _moves(
        self, before: States, after: States, reference: Pass, sync: WeightSync
    ) -> dict[str, Move]:
        parameters = self._models[REFERENCE].parameters
        old, new = (
            sync.to_reference(states[CANDIDATE].values, parameters) for states in (before, after)
        )
        return {
            name: Move(
                (before[REFERENCE].values[name], old[name]),
                (after[REFERENCE].values[name], new[name]),
                reference.trace.results[Key(Kind.GRADIENT, name)].real,
            )
            for name in parameters
            if name in new and name in reference.gradients
        }

    def _run_free(
        self, step: StepInput, pairs: Pairs, moves: dict[str, Move], sync: WeightSync
    ) -> None:
        gradients = {key.name: pair for key, pair in pairs.items() if key.kind is Kind.GRADIENT}
        updates = {name: move.changes for name, move in moves.items()}
        loss, candidate_loss = map(float, pairs[LOSS_KEY])
        control = self._control.run_free(step, gradients, updates) + (candidate_loss - loss)
        losses = self._free.run_free(step), control
        reference = {name: move.after[REFERENCE] for name, move in moves.items()}
        parameters = self._models[REFERENCE].parameters
        weights = sync.to_reference(self._free.state.values, parameters), self._control.state.values
        self._log.follow(DriftPoint(*self._log.drift.add(loss, reference, losses, weights)))

    def _count(self, pairs: Pairs, moves: dict[str, Move]) -> None:
        log = self._log
        log.screen_limit = max(self._pass_screen.limit, self._update_screen.limit)
        log.bits_differ |= not (
            all_equal(pairs) and all(same_bits(*move.after) for move in moves.values())
        )
        log.idle_steps += not any(p[0].any() for k, p in pairs.items() if k.kind is Kind.GRADIENT)
        log.weights_moved |= not all(same_bits(m.before[0], m.after[0]) for m in moves.values())


def _diverged(name: str, step: int) -> Finding:
    what = f"the reference diverges: its {name} holds NaN or infinity after step {step:,}"
    return Finding(
        verdict=Verdict.INCONCLUSIVE,
        summary="The reference itself diverges, so no later step could show anything.",
        culprit=Culprit(phase="update", tensor=name),
        coverage=Coverage(
            gaps=(Gap(what, "lower the learning rate, or stop earlier with steps="),)
        ),
    )
