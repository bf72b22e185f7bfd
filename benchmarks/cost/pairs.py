"""The pairs that are timed. Each builder returns the arguments of `compare` for a verdict."""

import copy
import json
import os
from pathlib import Path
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
    # Cast as they are copied: a whole float32 copy would set the peak.
    cast = {
        id(weight): nn.Parameter(weight.detach().to(torch.bfloat16, copy=True))
        for weight in reference.parameters()
    }
    candidate = copy.deepcopy(reference, cast)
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


def save_seven_billion(folder: Path, layers: int = 32) -> None:
    """A Llama 2 7B with random weights, written block by block. It has no room to be built."""
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=layers, dtype="bfloat16")
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    # Drawing seven billion numbers takes minutes, so each matrix is a window on fewer.
    pool = torch.randn(2 * max(map(torch.numel, shapes.values()))).mul_(0.02).bfloat16()
    files: dict[str, dict[str, torch.Tensor]] = {}
    for index, (name, like) in enumerate(shapes.items()):
        values = pool[index * 100_003 :][: like.numel()].view(like.shape)
        file = f"model-{index // 30}.safetensors"
        files.setdefault(file, {})[name] = values if like.ndim > 1 else values + 1
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for file, tensors in files.items():
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / file)
        _flush_from_cache(folder / file)
    where = {name: file for file, tensors in files.items() for name in tensors}
    index_file = folder / "model.safetensors.index.json"
    index_file.write_text(json.dumps({"metadata": {}, "weight_map": where}))


def _flush_from_cache(path: Path) -> None:
    """So that the check reads it from the disk, and two folders do not fill the memory."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
