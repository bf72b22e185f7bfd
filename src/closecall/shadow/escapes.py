"""Ways in which a program can get out from under a dispatch mode."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from closecall.shadow import private
from closecall.shadow.call import tensors_in
from closecall.types.precision import is_float

_EXITS = {
    "numpy": "a NumPy round trip",
    "tolist": "a round trip through Python lists",
    "__dlpack__": "a DLPack round trip",
}


# One entry for each `uncompiled` block that is open.
_UNCOMPILED: list[None] = []


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run the source program. Left alone, compiled code would fall back to eager for good.

    https://github.com/pytorch/pytorch/issues/190286
    """
    _UNCOMPILED.append(None)
    try:
        with (
            # Autograd gives each GPU a thread, which would race on a mode and renumber its nodes.
            torch.autograd.set_multithreading_enabled(False),
            torch.compiler.set_stance("force_eager"),
            private.unfused_torchscript(),
            private.plain_control_flow(),
        ):
            yield
    finally:
        _UNCOMPILED.pop()


@contextlib.contextmanager
def compiled_again() -> Iterator[None]:
    """Inside `uncompiled`: lets compiled code run for a while."""
    blocks, _UNCOMPILED[:] = list(_UNCOMPILED), []
    try:
        with torch.compiler.set_stance("default"):
            yield
    finally:
        _UNCOMPILED[:] = blocks


def is_uncompiled() -> bool:
    """Whether closecall itself has switched the compilers off."""
    return bool(_UNCOMPILED)


def hidden_from_outer_study() -> contextlib.AbstractContextManager[Any]:
    """A side may make a comparison of its own. Its ops are no part of that side's program."""
    nested = any(type(mode).__module__.startswith("closecall.") for mode in private.active_modes())
    return private.unwatched() if nested else contextlib.nullcontext()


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


def kernel_operands(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Of a Triton launch. A descriptor or a reinterpreted tensor holds its tensor as `base`."""
    given = [getattr(value, "base", value) for value in (*args, *kwargs.values())]
    return list(filter(private.has_storage, tensors_in(given)))


class Listener(Protocol):
    def escaped(self, tensor: Tensor, label: str) -> None: ...
    def launched(self, label: str, operands: list[Tensor], run: Callable[[], Any]) -> Any: ...
    def replayed(self, label: str) -> None: ...


@contextlib.contextmanager
def noticing_escapes(mode: private.TorchDispatchMode, unshadowed: Listener) -> Iterator[None]:
    """NumPy, Python lists, Triton and CUDA graphs get at values without passing the dispatcher."""

    def leave(label: str, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if private.has_storage(tensor) and is_float(tensor):
            with private.unwatched():
                unshadowed.escaped(tensor.detach(), label)
        return original(tensor, *args, **kwargs)

    def launch(original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        operands = kernel_operands(args, kwargs)
        run = functools.partial(original, kernel, *args, **kwargs)
        return unshadowed.launched(f"the Triton kernel {kernel.__name__}", operands, run)

    def replay(original: Any, graph: object) -> Any:
        unshadowed.replayed("the replay of a CUDA graph")
        return original(graph)

    with contextlib.ExitStack() as stack:
        for name, label in _EXITS.items():
            stack.enter_context(_diverted(mode, Tensor, name, functools.partial(leave, label)))
        if jit := sys.modules.get("triton.runtime.jit"):
            stack.enter_context(_diverted(mode, jit.JITFunction, "run", launch))
        if interpreter := sys.modules.get("triton.runtime.interpreter"):
            stack.enter_context(_diverted(mode, interpreter.InterpretedFunction, "run", launch))
        if torch.cuda.is_initialized():
            stack.enter_context(_diverted(mode, torch.cuda.CUDAGraph, "replay", replay))
        yield


@contextlib.contextmanager
def noticing_reads(
    mode: private.TorchDispatchMode, on_read: Callable[[Tensor | None], None]
) -> Iterator[None]:
    """Quieter ways out: integers, pointers, and (with None for the tensor) other threads."""
    thread = threading.get_ident()

    def watched(original: Callable[..., Any]) -> Callable[..., Any]:
        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                on_read(None)
            elif private.is_active(mode):
                on_read(tensor)
            return original(tensor, *args, **kwargs)

        return method

    with contextlib.ExitStack() as stack:
        for name in (*_EXITS, "data_ptr"):
            stack.enter_context(_replaced(Tensor, name, watched(getattr(Tensor, name))))
        yield


def _diverted(
    mode: private.TorchDispatchMode, kind: type, name: str, instead: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """While `mode` is active, `instead` gets the method and its arguments."""
    original = getattr(kind, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        if private.is_active(mode):
            return instead(original, *args, **kwargs)
        return original(*args, **kwargs)

    return _replaced(kind, name, method)


@contextlib.contextmanager
def _replaced(kind: type, name: str, method: Callable[..., Any]) -> Iterator[None]:
    override = vars(kind).get(name)
    setattr(kind, name, method)
    try:
        yield
    finally:
        if override:
            setattr(kind, name, override)
        else:
            delattr(kind, name)
