"""Checkpoints as users have them."""

import argparse
import gzip
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file, save_model
from torch import nn

from closecall import Error, compare_state
from tests.state.models import cloned, explanations, net, weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
TOKENS = torch.arange(4)
SAFETENSORS = dcp.filesystem.SerializationFormat.SAFETENSORS


def trainer(model, path, **options):
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    model(TOKENS).sum().backward()
    optimizer.step()
    checkpoint = {
        "epoch": 3,
        "state_dict": {f"module.{name}": value for name, value in model.state_dict().items()},
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=0.1, folder=Path("runs"), device=torch.device("cpu")),
        "best": np.float64(0.5),
        "rng": np.random.RandomState(0).get_state(),
    }
    torch.save(checkpoint, path, **options)


def saved_on_a_gpu(model, path):
    torch.save(model.state_dict(), path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:7"))


def sharded(model, path, index=True):
    path.mkdir()
    state, places = cloned(model.state_dict()), {}
    for number, names in enumerate((list(state)[:2], list(state)[2:]), 1):
        shard = f"model-0000{number}-of-00002.safetensors"
        save_file({name: state[name] for name in names}, path / shard)
        places |= dict.fromkeys(names, shard)
    (path / "config.json").write_text("{}")
    (path / "training_args.bin").write_bytes(pickle.dumps(print))
    if index:
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def gzipped(model, path):
    with gzip.open(path, "wb") as file:
        torch.save(model.state_dict(), file)


def arrays(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def to_file(write):
    def writer(model, path):
        with path.open("wb") as file:
            write(model, file)

    return writer


WRITERS = {
    "zip": lambda model, path: torch.save(model.state_dict(), path),
    "trainer": trainer,
    "old trainer": lambda model, path: trainer(model, path, _use_new_zipfile_serialization=False),
    "protocol 5": lambda model, path: trainer(model, path, pickle_protocol=5),
    "gpu": saved_on_a_gpu,
    "pickle": to_file(lambda model, file: pickle.dump(model.state_dict(), file)),
    "pickled arrays": to_file(lambda model, file: pickle.dump(arrays(model), file, 5)),
    "script": lambda model, path: torch.jit.save(torch.jit.script(model), path),
    "trace": lambda model, path: torch.jit.save(torch.jit.trace(model, TOKENS), path),
    "export": to_file(lambda m, file: torch.export.save(torch.export.export(m, (TOKENS,)), file)),
    "safetensors": lambda model, path: save_model(model, str(path)),
    "shards": sharded,
    "shards without index": lambda model, path: sharded(model, path, index=False),
    "distributed": lambda model, path: dcp.save(
        {"model": model.state_dict(), "step": 3}, checkpoint_id=path, no_dist=True
    ),
    "distributed in safetensors": lambda model, path: dcp.save(
        {"model": cloned(model.state_dict()), "step": 3},
        storage_writer=dcp.FileSystemWriter(path, serialization_format=SAFETENSORS),
        no_dist=True,
    ),
    "distributed without collectives": lambda model, path: dcp.save(
        {"model": model.state_dict()}, checkpoint_id=path, no_dist=True, use_collectives=False
    ),
    "gzip": gzipped,
    "module": torch.save,
    "npy of a dict": to_file(lambda model, file: np.save(file, arrays(model))),
    "npz": to_file(lambda model, file: np.savez(file, **arrays(model))),
    "compressed npz": to_file(lambda model, file: np.savez_compressed(file, **arrays(model))),
}


@pytest.mark.parametrize("format", WRITERS)
def test_every_format_is_read_by_content(format, tmp_path):
    path, model = tmp_path / "MISLEADING.ONNX", net()
    WRITERS[format](model, path)
    assert compare_state(model, path).verdict == "identical"
    assert compare_state(path, path).verdict == "identical"
    with torch.no_grad():
        model.hidden.weight *= 2
    assert explanations(compare_state(model, path)) == {"hidden.weight": "scaled by 0.5"}


@pytest.mark.parametrize("zipped", [True, False])
def test_unusual_tensors_survive_our_reader(zipped, tmp_path):
    values = torch.randn(4, 6)
    state = {
        "view": values[1:, ::2],
        "whole": values,
        "empty": torch.empty(0, 2),
        "scalar": torch.tensor(True),
        "conjugate": (values * 1j).conj(),
        "sparse": values.relu().to_sparse(),
        "rows": values.relu().to_sparse_csr(),
        "quantised": torch.quantize_per_tensor(values, 0.03, 5, torch.qint8),
        "channels": torch.quantize_per_channel(
            values, torch.rand(4) + 0.1, torch.arange(4), 0, torch.quint8
        ),
        "parameter": nn.Parameter(values.bfloat16()),
        "float8": values.to(torch.float8_e5m2),
    }
    torch.save(state, tmp_path / "a", _use_new_zipfile_serialization=zipped)
    assert compare_state(state, tmp_path / "a").verdict == "identical"


def test_files_large_enough_to_be_mapped(tmp_path):
    state = weights(rows=600, columns=600, layers=1)
    torch.save(state, tmp_path / "a.pt")
    save_file({name: tensor.bfloat16() for name, tensor in state.items()}, tmp_path / "b")
    assert compare_state(tmp_path / "a.pt", tmp_path / "b").verdict == "rounding"


def test_fortran_order_and_big_endian_arrays(tmp_path):
    array = np.arange(12.0).reshape(3, 4)
    np.save(tmp_path / "a.npy", np.asfortranarray(array).astype(">f8"))
    assert compare_state(array, tmp_path / "a.npy").verdict == "identical"


def test_damage_confined_to_one_shard_is_pointed_out(tmp_path):
    model = net()
    sharded(model, tmp_path / "a")
    for parameter in (model.embed.weight, model.hidden.weight):
        parameter.data *= 2
    state = cloned(model.state_dict()) | {"head.weight": net().head.weight}
    assert "in the file model-00001-of-00002" in compare_state(state, tmp_path / "a").cause


def test_model_and_average():
    both = {"model": weights(0), "ema": weights(1), "epoch": 1}
    report = compare_state(both, weights(0))
    assert report.verdict == "identical"
    assert "--key ema" in str(report)
    assert compare_state(both, weights(1), key="ema").verdict == "identical"
    assert compare_state(both, both, key=("model", "ema")).verdict == "different"
    assert compare_state(both, both | {"ema": weights(2)}).culprit.tensor == "ema.layers.0.weight"
    with pytest.raises(Error, match=r"several sets of weights: student, teacher.*--key student"):
        compare_state({"student": weights(0), "teacher": weights(1)}, weights(0))


def test_an_average_inside_one_flat_state_dict():
    sets = {"model": weights(0), "model_ema": weights(1)}
    flat = {f"{key}.{name}": value for key, state in sets.items() for name, value in state.items()}
    report = compare_state({"state_dict": flat}, weights(1))
    assert not report.passed
    assert "--key model, --key model_ema" in report.notes[0]
    assert compare_state({"state_dict": flat}, weights(1), key="model_ema").verdict == "identical"


def test_a_key_that_also_names_a_module_of_the_other_side():
    bare = {f"model.{name}": value for name, value in weights().items()} | {"head": torch.ones(2)}
    assert compare_state({"model": bare, "ema": weights(1)}, bare, key="model").passed


def test_weights_keep_their_own_names_beside_an_average():
    wrapped = {f"module.{name}": value for name, value in weights(2).items()}
    old, new = ({"model": model, "ema": weights(1)} for model in (weights(0), wrapped))
    assert compare_state(old, new).culprit.tensor == "layers.0.weight"


def test_a_folded_batch_norm_is_undecided(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval()
    model[1].running_var.uniform_(0.5, 2)
    model[1].running_mean.normal_()
    torch.jit.save(torch.jit.freeze(torch.jit.script(model)), tmp_path / "frozen.pt")
    assert compare_state(model, tmp_path / "frozen.pt").verdict == "inconclusive"


def test_a_pipeline_folder_is_compared_by_component(tmp_path):
    for name, seed in (("unet", 0), ("vae", 1)):
        (tmp_path / name).mkdir()
        save_file(weights(seed), tmp_path / name / "diffusion_pytorch_model.safetensors")
    report = compare_state(tmp_path, {"unet": weights(0), "vae": weights(2)})
    assert report.culprit.tensor == "vae.layers.0.bias"


def test_a_missing_component_is_not_taken_for_a_wrapper():
    whole = {"encoder": weights(0), "decoder": weights(1)}
    assert set(explanations(compare_state(whole, {"encoder": weights(0)})).values()) == {"missing"}


@pytest.mark.parametrize("external", [False, True])
def test_onnx_initialisers_may_be_renamed_and_transposed(external, tmp_path):
    onnx = pytest.importorskip("onnx")
    state = weights(layers=1)
    stored = {"onnx::MatMul_7": state["layers.0.weight"].T, "layers.0.bias": state["layers.0.bias"]}
    tensors = [onnx.numpy_helper.from_array(value.numpy(), name) for name, value in stored.items()]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], tensors))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=external, location="data", size_threshold=0)
    assert compare_state(state, path).verdict == "identical"
    assert compare_state(state | {"folded": torch.ones(3)}, path).verdict == "inconclusive"
    assert compare_state(state | {"layers.0.bias": torch.ones(12)}, path).verdict == "different"
    assert not compare_state(state | {"layers.0.weight": state["layers.0.weight"] * 2}, path).passed


