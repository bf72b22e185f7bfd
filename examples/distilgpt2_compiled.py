"""Pretrained distilgpt2 against its compiled self, as it is and with a faulty compiler pass.

    python examples/distilgpt2_compiled.py --fault

The pass stands in for a compiler's bug: it drops the bias of one layer norm in the graph,
and leaves the model's source alone.
"""

import argparse
import copy
import re

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from transformers import AutoModel, AutoTokenizer

import closecall

MODEL = "distilbert/distilgpt2"
TEXT = "Two computations should agree, and they do not. Is it rounding, or is it a bug?"


class DroppedBias(CustomGraphPass):
    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.nn.functional.layer_norm):
            path, _ = list(node.meta["nn_module_stack"].values())[-1]
            # Older versions of torch spell a child as ._modules['name'].
            if re.sub(r"_modules\['(\w+)'\]", r"\1", path).endswith("h.3.ln_2"):
                x, shape, weight, _, eps = node.args
                node.args = x, shape, weight, None, eps

    def uuid(self):
        return get_hash_for_files((__file__,))


def case(fault=False, device="cpu"):
    reference = AutoModel.from_pretrained(MODEL, use_cache=False).to(device)
    options = {"pre_grad_custom_pass": DroppedBias()} if fault else None
    candidate = torch.compile(copy.deepcopy(reference), options=options)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").to(device)
    return {
        "reference": reference,
        "candidate": candidate,
        "args": (tokens.input_ids,),
        # Inference only, which spares compiling the backward pass.
        "backward": False,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", action="store_true")
    parser.add_argument("--device", default="cpu")
    print(closecall.compare(**case(**vars(parser.parse_args()))))
