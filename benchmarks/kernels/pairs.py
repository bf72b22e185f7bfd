"""40 kernels with a fault that their example hides, four of each of ten kinds, and 40 without."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.kernels import templates

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


class Pair(NamedTuple):
    op: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    # The template's name for the fault, and the kind that it is counted under.
    fault: str = ""
    kind: str = "correct"

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.op} {dtype} {'x'.join(map(str, self.shape))} {self.fault}".strip()


class Norm(nn.Module):
    def __init__(self, width, function):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.function = function

    def forward(self, x):
        return self.function(x, self.weight, self.bias)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def masked_softmax(x, mask):
    return x.masked_fill(~mask, -torch.inf).softmax(-1).masked_fill(~mask, 0)


def build(pair: Pair, seed: int = 0) -> dict:
    """The arguments of `compare`."""
    generator, shape = torch.Generator().manual_seed(seed), pair.shape

    def randn(*sizes, grad=False):
        return torch.randn(sizes, generator=generator).to(pair.dtype).requires_grad_(grad)

    width, x = shape[-1], randn(*shape, grad=pair.op in ("layer_norm", "norm_module", "swiglu"))
    name, reference, args = {
        "softmax": lambda: ("softmax", partial(torch.softmax, dim=-1), (x,)),
        "masked_softmax": lambda: ("softmax", masked_softmax, (x, randn(*shape) > -1)),
        "layer_norm": lambda: (
            "layer_norm",
            layer_norm,
            (x, *(randn(width, grad=True) for _ in "wb")),
        ),
        "norm_module": lambda: ("layer_norm", Norm(width, layer_norm).to(pair.dtype), (x,)),
        "swiglu": lambda: ("swiglu", lambda a, b: F.silu(a) * b, (x, randn(*shape, grad=True))),
        "cross_entropy": lambda: (
            "cross_entropy",
            F.cross_entropy,
            (x, torch.randint(width, shape[:1], generator=generator)),
        ),
        "matmul": lambda: ("matmul", torch.mm, (x, randn(width, 64))),
        "row_max": lambda: ("row_max", lambda x: tuple(x.max(-1)), (x,)),
        "variance": lambda: ("variance", partial(torch.var, dim=-1), (x,)),
    }[pair.op]()
    candidate = partial(getattr(templates, name), fault=pair.fault)
    if pair.op == "norm_module":
        candidate = Norm(width, candidate).to(pair.dtype)
    return {"reference": reference, "candidate": candidate, "args": args}


# Kind -> op, dtype, and the template's name for the fault if it is not the kind's.
_FAULTS = {
    "tail": [("swiglu", F32), ("swiglu", BF16), ("matmul", F32), ("matmul", F16)],
    "padding": [("softmax", F32), ("softmax", BF16), ("layer_norm", F32), ("layer_norm", F16)],
    "long rows": [
        ("softmax", F32),
        ("softmax", F16),
        ("cross_entropy", F32),
        ("cross_entropy", BF16),
    ],
    "input strides": [("softmax", F16), ("layer_norm", F32), ("swiglu", BF16), ("matmul", F32)],
    "gradient strides": [
        ("layer_norm", F32),
        ("norm_module", BF16),
        ("swiglu", F32),
        ("swiglu", F16),
    ],
    "overflow": [("softmax", F32), ("softmax", BF16), ("swiglu", F32), ("swiglu", F16)],
    "cancellation": [
        ("layer_norm", F32),
        ("norm_module", F32),
        ("variance", F32),
        ("variance", F16),
    ],
    "signs and ties": [("row_max", d, fault) for d in (F32, F16) for fault in ("signs", "ties")],
    "masks": [(op, d) for op in ("masked_softmax", "cross_entropy") for d in (F32, BF16)],
    "weights": [
        ("norm_module", d, f) for d in (F32, BF16) for f in ("weights", "weights in backward")
    ],
}
FAULTY = [
    Pair(op, dtype, (8, 128), fault[0] if fault else kind, kind)
    for kind, planted in _FAULTS.items()
    for op, dtype, *fault in planted
]
_OPS = sorted({pair.op for pair in FAULTY})
CORRECT = [
    *(Pair(op, dtype, (8, 128)) for op in _OPS for dtype in (F32, F16, BF16)),
    *(Pair(op, F32, (5, 100)) for op in _OPS),
    *(Pair(op, F16, (2, 3, 64)) for op in ("softmax", "layer_norm", "swiglu", "variance")),
]
