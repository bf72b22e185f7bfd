"""Ways to spread a model over ranks, right and wrong. `build` runs in each rank."""

import copy
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS = 12, 6


class MLP(nn.Module):
    def __init__(self, hidden=24):
        super().__init__()
        self.up, self.act = nn.Linear(WIDTH, hidden), nn.GELU()
        self.down = nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            layer(x).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), MLP(hidden)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, hidden=24):
        super().__init__()
        self.blocks = nn.Sequential(Block(hidden), Block(hidden))
        self.head = nn.Linear(WIDTH, 7)

    def forward(self, x):
        return self.head(self.blocks(x))


def build(way, model, **settings):
    return globals()[way](model, **settings)


def mesh():
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", (dist.get_world_size(),))


def share(tensor, dim=0, rank=None):
    parts = tensor.tensor_split(dist.get_world_size(), dim)
    return parts[dist.get_rank() if rank is None else rank]


def fed(model, batch):
    """How a data-parallel model meets the batch."""
    if batch == "whole":
        return model
    if batch == "rows":
        return lambda x: model(share(x))
    if batch == "swapped rows":
        return lambda x: model(share(x, rank=1 - dist.get_rank()))
    return lambda x: model(share(x)).square().mean()


def summing_hook(state, bucket):
    work = dist.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def ddp(model, batch="whole", fault=None, **settings):
    wrapped = nn.parallel.DistributedDataParallel(model, **settings)
    if fault == "sum":
        wrapped.register_comm_hook(None, summing_hook)
    elif fault == "no sync":
        wrapped.require_backward_grad_sync = False
    elif fault:
        plant(model, fault)
    return fed(wrapped, batch)


def fsdp(model, batch="whole", fault=None, dtype=None):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if fault not in (None, "sum", "ignored", "no sync"):
        plant(model, fault)
    ignored = {model.blocks[0].norm2.weight} if fault == "ignored" else None
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=dtype and torch.float32)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh(), mp_policy=policy, ignored_params=ignored)
        if fault == "sum":
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
    if fault == "no sync":
        model.blocks[0].set_requires_gradient_sync(False)
    return fed(model, batch)


def tensor_parallel(model, fault=None):
    from torch.distributed.tensor import DTensor, Partial, Shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    plan = {f"blocks.*.{name}": ColwiseParallel() for name in ("attention.[qkv]", "mlp.up")}
    plan |= {f"blocks.*.{name}": RowwiseParallel() for name in ("attention.out", "mlp.down")}
    if fault == "no all-reduce":
        del plan["blocks.*.mlp.down"]
        plan["blocks.0.mlp.down"] = RowwiseParallel()
        plan["blocks.1.mlp.down"] = RowwiseParallel(output_layouts=Partial())
    up = model.blocks[1].mlp.up
    whole = up.weight.detach().clone()
    parallelize_module(model, mesh(), plan)
    if fault == "shard order":
        theirs = share(whole, rank=1 - dist.get_rank()).clone()
        up.weight = nn.Parameter(DTensor.from_local(theirs, up.weight.device_mesh, [Shard(0)]))
    elif fault not in (None, "no all-reduce"):
        plant(model, fault)
    return model


class DampedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.9


class Leaky(nn.Module):
    def forward(self, x):
        return F.gelu(DampedGradient.apply(x))


def plant(model, fault):
    """A fault in the second block, on the last rank only."""
    block = model.blocks[1]
    if dist.get_rank() < dist.get_world_size() - 1:
        return
    if fault == "drift":
        block.norm2.bias.data += 1e-4
    elif fault == "frozen":
        block.norm2.bias.requires_grad_(False)
    elif fault == "eps":
        block.norm2.eps = 1e-6
    elif fault == "gelu":
        block.mlp.act.approximate = "tanh"
    else:
        assert fault == "backward"
        block.mlp.act = Leaky()


class Enter(torch.autograd.Function):
    """Into the sharded part of a layer: every rank contributes to the input's gradient."""

    @staticmethod
    def forward(ctx, x, reduce):
        ctx.reduce = reduce
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        if ctx.reduce:
            dist.all_reduce(gradient)
        return gradient, None


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, op):
        x = x.clone()
        dist.all_reduce(x, op)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, backwards):
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts[::-1] if backwards else parts, -1)

    @staticmethod
    def backward(ctx, gradient):
        return share(gradient, -1), None


class Column(nn.Module):
    def __init__(self, whole, fault=None, gather=False):
        super().__init__()
        rank = dist.get_world_size() - 1 - dist.get_rank() if fault == "shard order" else None
        self.weight = nn.Parameter(share(whole.weight, 0, rank).detach().clone())
        self.bias = nn.Parameter(share(whole.bias, 0, rank).detach().clone())
        self.fault, self.gather = fault, gather

    def forward(self, x):
        x = Enter.apply(x, self.fault != "no all-reduce in backward")
        y = F.linear(x, self.weight, self.bias)
        return Gather.apply(y, self.fault == "gather order") if self.gather else y


class Row(nn.Module):
    def __init__(self, whole, fault=None):
        super().__init__()
        self.weight = nn.Parameter(share(whole.weight, 1).detach().clone())
        self.bias, self.fault = copy.deepcopy(whole.bias), fault
        if fault == "divided bias":
            self.bias.data /= dist.get_world_size()

    def forward(self, x):
        if self.fault in ("bias", "divided bias"):
            return Leave.apply(F.linear(x, self.weight, self.bias), dist.ReduceOp.SUM)
        partial = F.linear(x, self.weight)
        if self.fault == "bias on rank 0":
            return Leave.apply(
                partial if dist.get_rank() else partial + self.bias, dist.ReduceOp.SUM
            )
        if self.fault == "detached bias" and dist.get_rank():
            return Leave.apply(partial, dist.ReduceOp.SUM) + self.bias.detach()
        if self.fault == "reduced twice":
            return Enter.apply(Leave.apply(partial, dist.ReduceOp.SUM), True) + self.bias
        if self.fault == "no all-reduce":
            return partial + self.bias
        op = dist.ReduceOp.AVG if self.fault == "mean" else dist.ReduceOp.SUM
        return Leave.apply(partial, op) + self.bias


