"""Recording an unchanged script, from its first module call to a limit on steps."""

import gc
import os
import runpy
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from closecall.recordings.capture.session import Session
from closecall.recordings.capture.sources import has_weights
from closecall.recordings.records import Recording
from closecall.types.errors import Error, SideError
from closecall.types.wording import count

# Gradients are seldom accumulated over more batches. Beyond that the loop is not training.
_CALLS_PER_STEP = 64
# A module without weights may be a transform, which is called for each sample of a batch.
_SAMPLES_PER_STEP = 4096
_UNWRITTEN = "No recording was written."


class _Stop(BaseException):
    """Passes through the script's own `except Exception`."""


class _ScriptSession(Session):
    def __init__(self, limit: int) -> None:
        super().__init__(None)
        # Imports and loading are no part of the computation, and would take long to observe.
        self.witness.awake = False
        self._limit = limit
        self._calls: Counter[int] = Counter()

    def top_level_call(self, module: nn.Module) -> None:
        calls = self._calls[id(module)]
        if has_weights(module):
            again = calls >= _CALLS_PER_STEP or (calls and not _is_being_trained(module))
        else:
            again = calls >= _SAMPLES_PER_STEP
        if again:
            self.outcomes.end_step(None, {})
            self._calls.clear()
        self._stop_at_the_limit()
        self._calls[id(module)] += 1
        self.witness.awake = True

    def step_ended(self) -> None:
        self._calls.clear()
        self._stop_at_the_limit()

    def _stop_at_the_limit(self) -> None:
        if len(self.outcomes.steps) >= self._limit:
            self.witness.awake = False
            self._calls.clear()
            self.notes.append(f"the script was stopped after {count(self._limit, 'step')}")
            raise _Stop


def _is_being_trained(module: nn.Module) -> bool:
    if not torch.is_grad_enabled():
        return False
    weights = set(module.parameters())
    optimizers = (o for o in gc.get_objects() if issubclass(type(o), torch.optim.Optimizer))
    groups = (
        group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ())
    )
    return any(not weights.isdisjoint(group["params"]) for group in groups)


def run_script(script: Path, arguments: Sequence[str], steps: int) -> Recording:
    """The script runs as `python script` would run it, so this process is not fit for much else."""
    if not script.is_file():
        raise Error(f"There is no file {script}. Give the Python script to record.")
    session = _ScriptSession(steps)
    sys.argv = [os.fspath(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        with session.running():
            runpy.run_path(os.fspath(script), run_name="__main__")
    except _Stop:
        pass
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise SideError(f"{script} exited with {ending.code!r}. {_UNWRITTEN}") from ending
    except Error:
        raise
    except Exception as error:
        raise SideError(f"{script} raised {type(error).__name__}: {error}. {_UNWRITTEN}") from error
    return session.finish()
