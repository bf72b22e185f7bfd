"""Pretrained distilgpt2 against its ONNX export, as it is and with one node damaged.

    python examples/distilgpt2_onnx.py --fault

The fault changes the epsilon of one layer norm in the file from 1e-5 to 1e-6. That moves the
output by about as much as float32 rounding does, so no tolerance could find it.
"""

import argparse
import tempfile
from pathlib import Path

import onnx
import torch
from transformers import AutoModel, AutoTokenizer

import closecall

MODEL = "distilbert/distilgpt2"
TEXT = "Two computations should agree, and they do not. Is it rounding, or is it a bug?"

# Removed when the program ends.
_FOLDER = tempfile.TemporaryDirectory(prefix="distilgpt2-")


def exported(model, tokens):
    path = Path(_FOLDER.name, "distilgpt2.onnx")
    if not path.exists():
        length = {1: torch.export.Dim("length", max=model.config.n_positions)}
        torch.onnx.export(
            model, (tokens,), path, dynamic_shapes=(length,), dynamo=True, verbose=False
        )
    return path


def damaged(path):
    """A second graph over the same file of weights."""
    model = onnx.load_model(path, load_external_data=False)
    for node in model.graph.node:
        if any(name.startswith("h.3.ln_2.") for name in node.input):
            next(a for a in node.attribute if a.name == "epsilon").f = 1e-6
    onnx.save_model(model, path.with_stem("damaged"))
    return path.with_stem("damaged")


def case(fault=False):
    model = AutoModel.from_pretrained(MODEL, use_cache=False)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    # Exported on fewer tokens than are compared, so the dynamic axis is put to the test too.
    path = exported(model, tokens[:, :8])
    return {
        "reference": model,
        "candidate": damaged(path) if fault else path,
        "args": (tokens,),
        # An ONNX file has no gradients.
        "backward": False,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", action="store_true")
    print(closecall.compare(**case(**vars(parser.parse_args()))))
