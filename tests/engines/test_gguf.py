"""GGUF files: on the real llama.cpp, and against the folder that they were made from."""

import copy
import json
import re
import shutil
import sys

import gguf
import numpy as np
import pytest
import torch

import closecall
from benchmarks.engines import faults, small_models
from closecall.quantisation.ggml import Packed

pytestmark = pytest.mark.slow
# From 32 tokens up, builds with BLAS do not quantise their activations.
IDS = torch.randint(small_models.WORDS, (1, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Architecture and type -> the model, its folder and its GGUF file."""
    pytest.importorskip("llama_cpp", reason="run: make runtimes")
    root, models = tmp_path_factory.mktemp("gguf"), {}

    def make(architecture, kind="F32"):
        if architecture not in models:
            models[architecture] = model = small_models.build(architecture)
            model.save_pretrained(root / architecture)
            small_models.write(model, architecture, root / f"{architecture}-F32.gguf")
        if not (path := root / f"{architecture}-{kind}.gguf").exists():
            small_models.quantise(root / f"{architecture}-F32.gguf", kind, path)
        return models[architecture], root / architecture, path

    return make


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [
        ("llama", "F32"),
        ("llama", "Q8_0"),
        ("qwen2", "F16"),
        ("qwen3moe", "Q4_K_M"),
        ("phi3", "Q4_0"),
        ("gemma", "Q5_K_M"),
        ("gpt2", "Q4_K_M"),
    ],
)
def test_a_sound_file_passes(made, architecture, kind):
    model, folder, path = made(architecture, kind)
    report = closecall.compare(model, path, IDS)
    assert report.verdict == "rounding", report
    assert sum(tensor.kind == "step" for tensor in report.tensors) > 25
    assert ("Damage" in str(report)) == kind.startswith("Q")
    stored = closecall.compare_state(folder, path)
    assert stored.verdict == ("identical" if kind == "F32" else "rounding"), stored


@pytest.mark.parametrize("fault", faults.FAULTS)
def test_a_fault_under_four_bit_noise(made, tmp_path, fault):
    model, folder, path = made("llama", "Q4_K_M")
    place = faults.plant(fault, path, faulty := tmp_path / "faulty.gguf", 1)
    report = closecall.compare(model, faulty, IDS)
    assert report.verdict == "different", report
    assert re.search(place, report.culprit.module), report
    stored = closecall.compare_state(folder, faulty)
    assert stored.verdict == "different", stored
    assert re.match(r"blk\.1\.|llama\.(rope\.freq_base|.*epsilon)", stored.culprit.tensor)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_wrong_gain_where_the_right_one_is_1(made, tmp_path, architecture):
    model = small_models.build(architecture)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.data.fill_(name.endswith("weight"))
    path = small_models.write(model, architecture, tmp_path / "model.gguf")
    path = small_models.quantise(path, "Q8_0", tmp_path / "q.gguf")
    sound = closecall.compare(model, path, IDS)
    assert sound.verdict == "rounding", sound
    place = faults.plant(faults.norm_weight, path, tmp_path / "faulty.gguf", 1)
    report = closecall.compare(model, tmp_path / "faulty.gguf", IDS)
    assert report.verdict == "different", report
    assert re.search(place, report.culprit.module), report


def test_a_wrong_scale_is_blamed_on_its_weight(made, tmp_path):
    model, _, path = made("llama", "Q8_0")

    def scaled(file, block):
        (tensor,) = (own for own in file.tensors if own.name == "blk.1.ffn_up.weight")
        tensor.data.reshape(-1, 34)[:, :2].view(np.float16)[:] *= 1.03

    faults.plant(scaled, path, tmp_path / "faulty.gguf", 1)
    report = closecall.compare(model, tmp_path / "faulty.gguf", IDS)
    assert report.verdict == "different"
    assert report.culprit.tensor == "model.layers.1.mlp.up_proj.weight"
    assert "1.03 times" in report.cause


def test_a_batch_with_keywords_and_a_bfloat16_reference(made, tmp_path):
    model = small_models.build("qwen2").bfloat16()
    path = small_models.write(copy.deepcopy(model).float(), "qwen2", tmp_path / "model.gguf")
    ids = IDS.view(2, -1)
    kwargs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    assert closecall.compare(model, path, kwargs=kwargs).verdict == "rounding"
    kwargs["attention_mask"][0, 0] = 0
    with pytest.raises(closecall.Error, match="no padding"):
        closecall.compare(model, path, kwargs=kwargs)


@pytest.mark.parametrize("kind", ["Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_S", "Q6_K", "IQ4_XS"])
def test_every_type_of_the_real_quantiser_is_sound(made, kind):
    _, folder, path = made("llama", kind)
    report = closecall.compare_state(folder, path)
    assert report.verdict == "rounding", report


def test_two_gguf_files(made, tmp_path):
    full, small = made("llama")[2], made("llama", "Q4_K_M")[2]
    assert closecall.compare_state(small, small).verdict == "identical"
    assert closecall.compare_state(full, small).verdict == "rounding"
    faults.plant(faults.epsilon, small, tmp_path / "faulty.gguf", 0)
    assert closecall.compare_state(small, tmp_path / "faulty.gguf").verdict == "different"


def test_rotary_scaling_that_the_file_lacks(made, tmp_path):
    _, folder, path = made("llama")
    config = shutil.copytree(folder, tmp_path / "model") / "config.json"
    settings = json.loads(config.read_text())
    settings["rope_parameters"] |= {"rope_type": "linear", "factor": 2.0}
    config.write_text(json.dumps(settings))
    assert closecall.compare_state(config.parent, path).culprit.tensor == "llama.rope.scaling.type"


def test_a_truncated_file_is_an_error(made, tmp_path):
    model, folder, path = made("llama")
    (cut := tmp_path / "cut.gguf").write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(closecall.Error, match=r"cannot load .*cut\.gguf.*corrupted or incomplete"):
        closecall.compare(model, cut, IDS)
    with pytest.raises(closecall.Error, match="truncated or damaged"):
        closecall.compare_state(folder, cut)


def test_nonsense_settings_are_an_error(made, tmp_path):
    model, _, path = made("llama")

    def no_heads(file, block):
        field = file.fields["llama.attention.head_count_kv"]
        field.parts[field.data[0]][0] = 2**31

    faults.plant(no_heads, path, tmp_path / "faulty.gguf", 0)
    with pytest.raises(closecall.Error, match=r"llama\.cpp"):
        closecall.compare(model, tmp_path / "faulty.gguf", IDS)


def test_an_abort_in_llama_cpp_is_an_error(made, tmp_path):
    model, _, path = made("qwen3moe")

    def too_many_experts(file, block):
        field = file.fields["qwen3moe.expert_used_count"]
        field.parts[field.data[0]][0] = 9

    faults.plant(too_many_experts, path, tmp_path / "faulty.gguf", 0)
    with pytest.raises(closecall.Error, match=r"(?s)llama\.cpp on faulty\.gguf.*SIGABRT"):
        closecall.compare(model, tmp_path / "faulty.gguf", IDS)


def test_a_long_prompt_raises_no_false_alarm(made):
    """Flash attention, the default of recent builds, may add up its values in float16."""
    model, _, path = made("llama")
    ids = torch.randint(small_models.WORDS, (1, 400), generator=torch.Generator().manual_seed(0))
    report = closecall.compare(model, path, ids)
    assert report.verdict == "rounding", report


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(closecall.Error, match=r"closecall\[gguf\]"):
        closecall.compare(torch.neg, tmp_path / "model.gguf", IDS)


def test_a_few_wrong_codes_are_seen():
    original = torch.randn(64, 64)
    data = torch.from_numpy(gguf.quantize(original.numpy(), gguf.GGMLQuantizationType.Q4_0))
    packed = Packed("Q4_0", data)
    assert packed.check(original, packed.values()).verdict == "rounding"
    data[3, 5] ^= 0x88
    assert packed.check(original, packed.values()).verdict == "different"
