"""Tiny models with random weights, and inputs for them."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
import transformers
from torch import Tensor, nn

VOCABULARY = 64
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# The default of 0.02 leaves attention uniform and activations linear at this width.
WEIGHT_SCALE = 0.12


@dataclass(frozen=True)
class Architecture:
    build: Callable[[int, int], nn.Module]  # from width and depth
    inputs: tuple[str, ...]
    # The rewrites that apply, beyond those that suit every model.
    rewrites: frozenset[str]
    training: bool = False
    autocasts: bool = True


class Recurrent(nn.Module):
    def __init__(self, cell: type[nn.LSTM | nn.GRU], width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(cell(width, width, batch_first=True) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(0.0)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, input_ids: Tensor) -> tuple[Tensor]:
        hidden = self.embedding(input_ids)
        for layer in self.layers:
            # Without dropout the mode changes nothing, and cuDNN has no backward in the other.
            hidden, _ = layer.train()(hidden) if hidden.is_cuda else layer(hidden)
        return (self.head(self.dropout(self.norm(hidden))),)


def _hf(
    name: str, sizes: Callable[[int, int], dict[str, Any]], **options: Any
) -> Callable[[int, int], nn.Module]:
    def build(width: int, depth: int) -> nn.Module:
        model_class = getattr(transformers, name)
        config = model_class.config_class(**sizes(width, depth), **options)
        for key, value in config.to_dict().items():
            if "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
            elif key in ("initializer_range", "init_std"):
                setattr(config, key, WEIGHT_SCALE)
        config.use_cache = False
        config._attn_implementation = config._experts_implementation = "eager"
        return model_class(config)

    return build


def _stack(width: int, depth: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": depth}
    return sizes | {"num_attention_heads": 4}


def _text(width: int, depth: int) -> dict[str, Any]:
    return _stack(width, depth) | _TOKENS | {"max_position_embeddings": 16}


def _grouped(width: int, depth: int) -> dict[str, Any]:
    return _text(width, depth) | {"num_key_value_heads": 2, "head_dim": width // 4}


def _t5(width: int, depth: int) -> dict[str, Any]:
    sizes = {"d_model": width, "d_kv": width // 4, "d_ff": 2 * width}
    return sizes | _TOKENS | {"num_layers": 2, "num_heads": 4}


def _two_stacks(width: int, depth: int) -> dict[str, Any]:
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 2 * width}
    both = {f"{half}_{key}": sizes[key] for half in ("encoder", "decoder") for key in sizes}
    return both | _TOKENS | {"d_model": width, "decoder_start_token_id": 1}


def _stages(width: int, depth: int) -> dict[str, Any]:
    return {"hidden_sizes": [width // 2, width], "depths": [1, depth - 1], "num_labels": 10}


def _swin(width: int, depth: int) -> dict[str, Any]:
    sizes = {"embed_dim": width // 2, "depths": [2, 1], "num_heads": [2, 4], "mlp_ratio": 2.0}
    return sizes | {"image_size": 16, "patch_size": 2, "window_size": 4, "num_labels": 10}


def _wav2vec2(width: int, depth: int) -> dict[str, Any]:
    features = {"conv_dim": [16, 16], "conv_kernel": [10, 3], "conv_stride": [5, 2]}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 4}
    return _stack(width, depth) | _TOKENS | features | positions | {"mask_time_prob": 0.0}


_ENCODER = frozenset({"attention kernel", "batch split", "checkpointing"})
_DECODER = _ENCODER | {"KV cache"}
_EXPERTS = _DECODER | {"experts kernel"}
_PLAIN = frozenset({"batch split", "checkpointing"})
_LAYOUT = frozenset({"memory format"})
_IDS, _PIXELS = ("input_ids",), ("pixel_values",)
_PADDED, _TRANSLATION = (*_IDS, "attention_mask"), (*_IDS, "decoder_input_ids")
_RESNET = _hf("ResNetForImageClassification", _stages, embedding_size=16, layer_type="basic")
_QWEN = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
_WHISPER = {"num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": 16}

ARCHITECTURES = {
    "gpt2": Architecture(
        _hf("GPT2LMHeadModel", lambda w, d: _TOKENS | {"n_embd": w, "n_layer": d}, n_head=4),
        _IDS,
        _DECODER,
    ),
    "llama": Architecture(_hf("LlamaForCausalLM", _grouped), _IDS, _DECODER),
    "gpt-neox": Architecture(_hf("GPTNeoXForCausalLM", _text), _IDS, _DECODER),
    "gemma": Architecture(_hf("GemmaForCausalLM", _grouped), _IDS, _DECODER),
    "bert": Architecture(_hf("BertForMaskedLM", _text), _PADDED, _ENCODER),
    "distilbert": Architecture(
        _hf("DistilBertForMaskedLM", _text, hidden_dim=96), _PADDED, _ENCODER
    ),
    "t5": Architecture(_hf("T5ForConditionalGeneration", _t5), _TRANSLATION, _DECODER),
    "bart": Architecture(
        _hf("BartForConditionalGeneration", _two_stacks, max_position_embeddings=16),
        _TRANSLATION,
        _DECODER,
    ),
    "mixtral": Architecture(
        _hf("MixtralForCausalLM", _grouped, num_local_experts=4), _IDS, _EXPERTS
    ),
    "qwen2-moe": Architecture(
        _hf("Qwen2MoeForCausalLM", _grouped, num_experts_per_tok=2, **_QWEN), _IDS, _EXPERTS
    ),
    "vit": Architecture(
        _hf("ViTForImageClassification", _stack, image_size=16, patch_size=4, num_labels=10),
        _PIXELS,
        _ENCODER | _LAYOUT,
    ),
    "swin": Architecture(_hf("SwinForImageClassification", _swin), _PIXELS, _ENCODER | _LAYOUT),
    "whisper": Architecture(
        _hf("WhisperForConditionalGeneration", _two_stacks, **_WHISPER),
        ("input_features", "decoder_input_ids"),
        _DECODER,
    ),
    "wav2vec2": Architecture(_hf("Wav2Vec2ForCTC", _wav2vec2), ("input_values",), _ENCODER),
    "resnet": Architecture(_RESNET, _PIXELS, _PLAIN | _LAYOUT),
    # Batch statistics make a split other maths, and a recomputation updates them twice.
    "resnet-training": Architecture(_RESNET, _PIXELS, _LAYOUT, training=True),
    "convnext": Architecture(
        _hf("ConvNextForImageClassification", _stages, num_stages=2, layer_scale_init_value=0.5),
        _PIXELS,
        _PLAIN | _LAYOUT,
    ),
    # Autocast sends an LSTM to oneDNN, which lacks a float16 kernel on many CPUs.
    "lstm": Architecture(lambda w, d: Recurrent(nn.LSTM, w, d), _IDS, _PLAIN, autocasts=False),
    "gru": Architecture(lambda w, d: Recurrent(nn.GRU, w, d), _IDS, _PLAIN),
}


@torch.no_grad()
def make_model(architecture: Architecture, rng: Random) -> nn.Module:
    model = architecture.build(rng.choice((32, 48, 64)), rng.choice((2, 2, 3)))
    # Biases of zero and gains of one would hide the faults that lose them.
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        learned = isinstance(tensor, nn.Parameter) or "running_" in name
        if learned and tensor.min() == tensor.max():
            tensor.add_(0.1 * torch.randn_like(tensor))
    return model.train(architecture.training)


def make_inputs(
    architecture: Architecture, rng: Random, dtype: torch.dtype, device: str
) -> tuple[Tensor, ...]:
    batch, length = rng.randint(2, 4), rng.randint(6, 12)
    shapes = {"pixel_values": (3, 16, 16), "input_features": (8, 24), "input_values": (120,)}

    def make(name: str) -> Tensor:
        if name in shapes:
            return torch.randn(batch, *shapes[name]).to(device, dtype).requires_grad_()
        if name == "attention_mask":
            # Padding on the right leaves no row fully masked, where kernels really differ.
            return (torch.arange(length) < torch.randint(3, length + 1, (batch, 1))).long()
        return torch.randint(3, VOCABULARY, (batch, length))

    return tuple(make(name).to(device) for name in architecture.inputs)
