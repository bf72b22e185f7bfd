"""What saves time and memory changes no answer. Costs are counted here, and never timed."""

import copy
import ctypes
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor, nn

import closecall
from closecall.backends.torch import copies
from closecall.backends.torch.snapshot import Snapshot
from closecall.host import checksums, free_memory
from closecall.shadow import piecewise, private, routine, sharing
from closecall.shadow.observer import Observer
from closecall.shadow.rules import convolutions
from closecall.types import devices


def noted(monkeypatch, owner, name, note):
    """What `note` makes of the arguments of each call."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: (calls.append(note(*a)), original(*a, **k))[1])
    return calls


def errors(report):
    return [tensor.candidate_error for tensor in report.tensors]


@pytest.fixture
def wide():
    """Its products are large enough to be shared."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 300))


def test_products_of_equal_operands_are_computed_once(wide, monkeypatch):
    evaluated = noted(monkeypatch, Observer, "_evaluate", lambda _, call, *rest: call.plan.family)
    x = torch.randn(300, 300)
    shared = closecall.compare(lambda x: wide(x * 1), lambda x: wide(x / 3 * 3), x)
    once = evaluated.count("addmm"), evaluated.count("mm")
    monkeypatch.setattr(sharing, "_PRODUCTS", ())
    evaluated.clear()
    alone = closecall.compare(lambda x: wide(x * 1), lambda x: wide(x / 3 * 3), x)
    assert shared.verdict == alone.verdict == "rounding"
    assert (once, (evaluated.count("addmm"), evaluated.count("mm"))) == ((2, 3), (4, 6))
    assert errors(shared) == pytest.approx(errors(alone))


def test_the_proof_of_a_fault_takes_over_the_products_after_it(wide, monkeypatch):
    def note(observer, call, *_):
        return call.plan.family, bool(observer._request.inspection)

    evaluated = noted(monkeypatch, Observer, "_evaluate", note)
    report = closecall.compare(
        lambda x: wide(x.cos() + 1), lambda x: wide(x.cos() + 2), torch.randn(300, 300)
    )
    assert "the results agree" in str(report)
    assert (evaluated.count(("addmm", False)), evaluated.count(("addmm", True))) == (4, 0)


def test_a_proof_that_takes_products_over_still_finds_the_next_fault(wide):
    def reference(x):
        return wide[2](wide[0](x.cos() + 1).tanh())

    def candidate(x):
        hidden = wide[0](x.cos() + 2)
        return wide[2](hidden.sigmoid())

    report = closecall.compare(reference, candidate, torch.randn(300, 300))
    assert "sigmoid" in str(report).partition("next differ in")[2]


@pytest.mark.parametrize("factor", [3, 4])
def test_shadows_are_freed_without_the_garbage_collector(wide, factor, monkeypatch):
    memories = noted(monkeypatch, Observer, "watching", lambda own: weakref.ref(own.memory))
    gc.disable()
    try:
        report = closecall.compare(wide, lambda x: wide(x / 3 * factor), torch.randn(300, 300))
        assert report.passed == (factor == 3)
        assert memories
        assert not any(memory() for memory in memories)
    finally:
        gc.enable()


def test_no_gradient_waits_for_a_candidate_whose_forward_pass_differs(wide, monkeypatch):
    in_backward = noted(monkeypatch, sharing, "_sketch", lambda *_: private.running_backward_node())
    x = torch.randn(300, 300)
    assert closecall.compare(lambda x: wide(x * 1), lambda x: wide(x / 3 * 3), x).passed
    both = sum(node is not None for node in in_backward)
    in_backward.clear()
    assert not closecall.compare(lambda x: wide(x * 1), lambda x: wide(x / 3), x).passed
    assert 2 * sum(node is not None for node in in_backward) == both > 0


@pytest.mark.parametrize("shape", [(700, 200), (2, 70_000), (3, 5, 130, 110)])
def test_a_sketch_is_of_the_values_and_not_of_their_layout(shape):
    torch.manual_seed(1)
    values = torch.randn(shape, dtype=torch.float64)
    turned = values.movedim(1, -1 if len(shape) > 2 else 0).contiguous()
    turned = turned.movedim(-1 if len(shape) > 2 else 0, 1)
    assert turned.stride() != values.stride()
    assert sharing._sketch(values, values).equals(sharing._sketch(turned, turned))
    turned[(-1,) * len(shape)] += 1e-9
    assert not sharing._sketch(values, values).equals(sharing._sketch(turned, turned))