@pytest.mark.slow
def test_a_hugging_face_model_equals_its_sharded_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=100)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert compare_state(model, tmp_path).verdict == "identical"
    assert compare_state(tmp_path, model.bfloat16()).verdict == "rounding"


def save_from_two_ranks(rank, folder):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    store = torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    state = {
        name: DTensor.from_local(tensor.chunk(2, -1)[rank].clone(), mesh, [Shard(tensor.dim() - 1)])
        for name, tensor in weights().items()
    }
    dcp.save({"model": state}, checkpoint_id=folder / "saved")
    dcp.save({"model": state}, checkpoint_id=folder / "apart", use_collectives=False)
    writer = dcp.FileSystemWriter(folder / "safe", serialization_format=SAFETENSORS)
    dcp.save({"model": state}, storage_writer=writer)
    writer = dcp.HuggingFaceStorageWriter(str(folder / "hub"), save_distributed=True)
    dcp.save(state, storage_writer=writer)
    state["layers.0.bias"] = weights()["layers.0.bias"] + rank
    dcp.save({"model": state}, checkpoint_id=folder / "diverged", use_collectives=False)
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_chunks_from_two_ranks_are_put_together(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(save_from_two_ranks, (tmp_path,), nprocs=2)
    for name in ("saved", "apart", "safe", "hub"):
        assert compare_state(weights(), tmp_path / name).verdict == "identical"
    assert "__1.metadata" in compare_state(weights(), tmp_path / "diverged").cause
    (tmp_path / "apart" / "__1.metadata").unlink()
    with pytest.raises(Error, match=r"__1\.metadata file is missing"):
        compare_state(weights(), tmp_path / "apart")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_bfloat16_arrays(save, tmp_path):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    save(tmp_path / "a.npz", **{n: t.numpy().astype(bfloat16) for n, t in weights().items()})
    assert compare_state(weights(dtype=torch.bfloat16), tmp_path / "a.npz").verdict == "identical"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_with_a_byte_order_mark(encoding, tmp_path):
    sharded(net(), tmp_path / "a")
    index = tmp_path / "a" / "model.safetensors.index.json"
    index.write_text(index.read_text(), encoding)
    assert compare_state(index, tmp_path / "a").verdict == "identical"


@pytest.mark.slow
def test_flax_msgpack(tmp_path, monkeypatch):
    flax, jax = pytest.importorskip("flax"), pytest.importorskip("jax")
    layer = flax.linen.Dense(12, param_dtype=jax.numpy.bfloat16)
    params = layer.init(jax.random.key(0), jax.numpy.ones(8))
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 64)
    path = tmp_path / "flax_model.msgpack"
    path.write_bytes(flax.serialization.to_bytes(params | {"step": np.int32(3), "lr": 0.1}))
    assert compare_state(params, path).verdict == "identical"
    halved = jax.tree.map(lambda array: array / 2, params)
    assert explanations(compare_state(halved, tmp_path)) == {"kernel": "scaled by 2"}
    # JAX arrays are pickled too.
    torch.save({"model": params, "scale": jax.numpy.ones(3)}, tmp_path / "a.pt")
    assert compare_state(params, tmp_path / "a.pt").verdict == "identical"


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".keras", ".h5", ".weights.h5"])
def test_keras_files(suffix, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    keras = pytest.importorskip("keras")

    def saved(name, activation="relu", factor=1):
        inputs = keras.Input((8,))
        model = keras.Model(inputs, keras.layers.Dense(12, activation)(inputs))
        kernel, bias = (tensor.numpy() for tensor in weights(layers=1).values())
        model.set_weights([kernel * factor, bias])
        path = tmp_path / f"{name}{suffix}"
        (model.save_weights if "weights" in suffix else model.save)(path)
        return path

    first = saved("a")
    assert compare_state(first, saved("b")).verdict == "identical"
    assert list(explanations(compare_state(first, saved("c", factor=2))).values()) == [
        "scaled by 2"
    ]
    if "weights" not in suffix:
        assert "'relu' to 'gelu'" in compare_state(first, saved("d", "gelu")).cause
