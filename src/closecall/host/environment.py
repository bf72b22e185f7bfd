"""What about this process can change a computed number. Nothing here identifies a user or host."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import sys

import torch

from closecall.host.flags import changed_flags, read_flags

# Listed only if the program has imported them.
_LIBRARIES = (
    "accelerate",
    "bitsandbytes",
    "deepspeed",
    "diffusers",
    "flash_attn",
    "jax",
    "jaxlib",
    "onnx",
    "onnxruntime",
    "peft",
    "scipy",
    "timm",
    "torchao",
    "torchaudio",
    "torchvision",
    "transformers",
    "triton",
    "xformers",
)
# Each by its full name: a prefix would also match tokens and paths.
_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "CUBLAS_WORKSPACE_CONFIG",
    "DNNL_DEFAULT_FPMATH_MODE",
    "DNNL_MAX_CPU_ISA",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "MKL_NUM_THREADS",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "OPENBLAS_CORETYPE",
    "OPENBLAS_NUM_THREADS",
    "PYTORCH_MPS_FAST_MATH",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "XLA_FLAGS",
)
# Flags that are listed even at their defaults.
_USUAL_FLAGS = (
    "threads",
    "default dtype",
    "deterministic algorithms",
    "float32 matmul precision",
    "mkldnn",
)
_USUAL_CUDA_FLAGS = (
    "cudnn.allow_tf32",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "bfloat16 reduced precision reduction",
    "float16 reduced precision reduction",
)


def describe_environment() -> dict[str, str]:
    """Versions, hardware, flags and environment variables. It starts no accelerator."""
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("closecall", "numpy", *(name for name in _LIBRARIES if name in sys.modules)):
        found[name] = _version(name)
    found["platform"] = f"{platform.system()} {platform.machine()}"
    found["devices"] = ", ".join(_devices())
    found["CPU capability"] = torch.backends.cpu.get_cpu_capability()
    listed = {*_USUAL_FLAGS, *changed_flags()} - {"grad mode"}
    if torch.cuda.is_initialized():
        found["CUDA"] = str(torch.version.cuda or torch.version.hip)
        found["cuDNN"] = str(torch.backends.cudnn.version())
        listed.update(_USUAL_CUDA_FLAGS)
    for name, value in read_flags().items():
        if name in listed and value is not None:
            found[name] = str(value).removeprefix("torch.")
    return found | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


@functools.cache
def _version(name: str) -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    return str(getattr(sys.modules.get(name), "__version__", "unknown"))


def _devices() -> list[str]:
    names = [_processor()]
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            names += (backend.get_device_name(index) for index in range(backend.device_count()))
    if torch.backends.mps.is_available():
        names.append("mps")
    return list(dict.fromkeys(names))


@functools.cache
def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or "cpu"
