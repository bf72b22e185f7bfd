"""The pretrained models, their inputs, and the calibrated methods on them."""

import copy
import functools
from pydoc_data.topics import topics

import torch
import transformers
from torch import nn

from benchmarks.quantised.quantisers import gptq, rounded

HUB = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "ResNet-18": "microsoft/resnet-18",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
TOKENS, IMAGES, PIXELS = 32, 2, 96
# Python's own manual is English that needs no download.
WORDS = " ".join(topics[name] for name in sorted(topics)).split()


@functools.lru_cache(1)
def load(name):
    if name == "MiniLM":
        return transformers.AutoModel.from_pretrained(HUB[name], add_pooling_layer=False)
    if name == "ResNet-18":
        return transformers.AutoModelForImageClassification.from_pretrained(HUB[name])
    language_model = transformers.AutoModelForCausalLM
    return language_model.from_pretrained(HUB[name], dtype=torch.float32, use_cache=False)


@functools.cache
def _tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(HUB[name])


def draw_input(name, rng, batch=1):
    if name == "ResNet-18":
        # Noise with detail at every scale, as photographs have.
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        layers = [torch.randn(IMAGES * batch, 3, n, n, generator=generator) for n in (3, 12, 48)]
        return sum(nn.functional.interpolate(t, PIXELS, mode="bilinear") for t in layers) * 0.8
    starts = [rng.randrange(len(WORDS) - TOKENS) for _ in range(batch)]
    texts = [" ".join(WORDS[start : start + TOKENS]) for start in starts]
    return _tokenizer(name)(
        texts, truncation=True, max_length=TOKENS, return_tensors="pt"
    ).input_ids


def weighted(model):
    kinds = (nn.Linear, nn.Conv2d)
    return [name for name, m in model.named_modules() if type(m) in kinds and name != "lm_head"]


def _inputs_of(model, names, batch):
    seen = {}
    hooks = [
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, args, name=name: seen.update({name: args[0].flatten(0, -2)})
        )
        for name in names
    ]
    with torch.no_grad():
        model(batch)
    for hook in hooks:
        hook.remove()
    return seen


def to_nearest(bits):
    """With a scale and a zero point for each output channel."""

    def quantise(model, batch):
        for name in weighted(model):
            weight = model.get_submodule(name).weight
            weight.data = rounded(weight, bits, weight[0].numel())
        return model

    return quantise


def with_gptq(model, batch):
    for name, inputs in _inputs_of(model, weighted(model), batch).items():
        weight = model.get_submodule(name).weight
        weight.data = gptq(weight, inputs)
    return model


def _smooth(before, readers, scales):
    for tensor in before.parameters():
        tensor.data /= scales.view(-1, *[1] * (tensor.ndim - 1))
    for reader in readers:
        reader.weight.data *= scales


def with_awq(model, batch):
    """Scales from the mean size of each input channel, between BERT's value and output layers."""
    names = [name for name in weighted(model) if name.endswith("attention.output.dense")]
    for name, inputs in _inputs_of(model, names, batch).items():
        scales = inputs.abs().mean(0).sqrt()
        before = model.get_submodule(name.replace("output.dense", "self.value"))
        _smooth(before, [model.get_submodule(name)], scales / scales.mean())
    for name in weighted(model):
        model.get_submodule(name).weight.data = rounded(model.get_submodule(name).weight)
    return model


def with_smoothquant(model, batch, blocks=range(0, 30, 6)):
    """Between the norm and the MLP of some of a Llama's blocks. Only weights are rounded."""
    names = [f"model.layers.{block}.mlp.up_proj" for block in blocks]
    for block, inputs in zip(blocks, _inputs_of(model, names, batch).values(), strict=True):
        layer = model.model.layers[block]
        readers = [layer.mlp.gate_proj, layer.mlp.up_proj]
        peaks = torch.cat([reader.weight.data for reader in readers]).abs().amax(0)
        _smooth(layer.post_attention_layernorm, readers, (inputs.abs().amax(0) / peaks).sqrt())
        for reader in readers:
            reader.weight.data = rounded(reader.weight, 8, reader.in_features)
    return model


def sharing_embeddings(model):
    """A copy. No quantiser here writes to an embedding, and those are most of a small model."""
    tables = (m.weight for m in model.modules() if isinstance(m, nn.Embedding))
    return copy.deepcopy(model, {id(table): table for table in tables})
