"""Rules, called directly: most are for kernels that a CPU cannot run."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from closecall.shadow import rules
from closecall.shadow.call import Call, plan_for
from closecall.shadow.rules import attention
from closecall.types.devices import float64_device
from closecall.types.trace import Watch
from tests.shadow.native import TOLERANCE, Program, gap, unshadowed_ops

aten = torch.ops.aten


def by_rule(name, **values):
    """Takes the arguments that the op's schema has, and None for those not given."""
    if not hasattr(aten, name):
        pytest.skip(f"this PyTorch has no {name}")
    op = getattr(aten, name).default
    call = Call(op, tuple(values.get(argument) for argument in plan_for(op).arguments), {})
    with torch.no_grad():
        return rules.evaluate(call, call)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=TOLERANCE)


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize(("causal", "scale", "key_heads"), [(False, None, 4), (True, 0.3, 2)])
def test_attention_against_the_math_path(monkeypatch, kernel, causal, scale, key_heads):
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 120)
    operands = [leaf(2, 4, 5, 8), leaf(2, key_heads, 7, 8), leaf(2, key_heads, 7, 8)]
    seen = torch.ones(5, 7).tril((2 if kernel == "flash" else 0) if causal else 7)
    mask, bias = seen.log().double(), None
    if kernel != "flash":
        bias = leaf(2, 1, 5, 7)
        bias.detach()[0, 0, 1] = -torch.inf
        mask = mask + bias
    with sdpa_kernel(SDPBackend.MATH):
        wanted = F.scaled_dot_product_attention(*operands, mask, scale=scale, enable_gqa=True)
    given = dict(zip(("query", "key", "value"), operands, strict=True))
    given |= {"attn_bias": bias, "is_causal": causal, "scale": scale, "dropout_p": 0.0}
    name = f"_scaled_dot_product_{kernel}_attention"

    out, totals = by_rule(name, **given)
    assert_close(out, wanted)

    layout = {"flash": (2, 4, 5), "efficient": (2, 4, 32), "cudnn": (2, 4, 5, 1)}[kernel]
    upstream = torch.randn_like(out)
    given |= {"grad_out": upstream, "grad_out_": upstream, "grad_input_mask": [True] * 4}
    found = by_rule(f"{name}_backward", out=out, logsumexp=totals.fit(torch.zeros(layout)), **given)
    leaves = [*operands, bias] if kernel == "efficient" else operands
    assert_close(found, torch.autograd.grad(wanted, leaves, upstream))


def math_attention(operands, seen, bias=0):
    """On (position, head, feature), as the packed kernels take them."""
    with sdpa_kernel(SDPBackend.MATH):
        heads_first = (operand.transpose(-3, -2) for operand in operands)
        mask = seen.log().double() + bias
        return F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(-3, -2)


def assert_kernel_gives(kernel, wanted, given, layout, leaves):
    out, totals = by_rule(f"_{kernel}_attention_forward", **given)
    assert_close(out, wanted)
    upstream = torch.randn_like(out)
    given |= {"grad_out": upstream, "grad_out_": upstream, "out": out}
    given |= {"logsumexp": totals.fit(torch.zeros(layout))}
    assert_close(
        by_rule(f"_{kernel}_attention_backward", **given),
        torch.autograd.grad(wanted, leaves, upstream),
    )


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kernel", "settings", "band"),
    [
        ("flash", {"window_size_left": -1, "window_size_right": -1}, (-9, 9)),
        ("flash", {"is_causal": True}, (-9, 2)),
        ("flash", {"window_size_left": 1, "window_size_right": 1}, (1, 3)),
        ("efficient", {"custom_mask_type": 1}, (-9, 0)),
        ("efficient", {"custom_mask_type": 2}, (-9, 2)),
    ],
)
def test_the_kernels_behind_packed_attention(kernel, settings, band, packed):
    def seen(queries):
        return torch.ones(queries, queries + 2).triu(band[0]).tril(band[1])

    if packed:
        batch = [1] * (kernel == "efficient")
        query, key, value = leaves = [leaf(*batch, n, h, 8) for n, h in ((8, 4), (12, 2), (12, 2))]
        cuts = query.split([3, 5], -3), key.split([5, 7], -3), value.split([5, 7], -3)
        parts = [math_attention(one, seen(one[0].size(-3))) for one in zip(*cuts, strict=True)]
        wanted, layout = torch.cat(parts, -3), (4, 8) if kernel == "flash" else (2, 4, 32)
        starts = {"q": torch.tensor([0, 3, 8]), "k": torch.tensor([0, 5, 12])}
        given = {f"{p}_{n}": starts[n] for p in ("cum_seq", "cu_seqlens") for n in starts}
    else:
        leaves = [leaf(2, 5, 4, 8), leaf(2, 7, 2, 8), leaf(2, 7, 2, 8)]
        leaves += [leaf(2, 4, 5, 7)] * (kernel == "efficient")
        wanted = math_attention(leaves[:3], seen(5), *leaves[3:])
        layout, given = (2, 4, 5 if kernel == "flash" else 32), {"bias_requires_grad": True}
    given |= dict(zip(("query", "key", "value", "bias"), leaves, strict=False)) | settings
    assert_kernel_gives(kernel, wanted, given, layout, leaves)


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
@pytest.mark.parametrize("mask", ["causal", "bool", "float"])
def test_apples_attention_against_the_math_path(batch, mask):
    operands = [leaf(*batch, 4, 5, 8), leaf(*batch, 2, 7, 8), leaf(*batch, 2, 7, 6)]
    given = dict(zip(("query", "key", "value"), operands, strict=True))
    given["is_causal"] = mask == "causal"
    given["attn_mask"] = {"bool": torch.rand(5, 7) < 0.7, "float": leaf(5, 7)}.get(mask)
    with sdpa_kernel(SDPBackend.MATH):
        wanted = F.scaled_dot_product_attention(**given, enable_gqa=True)
    assert_close(by_rule("_scaled_dot_product_attention_math_for_mps", **given), (wanted,))


