"""Gemma 2 in bfloat16 with eager attention, against a fused attention path that has no soft cap on
its scores."""

import copy

import torch
from transformers import AttentionInterface, Gemma2Config, Gemma2ForCausalLM

SOURCE = "https://github.com/vllm-project/vllm-metal/issues/665"
VERDICT = "different"
WHERE = ["layers.0.self_attn", "serving_attention"]
PHASE = "forward"


def serving_attention(module, query, key, value, attention_mask, scaling=None, **unused):
    out = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=scaling, enable_gqa=True
    )
    return out.transpose(1, 2).contiguous(), None


def case(dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = Gemma2Config(
        vocab_size=120,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        head_dim=16,
        num_attention_heads=4,
        num_key_value_heads=2,
        query_pre_attn_scalar=16,
        initializer_range=0.15,
        attn_implementation="eager",
    )
    ref = Gemma2ForCausalLM(config).eval().bfloat16().to(dtype)
    cand = copy.deepcopy(ref)
    AttentionInterface.register("serving", serving_attention)
    cand.set_attn_implementation("serving")
    return {"reference": ref, "candidate": cand, "args": (torch.randint(1, 120, (2, 24)),)}
