"""Several spellings of one product, whose gradients do not all agree. Is one of them wrong?

No: they add the same terms in another order. The report shows the backward ops of each, and
where torch defines them.

`repeat` once added its copies one by one. Now it sums them as `expand` does, so `cat`, which
still adds one by one, stands in for it.
"""

import argparse

import torch

import closecall


def case(size=100, dtype="float32", seed=0, device="cpu", drawn_as=None):
    """float32 data in float64 leaves so many digits spare that no order of the sum rounds."""
    torch.manual_seed(seed)
    drawn, used = getattr(torch, drawn_as or dtype), getattr(torch, dtype)
    a = torch.randn(size, size, 1, 1, dtype=drawn).to(device, used)
    x = torch.randn(1, size, 1, 1, dtype=drawn).to(device, used).requires_grad_()
    return {
        "study": "many",
        "sides": {
            "broadcast": lambda a, x: a * x,
            "expand": lambda a, x: a * x.expand(size, -1, -1, -1),
            "repeat": lambda a, x: a * x.repeat(size, 1, 1, 1),
            "cat": lambda a, x: a * torch.cat([x] * size),
        },
        "args": (a, x),
        "loss": torch.sum,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", type=int, default=100)
    arguments = case(**vars(parser.parse_args()))
    del arguments["study"]
    print(closecall.compare_many(**arguments))
