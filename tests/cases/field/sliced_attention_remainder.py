"""A small UNet with full attention against sliced attention whose loop count is floored, so the
heads after the last whole slice stay zero."""

import copy

import torch
from diffusers import UNet2DConditionModel

SOURCE = "https://github.com/huggingface/diffusers/issues/8837"
VERDICT = "different"
WHERE = ["attn1", "SlicedProcessor"]
PHASE = "forward"


class SlicedProcessor:
    def __init__(self, size):
        self.size = size

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        q, k, v = (
            attn.head_to_batch_dim(t)
            for t in (attn.to_q(hidden_states), attn.to_k(context), attn.to_v(context))
        )
        out = torch.zeros_like(q)
        for i in range(q.shape[0] // self.size):
            rows = slice(i * self.size, (i + 1) * self.size)
            out[rows] = torch.bmm(attn.get_attention_scores(q[rows], k[rows]), v[rows])
        return attn.to_out[1](attn.to_out[0](attn.batch_to_head_dim(out)))


def case(dtype=torch.float32):
    torch.manual_seed(0)
    unet = (
        UNet2DConditionModel(
            sample_size=8,
            block_out_channels=(20, 40),
            layers_per_block=1,
            norm_num_groups=4,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=16,
            attention_head_dim=5,
        )
        .eval()
        .to(dtype)
    )
    sliced = copy.deepcopy(unet)
    sliced.set_attn_processor(SlicedProcessor(2))
    args = (torch.randn(1, 4, 8, 8).to(dtype), torch.tensor([500]), torch.randn(1, 7, 16).to(dtype))
    return {"reference": unet, "candidate": sliced, "args": args}
