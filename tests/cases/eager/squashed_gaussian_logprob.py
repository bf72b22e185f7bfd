"""Log-density of a tanh-squashed Gaussian policy. The reference writes the Jacobian term with
softplus; the candidate takes the log of 1 - tanh^2, which cancels when an action saturates."""

import math

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/rail-berkeley/rlkit/issues/37"
VERDICT = "imprecise"
WHERE = ["jacobian", "DirectSlope"]
PHASE = "forward"


class SoftplusSlope(nn.Module):
    def forward(self, u):
        return math.log(4) - 2 * u.abs() - 2 * F.softplus(-2 * u.abs())


class DirectSlope(nn.Module):
    def forward(self, u):
        return (1 - u.tanh().square()).log()


class Policy(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(17, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU())
        self.mean, self.log_std = nn.Linear(64, 6), nn.Linear(64, 6)
        self.jacobian = slope()
        nn.init.constant_(self.log_std.bias, 0.65)

    def forward(self, state, noise):
        h = self.body(state)
        log_std = self.log_std(h)
        u = self.mean(h) + log_std.exp() * noise
        density = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        return u.tanh(), (density - self.jacobian(u)).sum(-1)


def case():
    torch.manual_seed(0)
    ref, cand = Policy(SoftplusSlope), Policy(DirectSlope)
    cand.load_state_dict(ref.state_dict())
    args = torch.randn(128, 17), torch.randn(128, 6).clamp(-3.2, 3.2)
    return {"reference": ref, "candidate": cand, "args": args}
