"""A float32 sentence encoder whose checkpoint expects a layer-norm epsilon of 1e-12. The port
leaves 1e-5 in the feed-forward norms, a change of a few parts per million."""

import torch
from torch import nn

SOURCE = "https://github.com/nomic-ai/gpt4all/pull/1946"
VERDICT = "different"
WHERE = ["layers.0.ffn_norm"]
PHASE = "forward"


class Layer(nn.Module):
    def __init__(self, ffn_eps):
        super().__init__()
        self.attn = nn.MultiheadAttention(64, 4, batch_first=True)
        self.attn_norm = nn.LayerNorm(64, eps=1e-12)
        self.ffn = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
        self.ffn_norm = nn.LayerNorm(64, eps=ffn_eps)

    def forward(self, x):
        x = self.attn_norm(x + self.attn(x, x, x, need_weights=False)[0])
        return self.ffn_norm(x + self.ffn(x))


class Encoder(nn.Module):
    def __init__(self, ffn_eps):
        super().__init__()
        self.embed = nn.Embedding(200, 64)
        self.layers = nn.Sequential(*(Layer(ffn_eps) for _ in range(3)))

    def forward(self, ids):
        return self.layers(self.embed(ids)).mean(1)


def case():
    torch.manual_seed(0)
    ref, cand = Encoder(1e-12), Encoder(1e-5)
    cand.load_state_dict(ref.state_dict())
    return {"reference": ref, "candidate": cand, "args": (torch.randint(200, (2, 20)),)}
