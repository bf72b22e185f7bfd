"""Muon's bfloat16 orthogonalisation of float32 gradients, one matrix at a time, against one
batch of zero-padded matrices with fused multiply-adds."""

import torch
import torch.nn.functional as F

SOURCE = "https://github.com/ultralytics/ultralytics/pull/25288"
VERDICT = "rounding"
WHERE = []
PHASE = None
A, B, C = 3.4445, -4.7750, 2.0315


def one_by_one(grads):
    updates = []
    for grad in grads:
        x = grad.bfloat16()
        x = x / (x.norm() + 1e-7)
        for _ in range(5):
            gram = x @ x.T
            x = A * x + (B * gram + C * gram @ gram) @ x
        updates.append(x.to(grad.dtype))
    return updates


def batched(grads):
    widest = max(g.shape[1] for g in grads)
    x = torch.stack([F.pad(g, (0, widest - g.shape[1])) for g in grads]).bfloat16()
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=B, alpha=C), x, beta=A)
    return [u[:, : g.shape[1]].to(g.dtype) for u, g in zip(x, grads, strict=False)]


def case(dtype=torch.float32):
    torch.manual_seed(0)
    grads = [
        (0.01 * torch.randn(16, n) * torch.logspace(0, -1.5, 16)[:, None]).to(dtype)
        for n in (27, 72, 144)
    ]
    return {"reference": one_by_one, "candidate": batched, "args": (grads,)}
