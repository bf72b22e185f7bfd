"""Where float64 values can be kept."""

import functools

import torch


@functools.cache
def float64_device(device: torch.device) -> torch.device:
    """The device itself, or the CPU for Apple's GPUs and those of Intel's that have no float64."""
    lacks = device.type == "mps" or (
        device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    )
    return torch.device("cpu") if lacks else device