def by_hand(model, fault=None):
    """Megatron's layers, on plain tensors. A fault is in the second block's MLP."""
    for block, own in zip(model.blocks, (None, fault), strict=True):
        attention, mlp = block.attention, block.mlp
        for name in "qkv":
            setattr(attention, name, Column(getattr(attention, name)))
        attention.out = Row(attention.out)
        gather = own in ("gather", "gather order")
        mlp.up = Column(mlp.up, own, gather)
        mlp.down = mlp.down if gather else Row(mlp.down, own)
    if fault in ("drift", "frozen", "eps", "gelu", "backward"):
        plant(model, fault)
    return model


def troubled(how, pids):
    with Path(pids).open("a") as file:
        print(os.getpid(), file=file)

    def side(x):
        x = x.clone()
        if dist.get_rank() == 1:
            if how == "raise":
                raise ValueError("no such luck")
            if how == "die":
                os._exit(7)
            if how == "skip":
                return x
            time.sleep(600)
        dist.all_reduce(x)
        return x / 2

    return side


class Handover(torch.autograd.Function):
    """From the first stage of a pipeline to the second, and back in backward."""

    @staticmethod
    def forward(ctx, x):
        if dist.get_rank() == 0:
            dist.isend(x.contiguous(), 1).wait()
            return x.clone()
        received = torch.empty_like(x)
        dist.irecv(received, 0).wait()
        return received

    @staticmethod
    def backward(ctx, gradient):
        if dist.get_rank() == 1:
            dist.send(gradient.contiguous(), 0)
            return None
        received = torch.empty_like(gradient)
        dist.recv(received)
        return received


class FromLastStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.broadcast(x, 1)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def batched_ring():
    """As under NCCL, the ops of a batch have no handles of their own."""
    from closecall.shadow.collectives import private

    def turn(x):
        rank, count, work_in, hidden = dist.get_rank(), dist.get_world_size(), private.work_in, []
        own, received = x / 3, torch.empty_like(x)
        around = [(dist.isend, own, rank + 1), (dist.irecv, received, rank - 1)]
        private.work_in = lambda returned: hidden.append(work_in(returned))
        try:
            works = dist.batch_isend_irecv([dist.P2POp(op, t, to % count) for op, t, to in around])
        finally:
            private.work_in = work_in
        for work in {id(work): work for work in (*works, *hidden)}.values():
            work.wait()
        return received * 3

    return turn


def ring_on_gpus():
    def turn(x):
        rank, count, own = dist.get_rank(), dist.get_world_size(), x.cuda() / 3
        around = [(dist.isend, own, rank + 1), (dist.irecv, received := own * 0, rank - 1)]
        for work in dist.batch_isend_irecv([dist.P2POp(op, t, to % count) for op, t, to in around]):
            work.wait()
        return (received * 3).cpu()

    return turn


def pipeline(model, fault=None):
    """Of `model.blocks`: each rank keeps its own block."""
    if fault:
        plant(model, fault)
    rank, blocks = dist.get_rank(), model.blocks
    blocks[1 - rank] = nn.Identity()

    def stage(x):
        given = blocks[0](x) if rank == 0 else torch.zeros_like(x, requires_grad=True)
        return FromLastStage.apply(blocks[1](Handover.apply(given)))

    return stage


def exchanging(model):
    """Each rank's rows go through every collective, and come out as `model` makes them."""
    from torch.distributed import _functional_collectives as functional

    world, count = dist.group.WORLD, dist.get_world_size()

    def side(x):
        own, rank = share(x.sin()), dist.get_rank()
        whole = own.new_empty(x.shape)
        dist.all_gather_into_tensor(whole, own, async_op=True).wait()
        work = dist.reduce_scatter_tensor(own := torch.empty_like(own), whole, async_op=True)
        work.wait()
        for _ in range(2):
            dist.all_to_all_single(turned := torch.empty_like(own), own)
            own = turned
        parts = [torch.empty_like(own) for _ in range(count)] if rank == 0 else None
        dist.gather(own / count, parts, 0)
        dist.scatter(own, parts, 0)
        around = [(dist.isend, own, (rank + 1) % count), (dist.irecv, turned := own * 0, rank - 1)]
        requests = [dist.P2POp(op, tensor, peer % count) for op, tensor, peer in around]
        for work in dist.batch_isend_irecv(requests):
            work.wait()
        dist.barrier()
        whole = functional.all_gather_tensor(turned, 0, world).roll(-len(own), 0)
        whole = functional.all_reduce_coalesced([whole * 3], "sum", world)[0] / (3 * count)
        dist.reduce(whole, 0, dist.ReduceOp.MAX)
        dist.broadcast(whole, 0)
        return whole

    return side


def as_bytes(model):
    """Floats that travel as bytes leave their shadows behind."""

    def side(x):
        values = (x.sin() * 3 / 3).view(torch.uint8).clone()
        dist.broadcast(values, 0)
        return values.view(x.dtype)

    return side


def lossy(model):
    def side(x):
        term = (x.sin() / dist.get_world_size()).half()
        dist.all_reduce(term)
        return term.float()

    return side
