"""Deciding what counts as a step of a script, and when to stop it."""

import dataclasses
import time
from collections import Counter
from enum import IntEnum, auto
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from closecall.recordings.capture.optimizers import MadeOptimizers
from closecall.recordings.capture.session import Session
from closecall.recordings.capture.sources import has_weights
from closecall.recordings.records import Recording
from closecall.shadow import private
from closecall.types.coverage import Gap
from closecall.types.wording import count

# Gradients are seldom accumulated over more batches. Beyond that the loop is not training.
_CALLS_PER_STEP = 256
# A module without weights may be a transform, which is called for each sample of a batch.
_SAMPLES_PER_STEP = 4096
# A teacher is called a few times in a row. A longer series is a validation loop, and is skipped.
_EVALUATIONS_IN_A_ROW = 4
# How long evaluation may run, in calls and in seconds, before training is no longer expected.
_WAIT_WITH_OPTIMIZER = 100_000, 3600.0
_WAIT_WITHOUT_OPTIMIZER = 10_000, 60.0


class Stop(BaseException):
    """Passes through the script's own `except Exception`."""


class _Stage(IntEnum):
    """Steps from an earlier stage do not count once a later one begins."""

    EVALUATING = auto()
    # The model runs in training mode with autograd on, but no optimizer holds its weights.
    MAYBE_TRAINING = auto()
    TRAINING = auto()


class ScriptSession(Session):
    """An optimizer's step ends a step. Without an optimizer, each call of the model is one."""

    def __init__(self, limit: int, made: MadeOptimizers) -> None:
        super().__init__(None)
        self._made = made
        # Imports and loading are no part of the computation, and would take long to observe.
        self.mode.awake = False
        self._limit = limit
        self._in_step: Counter[int] = Counter()
        self._evaluations: Counter[int] = Counter()
        self._optimized: set[int] = set()
        self._stage = _Stage.EVALUATING
        self._stopped = self._never_trained = False
        # While waiting for training to begin: the calls that are left, and the deadline.
        self._wait: tuple[int, float] | None = None

    def finish(self) -> Recording:
        recording = super().finish()
        if not self._stopped:
            return recording
        what = "the script has an optimizer, but it was stopped before any training step"
        gaps = (Gap(what, "shorten the evaluation before training, or run it under no_grad"),)
        return dataclasses.replace(
            recording,
            stopped=True,
            gaps=recording.gaps + gaps * self._never_trained,
            notes=(f"the script was stopped after {count(self._limit, 'step')}",),
        )

    def before_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        with private.unwatched():
            if not has_weights(module):
                self._before_transform(module)
            elif self._trains(module):
                self._before_training(module)
            else:
                self._before_evaluation(module)
        super().before_call(module, args, kwargs)

    def after_update(self, optimizer: Optimizer) -> None:
        super().after_update(optimizer)
        self._in_step.clear()
        self._evaluations.clear()
        if self.mode.awake:
            self._stage = _Stage.TRAINING
            if len(self.outcomes.steps) >= self._limit:
                self._stop()

    def _before_transform(self, module: nn.Module) -> None:
        if self._wait or (self._evaluations and not self.mode.awake):
            return
        if self._count(module, _SAMPLES_PER_STEP):
            self._stop()
        self.mode.awake = True

    def _before_training(self, module: nn.Module) -> None:
        optimized = self._is_optimized(module)
        stage = _Stage.TRAINING if optimized else _Stage.MAYBE_TRAINING
        if stage > self._stage and not self.outcomes.has_gradients:
            self.outcomes.reopen()
            self._in_step.clear()
            self._wait = None
        self._stage = max(stage, self._stage)
        self._evaluations.clear()
        if self._count(module, _CALLS_PER_STEP if optimized else 1):
            self._never_trained = optimized and not self.outcomes.has_gradients
            self._stop()
        self.mode.awake = True

    def _before_evaluation(self, module: nn.Module) -> None:
        by_hand = self._stage is _Stage.MAYBE_TRAINING and self.outcomes.has_gradients
        if self._stage is _Stage.TRAINING or by_hand:
            self._evaluations[id(module)] += 1
            self._set_awake(self._evaluations[id(module)] <= _EVALUATIONS_IN_A_ROW)
            if self._evaluations[id(module)] > _WAIT_WITH_OPTIMIZER[0]:
                self._stop()
        elif self._wait:
            calls, deadline = self._wait = self._wait[0] - 1, self._wait[1]
            if calls < 0 or time.monotonic() > deadline:
                self._never_trained = self._made.exist
                self._stop()
        elif self._count(module, 1):
            if self.outcomes.has_gradients:
                self._stop()
            # These calls are the recording, unless training follows.
            calls, seconds = _WAIT_WITH_OPTIMIZER if self._made.exist else _WAIT_WITHOUT_OPTIMIZER
            self._wait, self._stopped = (calls, time.monotonic() + seconds), True
            self._set_awake(False)
        else:
            self.mode.awake = True

    def _count(self, module: nn.Module, per_step: int) -> bool:
        """Counts a call, which may begin a new step. Returns whether that is one too many."""
        if self._in_step[id(module)] >= per_step:
            self.outcomes.end_step()
            self._in_step.clear()
        self._in_step[id(module)] += 1
        self._stopped = False
        return len(self.outcomes.steps) >= self._limit

    def _set_awake(self, awake: bool) -> None:
        if self.mode.awake and not awake:
            self.outcomes.sources.guard(self.outcomes.sources.current().values())
        self.mode.awake = awake

    def _stop(self) -> NoReturn:
        self.mode.awake, self._stopped = False, True
        raise Stop

    def _trains(self, module: nn.Module) -> bool:
        if not (torch.is_grad_enabled() and any(w.requires_grad for w in module.parameters())):
            return False
        return module.training or self.outcomes.has_gradients or self._is_optimized(module)

    def _is_optimized(self, module: nn.Module) -> bool:
        if id(module) not in self._optimized and self._made.hold(module):
            self._optimized.add(id(module))
        return id(module) in self._optimized
