"""A convolution from a C++ extension against `nn.Conv2d`, on one batch.

python examples/cpp_convolution_call.py            # rounding
python examples/cpp_convolution_call.py --stale    # different: the buffer keeps the last result
"""

import argparse
from collections import OrderedDict

import torch
from cpp_convolution_kernel import CppConv2d
from torch import nn

import closecall


def case(stale=False, bias=False, device="cpu"):
    torch.manual_seed(0)
    builtin = nn.Conv2d(3, 3, 3, stride=2, padding=1, bias=bias)
    reference, candidate = (
        nn.Sequential(OrderedDict(conv=conv, act=nn.ReLU())).to(device)
        for conv in (builtin, CppConv2d(builtin, stale))
    )
    images = torch.randn(4, 3, 32, 32).to(device).requires_grad_()
    return {"reference": reference, "candidate": candidate, "args": (images,)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stale", action="store_true")
    parser.add_argument("--bias", action="store_true")
    parser.add_argument("--device", default="cpu")
    print(closecall.compare(**case(**vars(parser.parse_args()))))
