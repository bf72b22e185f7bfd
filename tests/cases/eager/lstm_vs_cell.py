"""A two-layer float32 LSTM run by the fused sequence module, and step by step through the cell
operator on the same parameters. Gates are summed in another order at each of 40 steps."""

import torch
from torch import nn

SOURCE = "https://github.com/microsoft/onnxruntime/issues/4628"
VERDICT = "rounding"
WHERE = []
PHASE = None


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(24, 48, num_layers=2)
        self.head = nn.Linear(48, 16)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


class SteppedTagger(Tagger):
    def forward(self, x):
        for weights in self.rnn.all_weights:
            h = c = x.new_zeros(x.shape[1], 48)
            outputs = []
            for frame in x:
                h, c = torch.lstm_cell(frame, (h, c), *weights)
                outputs.append(h)
            x = torch.stack(outputs)
        return self.head(x)


def case():
    torch.manual_seed(0)
    ref, cand = Tagger(), SteppedTagger()
    cand.load_state_dict(ref.state_dict())
    x = torch.randn(40, 4, 24, requires_grad=True)
    return {"reference": ref, "candidate": cand, "args": (x,)}