_PAIRS = st.tuples(st.integers(1, 3), st.integers(1, 3))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(_PAIRS, _PAIRS, _PAIRS, _PAIRS, st.sampled_from([1, 20, 256]), st.booleans())
def test_a_convolution_in_blocks_is_that_of_torch(kernel, stride, padding, dilation, rows, last):
    torch.manual_seed(0)
    layer = nn.Conv2d(3, 4, kernel, stride, (padding[0] - 1, padding[1]), dilation)
    layer.to(memory_format=torch.channels_last if last else torch.contiguous_format)
    x = torch.randn(5, 3, 9, 11, requires_grad=True)

    def unfolded(x):
        patches = F.unfold(x, kernel, dilation, layer.padding, stride)
        return layer.weight.flatten(1) @ patches + layer.bias[:, None]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolutions, "CACHED_ELEMENTS", 0)
        patch.setattr(convolutions, "block_length", lambda _: 0)
        patch.setattr(convolutions, "_LEAST_PATCHES", rows)
        used = noted(patch, convolutions, "_blocks", lambda *_: None)
        report = closecall.compare(unfolded, lambda x: layer(x).flatten(2), x)
    assert report.passed
    assert "every op has a float64 shadow" in str(report)
    assert len(used) == (0 if kernel == (1, 1) else 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bias", [True, False])
def test_a_first_convolution_has_a_shadow_without_an_input_gradient(bias, dtype):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(3, 4, 7, 2, 3, bias=bias, dtype=dtype), torch.randn(4, 3, 96, 96).to(dtype)
    report = closecall.compare(layer, lambda x: layer(x / 3 * 3), x)
    assert report.verdict == "rounding"
    assert "every op has a float64 shadow" in str(report)


@pytest.mark.parametrize("settings", [{}, {"padding_idx": 7}, {"scale_grad_by_freq": True}])
@pytest.mark.parametrize("rows", [20, 70_000])
def test_the_gradient_of_a_table_has_only_the_rows_that_were_used(rows, settings):
    torch.manual_seed(0)
    table, ids = torch.randn(rows, 8, requires_grad=True), torch.tensor([[7, 3, 3], [19, 7, 0]])

    def indexed(table, ids):
        counts = ids.flatten().bincount()[ids] if "scale_grad_by_freq" in settings else 1
        share = (ids != settings.get("padding_idx", -1)) / counts
        values = table[ids]
        return values.detach() + (values - values.detach()) * share[..., None]

    def looked_up(table, ids):
        return F.embedding(ids, table, **settings)

    report = closecall.compare(indexed, looked_up, (table, ids))
    assert report.passed
    assert "every op has a float64 shadow" in str(report)
    plain = closecall.compare(lambda table, ids: table[ids], looked_up, (table, ids))
    assert plain.passed == (not settings)


def test_a_kernel_audit_evaluates_no_other_op_in_float64(monkeypatch):
    in_audit = noted(monkeypatch, Observer, "_evaluate", lambda o, *_: o._request.check_kernels)
    torch.manual_seed(0)
    x, rows = torch.rand(200_000, 4), torch.zeros(200_000, dtype=torch.long)
    report = closecall.compare(
        lambda x: x.exp().sum(0), lambda x: torch.zeros(1, 4).index_add(0, rows, x.exp())[0], x
    )
    assert report.verdict == "imprecise"
    assert "the kernel of aten.index_add is" in report.cause
    assert in_audit
    assert not any(in_audit)


def _in_a_tiny_row(x):
    return torch.cat([x[:1] + x[:1] * 1e-9, x[1:]])


def _in_one_tiny_element(x):
    return x.clamp(min=2e-30)


@pytest.mark.parametrize(
    "fault", [lambda x: x + x * 1e-12, _in_a_tiny_row, _in_one_tiny_element, lambda x: x.flip(0)]
)
def test_a_fault_in_an_operand_survives_the_sharing(fault):
    torch.manual_seed(0)
    x, picks = torch.rand(300, 300) + 1, torch.eye(300)
    x[0] *= 1e-20
    x[5, 7] = 1e-30
    report = closecall.compare(
        lambda x: (x * 1 @ picks).log(), lambda x: (fault(x) @ picks).log(), x
    )
    assert report.verdict == "different"


def test_a_shared_product_can_be_written_to(wide):
    def in_place(x):
        return wide[2](wide[0](x).mul_(3).div_(3).tanh_()).add_(1)

    assert closecall.compare(in_place, lambda x: wide(x) + 1, torch.randn(300, 300)).passed
    assert not closecall.compare(in_place, wide, torch.randn(300, 300)).passed


def test_one_changed_weight_is_not_shared(wide):
    other, x = copy.deepcopy(wide), torch.randn(4, 300)
    weight = other[0].weight.detach().clone()
    weight[7, [1, 2]] = weight[7, [2, 1]]
    report = closecall.compare(wide[0], lambda x: F.linear(x, weight, other[0].bias.detach()), x)
    assert report.verdict == "different"


_LARGE_OPS = {
    "broadcast": lambda x, w: (x * w[0] + x[:, :1]).tanh(),
    "transposed": lambda x, w: F.gelu(x.T) * 2,
    "softmax": lambda x, w: x.softmax(0) + x.log_softmax(1),
    "products": lambda x, w: F.linear(x, w, w[:, 0]) @ x[:9] + (x.T @ x)[0],
    "convolution": lambda x, w: F.conv2d(x.view(10, 2, 6, 10), w.view(5, 2, 9, 3), w[0, :5], 1, 4),
}


@pytest.mark.parametrize("op", _LARGE_OPS.values(), ids=_LARGE_OPS)
def test_pieces_give_the_exact_values_of_the_whole(op, monkeypatch):
    torch.manual_seed(0)
    args = torch.randn(40, 30, requires_grad=True), torch.randn(9, 30, requires_grad=True)
    whole = closecall.compare(op, lambda x, w: op(x / 3 * 3, w), args)
    monkeypatch.setattr(piecewise, "_PIECE", 250)
    monkeypatch.setattr(piecewise, "block_length", lambda _: 0)
    monkeypatch.setattr(routine, "CACHED_ELEMENTS", 0)
    made = noted(monkeypatch, piecewise.allocation, "empty_like", lambda like, dtype: dtype)
    pieces = closecall.compare(op, lambda x, w: op(x / 3 * 3, w), args)
    assert made
    assert pieces.verdict == whole.verdict == "rounding"
    assert "every op has a float64 shadow" in str(pieces)
    assert errors(pieces) == pytest.approx(errors(whole))


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda _: True)


