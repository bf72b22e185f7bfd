"""A bfloat16 expert layer whose selection bias lies in a narrow band near 7. The reference keeps
it in float32; the serving copy loads it as bfloat16, which merges the values and changes the
routing."""

import copy

import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

SOURCE = "https://github.com/sgl-project/sglang/pull/37133"
VERDICT = "imprecise"
WHERE = ["gate", "e_score_correction_bias"]
PHASE = "forward"


def case(dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = DeepseekV3Config(
        hidden_size=48,
        moe_intermediate_size=16,
        n_routed_experts=32,
        num_experts_per_tok=4,
        n_group=1,
        topk_group=1,
        experts_implementation="eager",
    )
    ref = DeepseekV3MoE(config).eval()
    for p in ref.parameters():
        p.data = (0.1 * torch.randn_like(p)).bfloat16().to(dtype)
    ref.gate.e_score_correction_bias = 6.82 + 0.24 * torch.rand(32)
    cand = copy.deepcopy(ref)
    cand.gate.e_score_correction_bias = cand.gate.e_score_correction_bias.to(dtype)
    return {
        "reference": ref,
        "candidate": cand,
        "args": (torch.randn(1, 64, 48).bfloat16().to(dtype),),
        "backward": False,
    }
