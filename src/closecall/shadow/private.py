"""Every private PyTorch API that closecall leans on, so that a new release breaks one file."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload as Op
from torch._ops import OpOverloadPacket as OpPacket
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["Op", "OpPacket", "TorchDispatchMode"]


def schema(op: Op) -> Any:
    return op._schema


def custom_op_overload(op: object) -> object:
    """The operator behind a `torch.library.custom_op` function; anything else as it is."""
    return getattr(op, "_opoverload", op)


def backend_key(device: torch.device) -> DispatchKey:
    key: DispatchKey = getattr(DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return key


def is_composite(op: Op, device: torch.device) -> bool:
    """Whether the op is only a recipe of other ops. Under inference mode these arrive whole."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(op.name())
        and has_kernel(op.name(), DispatchKey.CompositeImplicitAutograd)
        and not has_kernel(op.name(), backend_key(device))
    )


def call_composite(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def call_kernel(op: Op, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Go straight to the op's kernel, so that an active mode sees the ops inside it."""
    return op.redispatch(torch._C.DispatchKeySet(backend_key(device)), *args, **kwargs)


def is_active(mode: TorchDispatchMode) -> bool:
    return mode in _python_dispatch._get_current_dispatch_mode_stack()


def unwatched() -> contextlib.AbstractContextManager[Any]:
    return _python_dispatch._disable_current_modes()


def unfused_torchscript() -> contextlib.AbstractContextManager[Any]:
    return torch.jit._fuser.optimized_execution(False)  # type: ignore[no-any-return]


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Inside a dispatch mode autocast reads as off, so ask the state at the user's call."""
    if not torch.amp.is_autocast_available(device.type):
        return None
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        enabled = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


@contextlib.contextmanager
def autograd_inside_dispatch() -> Iterator[None]:
    """Autograd is switched off below a dispatch mode; a rule that differentiates needs it."""
    with contextlib.ExitStack() as stack:
        for key in (DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        yield


def next_sequence_number() -> int:
    """Autograd numbers its nodes in the order in which forward makes them."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_backward_node() -> Any:
    return torch._C._current_autograd_node()


def with_lazy_bits_of(real: Tensor, view: Tensor) -> Tensor:
    """Conjugation and negation can be flags on a tensor instead of values in its storage."""
    view = view.conj() if real.is_conj() else view
    return torch._neg_view(view) if real.is_neg() else view


def has_storage(tensor: Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
        and not tensor._is_zerotensor()
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def restore_version(tensor: Tensor, version: int) -> None:
    """Keeps a graph that the caller built earlier usable after an in-place change is undone."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def reading_storages() -> Iterator[weakref.WeakSet[torch.UntypedStorage]]:
    """Collects the storage of every tensor that an op is given."""
    read: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    class Reader(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, Tensor) and has_storage(leaf):
                    read.add(leaf.untyped_storage())
            return func(*args, **(kwargs or {}))

    with Reader():  # type: ignore[no-untyped-call]
        yield read
