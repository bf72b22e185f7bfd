"""A critic loss with a gradient penalty. The candidate's hand-written activation keeps an
intermediate on its context, which is right for first derivatives and drops a term of the
second."""

import copy

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/58509"
VERDICT = "different"
WHERE = ["Swish", "critic.1", "critic.3"]
PHASE = "backward"


class SwishFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.gate = x.sigmoid()
        ctx.save_for_backward(x)
        return x * ctx.gate

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * ctx.gate * (1 + x * (1 - ctx.gate))


class Swish(nn.Module):
    def forward(self, x):
        return SwishFunction.apply(x)


class CriticLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(
            nn.Linear(12, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1)
        )

    def forward(self, real, fake):
        mix = torch.lerp(real, fake, torch.rand(len(real), 1).to(real)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(mix).sum(), mix, create_graph=True)
        return (
            self.critic(fake).mean()
            - self.critic(real).mean()
            + 10 * (slope.norm(dim=1) - 1).pow(2).mean()
        )


def case(dtype=torch.float32):
    torch.manual_seed(0)
    ref = CriticLoss().to(dtype)
    cand = copy.deepcopy(ref)
    cand.critic[1], cand.critic[3] = Swish(), Swish()
    return {
        "reference": ref,
        "candidate": cand,
        "args": (torch.randn(16, 12).to(dtype), torch.randn(16, 12).to(dtype)),
    }
