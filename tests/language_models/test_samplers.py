"""A sampler's log-probabilities against a trainer's model."""

import copy

import pytest
import torch
from safetensors.torch import save_file

from closecall import Dump, Error, compare_models
from tests.language_models.tiny import model, tokenizer


@pytest.fixture(scope="module")
def trainer():
    return model(), tokenizer()


def sampled(module, temperature):
    ids = torch.tensor([[0, 40, 50, 60], [2, 2, 0, 70]])
    options = {"do_sample": True, "top_k": 0, "temperature": temperature, "eos_token_id": None}
    options |= {"output_scores": True, "return_dict_in_generate": True, "max_new_tokens": 16}
    made = module.generate(ids, attention_mask=ids != 2, **options)
    return {
        "input_ids": made.sequences,
        "attention_mask": torch.cat([ids != 2, torch.ones(2, 16).bool()], 1),
        "logprobs": module.compute_transition_scores(
            made.sequences, made.scores, None, True
        ).contiguous(),
    }


def judged(trainer, tensors, folder):
    save_file(tensors, folder / "rollouts.safetensors")
    report = compare_models(trainer, Dump(folder / "rollouts.safetensors", output="logprobs"))
    print(report)
    return report


def test_a_half_precision_sampler(trainer, tmp_path):
    tensors = sampled(copy.deepcopy(trainer[0]).bfloat16(), 0.7)
    whole = tensors | {"temperature": torch.tensor(0.7)}
    report = judged(trainer, whole, tmp_path)
    damage = report.to_dict()["damage"]
    assert report.verdict == "rounding"
    assert 0.3 < damage["log_ratio"] / damage["expected_log_ratio"] < 3
    assert judged(trainer, tensors, tmp_path).verdict == "different"
    whole["logprobs"][1, 5] -= 1
    assert judged(trainer, whole, tmp_path).verdict == "different"


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"logprobs": torch.zeros(1, 2)}, "no tensor 'input_ids'"),
        ({"input_ids": torch.ones(1, 2).long(), "logprobs": torch.zeros(1, 3)}, "must hold"),
        ({"input_ids": torch.ones(1, 2).long(), "logprobs": torch.zeros(1, 2) / 0}, "no token"),
    ],
)
def test_bad_dumps(trainer, tmp_path, tensors, message):
    with pytest.raises(Error, match=message):
        judged(trainer, tensors, tmp_path)
