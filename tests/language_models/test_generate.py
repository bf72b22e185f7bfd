"""A `generate` in plain `compare`."""

import copy

import pytest
import torch
from torch import nn

from closecall import compare
from tests.language_models.tiny import model


def writer(table):
    def write(ids):
        for _ in range(4):
            ids = torch.cat([ids, (table(ids[:, -1]) * 1.1).argmax(-1, keepdim=True)], 1)
        return ids

    return write


def chain():
    """0, 1, 2, and then 4 just ahead of 3."""
    table = nn.Embedding.from_pretrained(torch.eye(6).roll(1, 1) + torch.rand(6, 6) / 4)
    table.weight[2, 3:5] = torch.tensor([1.3, 1.3001])
    return table


def test_a_near_tie_is_named_with_its_margin():
    table, start = chain(), torch.tensor([[0]])
    report = compare(writer(table), writer(copy.deepcopy(table).bfloat16()), start)
    fork = report.to_dict()["fork"]
    assert report.verdict == "rounding"
    assert (fork["step"], fork["tokens"], fork["near_tie"]) == (3, [4, 3], True)
    assert fork["margin"] == pytest.approx(1.1e-4, rel=0.01)
    assert "new token 3 of output is 4 in the reference and 3 in the candidate" in str(report)


def test_a_fault_is_no_near_tie():
    table = chain()
    other = copy.deepcopy(table)
    other.weight[1, 5] = 9
    fork = compare(writer(table), writer(other), torch.tensor([[3], [0]])).to_dict()["fork"]
    assert (fork["step"], fork["tokens"], fork["near_tie"]) == (2, [2, 5], False)
    assert fork["within"] == "output[1]"


def test_labels_are_not_taken_for_generated_tokens():
    report = compare(lambda x: x.argmax(-1), lambda x: x.argmin(-1), torch.randn(1, 4, 5))
    assert report.to_dict()["fork"] is None


@pytest.mark.slow
def test_caches_of_two_classes_are_not_paired():
    def generate(module, **options):
        options |= {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 3}
        return lambda ids: module.generate(ids, do_sample=False, **options)

    sound, faulty, ids = model(), model(rms_norm_eps=1e-3), torch.tensor([[0, 40, 50]])
    report = compare(generate(sound), generate(sound, cache_implementation="static"), ids)
    assert report.passed, report
    assert "a DynamicCache against a StaticCache" in report.to_dict()["summary"]
    report = compare(generate(sound), generate(faulty, cache_implementation="static"), ids)
    assert report.verdict == "different"
    assert report.to_dict()["worst"]["name"].startswith("output.logits")


@pytest.mark.slow
def test_generate_in_half_precision():
    full = model(initializer_range=0.02)
    with torch.no_grad():
        full.lm_head.weight[130:] = full.lm_head.weight[:130] * 1.0001
    half, ids = copy.deepcopy(full).bfloat16(), torch.tensor([[0, 40, 50]])
    report = compare(full.generate, half.generate, ids, {"max_new_tokens": 3, "eos_token_id": None})
    fork = report.to_dict()["fork"]
    assert report.verdict == "rounding", report
    assert (fork["step"], fork["tokens"][0] - fork["tokens"][1], fork["near_tie"]) == (1, 130, True)
