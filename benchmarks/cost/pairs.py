"""The pairs that are timed. Each builder returns the arguments of `compare` for a verdict."""

import copy
from typing import Any

import torch
from torch import nn

Case = dict[str, Any]


def _loss(output: Any) -> torch.Tensor:
    return output.loss


def distilgpt2(verdict: str) -> Case:
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    reference = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    candidate = copy.deepcopy(reference)
    if verdict != "identical":
        candidate.set_attn_implementation("sdpa")
    if verdict == "different":
        candidate.transformer.h[2].ln_1.eps = 1e-6
    ids = torch.randint(50_000, (2, 128))
    kwargs = {"input_ids": ids, "labels": ids}
    return {"reference": reference, "candidate": candidate, "kwargs": kwargs, "select": _loss}


def resnet18(verdict: str) -> Case:
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = [64, 128, 256, 512]
    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=sizes, num_labels=1000)
    reference = ResNetForImageClassification(config).eval()
    candidate = copy.deepcopy(reference)
    if verdict != "identical":
        candidate.to(memory_format=torch.channels_last)
    if verdict == "different":
        [m for m in candidate.modules() if isinstance(m, nn.BatchNorm2d)][9].eps = 1e-6
    kwargs = {"pixel_values": torch.randn(8, 3, 224, 224), "labels": torch.arange(8)}
    return {"reference": reference, "candidate": candidate, "kwargs": kwargs, "select": _loss}


def billion(reference_dtype: torch.dtype) -> Case:
    """A Llama of 1.24 billion random parameters, with eager attention against fused attention."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    reference = AutoModelForCausalLM.from_config(
        config, dtype=reference_dtype, attn_implementation="eager"
    ).eval()
    candidate = copy.deepcopy(reference)
    for weight in candidate.parameters():
        weight.data = weight.data.bfloat16()
    candidate.set_attn_implementation("sdpa")
    return {
        "reference": reference,
        "candidate": candidate,
        "args": torch.randint(config.vocab_size, (1, 32)),
        "select": lambda output: output.logits,
        "backward": False,
    }


def encoder(depth: int, batch: int) -> Case:
    """Transformer layers, with another eps in the middle one."""
    reference = nn.Sequential(
        *(
            nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )
    )
    candidate = copy.deepcopy(reference)
    candidate[depth // 2].norm2.eps = 1e-6
    return {"reference": reference, "candidate": candidate, "args": torch.randn(batch, 64, 128)}
