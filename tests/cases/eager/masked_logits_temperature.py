"""Log-probabilities with banned tokens filled with -1e12. The candidate applies the temperature
twice, which changes every allowed entry, but the banned entries dominate any norm of the output."""

import torch

SOURCE = None
VERDICT = "different"
WHERE = ["scaled_twice"]
PHASE = "forward"


def log_probs(logits, banned):
    return logits.masked_fill(banned, -1e12).log_softmax(-1)


def scaled_once(logits, banned):
    return log_probs(logits / 0.7, banned)


def scaled_twice(logits, banned):
    return log_probs(logits / 0.7 / 0.7, banned)


def case():
    torch.manual_seed(0)
    args = torch.randn(16, 32), torch.arange(32) > 28
    return {"reference": scaled_once, "candidate": scaled_twice, "args": args}
