"""Five steps of torch's AdamW, against a home-made one that adds epsilon before the bias correction
of the second moment."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/huggingface/transformers/issues/35504"
VERDICT = "different"
WHERE = ["OwnAdamW"]
PHASE = "forward"


class OwnAdamW(torch.optim.Optimizer):
    def __init__(self, params, lr, eps, weight_decay):
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(t=0, m=torch.zeros_like(p), v=torch.zeros_like(p))
                state["t"] += 1
                p.mul_(1 - group["lr"] * group["weight_decay"])
                state["m"].mul_(0.9).add_(p.grad, alpha=1 - 0.9)
                state["v"].mul_(0.999).addcmul_(p.grad, p.grad, value=1 - 0.999)
                rate = group["lr"] * (1 - 0.999 ** state["t"]) ** 0.5 / (1 - 0.9 ** state["t"])
                p.addcdiv_(state["m"], state["v"].sqrt().add_(group["eps"]), value=-rate)


def case(dtype=torch.float32):
    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 5)).to(dtype)

    def trainer(optimiser):
        def train(x, y):
            model = copy.deepcopy(start)
            opt = optimiser(model.parameters(), lr=1e-3, eps=1e-8, weight_decay=0.01)
            for _ in range(5):
                opt.zero_grad()
                F.cross_entropy(model(x), y).backward()
                opt.step()
            return dict(model.state_dict())

        return train

    args = (torch.randn(32, 16).to(dtype), torch.randint(5, (32,)))
    return {"reference": trainer(torch.optim.AdamW), "candidate": trainer(OwnAdamW), "args": args}
