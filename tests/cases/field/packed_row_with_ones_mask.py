"""Three documents one at a time, against one packed row with restarting positions. An all-ones
attention mask turns off the detection of packing, so later documents see earlier ones."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

SOURCE = "https://github.com/huggingface/transformers/pull/46634"
VERDICT = "different"
WHERE = ["self_attn", "mask"]
PHASE = "forward"
LIVE = True
LENGTHS = [9, 14, 7]


def case(dtype=torch.float32):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=120,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(dtype)

    def one_by_one(ids):
        return torch.cat([model(part).logits for part in ids.split(LENGTHS, 1)], 1)

    def packed(ids):
        positions = torch.cat([torch.arange(n) for n in LENGTHS])[None]
        return model(ids, attention_mask=torch.ones_like(ids), position_ids=positions).logits

    return {
        "reference": one_by_one,
        "candidate": packed,
        "args": (torch.randint(120, (1, sum(LENGTHS))),),
    }
