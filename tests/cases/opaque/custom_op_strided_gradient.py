"""A built-in activation against a custom op with a NumPy kernel. Its backward walks the incoming
gradient in memory order, which is wrong here because the next step transposes the activation."""

import copy

import numpy as np
import torch
from torch import nn

SOURCE = "https://github.com/Dao-AILab/flash-attention/issues/355"
VERDICT = "different"
WHERE = ["activation", "swish"]
PHASE = "backward"
LIVE = False


@torch.library.custom_op("pointwise_kernels::swish", mutates_args=())
def swish(x: torch.Tensor) -> torch.Tensor:
    a = x.detach().numpy().astype(np.float32, order="C")
    return torch.from_numpy(a / (1 + np.exp(-a))).to(x.dtype)


@torch.library.custom_op("pointwise_kernels::swish_grad", mutates_args=())
def swish_grad(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    a = x.detach().numpy().astype(np.float32, order="C")
    g = grad.detach().numpy().ravel(order="K").astype(np.float32).reshape(a.shape)
    s = 1 / (1 + np.exp(-a))
    return torch.from_numpy(g * s * (1 + a * (1 - s))).to(x.dtype)


swish.register_fake(lambda x: x.new_empty(x.shape))
swish_grad.register_fake(lambda grad, x: x.new_empty(x.shape))
swish.register_autograd(
    lambda ctx, grad: swish_grad(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Swish(nn.Module):
    def forward(self, x):
        return swish(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(6, 8)
        self.activation = nn.SiLU()
        self.temporal = nn.Conv1d(8, 8, 3)
        self.head = nn.Conv1d(8, 2, 1)

    def forward(self, x):
        h = self.activation(self.embed(x)).transpose(1, 2).contiguous()
        return self.head(self.temporal(h).tanh())


def case():
    torch.manual_seed(0)
    ref = Net()
    cand = copy.deepcopy(ref)
    cand.activation = Swish()
    x = torch.randn(3, 11, 6, requires_grad=True)
    return {"reference": ref, "candidate": cand, "args": (x,)}
