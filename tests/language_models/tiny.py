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
