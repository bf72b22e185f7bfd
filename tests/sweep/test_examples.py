"""The founding scenarios, swept."""

from pathlib import Path

import pytest
import torch

import closecall
from closecall.comparison.cases import load_case_file

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.slow


def example(name):
    return load_case_file(EXAMPLES / f"{name}_sweep.py")


def test_the_race_needs_a_size_a_kernel_and_threads():
    file = example("unrepeatable_gradient")
    result = closecall.sweep(file.case, file.AXES | {"size": [13, 14, 32]}, isolate=False)
    assert result.passed
    # Whether threads race is up to the machine. Where they can is not.
    racing = [cell.point for cell in result.cells if cell.verdict != "identical"]
    assert all(p["size"] >= 14 and (p["kernel"], p["threads"]) == (1, 2) for p in racing)


def depends_on_threads(file, size):
    case, seen = file.plain_case(size), []
    x, cotangent = case["args"].requires_grad_(), torch.randn(1, 64, size, size)
    for threads in (2, 1):
        torch.set_num_threads(threads)
        y = case["reference"](x)
        seen.append((y, *torch.autograd.grad(y, (x, case["reference"].weight), cotangent)))
    return not all(map(torch.equal, *seen))


def test_the_size_from_which_the_plain_convolution_depends_on_threads():
    file = example("unrepeatable_gradient")
    sizes = [size for size in file.PLAIN_AXES["size"] if depends_on_threads(file, size)]
    if not sizes:
        pytest.skip("this build's convolution does not depend on the thread count")
    result = closecall.sweep(file.plain_case, file.PLAIN_AXES, isolate=False)
    assert result.verdict == "rounding"
    parted = [cell.point for cell in result.cells if cell.verdict != "identical"]
    assert parted == [{"size": size, "threads": 2} for size in sizes]
    assert result.conditions["rounding"].endswith("threads == 2")


def test_the_stale_kernel_fails_only_without_a_bias():
    file = example("cpp_convolution")
    result = closecall.sweep(file.case, file.AXES | {"steps": [3]}, isolate=False)
    assert result.conditions["different"] == "stale and not bias"
    assert result.conditions.keys() <= {"different", "rounding", "identical"}


def test_the_spellings_part_from_size_five_and_there_by_chance():
    file = example("broadcast_spellings")
    result = closecall.sweep(file.case, file.AXES, isolate=False)
    assert result.conditions == {"rounding": "size >= 5", "identical": "size <= 4"}
    assert any(rate["point"]["size"] == 5 for rate in result.to_dict()["rates"])


def test_the_winograd_kernel_is_a_convolution():
    x, w = torch.randn(1, 2, 16, 11).double(), torch.randn(3, 2, 5, 5).double()
    expected = torch.nn.functional.conv2d(x, w, padding=1)
    torch.testing.assert_close(example("winograd_autotune").winograd(x, w, 1), expected)


def test_autotuning_is_imprecise_only_without_gradients():
    file = example("winograd_autotune")
    result = closecall.sweep(file.case, file.AXES, env=file.ENV)
    assert result.conditions.keys() == {"imprecise", "identical"}
    assert result.conditions["imprecise"] == (
        "x_req == 'null' and w_req == 'null' and AUTOTUNE >= 1 and (b_req == 'null' or not bias)"
    )


def test_mxnet_changes_only_with_onednn_and_only_by_rounding():
    file = example("mxnet_convolution")
    if not file.MXNET_PYTHON.exists():
        pytest.skip("needs MXNet in its own environment: run `make mxnet`")
    axes = {"x_req": ["null", "write"], "w_req": ["null", "add"]}
    env = file.ENV | {"MXNET_CUDNN_AUTOTUNE_DEFAULT": [0, 2]}
    assert closecall.sweep(file.case, axes, env=env).conditions == {
        "rounding": "MXNET_MKLDNN_ENABLED == 0",
        "identical": "MXNET_MKLDNN_ENABLED == 1",
    }
