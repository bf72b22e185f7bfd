"""An MLP split over two ranks with DTensor, as it is and with three faults of tensor parallelism.

python examples/tensor_parallel_mlp.py --fault bias
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

import closecall

FAULTS = ("all-reduce", "bias", "replica")


class MLP(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class RowParallel(nn.Module):
    """By hand, on plain tensors, with the bias on the wrong side of the all-reduce."""

    def __init__(self, whole):
        super().__init__()
        shard = whole.weight.chunk(dist.get_world_size(), 1)[dist.get_rank()]
        self.weight, self.bias = nn.Parameter(shard.detach().clone()), whole.bias

    def forward(self, x):
        term = nn.functional.linear(x, self.weight, self.bias)
        dist.all_reduce(term.detach())
        return term


def build(state, fault, device):
    """Runs on each rank."""
    from torch.distributed.tensor import Partial, Replicate, init_device_mesh
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    model = MLP().to(device)
    model.load_state_dict(state)
    layout = Partial() if fault == "all-reduce" else Replicate()
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel(output_layouts=layout)}
    if fault == "bias":
        model.down = RowParallel(model.down)
        del plan["down"]
    if fault == "replica" and dist.get_rank() == 1:
        model.norm.weight.data *= 1.0001
    return parallelize_module(model, init_device_mesh(device, (dist.get_world_size(),)), plan)


def case(fault=None, device="cpu"):
    torch.manual_seed(0)
    model = MLP().to(device)
    options = {"state": model.state_dict(), "fault": fault, "device": device}
    return {
        "reference": model,
        "candidate": closecall.Distributed(f"{__file__}:build", world_size=2, options=options),
        "args": (torch.randn(8, 64, device=device, requires_grad=True),),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", choices=FAULTS)
    parser.add_argument("--device", default="cpu")
    print(closecall.compare(**case(**vars(parser.parse_args()))))
