"""A Hugging Face model's tensors, under the names and in the layouts of a GGUF file."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import gguf
import torch
from torch import Tensor

from closecall.checkpoints.gguf.settings import CONFIG, rotary_settings
from closecall.checkpoints.readers.contents import Contents
from closecall.types.bits import same_bits

_ROTARY_PAIRS = frozenset({"llama"})
_NORMS_FROM_ONE = frozenset({"gemma"})
_TRANSPOSED = frozenset({"gpt2"})
# Those whose conversion is known: the above, and those that only rename and stack.
ARCHITECTURES = (
    _ROTARY_PAIRS | _NORMS_FROM_ONE | _TRANSPOSED | {"phi3", "qwen2", "qwen3", "qwen3moe"}
)

_EXPERT = re.compile(r"(.*\.experts)\.([0-9]+)\.(.*)")
# Tables that older checkpoints hold, and that llama.cpp computes.
_DERIVED = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
_EMBEDDINGS, _HEAD, _FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"


def as_gguf(
    original: Contents, file: Contents, settings: Mapping[str, Any], config: Mapping[str, Any]
) -> Contents:
    """A tensor whose name the gguf library does not know keeps it."""
    name = settings.get("general.architecture", "")
    kinds = {own: kind for kind, own in gguf.MODEL_ARCH_NAMES.items()}
    if name not in kinds:
        return original
    blocks = max(settings.get(f"{name}.block_count", 0), config.get("num_hidden_layers", 0))
    table = gguf.get_tensor_name_map(kinds[name], min(blocks, len(original.tensors)))
    held = {".".join(k): t for k, t in original.tensors.items() if k not in original.unlisted}
    tensors: dict[str, Tensor] = {}
    for own, tensor in _with_stacked_experts(held, {keys[0] for keys in file.tensors}):
        if not _DERIVED.fullmatch(own):
            renamed = table.get_name(own, (".weight", ".bias")) or own
            renamed = own if renamed in tensors else renamed
            tensors[renamed] = _laid_out(name, renamed, tensor, settings, config)
    tied = _EMBEDDINGS in tensors and same_bits(
        tensors[_EMBEDDINGS], tensors.get(_HEAD, tensors[_EMBEDDINGS])
    )
    if tied:
        tensors.pop(_HEAD, None)
        tensors |= {_HEAD: tensors[_EMBEDDINGS]} if (_HEAD,) in file.tensors else {}
    if (factors := _llama3_factors(config)) is not None:
        stored = file.tensors.get((_FACTORS,), factors)
        # It is computed, and two spellings of the formula differ in the last places.
        close = stored.shape == factors.shape and torch.allclose(stored, factors, 1e-5, 0)
        tensors[_FACTORS] = stored if close else factors
    return dataclasses.replace(
        original,
        tensors={(own,): tensor for own, tensor in tensors.items()},
        other_files={own: f for own, f in original.other_files.items() if own != CONFIG},
        unlisted=set(),
        shards={},
        keeps_ties=False,
        is_module=False,
    )


def _with_stacked_experts(
    tensors: Mapping[str, Tensor], in_file: set[str]
) -> Iterator[tuple[str, Tensor]]:
    experts: dict[str, dict[int, Tensor]] = defaultdict(dict)
    splits = any("ffn_gate_exps" in name for name in in_file)
    for name, tensor in tensors.items():
        if expert := _EXPERT.fullmatch(name):
            experts[f"{expert[1]}.{expert[3]}"][int(expert[2])] = tensor
        elif name.endswith(".experts.gate_up_proj") and splits:
            for part, half in zip(("gate", "up"), tensor.chunk(2, -2), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        else:
            yield name + ".weight" * name.endswith("_proj"), tensor
    for name, parts in experts.items():
        yield name, torch.stack([parts[index] for index in sorted(parts)])


def _laid_out(
    architecture: str,
    name: str,
    tensor: Tensor,
    settings: Mapping[str, Any],
    config: Mapping[str, Any],
) -> Tensor:
    if architecture in _ROTARY_PAIRS and (part := re.search(r"\.attn_([qk])\.", name)):
        prefix = f"{architecture}.attention.head_count"
        heads = config.get("num_attention_heads") or settings.get(prefix, 1)
        if part[1] == "k":
            heads = config.get("num_key_value_heads") or settings.get(f"{prefix}_kv", heads)
        if len(tensor) % (2 * heads) == 0:
            # From the two halves of each head to pairs that lie side by side.
            return torch.unflatten(tensor, 0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if architecture in _NORMS_FROM_ONE and name.endswith("norm.weight"):
        return tensor.float() + 1
    if architecture in _TRANSPOSED and name.startswith("blk.") and tensor.ndim == 2:
        return tensor.T
    return tensor


def _llama3_factors(config: Mapping[str, Any]) -> Tensor | None:
    """Llama 3 slows its long rotary waves, and a GGUF file holds the factor of each."""
    rotary = rotary_settings(config)
    if rotary.get("rope_type") != "llama3":
        return None
    width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    waves = 2 * math.pi * rotary["rope_theta"] ** (torch.arange(0, width, 2, device="cpu") / width)
    low, high = rotary["low_freq_factor"], rotary["high_freq_factor"]
    turns = rotary["original_max_position_embeddings"] / waves
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    factors: Tensor = 1 / ((1 - kept) / rotary["factor"] + kept)
    return factors
