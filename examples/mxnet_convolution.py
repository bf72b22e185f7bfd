"""A 5x5 convolution in MXNet 1.9.1 against torch's: output and all three gradients.

MXNet needs an old NumPy, so it runs in an environment of its own:

    make mxnet
    closecall run examples/mxnet_convolution.py

The worker loads this file too. It has no torch and the caller has no MXNet, so each function
imports its own framework.
"""

import argparse
from pathlib import Path

import closecall

MXNET_PYTHON = Path(__file__).resolve().parents[1] / ".venv-mxnet/bin/python"


def mxnet_convolution(grad_req, device):
    import mxnet as mx

    x, w, b = map(mx.sym.var, "xwb")
    symbol = mx.sym.Convolution(x, w, b, kernel=(5, 5), pad=(1, 1), num_filter=64, name="conv")
    context = mx.cpu() if device == "cpu" else mx.gpu()
    return closecall.MXNetSide(symbol, ["x", "w", "b"], grad_req=grad_req, context=context)


def case(mkldnn=1, grad_req="write", device="cpu", python=MXNET_PYTHON):
    import torch

    generator = torch.Generator().manual_seed(0)
    shapes = (2, 64, 7, 7), (64, 64, 5, 5), (64,)
    args = [torch.randn(shape, generator=generator).to(device) for shape in shapes]
    return {
        "reference": lambda x, w, b: torch.nn.functional.conv2d(x, w, b, padding=1),
        "candidate": closecall.Process(
            f"{__file__}:mxnet_convolution",
            options={"grad_req": grad_req, "device": device},
            python=python,
            env={"MXNET_MKLDNN_ENABLED": mkldnn},
            arrays="numpy",
        ),
        "args": [tensor.requires_grad_(grad_req != "null") for tensor in args],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", help="cuda needs a CUDA build of MXNet")
    parser.add_argument("--python", default=MXNET_PYTHON, help="an interpreter that has MXNet")
    options = parser.parse_args()
    for mkldnn in (0, 1):
        print(f"MXNET_MKLDNN_ENABLED={mkldnn}")
        print(closecall.compare(**case(mkldnn, **vars(options))))
