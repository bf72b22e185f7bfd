"""Do autotuning, `grad_req` or oneDNN change MXNet's 5x5 convolution?

On a CPU only MXNET_MKLDNN_ENABLED does, and only by rounding. The tuner is cuDNN's: for what it
can do on a GPU, see `winograd_autotune_sweep.py`.

    make mxnet
    closecall sweep examples/mxnet_convolution_sweep.py

Both sides are MXNet. Its workers load this file too, and they have no torch.
"""

import argparse
import functools

from mxnet_convolution import MXNET_PYTHON

import closecall

GRAD_REQS = ["null", "write", "add"]
AXES = {"x_req": GRAD_REQS, "w_req": GRAD_REQS, "b_req": GRAD_REQS, "bias": [True, False]}
ENV = {"MXNET_CUDNN_AUTOTUNE_DEFAULT": [0, 1, 2], "MXNET_MKLDNN_ENABLED": [1, 0]}
SHAPES = {"x": (2, 64, 7, 7), "w": (64, 64, 5, 5), "b": (64,)}


def convolution(grad_req, device):
    import mxnet as mx

    inputs = map(mx.sym.var, grad_req)
    no_bias = "b" not in grad_req
    symbol = mx.sym.Convolution(*inputs, kernel=(5, 5), pad=(1, 1), num_filter=64, no_bias=no_bias)
    context = mx.cpu() if device == "cpu" else mx.gpu()
    return closecall.MXNetSide(symbol, list(grad_req), grad_req=grad_req, context=context)


def case(x_req="null", w_req="null", b_req="null", bias=True, device="cpu", python=MXNET_PYTHON):
    import torch

    torch.manual_seed(0)
    grad_req = {"x": x_req, "w": w_req} | ({"b": b_req} if bias else {})
    options = {"grad_req": grad_req, "device": device}
    side = closecall.Process(
        f"{__file__}:convolution", options=options, python=python, arrays="numpy"
    )
    args = [torch.randn(SHAPES[n], requires_grad=req != "null") for n, req in grad_req.items()]
    return {"reference": side, "candidate": side, "args": args}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", help="cuda needs a CUDA build of MXNet")
    parser.add_argument("--python", default=MXNET_PYTHON, help="an interpreter that has MXNet")
    print(closecall.sweep(functools.partial(case, **vars(parser.parse_args())), AXES, env=ENV))
