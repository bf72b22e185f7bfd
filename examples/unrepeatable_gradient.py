"""Two copies of one model get unequal gradients from one input. Is the copy broken?

No: one model does not even repeat itself, because a sum in its backward pass races.

That sum was in cuDNN's convolution. A CPU's convolution repeats itself, and so does an H100's. So a
stand-in reads the weight through a flat index, whose backward really races: on two threads of a
CPU, and in a GPU's atomic additions.
"""

import argparse

import torch
from torch import nn

import closecall


class IndexedConv(nn.Conv2d):
    """A 1x1 convolution that looks its weight up once for each pixel."""

    def forward(self, x):
        pixels = x.permute(0, 2, 3, 1).unsqueeze(-2)
        index = torch.arange(self.weight.numel(), device=x.device).view(self.weight.shape[:2])
        index, flat = index.repeat(*x.shape[2:], 1, 1), self.weight.flatten()
        # Each kind of device has its race in another spelling.
        weight = flat[index] if x.is_cpu else flat.index_select(0, index.flatten()).view_as(index)
        return (weight * pixels).sum(-1).permute(0, 3, 1, 2)


def case(size=112, kernel=1, device="cpu"):
    torch.manual_seed(0)
    conv = IndexedConv if kernel == 1 else nn.Conv2d
    model = nn.Sequential()
    model.conv = conv(3, 64, kernel, bias=False)
    model.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.head = nn.Linear(64, 10)
    label = torch.tensor([3], device=device)
    return {
        "study": "runs",
        "side": model.to(device),
        "args": (torch.randn(1, 3, size, size).to(device),),
        "loss": lambda logits: nn.functional.cross_entropy(logits, label),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", type=int, default=112)
    arguments = case(**vars(parser.parse_args()))
    del arguments["study"]
    print(closecall.compare_runs(**arguments))
