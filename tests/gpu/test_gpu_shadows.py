"""The shadows of fused GPU kernels, against the same maths in native float64."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from closecall.types.trace import Watch
from tests.gpu.models import GPU, convnet, randn
from tests.shadow.native import TOLERANCE, Program, gap, unshadowed_ops

FLASH, EFFICIENT, CUDNN = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
)


def assert_shadowed(program, kernel):
    exact = program.run(Watch.EXACT)
    assert any(kernel in node.op for node in exact.nodes), {node.op for node in exact.nodes}
    assert unshadowed_ops(exact) == []
    assert gap(exact, program.native()) < TOLERANCE


@pytest.mark.parametrize(
    ("backend", "dtype", "form"),
    [
        *((b, torch.bfloat16, f) for b in (FLASH, EFFICIENT, CUDNN) for f in ("plain", "causal")),
        (FLASH, torch.float16, "grouped"),
        (FLASH, torch.float16, "odd width"),
        (EFFICIENT, torch.float32, "bias"),
        (EFFICIENT, torch.float16, "mask"),
        (EFFICIENT, torch.float16, "causal, fewer queries"),
        (CUDNN, torch.float16, "mask"),
        (CUDNN, torch.float16, "grouped"),
        (CUDNN, torch.float16, "causal, fewer queries"),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_attention(backend, dtype, form):
    width, heads = 20 if form == "odd width" else 64, 2 if form == "grouped" else 4
    queries = 19 if "fewer" in form else 37
    operands = [randn(2, 4, queries, width, dtype=dtype)]
    operands += [randn(2, heads, 37, width, dtype=dtype) for _ in range(2)]
    if form == "bias":
        operands.append(randn(1, 4, 37, 37, dtype=dtype))
    if form == "mask":
        operands.append((torch.rand(2, 1, 37, 37) < 0.7).to(GPU))

    def attend(*operands):
        with sdpa_kernel(SDPBackend.MATH if operands[0].dtype is torch.float64 else backend):
            return F.scaled_dot_product_attention(
                *operands, is_causal="causal" in form, enable_gqa=form == "grouped"
            )

    assert_shadowed(Program(attend, tuple(operands)), backend.name.lower())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(8, 16, 2, bidirectional=True, batch_first=True),
        lambda: nn.LSTM(8, 16, proj_size=4, bias=False),
        lambda: nn.GRU(8, 16, 2),
        lambda: nn.RNN(8, 16),
    ],
)
def test_recurrent_networks(make, dtype):
    program = Program(make().to(GPU, dtype), (randn(5, 3, 8, dtype=dtype),))
    assert_shadowed(program, "_cudnn_rnn_backward")


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_recurrent_cells(cell):
    assert_shadowed(Program(cell(8, 16).to(GPU), (randn(3, 8),)), "_thnn_fused")


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_convolutions_and_batch_norm(dtype, training):
    model = convnet().to(GPU, dtype, memory_format=torch.channels_last).train(training)
    assert_shadowed(Program(model, (randn(4, 16, 12, 12, dtype=dtype),)), "batch_norm")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rms_norm(dtype):
    norm = nn.RMSNorm(64, eps=1e-5).to(GPU, dtype)
    assert_shadowed(Program(norm, (randn(3, 5, 64, dtype=dtype),)), "_fused_rms_norm_backward")


def test_the_connectionist_loss():
    labels = torch.randint(1, 6, (8,), dtype=torch.int32)

    def loss(scores):
        lengths = torch.tensor([[12, 12], [4, 4]], dtype=torch.int32)
        return F.ctc_loss(scores.log_softmax(-1), labels, *lengths)

    assert_shadowed(Program(loss, (randn(12, 2, 6),)), "ctc_loss")


def test_a_product_into_a_wider_dtype():
    def product(a, b):
        return a @ b if a.dtype is torch.float64 else torch.mm(a, b, out_dtype=torch.float32)

    operands = tuple(randn(32, 32, dtype=torch.bfloat16) for _ in range(2))
    assert_shadowed(Program(product, operands, backward=False), "mm")


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_across_two_devices(reentrant):
    def function(x):
        inner = checkpoint(lambda x: x.sin().cpu().exp().to(GPU), x, use_reentrant=reentrant)
        return inner * x.cpu().tanh().to(GPU)

    assert_shadowed(Program(function, (randn(8, 8),)), "tanh_backward")


def test_another_stream():
    def function(x):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = (x @ x).tanh()
        torch.cuda.current_stream().wait_stream(side)
        return (y @ x).to("cpu", non_blocking=False)

    assert_shadowed(Program(function, (randn(64, 64),)), "tanh_backward")
