"""Autotuning changes a convolution's result, but only when no gradient is asked for. Why?

The tuner then picks a Winograd kernel, which is the same maths with far fewer correct digits.

A CPU has no such tuner, so `tuned_convolution` stands in for cuDNN's. Its kernel is a real
Winograd convolution, with a 5x5 filter and 9x9 output tiles.
"""

import argparse
import functools
import os

import torch
from torch.nn import functional as F

import closecall

FILTER, TILE = 5, 9
# With the point at infinity, one for each of the 13 inputs of a tile.
POINTS = [0, 1, -1, 2, -2, 1 / 2, -1 / 2, 3 / 2, -3 / 2, 2 / 3, -2 / 3, 4]

GRAD_REQS = ["null", "write", "add"]
AXES = {"x_req": GRAD_REQS, "w_req": GRAD_REQS, "b_req": GRAD_REQS, "bias": [True, False]}
ENV = {"AUTOTUNE": [0, 1, 2]}


def evaluation(terms):
    """The matrix that takes a polynomial's coefficients to its values at the points."""
    rows = [[point**power for power in range(terms)] for point in POINTS]
    return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)


def winograd(x, w, padding):
    span = TILE + FILTER - 1
    height, width = (side + 2 * padding - FILTER + 1 for side in x.shape[2:])
    to_output, from_filter = evaluation(TILE).T.to(x), evaluation(FILTER).to(x)
    from_input = evaluation(span).inverse().T.to(x)
    x = F.pad(x, (padding, padding + -width % TILE, padding, padding + -height % TILE))
    tiles = from_input @ x.unfold(2, span, TILE).unfold(3, span, TILE) @ from_input.T
    products = torch.einsum("ncyxij,kcij->nkyxij", tiles, from_filter @ w @ from_filter.T)
    y = (to_output @ products @ to_output.T).transpose(3, 4)
    return y.flatten(4).flatten(2, 3)[..., :height, :width]


def tuned_convolution(x, w, b=None):
    training = any(tensor is not None and tensor.requires_grad for tensor in (x, w, b))
    if training or os.environ.get("AUTOTUNE", "0") == "0":
        return F.conv2d(x, w, b, padding=1)
    y = winograd(x, w, padding=1)
    return y if b is None else y + b[:, None, None]


def case(x_req="null", w_req="null", b_req="null", bias=True, device="cpu"):
    torch.manual_seed(0)
    # Recent GPUs run cuDNN in TF32, whose own error would be as large as Winograd's.
    torch.backends.cudnn.allow_tf32 = False
    shapes = (2, 64, 7, 7), (64, 64, FILTER, FILTER), (64,)
    args = [
        torch.randn(shape).to(device).requires_grad_(request != "null")
        for shape, request in zip(shapes, (x_req, w_req, b_req), strict=True)
    ]
    return {
        "reference": tuned_convolution,
        "candidate": tuned_convolution,
        "args": args if bias else args[:2],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    print(closecall.sweep(functools.partial(case, **vars(parser.parse_args())), AXES, env=ENV))
