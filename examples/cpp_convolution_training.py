"""A convolution from a C++ extension drifts away from `nn.Conv2d` in training. Is it wrong?

python examples/cpp_convolution_training.py                 # rounding, however far the runs part
python examples/cpp_convolution_training.py --stale         # different, at the second call
python examples/cpp_convolution_training.py --stale --bias  # rounding: a bias hides the fault
python examples/cpp_convolution_training.py --seeds 20      # one line for each seed
"""

import argparse
from collections import OrderedDict

import torch
from cpp_convolution_kernel import CppConv2d
from torch import nn

import closecall


class LastImageFirst(CppConv2d):
    """On a CPU the kernel may add up the weight gradient in the very order that PyTorch does.
    Two GPU kernels would not, and reversing the batch stands in for that."""

    def forward(self, x):
        return super().forward(x.flip(0)).flip(0)


def case(stale=False, bias=False, seed=0, steps=300, device="cpu"):
    torch.manual_seed(seed)
    builtin = nn.Conv2d(3, 3, 3, stride=2, padding=1, bias=bias)
    reference, candidate = (
        nn.Sequential(OrderedDict(conv=conv, act=nn.ReLU())).to(device)
        for conv in (builtin, LastImageFirst(builtin, stale))
    )
    sizes = range(11, 1, -1)
    return {
        "study": "training",
        "reference": reference,
        "candidate": candidate,
        "batches": [torch.randn(n, 3, 32, 32).to(device).requires_grad_() for n in sizes],
        "loss": lambda model, images: model(images).sum(),
        "optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9),
        "steps": steps,
    }


def answer(**options):
    arguments = case(**options)
    del arguments["study"]
    return closecall.compare_training(**arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stale", action="store_true")
    parser.add_argument("--bias", action="store_true")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--device", default="cpu")
    options = vars(parser.parse_args())
    if seeds := options.pop("seeds"):
        for seed in range(seeds):
            report = answer(seed=seed, **options)
            line = f"seed {seed}: {report.verdict}"
            for table in report.to_dict()["tables"]:
                steps, weights, control, losses, _ = table["rows"][-1]
                line += f"; after {steps} steps the weights are {weights:.1e} apart"
                line += f" (control {control:.1e}) and the loss gaps sum to {losses:,.0f}"
            print(line if report.passed else f"{line}; step {report.culprit.step}", flush=True)
    else:
        print(answer(**options))
