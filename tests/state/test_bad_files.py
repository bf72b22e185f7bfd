"""Every bad file gives an error that names it and the cause, and none runs code."""

import gzip
import io
import json
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save

from closecall import Error, compare_state
from tests.state.models import Net, net, weights
from tests.state.test_formats import WRITERS, sharded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def safetensors(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def nested(depth):
    value = torch.ones(1)
    for _ in range(depth):
        value = {"a": value}
    return value


def zip_of_text(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("notes.txt", "hello")


def entry(shape, end, dtype="F32"):
    return {"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}}


ZIP = written(lambda file: torch.save(weights(), file))
STREAM = written(lambda file: torch.save(weights(), file, _use_new_zipfile_serialization=False))
NPY = written(lambda file: np.save(file, np.ones(100)))
SAFE = save(weights())
BAD = [
    (b"", "it is empty"),
    (bytes(1000), "nothing but zeros"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "git lfs pull"),
    (b"<!DOCTYPE html><title>404</title>", "web page"),
    (b"just some text", "no known format"),
    (b'{"hidden_size": 3}', "no index of shards"),
    (gzip.compress(gzip.compress(ZIP)), "more than once"),
    (written(zip_of_text), "zip archive of other files"),
    *((data[: len(data) // 2], "truncated") for data in (ZIP, STREAM, NPY, SAFE)),
    *((data[:-1], "truncated") for data in (ZIP, STREAM, NPY, SAFE)),
    (SAFE + b"more", "not fully covered"),
    (b"\xff" * 8 + SAFE[8:], "header too large"),
    (safetensors(entry([2**40], 2**42)), "truncated or damaged"),
    (safetensors(entry([2**40], 4), bytes(4)), "invalid shape"),
    (safetensors(entry([1], 4, "Q7"), bytes(4)), "Q7"),
    (safetensors({}), "no tensors"),
    (NPY.replace(b"(100,), }" + b" " * 9, b"(100000000000,), }"), "damaged"),
    ((100_005).to_bytes(8, "little") + b'{"a":' + b"[" * 100_000, "recursion limit"),
    (written(lambda file: torch.save(nested(70), file)), "more than 64 levels"),
    (written(lambda file: torch.save(torch.ones(1).expand(2**40), file)), "from only 1 stored"),
    (written(lambda file: torch.save({"epoch": 1}, file)), "no tensors"),
    (written(lambda file: np.save(file, np.zeros(4, "V1"))), "no stated dtype"),
    (b"\x80\x02Nr\xff\xff\xff\xff.", "no tensors"),
    (b"\x80\x05\x96" + (2**34).to_bytes(8, "little"), "damaged"),
]


@pytest.mark.parametrize(("data", "words"), BAD, ids=[words for _, words in BAD])
def test_the_error_names_the_file_and_the_cause(data, words, tmp_path):
    path = tmp_path / "bad.pt"
    path.write_bytes(data)
    with pytest.raises(Error) as caught:
        compare_state(weights(), path)
    assert str(path) in str(caught.value)
    assert words in str(caught.value).replace(str(path), "")


def test_paths_that_are_no_checkpoint(tmp_path):
    with pytest.raises(Error, match=r"absent.*No such file"):
        compare_state(tmp_path / "absent", weights())
    with pytest.raises(Error, match="holds no tensors"):
        compare_state(tmp_path, weights())
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Error, match="not a regular file"):
        compare_state(tmp_path / "pipe", weights())


@pytest.mark.parametrize("format", ["shards", "shards without index", "distributed"])
def test_a_missing_shard_is_named(format, tmp_path):
    WRITERS[format](net(), tmp_path / "a")
    shard = max((tmp_path / "a").glob("*[0-9].*"))
    shard.unlink()
    with pytest.raises(Error, match=f"shard {shard.name} is missing"):
        compare_state(net(), tmp_path / "a")


def test_an_index_cannot_lead_outside_its_folder(tmp_path):
    sharded(net(), tmp_path / "a")
    index = tmp_path / "index.json"
    index.write_text(json.dumps({"weight_map": {"w": "../elsewhere.safetensors"}}))
    with pytest.raises(Error, match="outside its folder"):
        compare_state(net(), index)


def test_containers_that_hold_themselves():
    loop = {"w": torch.ones(1)}
    loop["again"] = loop
    with pytest.raises(Error, match="holds itself"):
        compare_state(loop, loop)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "write",
    [
        torch.save,
        lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
        lambda value, path: path.write_bytes(pickle.dumps(value)),
    ],
)
def test_code_in_a_file_runs_only_when_trusted(write, tmp_path):
    mark, path = tmp_path / "mark", tmp_path / "a.pt"
    write({"model": weights(), "hook": MakesFolder(mark)}, path)
    assert compare_state(weights(), path).verdict == "identical"
    assert not mark.exists()
    assert compare_state(weights(), path, trust=True).verdict == "identical"
    assert mark.exists()


def test_code_in_distributed_metadata_does_not_run(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesFolder(tmp_path / "mark")))
    with pytest.raises(Error, match="damaged"):
        compare_state(weights(), tmp_path)
    assert not (tmp_path / "mark").exists()


def test_a_pickled_module_is_read_even_without_its_class(tmp_path, monkeypatch):
    model = net()
    torch.save(model, tmp_path / "a.pt")
    assert compare_state(model, tmp_path / "a.pt").verdict == "identical"
    assert compare_state(model, tmp_path / "a.pt", trust=True).verdict == "identical"
    monkeypatch.delattr(sys.modules[Net.__module__], "Net")
    report = compare_state(model, tmp_path / "a.pt", trust=True)
    assert report.verdict == "identical"
    assert "could not be rebuilt" in report.notes[0]
