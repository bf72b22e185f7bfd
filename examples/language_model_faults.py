"""The usual mistakes in shipping a language model, and what `closecall models` says of each.

Each is made on a copy of SmolLM2-135M-Instruct. Name some to run only those.
"""

import argparse
import json
import tempfile
from pathlib import Path

import peft.helpers
import tokenizers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import closecall

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def saved(folder, model=None, tokenizer=None):
    (model or AutoModelForCausalLM.from_pretrained(NAME)).save_pretrained(folder)
    (tokenizer or AutoTokenizer.from_pretrained(NAME)).save_pretrained(folder)
    return folder


def rope_theta(folder):
    path = saved(folder) / "config.json"
    config = json.loads(path.read_text())
    config["rope_parameters"]["rope_theta"] = 10_000
    path.write_text(json.dumps(config))
    return NAME, folder


def first_token(folder):
    """This tokenizer adds no start token, so the reference is given one, and the candidate two."""
    for name, start in (("once", "<|im_start|>"), ("twice", "<|im_start|> <|im_start|>")):
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            f"{start} $A", special_tokens=[("<|im_start|>", 1)]
        )
        saved(folder / name, tokenizer=tokenizer)
    return folder / "once", folder / "twice"


def chat_template(folder):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.chat_template = tokenizer.chat_template.replace("assistant\n", "assistant")
    return NAME, saved(folder, tokenizer=tokenizer)


def lora(folder):
    """Merged without its scale."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), config)
    model.save_pretrained(folder / "adapter")
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        merged = model.merge_and_unload()
    return folder / "adapter", saved(folder / "merged", merged)


FAULTS = {fault.__name__: fault for fault in (rope_theta, first_token, chat_template, lora)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", metavar=" | ".join(FAULTS))
    for name in parser.parse_args().faults or FAULTS:
        with tempfile.TemporaryDirectory() as folder:
            print(f"\n{name}\n{closecall.compare_models(*FAULTS[name](Path(folder)))}")
