"""A causal bfloat16 audio tokenizer run on a whole clip and in chunks that carry their history
and use another attention kernel. The latents differ in their last bits, so a frame near a
codebook boundary may get another code."""

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/OpenMOSS/MOSS-Audio-Tokenizer/issues/11"
VERDICT = "rounding"
WHERE = []
PHASE = None


class Tokenizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv1d(1, 32, 8, 4), nn.Conv1d(32, 64, 4, 2)])
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 8)
        self.books = nn.Parameter(
            torch.randn(4, 256, 8) * torch.tensor([1, 0.5, 0.25, 0.12])[:, None, None]
        )

    def forward(self, x, state):
        for i, conv in enumerate(self.convs):
            keep = conv.kernel_size[0] - conv.stride[0]
            x = torch.cat([state.get(i, x.new_zeros(*x.shape[:2], keep)), x], -1)
            state[i] = x[..., -keep:]
            x = F.elu(conv(x))
        x = F.layer_norm(x.transpose(1, 2), (64,))
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        k, v = (torch.cat([state[n], t], 2) if n in state else t for n, t in (("k", k), ("v", v)))
        state.update(k=k, v=v)
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
        if q.shape[2] == k.shape[2]:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            mixed = (q @ k.mT / 8).masked_fill(~seen, -torch.inf).softmax(-1) @ v
        rest = 2 * self.out(x + mixed[:, 0])
        codes = []
        for book in self.books:
            codes.append((rest[..., None, :] - book).float().pow(2).sum(-1).argmin(-1))
            rest = rest - book[codes[-1]]
        return torch.stack(codes, -1)


def case(dtype=torch.bfloat16):
    torch.manual_seed(0)
    model = Tokenizer().eval().bfloat16().to(dtype)

    def offline(wave):
        return model(wave, {})

    def streaming(wave):
        state = {}
        return torch.cat([model(chunk, state) for chunk in wave.split(400, -1)], 1)

    return {
        "reference": offline,
        "candidate": streaming,
        "args": (torch.randn(1, 1, 4800).bfloat16().to(dtype),),
        "backward": False,
    }
