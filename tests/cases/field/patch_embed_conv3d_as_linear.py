"""A bfloat16 vision tower whose patch embedding is a 3D convolution, against one with a linear
layer."""

import copy

import torch
from transformers.models.qwen2_vl.configuration_qwen2_vl import Qwen2VLVisionConfig
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

SOURCE = "https://github.com/huggingface/transformers/pull/45041"
VERDICT = "rounding"
WHERE = []
PHASE = None


class LinearPatches(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.proj = torch.nn.Linear(conv.weight[0].numel(), conv.out_channels, bias=False)
        self.proj.weight.data = conv.weight.data.flatten(1).clone()

    def forward(self, patches):
        return self.proj(patches.to(self.proj.weight.dtype))


def case(dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = Qwen2VLVisionConfig(depth=2, embed_dim=32, hidden_size=48, num_heads=2, mlp_ratio=2)
    ref = Qwen2VisionTransformerPretrainedModel(config).eval().bfloat16().to(dtype)
    cand = copy.deepcopy(ref)
    cand.patch_embed = LinearPatches(ref.patch_embed.proj)
    args = (torch.randn(40, 1176).bfloat16().to(dtype), torch.tensor([[1, 4, 4], [1, 4, 6]]))
    return {"reference": ref, "candidate": cand, "args": args}
