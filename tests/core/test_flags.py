"""Torch's global switches: put back, described, and carried to workers."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import backends

import closecall
from closecall.host.environment import describe_environment
from closecall.host.flags import apply_flags, changed_flags, read_flags, tf32_switch
from closecall.judge.location.precision_loss import without_tf32


def setting(owner, name, value):
    return pytest.param(lambda: setattr(owner, name, value), id=f"{name}={value}")


def calling(function, *values):
    return pytest.param(lambda: function(*values), id=function.__name__)


CHANGES = [
    setting(backends, "fp32_precision", "tf32"),
    setting(backends, "fp32_precision", "ieee"),
    setting(backends.cuda.matmul, "fp32_precision", "tf32"),
    setting(backends.cudnn.conv, "fp32_precision", "ieee"),
    setting(backends.mkldnn.matmul, "fp32_precision", "bf16"),
    setting(backends.cuda.matmul, "allow_tf32", True),
    setting(backends.cudnn, "allow_tf32", False),
    setting(backends.cuda.matmul, "allow_fp16_accumulation", True),
    setting(backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    setting(backends.mkldnn, "enabled", False),
    setting(backends.mkldnn, "deterministic", True),
    setting(backends.quantized, "engine", "qnnpack"),
    setting(torch.utils.deterministic, "fill_uninitialized_memory", False),
    calling(torch.set_float32_matmul_precision, "medium"),
    calling(torch.set_flush_denormal, True),
    calling(torch.set_default_dtype, torch.float64),
    calling(torch.set_default_device, "meta"),
    calling(torch.set_autocast_enabled, "cpu", True),
    calling(torch.set_deterministic_debug_mode, "warn"),
    calling(backends.nnpack.set_flags, False),
    calling(backends.cuda.allow_fp16_bf16_reduction_math_sdp, True),
    calling(backends.cuda.enable_flash_sdp, False),
    calling(backends.cuda.enable_math_sdp, False),
    calling(backends.cuda.enable_cudnn_sdp, False),
    calling(backends.cuda.enable_mem_efficient_sdp, False),
    calling(backends.mha.set_fastpath_enabled, False),
]


@pytest.fixture(autouse=True)
def start():
    flags = read_flags()
    # Importing PyTorch's test helpers freezes the public setters.
    with getattr(backends, "__allow_nonbracketed_mutation")():
        yield flags
    apply_flags(flags)
    assert read_flags() == flags


@pytest.mark.parametrize("change", CHANGES)
def test_a_flag_set_by_the_reference_reaches_neither_candidate_nor_caller(change, start):
    seen = []

    def reference(x):
        change()
        assert read_flags() != start
        return x

    def candidate(x):
        seen.append(read_flags() == start)
        return x

    assert closecall.compare(reference, candidate, torch.randn(4)).passed
    assert set(seen) == {True}
    assert read_flags() == start


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_flag_is_described_and_can_be_carried(change, start):
    plain = describe_environment()
    change()
    wanted, sent = read_flags(), pickle.dumps(changed_flags())
    assert describe_environment() != plain
    apply_flags(start)
    apply_flags(pickle.loads(sent))
    assert read_flags() == wanted


@pytest.mark.parametrize("callers", CHANGES[:7])
@pytest.mark.parametrize("sides", CHANGES[:7])
def test_the_two_tf32_interfaces_can_be_mixed(callers, sides):
    callers()
    wanted = read_flags()
    sides()
    apply_flags(wanted)
    assert read_flags() == wanted


@pytest.mark.parametrize(
    ("statement", "backend"),
    [
        ("torch.backends.cuda.matmul.allow_tf32 = True", "cuda.matmul"),
        ("torch.set_float32_matmul_precision('high')", "cuda.matmul"),
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", "cuda.matmul"),
        ("torch.backends.fp32_precision = 'tf32'", "cuda.matmul"),
        ("torch.backends.cudnn.allow_tf32 = True", "cudnn"),
        ("torch.backends.cudnn.rnn.fp32_precision = 'ieee'", "cudnn"),
        ("torch.backends.fp32_precision = 'tf32'", "cudnn"),
    ],
)
def test_the_advice_on_tf32_switches_it_off(statement, backend):
    exec(statement)
    switch = tf32_switch(backend, "conv")
    assert switch
    exec(without_tf32(SimpleNamespace(tf32=switch)))
    owner = backends.cudnn.conv if backend == "cudnn" else backends.cuda.matmul
    assert owner.fp32_precision != "tf32"
    assert tf32_switch(backend, "conv") is None


def test_an_outer_autocast_hides_no_weight_from_the_shadow():
    reference, candidate = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)
    candidate.load_state_dict(reference.state_dict())
    x = torch.randn(8, 32)
    with torch.autocast("cpu"):
        report = closecall.compare(reference, lambda x: candidate(x) * 1.0001, x)
    assert report.verdict == "different"


@pytest.mark.slow
def test_ranks_run_under_the_callers_flags_and_a_process_under_its_own(tmp_path):
    (tmp_path / "target.py").write_text(
        "import torch\n"
        "def build():\n"
        "    return lambda x: x + torch.backends.mha.get_fastpath_enabled()\n"
    )
    backends.mha.set_fastpath_enabled(False)
    target, x = f"{tmp_path / 'target.py'}:build", torch.ones(3)
    assert closecall.compare(torch.clone, closecall.Distributed(target, world_size=1), x).passed
    assert closecall.compare(lambda x: x + 1, closecall.Process(target), x).passed
