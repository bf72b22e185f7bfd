"""A prompt alone, against the same prompt left-padded in a batch with a mask and no position ids.
Rotary attention depends on distances only, so the shift changes nothing but rounding."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

SOURCE = "https://github.com/huggingface/transformers/issues/29029"
VERDICT = "rounding"
WHERE = []
PHASE = None


def case(dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=120,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.08,
    )
    model = LlamaForCausalLM(config).eval()
    for p in model.parameters():
        p.data = p.data.bfloat16().to(dtype)

    def alone(short, long):
        return model(short).logits[0]

    def in_batch(short, long):
        gap = long.shape[1] - short.shape[1]
        ids = torch.cat([torch.nn.functional.pad(short, (gap, 0)), long])
        return model(ids, attention_mask=(ids != 0).long()).logits[0, gap:]

    args = (torch.randint(1, 120, (1, 13)), torch.randint(1, 120, (1, 30)))
    return {"reference": alone, "candidate": in_batch, "args": args, "backward": False}
