"""The one table of torch's global switches that can change a result.

It is used to put them back after a side has run, to describe them in reports and recordings, and
to carry them to a worker: `apply_flags(changed_flags())`.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._device import DeviceContext

# Name -> value. The values can be pickled.
Flags = Mapping[str, Any]

# Not about the maths alone, so a worker with an environment or a device of its own keeps its own.
PLACEMENT = frozenset({"threads", "default device", "grad mode"})
_TF32_NAMES = ("fp32_precision", "matmul precision", "cudnn.allow_tf32")


class _Flag(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    default: Any


def _private(name: str, default: Any, setter: str | None = None) -> _Flag:
    """Public setters refuse once `torch.testing`'s helpers have frozen them; some have none."""
    return _Flag(
        lambda: getattr(torch._C, f"_get_{name}")(),
        lambda value: getattr(torch._C, f"_set_{setter or name}")(value),
        default,
    )


def _fp32_precision(backend: str, op: str, default: str = "none") -> _Flag:
    """The getter gives an inherited value too, so inheriting is tried before setting."""

    def get() -> str:
        return torch._C._get_fp32_precision_getter(backend, op)

    def put(value: str) -> None:
        torch._C._set_fp32_precision_setter(backend, op, "none")
        if get() != value:
            torch._C._set_fp32_precision_setter(backend, op, value)

    return _Flag(get, put, default)


def _older_tf32(flag: _Flag) -> _Flag:
    """None once a program has used `fp32_precision`, because the getter then raises.

    https://github.com/pytorch/pytorch/issues/179445
    """

    def get() -> Any:
        try:
            return flag.get()
        except RuntimeError:
            return None

    return _Flag(get, lambda v: flag.set(flag.default if v is None else v), flag.default)


def _reduced_precision(dtype: str) -> _Flag:
    """True, False, or the pair (False, False) where split-K is forbidden too."""
    matmul, name = torch.backends.cuda.matmul, f"allow_{dtype}_reduced_precision_reduction"

    def get() -> Any:
        allowed = getattr(matmul, name)
        return allowed if getattr(matmul, f"{name}_split_k", True) else (allowed, False)

    return _Flag(get, functools.partial(setattr, matmul, name), True)


def _preferred(choose: Callable[..., Any], default: str) -> _Flag:
    return _Flag(lambda: choose().name.lower(), choose, default)


def _attribute(owner: object, name: str, default: Any) -> _Flag:
    return _Flag(lambda: getattr(owner, name), functools.partial(setattr, owner, name), default)


