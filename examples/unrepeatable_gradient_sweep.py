"""When does the gradient of `unrepeatable_gradient.py` fail to repeat?

Only with a 1x1 kernel, on two threads or more, and from 14x14 upward: below 32,768 elements
torch does not split the racing sum between threads. A race needs idle cores to show.

The plain `Conv2d` repeats itself on a CPU, but from some size its bits depend on the thread count:
83x83 on an AMD EPYC, and 32x32 on an Intel Xeon.
"""

import argparse
import functools

import torch
from unrepeatable_gradient import case

import closecall

AXES = {"size": [4, 8, 13, 14, 32, 64], "kernel": [1, 3], **closecall.switches(threads=[1, 2])}
PLAIN_AXES = {"size": [16, 31, 32, 48, 64, 82, 83, 96], **closecall.switches(threads=[1, 2])}


def plain_case(size, device="cpu"):
    conv = torch.nn.Conv2d(3, 64, 1, bias=False).to(device)
    return {"reference": conv, "candidate": conv, "args": torch.randn(1, 3, size, size).to(device)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print(closecall.sweep(functools.partial(case, device=device), AXES), end="\n\n")
    print(closecall.sweep(functools.partial(plain_case, device=device), PLAIN_AXES))
