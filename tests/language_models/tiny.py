"""Tiny language models with random weights, and a tokenizer of bytes."""

import json

import tokenizers
import torch
import transformers

TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
PROMPT = "The ferry left."


def tokenizer(start="<s> $A"):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names = ["<s>", "</s>", "<|turn|>", *letters, "th"]
    model = tokenizers.models.BPE({name: i for i, name in enumerate(names)}, [("t", "h")])
    inner = tokenizers.Tokenizer(model)
    inner.add_special_tokens(names[:3])
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        start, special_tokens=[("<s>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def model(kind="Llama", head="ForCausalLM", **settings):
    torch.manual_seed(0)
    own = {"num_key_value_heads": 2} if kind in ("Llama", "Mistral") else {}
    ids = {"bos_token_id": 0, "eos_token_id": 1}
    config = getattr(transformers, f"{kind}Config")(**SHAPE | own | ids | settings)
    return getattr(transformers, kind + head)(config).eval()


def saved(folder, module=None, words=None):
    (module or model()).save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def verdicts(report):
    return {row[0]: row[1] for row in report.to_dict()["tables"][0]["rows"]}


def as_gguf(path, module, words, quantised=False, **changes):
    """A Llama in float32 or Q8_0. `changes` replace what the writer is told."""
    import gguf

    config, writer = module.config, gguf.GGUFWriter(path, "llama")
    names = sorted(words.get_vocab(), key=words.get_vocab().get)
    told = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "gpt-2",
        "token_list": names,
        "token_types": [3] * 3 + [1] * (len(names) - 3),
        "token_merges": ["t h"],
        "bos_token_id": 0,
        "eos_token_id": 1,
        "add_bos_token": True,
        "chat_template": words.chat_template,
    }
    for name, value in (told | changes).items():
        getattr(writer, f"add_{name}")(value)
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in module.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            heads = tensor.unflatten(0, (config.num_attention_heads, 2, -1))
            tensor = heads.transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType["Q8_0" if quantised and tensor.ndim == 2 else "F32"]
        stored = gguf.quantize(tensor.contiguous().numpy(), kind)
        writer.add_tensor(table.get_name(name, (".weight",)), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def with_start_in_template():
    """As Llama's has it, so that a careless second start token shows."""
    words = tokenizer()
    words.chat_template = "{{ bos_token }}" + TEMPLATE
    return words


def writing_letters(**settings):
    """Servers cannot name a token for a part of a character, so this model picks none."""
    module = model(**settings)
    module.lm_head.weight.data[97:] = module.lm_head.weight.data[:3] = 0
    return module
