"""The file: its first version, its damage, and the sketches in it."""

import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import closecall
from closecall.recordings.capture.sketch import summarise
from closecall.recordings.files.container import pack, unpack
from tests.recordings.programs import mlp, one_pass, version_1, version_2

# Written once, by `version_1` and `version_2`. Never write them again: users have such files.
VERSION_1 = Path(__file__).with_name("version-1.closecall")
VERSION_2 = VERSION_1.with_name("version-2.closecall")
GOOD = VERSION_1.read_bytes()


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "run.closecall"


@pytest.mark.parametrize(
    ("change", "place"),
    [({}, None), ({"eps": 1e-6}, ("forward", "1")), ({"lr": 0.126}, ("update", "0"))],
)
def test_version_1_is_compared_with_a_run_of_today(scratch, change, place):
    version_1(scratch, **change)
    report = closecall.compare_recordings(VERSION_1, scratch)
    assert len(report.tensors) == 13
    assert report.passed == (place is None), report
    assert place is None or (report.culprit.phase, report.culprit.module) == place, report


@pytest.mark.parametrize(
    ("change", "words"), [({}, "Covers steps 0 to 1"), ({"every": 60}, "step_size is 50")]
)
def test_version_2_is_compared_with_a_run_of_today(scratch, change, words):
    version_2(scratch, **change)
    report = closecall.compare_recordings(VERSION_2, scratch)
    assert report.passed == (not change), report
    assert words in " ".join(str(report).split())


def test_it_is_safetensors_and_json_and_names_no_folder_of_the_user(scratch):
    one_pass(scratch, mlp())
    manifest = json.loads(safetensors.torch.load_file(scratch)["manifest"].numpy().tobytes())
    assert manifest["environment"]["torch"] == torch.__version__
    assert str(Path.cwd()) not in json.dumps(manifest)


@given(st.integers(0, len(GOOD) - 1))
def test_a_file_that_is_cut_short_is_refused(scratch, length):
    scratch.write_bytes(GOOD[:length])
    with pytest.raises(closecall.Error, match="damaged"):
        closecall.compare_recordings(VERSION_1, scratch)


@given(st.integers(0, len(GOOD) - 1), st.integers(0, 7))
def test_a_flipped_bit_is_refused(scratch, position, bit):
    damaged = bytearray(GOOD)
    damaged[position] ^= 1 << bit
    scratch.write_bytes(damaged)
    with pytest.raises(closecall.Error):
        closecall.compare_recordings(scratch, VERSION_1)


def test_newer_foreign_and_missing_files_are_named(tmp_path):
    newer, foreign = tmp_path / "newer.closecall", tmp_path / "weights.safetensors"
    newer.write_bytes(GOOD.replace(b'"version":"1"', b'"version":"3"'))
    safetensors.torch.save_file({"weight": torch.ones(2)}, foreign)
    for path, words in (
        (newer, "version 3.*Upgrade closecall"),
        (foreign, "no closecall recording"),
        (tmp_path / "absent", "No such file"),
        (tmp_path, "no ordinary file"),
        (None, "no path"),
    ):
        with pytest.raises(closecall.Error, match=words):
            closecall.compare_recordings(VERSION_1, path)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.data())
def test_any_manifest_with_a_right_checksum_gives_an_error_or_a_report(scratch, data):
    good = data.draw(st.sampled_from([VERSION_1, VERSION_2]))
    manifest, tensors = unpack(good)
    holder, key = manifest, data.draw(st.sampled_from(sorted(manifest)))
    while holder[key] and isinstance(holder[key], dict | list) and data.draw(st.integers(0, 9)) < 9:
        holder = holder[key]
        key = data.draw(
            st.sampled_from(sorted(holder) if isinstance(holder, dict) else range(len(holder)))
        )
    holder[key] = data.draw(
        st.sampled_from(
            [None, True, -1, 0, 1, 7, 2**40, 2**70, 0.5, "", "int8", "view", [], [0], {}]
        )
    )
    pack(scratch, manifest, tensors)
    for paths in ((good, scratch), (scratch, good)):
        try:
            answer = str(closecall.compare_recordings(*paths))
        except closecall.Error as error:
            answer = str(error)
        assert answer.startswith(
            (*(verdict.upper() for verdict in closecall.Verdict), str(scratch), "The ranks")
        )


def test_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, os.strerror(28))

    path = tmp_path / "run.closecall"
    path.write_bytes(GOOD)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(closecall.Error, match="No space left"):
        one_pass(path, mlp())
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [GOOD]


@given(st.integers(257, 200_000), st.sampled_from(["random", "constant", "one", "swap"]))
def test_a_sketch_keeps_the_size_of_a_difference(length, pattern):
    generator = torch.Generator().manual_seed(length)
    first, change = torch.randn(2, length, dtype=torch.float64, generator=generator)
    if pattern == "constant":
        change.fill_(1)
    elif pattern == "one":
        change[:-1] = 0
    elif pattern == "swap":
        change = first.roll(256) - first
    before, after = (summarise(t, None, whole=False).sketch.real for t in (first, first + change))
    ratio = (after - before).square().mean().sqrt() / change.square().mean().sqrt()
    assert 0.45 < ratio < 1.55
