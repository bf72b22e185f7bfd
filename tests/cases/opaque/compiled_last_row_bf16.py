"""A bfloat16 activation against a compiled, tiled version whose loop stops one row early. That row
stays zero, but it is one of 4097, so the error of the whole tensor remains near rounding level."""

import torch
import torch.nn.functional as F

SOURCE = None
VERDICT = "different"
WHERE = ["tiled"]
PHASE = "forward"


def whole(x):
    return F.silu(x)


def tiled(x):
    out = torch.zeros_like(x)
    for tile in range(len(x) // 1024):
        rows = slice(tile * 1024, (tile + 1) * 1024)
        out[rows] = F.silu(x[rows])
    return out


def case():
    torch.manual_seed(0)
    torch.compiler.reset()
    cand = torch.compile(tiled, backend="eager")
    return {"reference": whole, "candidate": cand, "args": (torch.randn(4097, 64).bfloat16(),)}