def _reads_in_shadow_runs(depth, monkeypatch):
    reads, inside = [], []
    with monkeypatch.context() as patch:
        for name in ("cpu", "item", "tolist", "equal", "__bool__", "__int__", "__float__"):
            noted(patch, Tensor, name, lambda *_, name=name: inside and reads.append(name))
        dispatch = Observer.__torch_dispatch__

        def counted(*args, **kwargs):
            inside.append(None)
            try:
                return dispatch(*args, **kwargs)
            finally:
                inside.pop()

        patch.setattr(Observer, "__torch_dispatch__", counted)
        transfers = noted(patch, devices, "fetched", len)
        torch.manual_seed(0)
        layers = [nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu") for _ in range(depth)]
        model = nn.Sequential(*layers)
        report = closecall.compare(model, lambda x: model(x / 3 * 3), torch.randn(5, 2, 16))
    assert report.verdict == "rounding"
    return len(reads), sum(map(bool, transfers))


def test_an_accelerator_is_read_once_a_run_and_not_once_an_op(as_on_an_accelerator, monkeypatch):
    # For each side, one transfer has the fingerprints and one the checks for raw writes.
    assert _reads_in_shadow_runs(1, monkeypatch) == _reads_in_shadow_runs(3, monkeypatch) == (0, 4)


def test_a_fault_is_placed_from_values_that_were_read_late(as_on_an_accelerator):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(16, 2, 32, 0.0)
    port = copy.deepcopy(model)
    port.norm1.eps = 1e-6
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    assert closecall.compare(model, port, (torch.randn(5, 2, 16), mask)).culprit.module == "norm1"


def test_a_raw_write_to_an_input_before_any_op_has_read_it():
    def side(x):
        ctypes.memset(torch._C.TensorBase.data_ptr(x), 0, x.element_size())
        return x * 2

    report = closecall.compare(lambda x: x * 2, side, torch.randn(64))
    assert (report.verdict, report.culprit.op) == ("different", "a write through a raw pointer")


@pytest.mark.parametrize("on_accelerator", [False, True])
def test_a_raw_write_leaves_the_other_exact_values(on_accelerator, monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda _: on_accelerator)

    def side(x, factor):
        y = x * factor
        ctypes.memset(torch._C.TensorBase.data_ptr(y), 0, 4)
        return y + 1

    x = torch.randn(64)
    report = closecall.compare(lambda x: side(x, 3), lambda x: side(x / 7 * 7, 3), x)
    assert report.passed
    assert "a write through a raw pointer" in str(report)
    assert not closecall.compare(lambda x: x * 3 + 1, lambda x: side(x, 3), x).passed


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(2, 5000), st.sampled_from([torch.float32, torch.float64, torch.half]), st.data())
def test_the_sums_of_an_accelerator_show_a_swap_and_a_sign(length, dtype, data):
    values = torch.arange(length).remainder(1999).add(1).to(dtype)
    first = data.draw(st.integers(0, length - 2))
    before = checksums._column_sums(values.untyped_storage())
    swapped = values.clone()
    swapped[[first, first + 1]] = values[[first + 1, first]]
    for changed in (swapped, -values):
        assert not checksums._column_sums(changed.untyped_storage()).equal(before)
    assert checksums._column_sums(values.clone().untyped_storage()).equal(before)


