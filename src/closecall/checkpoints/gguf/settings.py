"""A GGUF file's settings, against config.json."""

import math
from collections.abc import Mapping
from typing import Any

from closecall.checkpoints.findings import of_coverage
from closecall.checkpoints.readers.contents import Contents, Unreadable, reading
from closecall.checkpoints.readers.raw import map_file, parse_json
from closecall.checkpoints.settings import ABSENT, Change, judge_settings
from closecall.types.coverage import Coverage
from closecall.types.finding import Finding
from closecall.types.precision import FLOAT32
from closecall.types.wording import count

CONFIG = "config.json"
_EPSILONS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps")
# The file's key, after its architecture -> the names that configs have for it.
_KEYS = {
    "block_count": ("num_hidden_layers", "n_layer"),
    "context_length": ("max_position_embeddings", "n_ctx", "n_positions"),
    "embedding_length": ("hidden_size", "n_embd"),
    "feed_forward_length": ("intermediate_size",),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.layer_norm_rms_epsilon": _EPSILONS,
    "attention.layer_norm_epsilon": _EPSILONS,
    "attention.sliding_window": ("sliding_window",),
    "rope.freq_base": ("rope_theta",),
    "rope.freq_base_swa": ("rope_local_base_freq",),
    "rope.dimension_count": ("rotary_dim",),
    "rope.scaling.type": ("rope_type",),
    "rope.scaling.factor": ("factor",),
    "rope.scaling.original_context_length": ("original_max_position_embeddings",),
    "expert_count": ("num_local_experts", "num_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "vocab_size": ("vocab_size",),
}
# What llama.cpp takes where a file says nothing. Other keys that it needs, it insists on.
_DEFAULTS = {"rope.freq_base": 10_000.0, "rope.scaling.type": "none"}
# No key names the activation function. llama.cpp knows it from the architecture.
_WITH_SILU = ("llama", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "phi3", "granite", "olmo2")
_SILU = ("silu", "swish")
# Kinds of rotary scaling that a file holds as tensors, or not at all.
_NO_SCALING = ("default", "llama3", "longrope", "su")


def read_config(original: Contents) -> dict[str, Any]:
    if CONFIG not in original.other_files:
        return {}
    path = original.other_files[CONFIG].path
    with reading(path):
        if not isinstance(config := parse_json(map_file(path), "it"), dict):
            raise Unreadable("it holds no settings by name")
        return {**config, **(config.get("text_config") or {})}


def rotary_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers has kept them at the top, under `rope_scaling`, and under `rope_parameters`."""
    nested = {**(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    local = nested.get("sliding_attention", {}).get("rope_theta")
    found = {**config, **nested, **nested.get("full_attention", {})}
    found |= {"rope_local_base_freq": local} if local else {}
    return {**found, "rope_type": found.get("rope_type") or nested.get("type") or "default"}


def compare_config(
    config: Mapping[str, Any], settings: Mapping[str, Any], *, file_first: bool
) -> Finding:
    if not config:
        scope = f"Weights only: there is no {CONFIG} to hold the GGUF file's settings against."
        return of_coverage(Coverage(scope=(scope,)))
    wanted, architecture = _spelt_out(config), settings.get("general.architecture")
    changes, compared = [], set()
    for key, names in _KEYS.items():
        given = next((wanted[name] for name in names if wanted.get(name) is not None), ABSENT)
        stored = settings.get(f"{architecture}.{key}", _DEFAULTS.get(key, ABSENT))
        # A window of 0 is none.
        if ABSENT not in (given, stored) and stored != 0:
            compared.add(f"{architecture}.{key}")
            if not _equal(given, stored):
                stored = float(f"{stored:.7g}") if isinstance(stored, float) else stored
                pair = (stored, given) if file_first else (given, stored)
                changes.append(Change((f"{architecture}.{key}",), *pair))
    if architecture in _WITH_SILU and (own := config.get("hidden_act", "silu")) not in _SILU:
        changes.append(Change(("hidden_act",), *(("silu", own) if file_first else (own, "silu"))))
    left = [key for key in settings if key.startswith(f"{architecture}.") and key not in compared]
    left = [key for key in left if not key.endswith("_length")]
    skipped = (f"{', '.join(left)}: nothing in {CONFIG} stands for that",) if left else ()
    checked = (f"{count(len(compared), 'setting')} against {CONFIG}",)
    return judge_settings(changes).covering(Coverage(checked=checked, skipped=skipped))


def _spelt_out(config: Mapping[str, Any]) -> dict[str, Any]:
    found = rotary_settings(config)
    if found["rope_type"] in _NO_SCALING:
        found |= {"rope_type": "none", "factor": None}
    if (heads := found.get("num_attention_heads")) and "hidden_size" in found:
        width = found.get("head_dim") or found["hidden_size"] // heads
        found.setdefault("rotary_dim", int(width * (found.get("partial_rotary_factor") or 1)))
    return found


def _equal(given: Any, stored: Any) -> bool:
    """The file holds float32, and may hold a value for each layer."""
    if isinstance(stored, list) and not isinstance(given, list):
        return all(_equal(given, own) for own in stored)
    if isinstance(stored, float) and isinstance(given, int | float):
        return math.isclose(given, stored, rel_tol=2 * FLOAT32.roundoff)
    return bool(given == stored)
