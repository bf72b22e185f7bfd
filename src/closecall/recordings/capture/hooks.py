"""torch's global hooks, which say when a module is called and when an optimizer steps."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_hooks

from closecall.recordings.capture.sources import has_weights
from closecall.shadow import private
from closecall.shadow.observer import Observer
from closecall.types.errors import Error

# The hooks and the patched Tensor methods are the whole process's.
_ONE_AT_A_TIME = threading.Lock()


class Listener(Protocol):
    """It hears only of outermost calls on the recording's thread, and of none during backward."""

    def before_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None: ...

    def after_call(self, module: nn.Module, returned: Any) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None: ...

    def after_update(self, optimizer: Optimizer) -> None: ...

    def on_other_thread(self) -> None:
        """A model or an optimizer runs there."""


@contextlib.contextmanager
def hooked(listener: Listener) -> Iterator[None]:
    observed = any(isinstance(mode, Observer) for mode in private.active_modes())
    if observed or not _ONE_AT_A_TIME.acquire(blocking=False):
        raise Error(
            "closecall is already observing this process. Make one recording at a time, and "
            "do not use record() inside a comparison or under `closecall record`."
        )
    hooks = _Hooks(listener)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_ONE_AT_A_TIME.release)
        for handle in (
            module_hooks.register_module_forward_pre_hook(hooks.entering),
            module_hooks.register_module_forward_hook(hooks.leaving, always_call=True),
            optimizer_hooks.register_optimizer_step_pre_hook(hooks.before_step),
            optimizer_hooks.register_optimizer_step_post_hook(hooks.after_step),
        ):
            cleanup.callback(handle.remove)
        warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks on modules")
        cleanup.callback(_drop_filter, warnings.filters[0])
        yield


class _Hooks:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._depth = self._optimizer_depth = 0

    def entering(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._counts(module):
            return
        if not self._depth:
            self._listener.before_call(module, args, private.keywords_of_module_call())
        self._depth += 1

    def leaving(self, module: nn.Module, args: tuple[Any, ...], returned: Any) -> None:
        if self._counts(module) and self._depth:
            self._depth -= 1
            if not self._depth:
                self._listener.after_call(module, returned)

    def before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._counts(optimizer):
            self._optimizer_depth += 1
            if self._optimizer_depth == 1:
                self._listener.before_update(optimizer)

    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._counts(optimizer) and self._optimizer_depth:
            self._optimizer_depth -= 1
            if not self._optimizer_depth:
                self._listener.after_update(optimizer)

    def _counts(self, caller: nn.Module | Optimizer) -> bool:
        # Dynamo traces global hooks, and a DataLoader's workers inherit them.
        if torch.compiler.is_dynamo_compiling() or os.getpid() != self._process:
            return False
        if private.running_backward_node() is not None:
            return False
        if threading.get_ident() == self._thread:
            return True
        # A loader's thread may run transforms. What it hands over is checked as an input.
        if isinstance(caller, Optimizer) or has_weights(caller):
            self._listener.on_other_thread()
        return False


def _drop_filter(entry: object) -> None:
    """`catch_warnings` would also undo the filters that the recorded code has set."""
    warnings.filters = [other for other in warnings.filters if other is not entry]
