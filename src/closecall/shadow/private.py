"""Every private PyTorch API that closecall leans on, so that a new release breaks one file."""

import contextlib
import functools
import importlib
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import HigherOrderOperator
from torch._ops import OpOverload as Op
from torch._ops import OpOverloadPacket as OpPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["Op", "OpPacket", "TorchDispatchMode"]

_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
# Several values to a byte, or bare bits: PyTorch cannot convert them.
_PACKED = frozenset(
    dtype
    for name, dtype in vars(torch).items()
    if isinstance(dtype, torch.dtype) and re.fullmatch(r"float4.*|bits.*|u?int[1-7]", name)
)


def schema(op: Op) -> Any:
    return op._schema


def custom_op_overload(op: object) -> object:
    """The operator behind a `torch.library.custom_op` function; anything else as it is."""
    return getattr(op, "_opoverload", op)


def backend_key(device: torch.device) -> DispatchKey:
    key: DispatchKey = getattr(DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return key


@functools.cache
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


def higher_order_program(op: Any) -> Callable[..., Any] | None:
    """What a higher-order op runs, as ordinary torch code that a mode can watch."""
    # The other eager kernels refuse to run under a mode.
    # https://github.com/pytorch/pytorch/issues/140322
    watchable = ("flex_attention", "flex_attention_backward")
    kernel: Callable[..., Any] | None = op.py_kernels.get(DispatchKey.CompositeExplicitAutograd)
    return kernel if op.name() in watchable else None


def _branch(op: Any, test: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    if isinstance(test, Tensor) and torch._C._functorch.is_batchedtensor(test):
        return HigherOrderOperator.__call__(op, test, if_true, if_false, operands)
    return (if_true if test else if_false)(*operands)


def _loop(op: Any, test: Any, body: Any, carried: Any, fixed: Any, **unused: Any) -> Any:
    while test(*carried, *fixed):
        carried = body(*carried, *fixed)
    return tuple(carried)


def _map(op: Any, *args: Any) -> Any:
    return op.py_kernels[DispatchKey.CompositeExplicitAutograd](*args)


def _scan(op: Any, combine: Any, first: Any, xs: Any, additional_inputs: Any, **unused: Any) -> Any:
    eager = importlib.import_module("torch._higher_order_ops.scan").generic_scan
    return eager(combine, first, xs, additional_inputs=additional_inputs)


@contextlib.contextmanager
def plain_control_flow() -> Iterator[None]:
    """Autograd through these ops needs the compiler. Through the Python they stand for, not."""
    forms = {"cond": _branch, "while_loop": _loop, "map_impl": _map, "scan": _scan}
    with contextlib.ExitStack() as stack:
        for name, plain in forms.items():
            kind: Any = type(getattr(torch.ops.higher_order, name))
            stack.callback(setattr, kind, "__call__", kind.__call__)
            kind.__call__ = plain
        yield


def admit_higher_order_ops(kind: type[TorchDispatchMode]) -> None:
    """In torch 2.8 each of these ops must be told of a mode, or it raises under it.

    https://github.com/pytorch/pytorch/pull/158077
    """
    if hasattr(TorchDispatchMode, "supports_higher_order_operators"):
        return
    for op in torch._ops._higher_order_ops.values():
        op.python_key_table.setdefault(kind, functools.partial(_hand_to_mode, op))


def _hand_to_mode(op: Any, mode: Any, /, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(op, (), args, kwargs)


def active_modes() -> list[TorchDispatchMode]:
    return _python_dispatch._get_current_dispatch_mode_stack()


def is_active(mode: TorchDispatchMode) -> bool:
    return mode in active_modes()


def unwatched() -> contextlib.AbstractContextManager[Any]:
    return _python_dispatch._disable_current_modes()


def unfused_torchscript() -> contextlib.AbstractContextManager[Any]:
    return torch.jit._fuser.optimized_execution(False)


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """The public flag refuses to be set once PyTorch's test helpers have been imported."""
    enabled = torch.backends.cudnn.enabled
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(enabled)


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


def is_view_of_trained(tensor: Tensor) -> bool:
    return tensor._base is not None and tensor._base.requires_grad


@contextlib.contextmanager
def without_global_hooks() -> Iterator[None]:
    """Those on the calls of every module, and on the steps of every optimizer."""
    modules, optimizers = torch.nn.modules.module, sys.modules["torch.optim.optimizer"]
    tables = [modules._global_forward_pre_hooks, modules._global_forward_hooks]
    tables += [optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks]
    saved = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


def keywords_of_module_call() -> dict[str, Any]:
    """Call this from a global forward pre-hook, which is handed positional arguments only."""
    return dict(sys._getframe(2).f_locals.get("kwargs") or {})


def hooks_on(tensor: Tensor) -> list[Any]:
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [hook for table in tables if table for hook in table.values()]


def unwrapped_hook(value: Any) -> Any:
    return value.hook if isinstance(value, torch.nn.modules.module._WrappedHook) else value


def with_lazy_bits_of(real: Tensor, view: Tensor) -> Tensor:
    """Conjugation and negation can be flags on a tensor instead of values in its storage."""
    view = view.conj() if real.is_conj() else view
    return torch._neg_view(view) if real.is_neg() else view


def is_subclass(tensor: Tensor) -> bool:
    """Whether it has a dispatch of its own, which turns its ops into ops on plain tensors."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_traced(tensor: Tensor) -> bool:
    """A stand-in with which PyTorch is building a graph."""
    return isinstance(tensor, FakeTensor | FunctionalTensor)


def is_placeholder(tensor: Tensor) -> bool:
    """A shape with no values, or autograd's stand-in for zeros."""
    return tensor.is_meta or tensor._is_zerotensor()


def has_storage(tensor: Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or is_placeholder(tensor))
        and tensor.dtype not in _PACKED
        and not is_subclass(tensor)
    )


def has_numbers(tensor: Tensor) -> bool:
    """Whether `numbers_of` can reach its values."""
    if has_storage(tensor):
        return True
    structured = tensor.is_sparse or tensor.layout in _COMPRESSED or tensor.is_nested
    return (structured or tensor._is_zerotensor()) and not (tensor.is_meta or is_subclass(tensor))


def numbers_of(tensor: Tensor) -> Tensor:
    """The ordinary tensor that holds the values of a sparse or nested one."""
    if has_storage(tensor):
        return tensor
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor._values() if tensor.is_sparse else tensor.detach().values()


def structure_of(tensor: Tensor) -> tuple[Tensor, ...]:
    """The integer tensors that say where those values lie."""
    if tensor.is_sparse:
        return (tensor._indices(),)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices()
    if tensor.layout in _COMPRESSED:
        return tensor.ccol_indices(), tensor.row_indices()
    if tensor.is_nested:
        return (
            tensor._nested_tensor_size(),
            tensor._nested_tensor_strides(),
            tensor._nested_tensor_storage_offsets(),
        )
    return ()


def with_numbers(like: Tensor, numbers: Tensor) -> Tensor:
    if not (structure := structure_of(like)):
        return numbers
    if like.is_nested:
        return torch._nested_view_from_buffer(numbers, *structure)
    if like.is_sparse:
        return torch.sparse_coo_tensor(
            structure[0],
            numbers,
            like.shape,
            check_invariants=False,
            is_coalesced=like.is_coalesced(),
        )
    starts, positions = structure
    return torch.sparse_compressed_tensor(
        starts, positions, numbers, like.shape, layout=like.layout, check_invariants=False
    )


def is_out_of_memory(error: Exception) -> bool:
    """On the CPU, only the message says so."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in str(error)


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

    admit_higher_order_ops(Reader)
    with Reader():  # type: ignore[no-untyped-call]
        yield read
