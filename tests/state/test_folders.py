"""Folders: weights at any depth, configs, tokenizers and whatever else lies there."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from closecall import Error, compare_state
from tests.state.models import explanations, weights

CONFIG = {"hidden_act": "gelu", "torch_dtype": "float32", "transformers_version": "4.0"}
MODEL = {"model.safetensors": weights(), "config.json": CONFIG}


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif path.suffix == ".json":
            path.write_text(json.dumps(content))
        else:
            (save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    return folder


@pytest.fixture
def diff(tmp_path_factory):
    def compare(reference, candidate, **options):
        folders = (write(tmp_path_factory.mktemp("m"), MODEL | f) for f in (reference, candidate))
        return compare_state(*folders, **options)

    return compare


def onnx_file(state, epsilon=1e-5):
    onnx = pytest.importorskip("onnx")
    tensors = [
        onnx.numpy_helper.from_array(tensor.t().numpy(), f"onnx::MatMul_{number}")
        for number, tensor in enumerate(state.values())
    ]
    node = onnx.helper.make_node("LayerNormalization", ["x"], ["y"], epsilon=epsilon)
    graph = onnx.helper.make_graph([node], "graph", [], [], tensors)
    return onnx.helper.make_model(graph).SerializeToString()


@pytest.mark.parametrize(
    "name",
    [
        "2_Dense/model.safetensors",
        "heads/ner/v1/pytorch_model.bin",
        "adapter_model.safetensors",
        "mm_projector.bin",
    ],
)
def test_weights_anywhere_in_a_folder(diff, name):
    assert diff({name: weights(1)}, {name: weights(1)}).verdict == "identical"
    assert diff({name: weights(1)}, {name: weights(2)}).verdict == "different"
    assert set(explanations(diff({name: weights(1)}, {})).values()) == {"missing"}


@pytest.mark.parametrize(
    "name", ["optimizer.pt", "pytorch_model.bin", "model.fp16.safetensors", "checkpoint-5/model.pt"]
)
def test_training_state_and_copies_count_where_both_have_them(diff, name):
    report = diff({name: weights(1)}, {name: weights(2)})
    assert report.verdict == "different"
    assert report.culprit.tensor.startswith(name)
    report = diff({name: weights(1)}, {})
    assert report.verdict == "identical"
    assert "Not compared" in str(report).splitlines()[0]


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("config.json", CONFIG, CONFIG | {"hidden_act": "relu"}, "hidden_act"),
        ("config.json", {"rope": None}, {"rope": {"factor": 2}}, "rope"),
        ("config.json", {"q": {"version": "gemm"}}, {"q": {"version": "gemv"}}, "q.version"),
        ("config.json", CONFIG, CONFIG | {"torch_dtype": "bfloat16"}, "dtype"),
        ("generation_config.json", {"eos_token_id": [1, 2]}, {"eos_token_id": [1]}, "eos_token_id"),
        ("1_Pooling/config.json", {"mean": True}, {"mean": False}, "1_Pooling/config.json: mean"),
        ("tokenizer.json", {"vocab": {"a": 0}}, {"vocab": {"a": 0, "use_cache": 1}}, "use_cache"),
        ("vocab.txt", b"a\nb\n", b"b\na\n", "vocab.txt"),
        ("chat_template.jinja", b"x" * 99 + b"<user>", b"x" * 99 + b"<human>", "<human>"),
        ("chat_template.jinja", b"<user>\n", b"<user>\n\n", "chat_template"),
        ("spiece.model", b"\n\1", b"\n\2", "spiece.model"),
        ("scheduler.pt", {"last_epoch": 5}, {"last_epoch": 0}, "last_epoch"),
    ],
)
def test_equal_weights_with_other_settings(diff, name, old, new, words):
    report = diff({name: old}, {name: new})
    assert report.verdict == "different"
    assert words in report.cause


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"config.json": CONFIG | {"transformers_version": "5.0", "_name_or_path": "/x"}}),
        ({}, {"config.json": {"hidden_act": "gelu", "dtype": "float32", "pad_token_id": None}}),
        ({}, {"config.json": json.dumps(CONFIG, indent=2).encode("utf-8-sig")}),
        ({"vocab.txt": b"a\nb\n"}, {"vocab.txt": b"\xef\xbb\xbfa\r\nb"}),
        ({"a.json": {"target_modules": ["q", "v"]}}, {"a.json": {"target_modules": ["v", "q"]}}),
        ({"README.md": b"a", "trainer_state.json": [1]}, {"README.md": b"b", "notes.txt": b""}),
    ],
)
def test_bookkeeping_and_spelling_are_no_difference(diff, old, new):
    assert diff(old, new).verdict == "identical"


@pytest.mark.parametrize(
    ("base", "verdict"), [("/models/base-8b/", "identical"), ("org/base-8b-chat", "different")]
)
def test_the_base_model_of_an_adapter(diff, base, verdict):
    old, new = ({"a.json": {"base_model_name_or_path": name}} for name in ("org/base-8b", base))
    assert diff(old, new).verdict == verdict


def test_settings_in_a_safetensors_header(tmp_path):
    for name, alpha in (("a", "8"), ("b", "8"), ("c", "16")):
        save_file(weights(), tmp_path / name, {"alpha": alpha, "saved_at": name, "format": name})
    assert compare_state(tmp_path / "a", tmp_path / "b").verdict == "identical"
    assert compare_state(tmp_path / "a", tmp_path / "c").culprit.tensor == "metadata.alpha"


def test_a_cast_model_names_its_dtype(diff):
    cast = {"model.safetensors": weights(dtype=torch.bfloat16)}
    assert (
        diff({}, cast | {"config.json": CONFIG | {"torch_dtype": "bfloat16"}}).verdict == "rounding"
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"config.json": CONFIG | {"sliding_window": 128}}),
        ({"generation_config.json": {"top_k": 5}}, {}),
        ({"modeling.py": b"x = 1"}, {"modeling.py": b"x = 2"}),
        ({"head.tflite": b"\1\2\3"}, {}),
    ],
)
def test_what_may_change_results_is_undecided(diff, old, new):
    assert diff(old, new).verdict == "inconclusive"


def test_a_folder_against_bare_weights_says_so(tmp_path):
    report = compare_state(write(tmp_path, MODEL), weights())
    assert report.verdict == "identical"
    assert "Weights only" in str(report).splitlines()[0]


def test_one_component_of_a_pipeline_by_key(tmp_path):
    files = {f"unet/{name}": content for name, content in MODEL.items()}
    pipeline, unet = write(tmp_path / "a", files), write(tmp_path / "b", MODEL)
    assert compare_state(pipeline, unet, key="unet").verdict == "identical"
    write(unet, {"config.json": CONFIG | {"hidden_act": "relu"}})
    assert compare_state(pipeline, unet, key="unet").verdict == "different"


def test_a_broken_config_is_named(diff):
    with pytest.raises(Error, match=r"config\.json: it is not valid JSON"):
        diff({}, {"config.json": b"{"})


def test_folders_that_link_to_each_other(tmp_path):
    (write(tmp_path, MODEL) / "again").symlink_to(tmp_path)
    with pytest.raises(Error, match="link to each other"):
        compare_state(tmp_path, weights())


def test_onnx_exports_in_a_folder(tmp_path, diff):
    export = onnx_file(weights())
    variants = {"onnx/model.onnx": export, "onnx/model_int8.onnx": onnx_file(weights(1))}
    assert compare_state(weights(), write(tmp_path / "a", variants)).verdict == "identical"
    two = write(tmp_path / "b", {"encoder.onnx": export, "decoder.onnx": export})
    assert compare_state(weights(), two).verdict == "inconclusive"
    assert diff({}, variants).verdict == "identical"
    report = diff({"model.onnx": export}, {"model.onnx": onnx_file(weights(), 1e-3)})
    assert report.verdict == "inconclusive"
    assert "graphs differ" in str(report)


@pytest.mark.slow
def test_a_hugging_face_cache_entry(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    for file in ("config.json", "model.safetensors"):
        path = hub.hf_hub_download(name, file)
    root = path.partition("snapshots")[0]
    assert compare_state(root, path).verdict == "identical"


def test_a_cache_entry_with_several_revisions(tmp_path):
    write(tmp_path, {f"snapshots/{n}/model.safetensors": weights(n) for n in (1, 2)})
    write(tmp_path, {"refs/v1": b"1"})
    with pytest.raises(Error, match="2 revisions"):
        compare_state(tmp_path, weights(2))
    assert compare_state(write(tmp_path, {"refs/main": b"2"}), weights(2)).verdict == "identical"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"]
)
def test_settings_saved_again_by_a_newer_library(name, tmp_path):
    hub, transformers = map(pytest.importorskip, ("huggingface_hub", "transformers"))
    old, new = (write(tmp_path / side, {"model.safetensors": weights()}) for side in "ab")
    vocabulary = ["vocab.json", "merges.txt"] if "gpt" in name else ["vocab.txt"]
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json", *vocabulary):
        shutil.copy(hub.hf_hub_download(name, file), old)
    for loader in (transformers.AutoConfig, transformers.AutoTokenizer):
        loader.from_pretrained(old).save_pretrained(new)
    assert compare_state(old, new).verdict == "identical"

    for file, setting in (
        ("config.json", {"tie_word_embeddings": False}),
        ("config.json", {"repetition_penalty": 1.3}),
        ("tokenizer_config.json", {"padding_side": "left"}),
    ):
        saved = json.loads((new / file).read_text())
        report = compare_state(old, write(new, {file: saved | setting}))
        assert report.verdict == "different"
        assert next(iter(setting)) in report.cause
        write(new, {file: saved})
