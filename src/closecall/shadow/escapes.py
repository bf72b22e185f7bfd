"""Ways in which a program can get out from under a dispatch mode."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from closecall.model.dtypes import is_float
from closecall.shadow import private

_EXITS = {
    "numpy": "a NumPy round trip",
    "tolist": "a round trip through Python lists",
    "__dlpack__": "a DLPack round trip",
}


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run the source program. Left alone, compiled code would fall back to eager for good."""
    with (
        torch.compiler.set_stance("force_eager"),
        private.unfused_torchscript(),
        private.plain_control_flow(),
    ):
        yield


class _Passing(private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def dispatched() -> Iterator[None]:
    """Under any mode, PyTorch leaves some of its fast paths. This one does nothing else."""
    private.admit_higher_order_ops(_Passing)
    with uncompiled(), _Passing():  # type: ignore[no-untyped-call]
        yield


@contextlib.contextmanager
def noticing_escapes(
    mode: private.TorchDispatchMode, notice: Callable[[Tensor, str], None]
) -> Iterator[None]:
    """Values leave for NumPy and for Python lists without passing the dispatcher."""

    def noticing(name: str) -> Callable[..., Any]:
        original = getattr(Tensor, name)

        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if private.is_active(mode) and private.has_storage(tensor) and is_float(tensor):
                with private.unwatched():
                    notice(tensor.detach(), _EXITS[name])
            return original(tensor, *args, **kwargs)

        return method

    overrides = {name: vars(Tensor).get(name) for name in _EXITS}
    try:
        for name in _EXITS:
            setattr(Tensor, name, noticing(name))
        yield
    finally:
        for name, override in overrides.items():
            if override:
                setattr(Tensor, name, override)
            elif name in vars(Tensor):
                delattr(Tensor, name)
