"""Recording a window of an unchanged script's steps."""

import contextlib
import dataclasses
import os
import runpy
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from closecall.recordings.capture.hooks import hooked
from closecall.recordings.capture.optimizers import MadeOptimizers
from closecall.recordings.capture.script_steps import ScriptSession, Stop
from closecall.recordings.capture.sources import has_weights
from closecall.recordings.records import Recording
from closecall.types.errors import Error, SideError
from closecall.types.wording import count

_UNWRITTEN = "No recording was written."


def run_script(script: Path, arguments: Sequence[str], steps: int, skip: int) -> Recording:
    """The script runs as `python script` would run it, so this process is not fit for much else."""
    if not script.is_file():
        raise Error(f"There is no file {script}. Give the Python script to record.")
    window = _Window(steps, skip)
    sys.argv = [os.fspath(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        with hooked(window), window.made.noting(), window.watching:
            if not skip:
                window.open()
            runpy.run_path(os.fspath(script), run_name="__main__")
    except Stop:
        pass
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise SideError(f"{script} exited with {ending.code!r}. {_UNWRITTEN}") from ending
    except Error:
        raise
    except Exception as error:
        raise SideError(f"{script} raised {type(error).__name__}: {error}. {_UNWRITTEN}") from error
    if window.session is None or (skip and not window.session.outcomes.found):
        raise Error(
            f"{script} ended after {count(window.skipped, 'step')}, so --skip {skip} left none "
            f"to record. {_UNWRITTEN}"
        )
    return dataclasses.replace(window.session.finish(), first_step=skip)


class _Window:
    """Counts the skipped steps, during which no op is observed, and then starts a session."""

    def __init__(self, steps: int, skip: int) -> None:
        self._steps, self._skip = steps, skip
        self._updates = 0
        self._calls: Counter[int] = Counter()
        self.made = MadeOptimizers()
        self.session: ScriptSession | None = None
        self.watching = contextlib.ExitStack()

    @property
    def skipped(self) -> int:
        return self._updates or max(self._calls.values(), default=0)

    def open(self) -> None:
        self.session = ScriptSession(self._steps, self.made)
        self.watching.enter_context(self.session.watching())

    def before_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if self.session is None and not self._updates and has_weights(module):
            if self._calls[id(module)] == self._skip and not self.made.hold(module):
                self.open()
            else:
                self._calls[id(module)] += 1
        if self.session:
            self.session.before_call(module, args, kwargs)

    def after_call(self, module: nn.Module, returned: Any) -> None:
        if self.session:
            self.session.after_call(module, returned)

    def before_update(self, optimizer: Optimizer) -> None:
        if self.session:
            self.session.before_update(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self._updates += 1
        if self.session and self._updates > self._skip:
            self.session.after_update(optimizer)
            return
        # Calls were taken for steps if they came before the optimizer was made.
        self.watching.close()
        self.session = None
        if self._updates == self._skip:
            self.open()

    def on_other_thread(self) -> None:
        if self.session:
            self.session.on_other_thread()
