"""Sound and faulty GGUF files on llama.cpp: closecall's verdict, beside llama.cpp's own rule.

python -m benchmarks.engines qwen2 qwen3moe gpt2
python -m benchmarks.engines --original HuggingFaceTB/SmolLM2-135M-Instruct smol-f32.gguf
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

import torch
import transformers

import closecall
from benchmarks.engines import small_models
from benchmarks.engines.faults import FAULTS, plant, rotary_base

TYPES = ("F32", "F16", "Q8_0", "Q4_K_M")
TEXT = (
    "The lighthouse keeper climbed the stairs every evening at six, trimmed the wick, and wrote "
    "the weather in a book that nobody else would ever read, not even his own daughter."
)
# llama.cpp's check-nmse.py passes logits whose normalised squared error is below this.
NMSE_LIMIT = 1e-2


def row(model, path, ids, place):
    start = time.process_time()
    report = closecall.compare(model, path, ids)
    seconds, nmse = time.process_time() - start, report.tensors[0].difference ** 2
    module = report.culprit and report.culprit.module
    right = re.search(place, module or "") if place else report.verdict == "rounding"
    rule = "passes" if nmse < NMSE_LIMIT else "fails"
    where = f"{module or ''}{'' if right else ' (wrong)'}"
    return f"{report.verdict} | {where} | {nmse:.1e} | {rule} | {seconds:.0f}"


def table(name, model, source, ids, types, folder):
    block = model.config.num_hidden_layers // 2
    for kind in types:
        sound = source if kind == "F32" else small_models.quantise(source, kind, folder / "q.gguf")
        print(f"| {name} | {kind} | none | {row(model, sound, ids, None)} |", flush=True)
        for fault in FAULTS:
            if fault is not rotary_base or hasattr(model.config, "rope_parameters"):
                place = plant(fault, sound, faulty := folder / "faulty.gguf", block)
                cells = row(model, faulty, ids, place)
                print(f"| {name} | {kind} | {fault.__name__} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="architectures, or with --original an F32 file")
    parser.add_argument("--original", help="the Hugging Face model that the file was made from")
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()
    print("| Model | Type | Fault | Verdict | Place | NMSE | llama.cpp's rule | CPU seconds |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name in options.models:
            if options.original:
                model = transformers.AutoModelForCausalLM.from_pretrained(options.original).float()
                tokenizer = transformers.AutoTokenizer.from_pretrained(options.original)
                source, ids = Path(name), tokenizer(TEXT, return_tensors="pt").input_ids
            else:
                model = small_models.build(name)
                source = small_models.write(model, name, folder / "f32.gguf")
                ids = torch.randint(small_models.WORDS, (1, options.tokens))
            table(Path(name).stem, model, source, ids[:, : options.tokens], options.types, folder)


if __name__ == "__main__":
    main()
