"""Pretrained distilgpt2 against its compiled self, as it is and with a faulty compiler pass.

    python examples/distilgpt2_compiled.py --fault

The pass stands in for a compiler's bug: it changes the epsilon of one layer norm in the graph,
and leaves the model's source alone.
"""

import argparse
import copy

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from transformers import AutoModel, AutoTokenizer

import closecall

MODEL = "distilbert/distilgpt2"
TEXT = "Two computations should agree, and they do not. Is it rounding, or is it a bug?"


class CoarseEpsilon(CustomGraphPass):
    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.nn.functional.layer_norm):
            path, _ = list(node.meta["nn_module_stack"].values())[-1]
            if path.endswith("h.3.ln_2"):
                node.args = (*node.args[:-1], 1e-2)

    def uuid(self):
        return "coarse epsilon"


def case(fault=False, device="cpu"):
    reference = AutoModel.from_pretrained(MODEL, use_cache=False).to(device)
    options = {"pre_grad_custom_pass": CoarseEpsilon()} if fault else None
    candidate = torch.compile(copy.deepcopy(reference), options=options)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").to(device)
    return {
        "reference": reference,
        "candidate": candidate,
        "args": (tokens.input_ids,),
        # Compiling the backward pass too takes three times as long.
        "backward": False,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", action="store_true")
    parser.add_argument("--device", default="cpu")
    print(closecall.compare(**case(**vars(parser.parse_args()))))