def _autocast(device: str, dtype: torch.dtype) -> dict[str, _Flag]:
    def on(function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(function, device)

    return {
        f"{device} autocast": _Flag(
            on(torch.is_autocast_enabled), on(torch.set_autocast_enabled), False
        ),
        f"{device} autocast dtype": _Flag(
            on(torch.get_autocast_dtype), on(torch.set_autocast_dtype), dtype
        ),
    }


def _default_device() -> torch.device:
    """`torch.get_default_device` makes a tensor there, which would start the GPU."""
    modes = torch.overrides._get_current_function_mode_stack()
    devices = [mode.device for mode in modes if isinstance(mode, DeviceContext)]
    return devices[-1] if devices else torch.device("cpu")


def _set_default_device(device: torch.device) -> None:
    # Naming the CPU would leave a mode behind that slows every call.
    torch.set_default_device(None if device.type == "cpu" else device)


_FLAGS: dict[str, _Flag] = {
    "threads": _Flag(torch.get_num_threads, torch.set_num_threads, None),
    "default dtype": _Flag(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    "default device": _Flag(_default_device, _set_default_device, torch.device("cpu")),
    "grad mode": _Flag(torch.is_grad_enabled, torch.set_grad_enabled, True),
    **_autocast("cpu", torch.bfloat16),
    **_autocast("cuda", torch.float16),
    # It has no getter, but Python's own arithmetic obeys it.
    "flush denormal": _Flag(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal, False),
    "deterministic algorithms": _Flag(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, False
    ),
    "deterministic algorithms only warn": _Flag(
        torch.is_deterministic_algorithms_warn_only_enabled,
        lambda warn: torch._C._set_deterministic_algorithms(
            torch.are_deterministic_algorithms_enabled(), warn_only=warn
        ),
        False,
    ),
    "fill uninitialized memory": _private("deterministic_fill_uninitialized_memory", True),
    # Parents come before the switches that inherit from them.
    "fp32_precision": _fp32_precision("generic", "all"),
    "cudnn.fp32_precision": _fp32_precision("cuda", "all"),
    "mkldnn.fp32_precision": _fp32_precision("mkldnn", "all"),
    "cuda.matmul.fp32_precision": _fp32_precision("cuda", "matmul"),
    "cudnn.conv.fp32_precision": _fp32_precision("cuda", "conv", "tf32"),
    "cudnn.rnn.fp32_precision": _fp32_precision("cuda", "rnn", "tf32"),
    "mkldnn.matmul.fp32_precision": _fp32_precision("mkldnn", "matmul"),
    "mkldnn.conv.fp32_precision": _fp32_precision("mkldnn", "conv"),
    "mkldnn.rnn.fp32_precision": _fp32_precision("mkldnn", "rnn"),
    # `cuda.matmul.allow_tf32` is another name for this one.
    "float32 matmul precision": _older_tf32(_private("float32_matmul_precision", "highest")),
    "cudnn.allow_tf32": _older_tf32(_private("cudnn_allow_tf32", True)),
    "mkldnn.allow_tf32": _private("onednn_allow_tf32", None),
    "bfloat16 reduced precision reduction": _reduced_precision("bf16"),
    "float16 reduced precision reduction": _reduced_precision("fp16"),
    "cuda.matmul.allow_fp16_accumulation": _private("cublas_allow_fp16_accumulation", False),
    "preferred linalg library": _preferred(torch.backends.cuda.preferred_linalg_library, "default"),
    "mkldnn": _private("mkldnn_enabled", True),
    "mkldnn.deterministic": _private("mkldnn_deterministic", False),
    "nnpack": _private("nnpack_enabled", True),
    "cudnn.enabled": _private("cudnn_enabled", True),
    "cudnn.benchmark": _private("cudnn_benchmark", False),
    "cudnn.deterministic": _private("cudnn_deterministic", False),
    "cudnn.depthwise_kernel": _private("cudnn_depthwise_kernel", "auto"),
    "miopen.immediate": _private("miopen_immediate", False),
    "quantized.engine": _attribute(torch.backends.quantized, "engine", "x86"),
    "opt_einsum": _attribute(
        torch.backends.opt_einsum, "enabled", torch.backends.opt_einsum.is_available()
    ),
    # The order of the attention kernels is left out: only a context manager sets it, and torch
    # changes it by itself at the first call on some GPUs.
    "flash attention": _private("flash_sdp_enabled", True, "sdp_use_flash"),
    "flash attention 3": _private("fa3_sdp_enabled", False, "sdp_use_fa3"),
    "efficient attention": _private("mem_efficient_sdp_enabled", True, "sdp_use_mem_efficient"),
    "math attention": _private("math_sdp_enabled", True, "sdp_use_math"),
    "cudnn attention": _private("cudnn_sdp_enabled", True, "sdp_use_cudnn"),
    "overrideable attention": _private("overrideable_sdp_enabled", True, "sdp_use_overrideable"),
    "math attention in half precision": _private("math_sdp_allow_fp16_bf16_reduction", False),
    "mha fast path": _Flag(
        torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled, True
    ),
}
# On ROCm, asking for this one starts the GPU.
if not torch.version.hip:
    _FLAGS["preferred BLAS library"] = _preferred(
        torch.backends.cuda.preferred_blas_library, "cublas"
    )


@functools.cache
def _table() -> dict[str, _Flag]:
    """The flags that this release of torch has."""

    def exists(flag: _Flag) -> bool:
        try:
            flag.get()
        except AttributeError:
            return False
        return True

    return {name: flag for name, flag in _FLAGS.items() if exists(flag)}


def read_flags() -> dict[str, Any]:
    return {name: flag.get() for name, flag in _table().items()}


def changed_flags() -> dict[str, Any]:
    """Those that are not at torch's default, and the number of threads: what a worker needs."""
    flags = read_flags()
    changed = {name for name, value in flags.items() if value != _FLAGS[name].default}
    # These switches set one another, so they go together.
    linked = {name for name in flags if name.endswith(_TF32_NAMES)}
    wanted = changed | linked if changed & linked else changed
    return {name: value for name, value in flags.items() if name in wanted}


def tf32_switch(backend: str, op: str) -> str | None:
    """The switch under `torch.backends` that lets an op use TF32; None if it may not.

    `backend` is "cuda.matmul" or "cudnn", and `op` is cuDNN's "conv" or "rnn". The answer is the
    backend alone if the program uses `allow_tf32`, which torch does not allow to be mixed with
    `fp32_precision`.
    """
    flags, is_cudnn = read_flags(), backend == "cudnn"
    older = flags["cudnn.allow_tf32" if is_cudnn else "float32 matmul precision"]
    inherits = any(flags.get(f"{n}fp32_precision", "none") != "none" for n in ("", "cudnn."))
    if older is not None and not inherits:
        return None if older in (False, "highest") else backend
    newer = f"cudnn.{op}.fp32_precision" if is_cudnn else f"{backend}.fp32_precision"
    return newer if flags[newer] == "tf32" else None


def apply_flags(flags: Flags) -> None:
    """Sets those that differ. A flag that this release of torch lacks is passed over."""
    # The older TF32 switches overwrite the newer ones, which a second pass puts right.
    for _ in range(2):
        untouched = True
        for name, flag in _table().items():
            if name in flags and flag.get() != flags[name]:
                flag.set(flags[name])
                untouched = False
        if untouched:
            return
