"""The map of a tensor, against a search of the whole difference."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import closecall
from closecall.judge.pictures import maps
from closecall.types.finding import TensorFinding, Verdict
from tests.report import kinds

TENSOR = TensorFinding(name="output", kind="output", verdict=Verdict.DIFFERENT)
SHAPES = st.lists(st.sampled_from([1, 2, 3, 7, 40, 101]), min_size=1, max_size=4).filter(
    lambda shape: 1 < math.prod(shape) < 20_000
)


def mapped(first, second, dtypes=None):
    return maps.error_map(TENSOR, "observed difference", first, second, dtypes)


@given(SHAPES, st.sampled_from([50, 333, 10**6]), st.booleans())
def test_each_cell_is_the_largest_of_its_elements(shape, block, turned):
    first = torch.randn(shape, dtype=torch.float64)
    second = torch.randn_like(first)
    if turned:
        second = second.transpose(0, -1).contiguous().transpose(0, -1)
    with mock.patch.object(maps, "block_length", return_value=block):
        found = mapped(first, second)
    gap = (first - second).abs()
    assert gap[found.peak_at] == gap.max()
    assert [p.axis for p in found.profiles] == [a for a, n in enumerate(shape) if n > 1]
    for axis, step, peaks in found.profiles:
        assert peaks == tuple(float(part.max()) for part in gap.split(step, axis))
    if found.plane:
        (down, across), steps = found.plane, {p.axis: p.step for p in found.profiles}
        assert found.cells == tuple(
            tuple(float(cell.max()) for cell in row.split(steps[across], across))
            for row in gap.split(steps[down], down)
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64, torch.int64])
def test_one_element_among_many_is_found(dtype):
    first = torch.zeros(3, 300, 200, dtype=dtype)
    second = first.clone()
    second[2, 123, 45] = 1
    found = mapped(first, second)
    assert found.peak_at == (2, 123, 45)
    assert sum(map(sum, found.cells)) == 1


def test_what_both_sides_mask_is_no_difference_and_a_lone_nan_is():
    first = torch.tensor([math.nan, -math.inf, torch.finfo(torch.float32).min, 1.0, 2.0])
    second = torch.tensor([math.nan, -math.inf, torch.finfo(torch.float16).min, math.nan, 2.5])
    found = mapped(first, second.half(), (torch.float32, torch.float16))
    assert found.profiles[0].peaks == (0, 0, 0, math.inf, 0.5)


def test_there_is_no_map_of_nothing():
    assert mapped(torch.ones(4), torch.ones(4)) is None
    assert mapped(torch.ones(4), torch.zeros(5)) is None
    assert mapped(torch.ones(()), torch.zeros(())) is None
    assert mapped(torch.ones(0, 3), torch.zeros(0, 3)) is None


def test_wrong_padding_shows_as_a_frame_and_zeroed_rows_as_a_band():
    cells = torch.tensor(kinds.border()._finding.pictures.error_map.cells)
    assert cells[1:-1, 1:-1].max() < 1e-12 < min(cells[[0, -1]].min(), cells[:, [0, -1]].min())
    rows = kinds.state()._finding.pictures.error_map.profiles[0].peaks
    assert [row for row, peak in enumerate(rows) if peak > 0.01] == [4, 5, 6, 7, 8]


def test_a_loss_gives_way_to_the_gradient_that_shows_the_fault():
    def port(x):
        return torch.cat([x[:5].exp(), (1.01 * x[5:6]).exp(), x[6:].exp()]).sum()

    x = torch.randn(8, 12, requires_grad=True)
    finding = closecall.compare(lambda x: x.exp().sum(), port, x)._finding
    drawn = finding.pictures.error_map
    assert (finding.worst.shape, drawn.kind, drawn.measure) == ((), "gradient", "exact difference")
    assert [row for row, peak in enumerate(drawn.profiles[0].peaks) if peak > 1e-9] == [5]


@pytest.mark.parametrize(("width", "drawn"), [(8, True), (512, False)])
def test_a_recorded_gradient_has_a_map_unless_it_is_a_sketch(tmp_path, width, drawn):
    x = torch.randn(16, width)
    model = nn.Sequential(nn.Linear(width, width, False), nn.LayerNorm(width, 1e-5, False))
    for path, eps in ((tmp_path / "first", 1e-5), (tmp_path / "second", 1e-3)):
        model[1].eps = eps
        model.zero_grad()
        with closecall.record(path) as run:
            loss = model(x).exp().mean()
            loss.backward()
            run.keep(loss=loss)
    finding = closecall.compare_recordings(tmp_path / "first", tmp_path / "second")._finding
    assert (finding.verdict, finding.worst.shape) == ("different", ())
    assert (finding.pictures.error_map is not None) == drawn
