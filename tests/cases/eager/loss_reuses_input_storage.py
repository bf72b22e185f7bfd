"""Plain cross entropy against one that saves memory by writing its gradient over its input, unseen
by the version counter. The tanh before it had saved that very tensor for its own backward."""

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/linkedin/Liger-Kernel/pull/1251"
VERDICT = "different"
WHERE = ["CompactEntropy", "criterion"]
PHASE = "backward"


class CompactEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores, labels):
        logp = scores.log_softmax(-1)
        scratch = scores.data
        scratch.copy_((logp.exp() - F.one_hot(labels, scores.shape[1])) / len(labels))
        ctx.save_for_backward(scratch)
        return F.nll_loss(logp, labels)

    @staticmethod
    def backward(ctx, upstream):
        return ctx.saved_tensors[0] * upstream, None


class CompactLoss(nn.Module):
    def forward(self, scores, labels):
        return CompactEntropy.apply(scores, labels)


class Classifier(nn.Module):
    def __init__(self, criterion):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU())
        self.head = nn.Linear(64, 12)
        self.bound = nn.Tanh()
        self.criterion = criterion

    def forward(self, x, labels):
        return self.criterion(self.bound(self.head(self.body(x))), labels)


def case():
    torch.manual_seed(0)
    ref, cand = Classifier(nn.CrossEntropyLoss()), Classifier(CompactLoss())
    cand.load_state_dict(ref.state_dict())
    x = (3 * torch.randn(40, 32)).requires_grad_()
    return {"reference": ref, "candidate": cand, "args": (x, torch.randint(12, (40,)))}
