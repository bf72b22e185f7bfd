"""Mamba 2 over a whole sequence by its chunked scan, against token-by-token decoding with a
cache."""

import torch
from transformers import Mamba2Config, Mamba2ForCausalLM

SOURCE = "https://github.com/state-spaces/mamba/issues/187"
VERDICT = "rounding"
WHERE = []
PHASE = None


def case(dtype=torch.float32):
    torch.manual_seed(0)
    config = Mamba2Config(
        vocab_size=80,
        hidden_size=32,
        num_heads=4,
        head_dim=16,
        state_size=8,
        n_groups=2,
        num_hidden_layers=2,
        chunk_size=8,
    )
    model = Mamba2ForCausalLM(config).eval().to(dtype)

    def whole(ids):
        return model(ids, use_cache=False).logits

    def stepped(ids):
        cache, logits = None, []
        for token in ids.split(1, 1):
            step = model(token, cache_params=cache, use_cache=True)
            cache = step.cache_params
            logits.append(step.logits)
        return torch.cat(logits, 1)

    return {
        "reference": whole,
        "candidate": stepped,
        "args": (torch.randint(80, (2, 20)),),
        "backward": False,
    }
