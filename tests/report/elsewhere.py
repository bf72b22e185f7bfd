"""Reports on sides that are no plain torch code in this process. Each takes a folder to work in."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import closecall
from tests.compiled.planted import swapping, tanh_gelu, twins
from tests.report.kinds import perceptrons, transformers


def compiled(folder):
    model, twin, x = twins()
    return closecall.compare(model, torch.compile(twin, backend=swapping(F.gelu, tanh_gelu)), x)


def onnx(folder):
    model, port, x = perceptrons()
    port[3] = nn.Hardtanh()
    torch.onnx.export(port.eval(), (x,), folder / "port.onnx", dynamo=False)
    return closecall.compare(model.eval(), folder / "port.onnx", x)


def jax(folder):
    import jax

    weights = torch.randn(3, 8, 8) / 3

    def model(x):
        return F.gelu((x @ weights[0]).tanh() @ weights[1]) @ weights[2]

    def port(x):
        w = weights.numpy()
        return jax.nn.gelu(jax.numpy.tanh(x @ w[0]) @ w[1]) @ w[2]

    return closecall.compare(model, jax.jit(port), torch.randn(12, 8))


def recordings(folder):
    model, port, x = transformers()
    port.blocks[1].norm.eps = 1e-3
    for name, side in (("a", model), ("b", port)):
        with closecall.record(folder / name) as run:
            loss = side(x).square().mean()
            loss.backward()
            run.keep(loss=loss)
    return closecall.compare_recordings(folder / "a", folder / "b")


def data_parallel(state):
    model = perceptrons()[0]
    model.load_state_dict(state)
    model[3] = nn.Hardtanh()
    return lambda x: model(x.chunk(2)[dist.get_rank()])


def distributed(folder):
    model, _, x = perceptrons()
    options = {"state": model.state_dict()}
    target = f"{__file__}:data_parallel"
    port = closecall.Distributed(target, world_size=2, options=options, combine="cat")
    return closecall.compare(model, port, x, backward=False)
