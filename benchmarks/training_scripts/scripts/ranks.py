"""Trains a small residual network, alone or under torchrun. Options are name=value."""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

options = dict(argument.split("=") for argument in sys.argv[1:])
option = options.get
dtype, parts = getattr(torch, option("dtype", "float32")), int(option("accumulate", 1))
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
strategy = option("strategy", "ddp") if world > 1 else None
if world > 1:
    dist.init_process_group("gloo")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Linear(16, 32), nn.LayerNorm(32)
        self.mlp = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))
        self.head = nn.Linear(32, 6)

    def forward(self, x):
        x = self.embed(x)
        return self.head(x + self.mlp(self.norm(x)))


torch.manual_seed(0)
model = network = Network().to(dtype)
inputs, labels = torch.randn(20, 16, 16).to(dtype), torch.randint(6, (20, 16))
if rank == 1:
    network.norm.eps = float(option("eps_on_rank_1", 1e-5))
if strategy == "ddp":
    model = DistributedDataParallel(network, gradient_as_bucket_view="bucket_view" in options)
elif strategy == "fsdp":
    fully_shard(network.mlp)
    fully_shard(network)
if "compile" in options:
    model = torch.compile(model, backend=option("compile"))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach="foreach" in options)
first, scale = 0, float(option("loss_scale", 1))
if "resume" in options:
    saved, first = torch.load(f"{option('resume')}.pt"), 2
    network.load_state_dict(saved["model"])
    if "only_model" not in options:
        optimizer.load_state_dict(saved["optimizer"])

for step in range(first, 20):
    if step == 2 and "output" in options and rank == 0:
        saved = {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(saved, f"{option('output')}.pt")
    if step == int(option("tanh_from", -1)):
        network.mlp[1].approximate = "tanh"
    own = slice(0 if "same_data" in options else rank, None, world)
    batches = zip(inputs[step, own].chunk(parts), labels[step, own].chunk(parts), strict=True)
    for index, (x, y) in enumerate(batches):
        if "clear_each" in options or (index == 0 and "never_clear" not in options):
            optimizer.zero_grad()
        waits = strategy == "ddp" and index < parts - 1
        with model.no_sync() if waits else contextlib.nullcontext():
            loss = nn.functional.cross_entropy(model(x).float(), y)
            (loss * scale / (1 if "undivided" in options else parts)).backward()
    for weight in network.parameters():
        if strategy in ("mean", "sum"):
            dist.all_reduce(weight.grad)
        if strategy == "mean" or scale != 1:
            weight.grad /= scale * (world if strategy == "mean" else 1)
    optimizer.step()
