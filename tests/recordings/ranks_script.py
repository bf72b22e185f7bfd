"""Records each strategy and fault into the folder given, alone or as a rank under torchrun."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import closecall


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 40), nn.Tanh(), nn.LayerNorm(40), nn.Linear(40, 16))


def train(path, model, *, shared_out, after_backward=lambda: None):
    data = torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(1))
    if shared_out:
        data = data.chunk(dist.get_world_size(), 1)[dist.get_rank()]
    batches = [batch.clone() for batch in data]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with closecall.record(path) as run:
        for index in range(len(batches)):
            optimizer.zero_grad()
            output = model(batches[index])
            loss = output.square().mean()
            loss.backward()
            after_backward()
            optimizer.step()
            run.keep(loss=loss, output=output)


def ddp(path):
    train(path, DistributedDataParallel(build()), shared_out=True)


def eps_on_rank_1(path):
    model = build()
    model[2].eps = 1e-6 if dist.get_rank() == 1 else model[2].eps
    train(path, DistributedDataParallel(model), shared_out=True)


def weight_on_rank_1(path):
    model = DistributedDataParallel(build())
    model.module[3].bias.data[0] += 0.01 * dist.get_rank()
    train(path, model, shared_out=True)


def sum_for_mean(path):
    model = build()

    def reduce():
        for weight in model.parameters():
            dist.all_reduce(weight.grad)

    train(path, model, shared_out=True, after_backward=reduce)


def no_all_reduce(path):
    train(path, build(), shared_out=True)


def fsdp(path):
    from torch.distributed.fsdp import fully_shard

    model = build()
    for module in (model[0], model):
        fully_shard(module)
    train(path, model, shared_out=True)


def tensor_parallel(path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, parallel

    plan = {
        "0": parallel.ColwiseParallel(output_layouts=Replicate()),
        "3": parallel.RowwiseParallel(input_layouts=Replicate()),
    }
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    train(path, parallel.parallelize_module(build(), mesh, plan), shared_out=False)


RUNS = (ddp, eps_on_rank_1, weight_on_rank_1, sum_for_mean, no_all_reduce, fsdp, tensor_parallel)

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    for recorded in RUNS:
        recorded(folder / f"{recorded.__name__}.closecall")
    dist.destroy_process_group()
