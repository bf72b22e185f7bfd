"""Where float64 values can be kept, and reading values back from there."""

import functools

import torch


@functools.cache
def float64_device(device: torch.device) -> torch.device:
    """The device itself, or the CPU for Apple's GPUs and those of Intel's that have no float64."""
    lacks = device.type == "mps" or (
        device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    )
    return torch.device("cpu") if lacks else device


def is_accelerator(tensor: torch.Tensor) -> bool:
    """Whether reading it makes the host wait for a device."""
    return not tensor.is_cpu


def fetched(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Flat, and on the host, after one transfer from each device. They have one dtype."""
    found = dict(enumerate(tensors))
    for device in {tensor.device for tensor in tensors}:
        own = {index: t.reshape(-1) for index, t in enumerate(tensors) if t.device == device}
        parts = torch.cat(list(own.values())).cpu().split([t.numel() for t in own.values()])
        found.update(zip(own, parts, strict=True))
    return list(found.values())