@pytest.mark.parametrize("shapes", [((), ()), ((4, 1), (1, 256)), ((4, 2), (2, 2))])
def test_a_scaled_product_is_that_of_the_scaled_values(shapes):
    matrices, scales = (leaf(4, 256), leaf(256, 256)), [leaf(*shape) for shape in shapes]
    given = dict(zip(("self", "mat2", "scale_a", "scale_b"), (*matrices, *scales), strict=True))
    if shapes[1] == (2, 2):
        scales = scales[0].kron(torch.ones(1, 128)), scales[1].kron(torch.ones(128, 128))
    wanted = (matrices[0] * scales[0]) @ (matrices[1] * scales[1])
    assert_close(by_rule("_scaled_mm", **given), wanted)


def test_a_scaled_grouped_product():
    left, right, rows, columns = leaf(8, 4), leaf(2, 4, 3), leaf(8), leaf(2, 3)
    given = {"self": left, "mat2": right, "scale_a": rows, "scale_b": columns}
    parts = (left * rows[:, None]).split([3, 5])
    wanted = torch.cat([part @ right[n] * columns[n] for n, part in enumerate(parts)])
    assert_close(by_rule("_scaled_grouped_mm", offs=torch.tensor([3, 8]), **given).values, wanted)


def test_a_device_without_float64_keeps_its_shadows_on_the_cpu(monkeypatch):
    monkeypatch.setattr(
        torch.xpu, "get_device_properties", lambda d: SimpleNamespace(has_fp64=d.index == 1)
    )
    homes = [float64_device.__wrapped__(torch.device(name)) for name in ("mps", "xpu:0", "xpu:1")]
    assert list(map(str, homes)) == ["cpu", "cpu", "xpu:1"]


