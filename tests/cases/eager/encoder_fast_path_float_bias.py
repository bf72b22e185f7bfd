"""A transformer encoder layer with a distance bias, on its ordinary path against its fused
inference path. The fused kernel reads the float bias as a boolean mask, so each token attends to
itself alone."""

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/118628"
VERDICT = "different"
WHERE = ["encoder", "self_attn", "_transformer_encoder_layer_fwd"]
PHASE = "forward"
LIVE = True


class Net(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused = fused
        self.embed = nn.Linear(6, 16)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.head = nn.Linear(16, 4)
        steps = torch.arange(9.0)
        self.register_buffer("distance", -0.5 * (steps[:, None] - steps).abs())

    def forward(self, x):
        before = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(self.fused)
        try:
            return self.head(self.encoder(self.embed(x), src_mask=self.distance))
        finally:
            torch.backends.mha.set_fastpath_enabled(before)


def case():
    torch.manual_seed(0)
    ref, cand = (Net(fused).eval().requires_grad_(False) for fused in (False, True))
    cand.load_state_dict(ref.state_dict())
    return {"reference": ref, "candidate": cand, "args": (torch.randn(3, 9, 6),)}
