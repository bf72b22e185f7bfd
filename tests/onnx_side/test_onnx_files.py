"""Arguments, results and files that are not what they should be."""

import os
import subprocess
import sys

import onnx
import pytest
import torch
from torch import nn

import closecall
from tests.onnx_side.graphs import randn, write

SCALED = "g (float[N, 4] x, float[4] scale) => (float[N, 4] y) { t = Tanh(x) y = Mul(t, scale) }"
LINEAR = "g (float[N, 64] x) => (float[N, 64] y) { y = Gemm <transB = 1> (x, weight, bias) }"


def scaled(x, scale, **unused):
    return x.tanh() * scale


@pytest.fixture
def linear():
    torch.manual_seed(0)
    return nn.Linear(64, 64)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("by_name", [(), ("scale",), ("scale", "x")])
def test_inputs_go_by_position_or_name(tmp_path, rows, by_name):
    given = {"x": randn(rows, 4), "scale": randn(4)}
    kwargs = {name: given.pop(name) for name in by_name}
    path = str(write(tmp_path, SCALED))
    assert closecall.compare(scaled, path, tuple(given.values()), kwargs).passed


def test_nested_arguments_are_flattened_and_settings_left_out(tmp_path):
    args = ([randn(3, 4), {"s": randn(4)}], 2)
    report = closecall.compare(lambda p, n: scaled(p[0], p[1]["s"]), write(tmp_path, SCALED), args)
    assert report.passed


def test_an_input_that_the_graph_lacks_is_noted(tmp_path):
    kwargs = {"x": randn(3, 4), "scale": randn(4), "mask": torch.ones(3)}
    report = closecall.compare(scaled, write(tmp_path, SCALED), (), kwargs)
    assert report.passed
    assert any("no input named mask" in note for note in report.to_dict()["notes"])


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((randn(3, 4),), {}, r"takes 2 inputs: x \(float32 \[N, 4\]\).*got 1 tensor"),
        ((randn(3, 4),), {"gain": randn(4)}, "knows no gain"),
        ((randn(3, 5), randn(4)), {}, r"got float32 \[3, 5\].*dynamic_shapes"),
        ((randn(3, 4),), {"scale": "big"}, "got a str"),
    ],
)
def test_wrong_inputs_are_named(tmp_path, args, kwargs, message):
    path = write(tmp_path, SCALED)
    with pytest.raises(closecall.Error, match=message):
        closecall.compare(path, path, args, kwargs)


def test_floats_are_not_truncated_to_indices(tmp_path):
    path = write(tmp_path, "g (int64[3] i) => (int64[3] y) { y = Neg(i) }")
    assert closecall.compare(torch.neg, path, torch.arange(3, dtype=torch.int32)).passed
    with pytest.raises(closecall.Error, match="order of the arguments"):
        closecall.compare(torch.neg, path, randn(3))


def test_named_outputs_pair_by_name_and_suit_select(tmp_path):
    path = write(tmp_path, "g (float[9] x) => (float[9] b, float[9] a) { a = Sin(x) b = Exp(x) }")
    assert closecall.compare(lambda x: {"a": x.sin(), "b": x.exp()}, path, randn(9)).passed
    assert closecall.compare(lambda x: (x.exp(), x), path, randn(9), select=lambda o: o[0]).passed


def test_external_data_is_read_and_missed(tmp_path, linear):
    saving = {"save_as_external_data": True, "location": "weights.bin"}
    path = write(tmp_path, LINEAR, weights=linear.state_dict(), **saving)
    assert closecall.compare(linear, path, randn(5, 64)).passed
    os.truncate(tmp_path / "weights.bin", 100)
    with pytest.raises(closecall.Error, match=r"weights\.bin"):
        closecall.compare(linear, path, randn(5, 64))
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(closecall.Error, match=r"weights\.bin"):
        closecall.compare(linear, path, randn(5, 64))


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_model_and_its_data_may_be_links(tmp_path, linear, link):
    """As in a Hugging Face cache."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    write(blobs, LINEAR, weights=linear.state_dict(), save_as_external_data=True, location="data")
    for name, blob in (("model.onnx", "1a"), ("data", "2b")):
        link((blobs / name).rename(blobs / blob), snapshot / name)
    assert closecall.compare(linear, snapshot / "model.onnx", randn(5, 64)).passed


def test_external_data_outside_the_folder_is_refused(tmp_path, linear):
    saving = {"save_as_external_data": True, "location": "data"}
    proto = onnx.load_model(
        write(tmp_path, LINEAR, weights=linear.state_dict(), **saving), load_external_data=False
    )
    proto.graph.initializer[0].external_data[0].value = "../data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/model.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(closecall.Error, match="outside the model's folder"):
        closecall.compare(linear, tmp_path / "inner/model.onnx", randn(5, 64))


def test_other_weights_are_loaded_without_putting_them_in_the_protobuf(tmp_path, linear):
    from closecall.backends.onnx.external_data import save_with_weights

    path, x = write(tmp_path, LINEAR, weights=linear.state_dict()), randn(5, 64)
    (tmp_path / "copy").mkdir()
    linear.weight.data *= 2
    copy = save_with_weights(path, {"weight": linear.weight}, tmp_path / "copy")
    assert copy.stat().st_size < linear.weight.nbytes / 10
    assert closecall.compare(linear, copy, x).passed


def test_a_file_is_known_by_its_content_too(tmp_path, linear):
    path = write(tmp_path, LINEAR, "model.bin", linear.state_dict())
    assert closecall.compare(linear, path, randn(5, 64)).passed


def test_a_damaged_weight_is_named(tmp_path, linear):
    weights = {"weight": linear.weight, "bias": linear.bias + 1e-3 * torch.eye(64)[5]}
    report = closecall.compare(linear, write(tmp_path, LINEAR, weights=weights), randn(5, 64))
    assert (report.verdict, report.culprit.tensor) == ("different", "bias")


@pytest.mark.parametrize("kind", ["missing", "folder", "empty", "checkpoint", "truncated", "op"])
def test_bad_files_are_refused(tmp_path, linear, kind):
    path = write(tmp_path, LINEAR, weights=linear.state_dict())
    message = "not an ONNX model, or is cut short"
    if kind == "missing":
        path, message = tmp_path / "other.onnx", "not there"
    elif kind == "folder":
        path, message = tmp_path, "a folder"
    elif kind == "checkpoint":
        torch.save(linear.state_dict(), path)
    elif kind == "op":
        write(tmp_path, "g (float[N, 64] x) => (float[N, 64] y) { y = local.Unheard(x) }")
        message = "cannot load.*Unheard"
    else:
        os.truncate(path, 0 if kind == "empty" else 999)
    with pytest.raises(closecall.Error, match=message):
        closecall.compare(linear, path, randn(5, 64))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = write(tmp_path, SCALED)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(closecall.Error, match=r"needs onnxruntime.*closecall\[onnx\]"):
        closecall.compare(scaled, path, (randn(3, 4), randn(4)))


def test_the_users_telemetry_setting_is_kept(tmp_path, monkeypatch):
    path = write(tmp_path, SCALED)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "true")
    closecall.compare(path, path, (randn(3, 4), randn(4)))
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "true"
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    closecall.compare(path, path, (randn(3, 4), randn(4)))
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@pytest.mark.slow
def test_torch_sides_import_no_other_runtime():
    program = (
        "import sys, torch, closecall\n"
        "closecall.compare(torch.sin, torch.cos, torch.ones(3))\n"
        "assert not {'onnx', 'onnxruntime', 'jax'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