def test_weights_are_put_back_from_disk(monkeypatch):
    monkeypatch.setattr(copies, "_ON_DISK_FROM", 0)
    written = noted(monkeypatch, copies, "_on_disk", len)
    weights = [torch.randn(301, 300).T, torch.randn(70_001).bfloat16()]
    expected = [weight.clone() for weight in weights]
    snapshot = Snapshot([], weights)
    for weight in weights:
        assert not snapshot.changed(weight, weight)
        weight.data.mul_(2)
        assert snapshot.changed(weight, weight)
    snapshot.restore()
    assert written == [2]
    assert all(map(torch.equal, weights, expected))


def test_without_a_disk_the_copies_stay_in_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(copies, "_ON_DISK_FROM", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    weight = torch.randn(300, 300)
    assert Snapshot([], [weight]).before(weight).equal(weight)


def test_results_that_cannot_fit_are_refused_before_any_shadow(monkeypatch):
    monkeypatch.setattr(free_memory, "free_bytes", lambda: 2e7)
    shadows = noted(monkeypatch, Observer, "watching", id)
    x = torch.randn(3_000_000)
    with pytest.raises(closecall.Error, match=r"at least 0.04 GB .* 0.02 GB is free.*backward="):
        closecall.compare(lambda x: x / 3, lambda x: x * (1 / 3), x)
    assert not shadows


def test_a_shadow_that_outgrows_the_memory_is_stopped(monkeypatch):
    monkeypatch.setattr(free_memory, "free_bytes", lambda: 2e7)

    def side(x):
        return (x[:, None] * x).mean()

    with pytest.raises(closecall.Error, match="GB is free"):
        closecall.compare(side, lambda x: side(x / 3 * 3), torch.randn(2000))


def test_the_limit_of_an_outer_cgroup_counts(monkeypatch, tmp_path):
    (tmp_path / "job" / "step").mkdir(parents=True)
    for group, limit in (("job", 9000), ("job/step", "max")):
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
        (tmp_path / group / "memory.stat").write_text("anon 2000\nfile 6000\n")
    (tmp_path / "memberships").write_text("3:cpu:/\n0::/job/step\n")
    monkeypatch.setattr(free_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(free_memory, "_MEMBERSHIPS", tmp_path / "memberships")
    assert list(free_memory._left_in_cgroups()) == [7000]


@pytest.mark.parametrize("shape", [(40_000,), (2000, 2)])
def test_a_long_list_of_numbers_is_one_result(shape):
    x = torch.randn(shape)

    def with_one_wrong(x):
        return (x / 3).flatten().index_fill(0, torch.tensor(77), 9).view(shape).tolist()

    report = closecall.compare(lambda x: (x / 3).tolist(), lambda x: (x * (1 / 3)).tolist(), x)
    assert (report.verdict, [t.shape for t in report.tensors]) == ("rounding", [shape])
    assert closecall.compare(lambda x: (x / 3).tolist(), with_one_wrong, x).verdict == "different"


def test_a_long_list_of_numbers_meets_one_of_tensors():
    x = torch.randn(1000)
    assert closecall.compare(lambda x: (x / 3).tolist(), lambda x: list(x / 3), x).passed
    assert not closecall.compare(lambda x: (x / 3).tolist(), lambda x: list(x / 4), x).passed
