"""Triton kernels for the tests. Each wrapper is correct unless an option plants a fault.

A line that a test expects to be blamed ends in a comment that names it.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.libdevice import rsqrt


@triton.jit
def _softmax(source, target, width, stride, BLOCK: tl.constexpr, PAD: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(source + row * stride + columns, inside, other=PAD).to(tl.float32)  # softmax load
    powers = tl.exp(x - tl.max(x))
    tl.store(target + row * width + columns, powers / tl.sum(powers), inside)  # softmax store


def softmax(x, pad=float("-inf"), skipped_rows=0, stride=None):
    y, width = x.new_empty(x.shape), x.size(1)
    block = triton.next_power_of_2(width)
    _softmax[(len(x) - skipped_rows,)](x, y, width, stride or x.stride(0), block, pad)
    return y


@triton.jit
def _guarded_softmax(source, target, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * width + columns, columns < width
    x = tl.load(source + places, inside, other=float("-inf")).to(tl.float32)
    powers = tl.exp(x - tl.max(x))
    total = tl.sum(powers)
    total += 0.01  # guard
    tl.store(target + places, powers / total, inside)


def guarded_softmax(x):
    y = torch.empty_like(x)
    _guarded_softmax[(len(x),)](x, y, x.size(1), triton.next_power_of_2(x.size(1)))
    return y


@triton.jit
def _norm(X, W, Y, R, width, eps, gain, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * width + columns, columns < width
    x = tl.load(X + places, inside, other=0.0).to(tl.float32)
    square = tl.sum(x * x) / width
    scale = rsqrt(square + eps)  # epsilon
    tl.store(R + tl.program_id(0), scale)
    normed = x * scale
    if gain != 1:
        normed *= gain  # gain
    weight = tl.load(W + columns, inside)
    tl.store(Y + places, normed.to(weight.dtype) * weight, inside)


@triton.jit
def _norm_backward(X, W, R, DY, DX, DW, width, count, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * width + columns, columns < width
    x, dy = tl.load(X + places, inside, other=0.0), tl.load(DY + places, inside, other=0.0)
    scale = tl.load(R + tl.program_id(0))
    normed, pulled = x * scale, dy.to(tl.float32) * tl.load(W + columns, inside, other=0.0)
    tl.atomic_add(DW + columns, dy * normed, inside)
    tl.store(DX + places, scale * (pulled - normed * tl.sum(pulled * normed) / count), inside)  # dx


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps, gain, miscount):
        x, width = x.contiguous(), x.size(-1)
        y, scales = torch.empty_like(x), x.new_empty(x.numel() // width, dtype=torch.float32)
        ctx.block, ctx.miscount = triton.next_power_of_2(width), miscount
        _norm[(len(scales),)](x, weight, y, scales, width, eps, gain, ctx.block)
        ctx.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, scales = ctx.saved_tensors
        dx, dw, width = torch.empty_like(x), torch.zeros_like(weight).float(), x.size(-1)
        given = x, weight, scales, dy.contiguous(), dx, dw
        _norm_backward[(len(scales),)](*given, width, width - ctx.miscount, ctx.block)
        return dx, dw.to(weight.dtype), None, None, None


def rms_norm(x, weight, eps=1e-5, gain=1.0, miscount=0):
    return _Norm.apply(x, weight, eps, gain, miscount)


def torch_rms_norm(x, weight, eps=1e-5):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


@triton.jit
def _product(A, B, C, M, N, K, SUM: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), SUM)
    for start in range(0, K, 16):
        k = start + tl.arange(0, 16)
        a = tl.load(A + rows * K + k[None, :], rows < M and k[None, :] < K, other=0.0)
        b = tl.load(B + k[:, None] * N + columns, (k[:, None] < K) & (columns < N), other=0.0)
        total += tl.dot(a, b, input_precision=PRECISION).to(SUM)  # accumulator
    tl.store(C + rows * N + columns, total, (rows < M) & (columns < N))


def product(a, b, accumulator=tl.float32, precision="ieee"):
    (m, k), n = a.shape, b.size(1)
    c = a.new_empty(m, n)
    grid = triton.cdiv(m, 32), triton.cdiv(n, 32)
    _product[grid](a, b, c, m, n, k, accumulator, precision, 32)
    return c


@triton.autotune(
    [triton.Config({"BLOCK": size}) for size in (512, 1024)], ["count"], restore_value=["source"]
)
@triton.jit
def _swish(source, target, count, slope, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + places, places < count).to(tl.float32)
    y = x * tl.sigmoid(slope * x)  # slope
    tl.store(target + places, y, places < count if MASKED else None)  # swish store


def swish(x, slope=1.0, out=None, masked=True):
    y = torch.empty_like(x) if out is None else out
    _swish[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel(), slope, masked)
    return y


@triton.jit
def _column_sums(source, target, HOW: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    row = tl.load(source + tl.program_id(0) * WIDTH + columns)
    if HOW == "zeroed by the first" and tl.program_id(0) == 0:
        tl.store(target + columns, 0.0)
    if HOW == "plain":
        tl.store(target + columns, tl.load(target + columns) + row)  # plain add
    else:
        tl.atomic_add(target + columns, row)  # atomic add


def column_sums(x, how="atomic"):
    sums = x.new_empty(x.size(1)) if how == "unwritten" else x.new_zeros(x.size(1))
    _column_sums[(len(x),)](x, sums, how, x.size(1))
    return sums


@triton.jit
def _tanh(source, target, ASSEMBLY: tl.constexpr, COUNT: tl.constexpr):
    x = tl.load(source + tl.arange(0, COUNT))
    y = libdevice.tanh(x)
    if ASSEMBLY:
        y = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [y], tl.float32, True, 1)
    tl.store(target + tl.arange(0, COUNT), y)


def tanh(x, assembly=False):
    y = torch.empty_like(x)
    _tanh[(1,)](x, y, assembly, x.numel())
    return y


@triton.jit
def _square(source, target, slopes, COUNT: tl.constexpr):
    x = tl.load(source + tl.arange(0, COUNT))
    tl.store(target, tl.sum(x * x))
    tl.store(slopes + tl.arange(0, COUNT), 2 * x)


class SquaredNorm(torch.autograd.Function):
    """Like a fused loss, it finds its gradient in the forward kernel."""

    @staticmethod
    def forward(ctx, x, scaled):
        total, ctx.slopes, ctx.scaled = x.new_empty(()), torch.empty_like(x), scaled
        _square[(1,)](x, total, ctx.slopes, x.numel())
        return total

    @staticmethod
    def backward(ctx, incoming):
        return ctx.slopes * incoming if ctx.scaled else ctx.slopes, None
