"""Pretrained SmolLM2-135M against its int4 form from torchao, as it is and with a fault.

    python examples/smollm2_quantised.py --fault scale

`scale` makes one layer's scales 3% too large, and `epsilon` changes one norm's from 1e-5 to 1e-6.
Neither moves the KL divergence beyond what int4 itself costs.
"""

import argparse
import copy

import torch
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer

import closecall

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The river rose through the night, and by morning the lower fields were under water. "
    "The farmers moved their sheep to the ridge and counted them twice."
)


def case(fault=None):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)
    small = copy.deepcopy(model)
    quantize_(small.model.layers, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    if fault == "scale":
        small.model.layers[17].mlp.up_proj.weight.scale.mul_(1.03)
    elif fault == "epsilon":
        small.model.layers[17].input_layernorm.variance_epsilon = 1e-6
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    return {"reference": model, "candidate": small, "args": (tokens,)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", choices=["scale", "epsilon"])
    print(closecall.compare(**case(**vars(parser.parse_args()))))
