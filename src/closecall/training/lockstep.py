"""One step of every run: the reference, the candidate tied to it, and the two free ones."""

from typing import Any

from closecall.judge.comparison import Options
from closecall.training.bias import Move
from closecall.training.free import FreeRun
from closecall.training.log import Check, Log
from closecall.training.models import LOSS_KEY, Model, Pass, TrainState
from closecall.training.optimizers import Factory
from closecall.training.passes import Step, judge_pass, mostly_noise
from closecall.training.screen import Pairs, Screen, all_equal
from closecall.training.updates import Updates
from closecall.training.weight_sync import WeightSync
from closecall.types.bits import same_bits
from closecall.types.errors import Error
from closecall.types.finding import Culprit, Finding, Verdict
from closecall.types.pictures import DriftPoint
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Key, Kind
from closecall.types.wording import some

Moments = tuple[TrainState, TrainState]


class Lockstep:
    def __init__(
        self,
        models: tuple[Model, Model],
        factories: tuple[Factory, Factory],
        options: Options,
        log: Log,
        *,
        thorough: bool,
    ) -> None:
        self._models, self._options, self._log = models, options, log
        lead, tied, self._control, self._free = (
            FreeRun(models[side], factories[side], models[1 - side])
            for side in (REFERENCE, CANDIDATE) * 2
        )
        if lead.optimizer.is_also(self._control.optimizer) or tied.optimizer.is_also(
            self._free.optimizer
        ):
            raise Error("optimizer= returned the same object twice. Make a new one at each call.")
        self._moments = lead.moment, tied.moment
        self._optimizers = lead.optimizer, tied.optimizer
        self._screens = Screen(thorough=thorough), Screen(thorough=thorough)
        self._tied: tuple[WeightSync, Updates] | None = None
        self._earlier: Step | None = None

    def advance(self, batch: Any, seed: int) -> bool:
        """Whether there is any use in a further step."""
        step, log = Step(batch, seed), self._log
        passes, moments = self._passes(step)
        tether, updates = self._tied = self._tied or self._tie(passes)
        pairs = tether.paired((passes[REFERENCE].trace, passes[CANDIDATE].trace))
        self._check_passes(passes, pairs, step)
        if log.failed or self._cannot_go_on(passes, tether):
            return False
        tether.extend(moments)
        if any(Key(Kind.AFTER, name) in pairs for name in self._models[REFERENCE].parameters):
            moments = moments[0], tether.force(self._models[CANDIDATE], moments[1], moments[0])
        after = updates.take(moments, passes, seed, log)
        if log.failed:
            return False
        moves = self._moves(moments, after, passes[REFERENCE], tether)
        log.bias.add_update(moves, log.steps, updates.rounding)
        self._run_free(step, pairs, moves, tether)
        self._moments = after[0], tether.force(self._models[CANDIDATE], after[1], after[0])
        self._earlier = step
        log.plain_limit = max(screen.limit for screen in self._screens)
        log.parted |= not (all_equal(pairs) and all(same_bits(*m.after) for m in moves.values()))
        log.idle_steps += not any(p[0].any() for k, p in pairs.items() if k.kind is Kind.GRADIENT)
        if broken := [name for name, move in moves.items() if not move.after[0].isfinite().all()]:
            log.record(_diverged(broken[0]))
        log.steps += 1
        return not broken

    def _passes(self, step: Step) -> tuple[tuple[Pass, Pass], Moments]:
        (ours, after_ours), (theirs, after_theirs) = (
            (model.run_pass(moment, step.batch, step.seed), model.now())
            for model, moment in zip(self._models, self._moments, strict=True)
        )
        if not ours.trace.backward and not self._log.steps:
            raise Error(
                "The reference's loss has no gradient. Look for detach(), item() or no_grad in "
                "loss=, and check that it uses the model that it is given."
            )
        for model, done in zip(self._models, (ours, theirs), strict=True):
            unused = done.trace.backward and not model.parameters.keys() & done.gradients.keys()
            if unused and not self._log.steps:
                raise Error(
                    f"The loss depends on no parameter of the {model.role}. "
                    "Check that loss= uses the model that it is given."
                )
        return (ours, theirs), (after_ours, after_theirs)

    def _tie(self, passes: tuple[Pass, Pass]) -> tuple[WeightSync, Updates]:
        tether = WeightSync((passes[REFERENCE].trace, passes[CANDIDATE].trace), self._options.names)
        effect = self._options.min_effect
        return tether, Updates(self._models, self._optimizers, tether, self._screens[1], effect)

    def _check_passes(self, passes: tuple[Pass, Pass], pairs: Pairs, step: Step) -> None:
        log, screen, path = self._log, self._screens[0], hash((passes[0].path, passes[1].path))
        # Only a full judgement compares the states that the two sides start from.
        if log.steps and all_equal(pairs):
            log.passes[Check.EQUAL] += 1
        elif screen.passes(pairs, path):
            log.passes[Check.SCREENED] += 1
        else:
            finding = judge_pass(self._models, passes, pairs, step, self._earlier, self._options)
            if finding.verdict is Verdict.INCONCLUSIVE and screen.is_familiar(pairs):
                # One step's doubt about a gap that other steps have shown to be rounding.
                log.passes[Check.SCREENED] += 1
                return
            log.passes[Check.JUDGED] += 1
            log.record(finding)
            if finding.verdict.safe:
                screen.learn(pairs, path, mostly_noise(finding))
                log.bias.add_gradients(pairs, finding.tensors, log.steps)

    def _cannot_go_on(self, passes: tuple[Pass, Pass], tether: WeightSync) -> bool:
        loose = list(tether.loose(passes, self._models))
        if loose:
            self._log.record(
                Finding(
                    verdict=Verdict.INCONCLUSIVE,
                    summary="The losses agree, but the two sides' parameters cannot be paired.",
                    cause=f"nothing on the other side holds the values of {some(loose)}",
                    advice=("pass names= if they were renamed; compare() judges a single call",),
                )
            )
        return bool(loose)

    def _moves(
        self, before: Moments, after: Moments, lead: Pass, tether: WeightSync
    ) -> dict[str, Move]:
        parameters = self._models[REFERENCE].parameters
        old, new = (
            tether.back(moments[CANDIDATE].values, parameters) for moments in (before, after)
        )
        return {
            name: Move(
                (before[REFERENCE].values[name], old[name]),
                (after[REFERENCE].values[name], new[name]),
                lead.trace.results[Key(Kind.GRADIENT, name)].real,
            )
            for name in parameters
            if name in new and name in lead.gradients
        }

    def _run_free(
        self, step: Step, pairs: Pairs, moves: dict[str, Move], tether: WeightSync
    ) -> None:
        gradients = {key.name: pair for key, pair in pairs.items() if key.kind is Kind.GRADIENT}
        updates = {name: move.changes for name, move in moves.items()}
        loss, tied_loss = map(float, pairs[LOSS_KEY])
        control = self._control.advance(step, gradients, updates) + (tied_loss - loss)
        losses = self._free.advance(step), control
        lead = {name: move.after[REFERENCE] for name, move in moves.items()}
        parameters = self._models[REFERENCE].parameters
        weights = tether.back(self._free.moment.values, parameters), self._control.moment.values
        self._log.follow(DriftPoint(*self._log.drift.add(loss, lead, losses, weights)))


def _diverged(name: str) -> Finding:
    return Finding(
        verdict=Verdict.INCONCLUSIVE,
        summary="The reference itself diverges, so no later step could show anything.",
        culprit=Culprit(phase="update", tensor=name),
        cause="it holds NaN or infinity after this step",
        advice=("lower the learning rate, or stop earlier with steps=",),
    )
