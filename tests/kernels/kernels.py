"""Softplus kernels that no dispatch mode can see into, sound and faulty."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def _softplus(array):
    return np.logaddexp(array, array.dtype.type(0))


@torch.library.custom_op("closecall_kernels::softplus", mutates_args=())
def softplus(x: torch.Tensor, fault: str) -> torch.Tensor:
    values = x.detach().numpy()
    result = torch.empty(x.shape, dtype=x.dtype)
    rows = len(x) - (fault == "skips a row")
    result.numpy()[:rows] = _softplus(values[:rows])
    if fault == "half precision":
        result.numpy()[:] = result.numpy().astype(np.float16)
    if fault == "early cut-off":
        np.copyto(result.numpy(), values, where=values > 1)
    return result


def _keep(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.fault = inputs[1]


@torch.library.custom_op("closecall_kernels::softplus_backward", mutates_args=())
def softplus_backward(upstream: torch.Tensor, x: torch.Tensor, fault: str) -> torch.Tensor:
    sign = 1 if fault == "backward sign" else -1
    return torch.from_numpy(upstream.numpy() / (1 + np.exp(sign * x.detach().numpy())))


softplus.register_fake(lambda x, fault: x.new_empty(x.shape))
softplus_backward.register_fake(lambda upstream, x, fault: x.new_empty(x.shape))
softplus.register_autograd(
    lambda ctx, upstream: (softplus_backward(upstream, *ctx.saved_tensors, ctx.fault), None),
    setup_context=_keep,
)


class Builtin(nn.Module):
    def forward(self, x):
        return F.softplus(x)


class LibraryOp(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        return softplus(x, self.fault)


class RoundTrip(nn.Module):
    def __init__(self, shift=0.0):
        super().__init__()
        self.shift = shift

    def forward(self, x):
        return torch.from_numpy(np.log1p(np.exp(x.detach().numpy() + np.float32(self.shift))))


class Accumulating(nn.Module):
    """Adds into memory of its own that it never clears, so only its first call is right."""

    def __init__(self):
        super().__init__()
        memory = np.zeros((ROWS, WIDTH), np.float32)
        self.memory = lambda: memory

    def forward(self, x):
        memory = self.memory()
        memory += _softplus(x.detach().numpy())
        return torch.from_numpy(memory.copy())


ROWS, WIDTH = 12, 16


def around(activation):
    """The same model every time, but for its activation."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.embed, model.act, model.head = nn.Linear(8, WIDTH), activation, nn.Linear(WIDTH, 4)
    return model


def batch():
    return (2 * torch.randn(ROWS, 8, generator=torch.Generator().manual_seed(1)),)
