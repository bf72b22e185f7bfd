"""A point-cloud layer on coordinates far from the origin. The reference gets distances from
differences; the candidate lets cdist expand the square into a matrix product, which cancels."""

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/42479"
VERDICT = "imprecise"
WHERE = ["distance", "cdist"]
PHASE = "forward"


class Distance(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.mode = mode

    def forward(self, a, b):
        return torch.cdist(a, b, compute_mode=self.mode)


class Interpolator(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32))
        self.distance = Distance(mode)
        self.decode = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4))

    def forward(self, queries, points, features):
        values = self.encode(features)
        return self.decode((-self.distance(queries, points)).softmax(-1) @ values)


def case():
    torch.manual_seed(0)
    ref, cand = Interpolator("donot_use_mm_for_euclid_dist"), Interpolator("use_mm_for_euclid_dist")
    cand.load_state_dict(ref.state_dict())
    centre = torch.tensor([120.0, -80.0, 15.0])
    args = centre + 2 * torch.randn(40, 3), centre + 2 * torch.randn(60, 3), torch.randn(60, 8)
    return {"reference": ref, "candidate": cand, "args": args}
