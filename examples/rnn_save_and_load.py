"""A CNN with a GRU is copied, moved, traced, saved and loaded, and comes out wrong. Where?

In the loader: the GRU's weights are views of one flat buffer, and it copied only the first view.

Two stand-ins make this run on a CPU. cuDNN flattens the weights on the move to a GPU; here the
move does it by hand. And torch's loader was mended long ago, so `faulty_load` has its old fault.
"""

import argparse
import copy
import io

import torch
from torch import nn

import closecall


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.cnn = nn.Sequential(nn.Conv1d(8, 256, 3, padding=1), nn.ReLU())
        self.gru = nn.GRU(256, 50, bidirectional=True, batch_first=True)

    def forward(self, x):
        return self.gru(self.cnn(x).transpose(1, 2))[0]


def move(model, device):
    model = model.to(device)
    if device == "cpu":
        weights = list(model.gru.parameters())
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights).detach(), weights)
    return model


def save(model):
    file = io.BytesIO()
    torch.jit.save(model, file)
    return file.getvalue()


def faulty_load(data, device):
    """Of each storage only the first view's bytes arrive. The rest is whatever memory held."""
    model = torch.jit.load(io.BytesIO(data), map_location=device)
    leftovers = model.cnn.state_dict()["0.weight"].flatten()
    for weight in model.parameters():
        if weight.storage_offset():
            memory = weight.detach().view(-1).zero_()
            if weight.storage_offset() == model.gru.weight_ih_l0.numel():
                memory[: len(leftovers)] = leftovers
    return model


def load_by_way_of_the_cpu(data, device):
    return torch.jit.load(io.BytesIO(data), map_location="cpu").to(device)


def case(faulty=True, device="cpu"):
    torch.manual_seed(0)
    # Recent GPUs run cuDNN in TF32, whose own error would make the move `imprecise`.
    torch.backends.cudnn.allow_tf32 = False
    x = torch.randn(2, 8, 6)
    load = faulty_load if faulty else load_by_way_of_the_cpu
    return {
        "study": "stages",
        "model": Reader().eval(),
        "stages": {
            "deepcopy": copy.deepcopy,
            "move": lambda model: move(model, device),
            "trace": lambda model: torch.jit.trace(model, x.to(device)),
            "save": save,
            "load": lambda data: load(data, device),
        },
        "args": (x,),
        # cuDNN has no backward for an RNN in evaluation mode.
        "backward": False,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    for title, faulty in (("With the faulty loader", True), ("By way of the CPU", False)):
        arguments = case(faulty, device)
        del arguments["study"]
        print(f"{title}:\n{closecall.compare_stages(**arguments)}\n")