@pytest.mark.parametrize("suffix", ["", "_backward"])
def test_attention_with_dropout_has_no_rule(suffix):
    with pytest.raises(NotImplementedError):
        by_rule(f"_scaled_dot_product_flash_attention{suffix}", dropout_p=0.1)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        (nn.RNN, 0, {"nonlinearity": "relu"}),
        (nn.RNN, 1, {"bias": False}),
        (nn.LSTM, 2, {}),
        (nn.LSTM, 2, {"proj_size": 2, "bias": False}),
        (nn.GRU, 3, {}),
    ],
)
@pytest.mark.parametrize("kernel", ["_cudnn_rnn", "miopen_rnn"])
def test_a_recurrent_kernel_against_the_module(kernel, kind, mode, options, packed):
    module = kind(3, 4, 2, batch_first=True, bidirectional=True, **options).double()
    weights = list(module.parameters())
    states = [leaf(4, 2, options.get("proj_size", 4)), *[leaf(4, 2, 4)] * (kind is nn.LSTM)]
    sizes = pack_padded_sequence(torch.zeros(5, 2), [5, 3]).batch_sizes
    frames = leaf(8, 3) if packed else leaf(2, 5, 3)
    output, last = module(
        PackedSequence(frames, sizes) if packed else frames,
        tuple(states) if kind is nn.LSTM else states[0],
    )
    wanted = (output.data if packed else output, *(last if kind is nn.LSTM else [last]))
    given = dict(zip(("hx", "cx"), states, strict=False))
    given |= {"input": frames, "weight": weights, "weight_stride0": len(weights) // 4}
    given |= {"mode": mode, "num_layers": 2, "batch_first": True, "bidirectional": True}
    given |= {"batch_sizes": sizes.tolist() if packed else [], "output_mask": [True] * 4}
    assert_close(by_rule(kernel, **given), wanted)

    upstream = [torch.randn_like(result) for result in wanted]
    given |= dict(zip(("grad_output", "grad_hy", "grad_cy"), upstream, strict=False))
    *found, found_weights = by_rule(f"{kernel}_backward", **given)
    assert_close(
        [*found[: 1 + len(states)], *found_weights],
        torch.autograd.grad(wanted, [frames, *states, *weights], upstream),
    )


def test_cudnn_batch_norm_against_the_module():
    module, x = nn.BatchNorm2d(3).double(), leaf(4, 3, 2, 2)
    given = {name: value.clone() for name, value in module.state_dict().items()}
    given |= {"input": x, "training": True, "exponential_average_factor": 0.1, "epsilon": 1e-5}
    wanted, (out, mean, spread) = module(x), by_rule("cudnn_batch_norm", **given)
    assert_close((out, given["running_var"]), (wanted, module.running_var))
    upstream = torch.randn_like(out)
    given |= {"grad_output": upstream, "save_mean": mean, "save_var": spread}
    assert_close(
        by_rule("cudnn_batch_norm_backward", **given),
        torch.autograd.grad(wanted, [x, *module.parameters()], upstream),
    )


def test_fused_rms_norm_against_the_function():
    x, weight = leaf(4, 3, 2), leaf(3, 2)
    given = {"input": x, "normalized_shape": [3, 2], "weight": weight, "eps": 1e-3}
    backward = {"grad_out": torch.randn_like(x)}
    if not hasattr(aten, "_fused_rms_norm_backward"):
        pytest.skip("this PyTorch has no fused RMS norm")
    wanted, (out, scale) = F.rms_norm(**given), by_rule("_fused_rms_norm", **given)
    assert_close(out, wanted)
    assert_close(
        by_rule("_fused_rms_norm_backward", rstd=scale.values, **given, **backward),
        torch.autograd.grad(wanted, [x, weight], backward["grad_out"]),
    )


def _singular(x):
    return torch.stack([x[0], x[1], x[0] + x[1] + x[2] * 1e-8])


def _grouped(x):
    experts = torch.stack([x, x / 3]).mT
    return torch._grouped_mm(x, experts, torch.tensor([3, 8], dtype=torch.int32)).sin()


def _scaled(x, dtype):
    left, right = (t.to(torch.float8_e4m3fn) for t in (x.repeat(2, 2), x.repeat(2, 2).T / 3))
    return torch._scaled_mm(left, right, x[0, 0] / 3, x[0, 1] / 3, out_dtype=dtype).float()


# A float64 run of these either does not exist or means something else.
CLOSE_TO_REAL = {
    "nan_to_num": lambda x: (x / 0).nan_to_num(),
    "nextafter": lambda x: (x.nextafter(x + 1) - x) * 1e7,
    "pinv": lambda x: torch.linalg.pinv(_singular(x)),
    "lstsq": lambda x: torch.linalg.lstsq(_singular(x), x[:3], driver="gelsd").solution,
    "oneDNN convolution": lambda x: torch.mkldnn_convolution(
        x[None, None], x[None, None, :3, :3], None, [1, 1], [2, 1], [1, 2], 1
    ),
    "batch norm": lambda x: aten._batch_norm_with_update(
        x, x[0], x[1], torch.zeros(8), torch.ones(8), 0.1, 1e-5
    )[0],
    "grouped product": _grouped,
    "scaled product": lambda x: _scaled(x, torch.float32),
    "scaled product in 8 bits": lambda x: _scaled(x, torch.float8_e4m3fn),
}


@pytest.mark.parametrize("name", CLOSE_TO_REAL)
def test_the_shadow_keeps_the_real_meaning(name):
    torch.manual_seed(0)
    program = Program(CLOSE_TO_REAL[name], (torch.randn(8, 8, requires_grad=name[0] == "g"),))
    try:
        plain = program.run()
    except Exception as error:
        if name == "grouped product" and torch.__version__ < (2, 9):
            pytest.skip(str(error))
        raise
    pinned = program.run(Watch.PINNED)
    assert unshadowed_ops(pinned) == []
    assert gap(pinned, plain) < 1e-5
