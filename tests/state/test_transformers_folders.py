"""Folders that `from_pretrained` reads in another way than their files suggest."""

import pytest
import torch
from safetensors.torch import save_file

from closecall import compare_state
from tests.language_models.tiny import as_gguf, model, saved, tokenizer

pytestmark = pytest.mark.slow


def test_a_stale_file_beside_the_shards(tmp_path):
    right = model()
    right.save_pretrained(tmp_path / "a")
    right.save_pretrained(tmp_path / "b", max_shard_size="20KB")
    assert compare_state(tmp_path / "a", tmp_path / "b").passed
    save_file(model(initializer_range=1.0).state_dict(), tmp_path / "b/model.safetensors")
    report = compare_state(tmp_path / "a", tmp_path / "b")
    assert report.verdict == "inconclusive"
    assert "model.safetensors" in str(report)


def test_the_prefix_of_a_compiled_model(tmp_path):
    folders = [saved(tmp_path / name) for name in "ab"]
    save_file(torch.compile(model()).state_dict(), folders[1] / "model.safetensors")
    assert compare_state(*folders).verdict == "inconclusive"
    assert compare_state(*(folder / "model.safetensors" for folder in folders)).passed


@pytest.mark.parametrize(
    ("kind", "settings"), [("GPTNeoX", {}), ("Mixtral", {"num_key_value_heads": 2})]
)
def test_a_model_whose_weights_are_renamed_as_they_are_saved(tmp_path, kind, settings):
    module = model(kind, **settings)
    module.save_pretrained(tmp_path)
    assert compare_state(module, tmp_path).verdict == "identical"
    module.get_output_embeddings().weight.data[0] += 1
    assert compare_state(tmp_path, module).verdict == "different"


@pytest.mark.parametrize(("activation", "verdict"), [("silu", "identical"), ("gelu", "different")])
def test_the_activation_that_a_gguf_architecture_implies(tmp_path, activation, verdict):
    module = model(hidden_act=activation)
    file = as_gguf(tmp_path / "model.gguf", module, tokenizer())
    assert compare_state(saved(tmp_path / "folder", module), file).verdict == verdict
