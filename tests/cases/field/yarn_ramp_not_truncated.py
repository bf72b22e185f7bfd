"""A YaRN model against a port whose own rotary module leaves the ends of the blending ramp
fractional, where the original rounds them outwards."""

import copy
import math

import torch
from torch import nn
from transformers import Qwen2Config, Qwen2ForCausalLM

SOURCE = "https://github.com/keras-team/keras-hub/pull/2981"
VERDICT = "different"
WHERE = ["rotary_emb", "PortedRotary"]
PHASE = "forward"


class PortedRotary(nn.Module):
    def __init__(self, dim, base, factor, trained):
        super().__init__()
        self.dim, self.base, self.factor, self.trained = dim, base, factor, trained

    def forward(self, x, position_ids):
        low, high = (
            self.dim * math.log(self.trained / (turns * 2 * math.pi)) / (2 * math.log(self.base))
            for turns in (32, 1)
        )
        plain = self.base ** -(torch.arange(0, self.dim, 2, dtype=torch.float32) / self.dim)
        ramp = ((torch.arange(self.dim // 2, dtype=torch.float32) - low) / (high - low)).clamp(0, 1)
        angles = position_ids[..., None].float() * (plain * (1 - ramp) + plain / self.factor * ramp)
        angles, gain = torch.cat([angles, angles], -1), 0.1 * math.log(self.factor) + 1
        return (angles.cos() * gain).to(x.dtype), (angles.sin() * gain).to(x.dtype)


def case(dtype=torch.float32):
    torch.manual_seed(0)
    rope = {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 4096,
    }
    config = Qwen2Config(
        vocab_size=120,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=16384,
        rope_parameters=rope,
    )
    ref = Qwen2ForCausalLM(config).eval().to(dtype)
    cand = copy.deepcopy(ref)
    cand.model.rotary_emb = PortedRotary(32, 10000.0, 4.0, 4096)
    return {"reference": ref, "candidate": cand, "args": (torch.randint(120, (1, 48)),)}
