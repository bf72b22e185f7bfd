"""Seven Triton ops. Each is correct when `fault` is empty, and has that fault otherwise."""

import torch
import triton
import triton.language as tl

WIDEST_BLOCK = 1024


def dense(tensor, fault, unless):
    return tensor if fault == unless else tensor.contiguous()


def blocks(width, fault=""):
    """The block for a row, and how much of the row the kernel's loop covers."""
    block = min(triton.next_power_of_2(width), WIDEST_BLOCK)
    return block, min(width, WIDEST_BLOCK) if fault == "long rows" else width


def rows_of(x):
    return (x.numel() // x.size(-1),)


@triton.jit
def _softmax(X, MASK, Y, width, reach, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    start, lanes = tl.program_id(0) * width, tl.arange(0, BLOCK)
    top = tl.full((), 0.0 if FAULT == "overflow" else -float("inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    pad: tl.constexpr = 0.0 if FAULT == "padding" else -float("inf")
    for first in range(0, reach, BLOCK):
        inside = first + lanes < width
        x = tl.load(X + start + first + lanes, inside, other=pad).to(tl.float32)
        if MASK is not None:
            x = tl.where(tl.load(MASK + start + first + lanes, inside, other=1), x, -float("inf"))
        new = top if FAULT == "overflow" else tl.maximum(top, tl.max(x))
        shift = tl.where(new == -float("inf"), 0.0, new)
        total, top = total * tl.exp(top - shift) + tl.sum(tl.exp(x - shift)), new
    for first in range(0, width, BLOCK):
        inside = first + lanes < width
        y = tl.exp(tl.load(X + start + first + lanes, inside).to(tl.float32) - top) / total
        if MASK is not None:
            on = tl.load(MASK + start + first + lanes, inside)
            y = y * on if FAULT == "masks" else tl.where(on, y, 0.0)
        tl.store(Y + start + first + lanes, y, inside)


def softmax(x, mask=None, *, fault=""):
    x, y = dense(x, fault, "input strides"), x.new_empty(x.shape)
    mask = None if mask is None else mask.expand(x.shape).contiguous()
    block, reach = blocks(x.size(-1), fault)
    _softmax[rows_of(x)](x, mask, y, x.size(-1), reach, fault, block)
    return y


@triton.jit
def _norm(X, W, B, Y, STATS, width, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    inside = lanes < width
    x = tl.load(X + row * width + lanes, inside, other=0.0).to(tl.float32)
    mean = tl.sum(x) / width
    centred = x - mean if FAULT == "padding" else tl.where(inside, x - mean, 0.0)
    if FAULT == "cancellation":
        variance = tl.sum(x * x) / width - mean * mean
    else:
        variance = tl.sum(centred * centred) / width
    scale = tl.rsqrt(variance + 1e-5)
    weight, bias = tl.load(W + lanes, inside), tl.load(B + lanes, inside)
    y = (centred * scale + bias) * weight if FAULT == "weights" else centred * scale * weight + bias
    tl.store(Y + row * width + lanes, y, inside)
    tl.store(STATS + 2 * row, mean)
    tl.store(STATS + 2 * row + 1, scale)


@triton.jit
def _norm_backward(X, W, STATS, DY, DX, DW, DB, width, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    inside = lanes < width
    x = tl.load(X + row * width + lanes, inside, other=0.0).to(tl.float32)
    dy = tl.load(DY + row * width + lanes, inside, other=0.0).to(tl.float32)
    mean, scale = tl.load(STATS + 2 * row), tl.load(STATS + 2 * row + 1)
    normed = tl.where(inside, (x - mean) * scale, 0.0)
    pulled = dy if FAULT == "weights in backward" else dy * tl.load(W + lanes, inside, other=0.0)
    dx = pulled - (normed * tl.sum(pulled * normed) + tl.sum(pulled)) / width
    tl.store(DX + row * width + lanes, dx * scale, inside)
    tl.atomic_add(DW + lanes, dy * normed, inside)
    tl.atomic_add(DB + lanes, dy, inside)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, fault):
        x, weight, width = dense(x, fault, "input strides"), weight.contiguous(), x.size(-1)
        y, stats = x.new_empty(x.shape), x.new_empty(*rows_of(x), 2, dtype=torch.float32)
        ctx.rest = width, fault, triton.next_power_of_2(width)
        _norm[rows_of(x)](x, weight, bias.contiguous(), y, stats, *ctx.rest)
        ctx.save_for_backward(x, weight, stats)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, stats = ctx.saved_tensors
        dx, sums = x.new_empty(x.shape), x.new_zeros(2, len(weight), dtype=torch.float32)
        dy = dense(dy, ctx.rest[1], "gradient strides")
        _norm_backward[rows_of(x)](x, weight, stats, dy, dx, *sums, *ctx.rest)
        return dx, *sums.to(weight.dtype), None


def layer_norm(x, weight, bias, *, fault=""):
    return _Norm.apply(x, weight, bias, fault)


@triton.jit
def _gate(A, B, DY, FIRST, SECOND, count, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = None if FAULT == "tail" else places < count
    a, b = tl.load(A + places, inside).to(tl.float32), tl.load(B + places, inside).to(tl.float32)
    sigmoid = tl.exp(a) / (1 + tl.exp(a)) if FAULT == "overflow" else tl.sigmoid(a)
    if DY is None:
        tl.store(FIRST + places, a * sigmoid * b, inside)
    else:
        dy = tl.load(DY + places, inside).to(tl.float32)
        tl.store(FIRST + places, dy * b * sigmoid * (1 + a * (1 - sigmoid)), inside)
        tl.store(SECOND + places, dy * a * sigmoid, inside)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, fault):
        a, b, y = a.contiguous(), dense(b, fault, "input strides"), a.new_empty(a.shape)
        ctx.fault, ctx.grid = fault, (triton.cdiv(a.numel(), 512),)
        _gate[ctx.grid](a, b, None, y, None, a.numel(), fault, 512)
        ctx.save_for_backward(a, b)
        return y

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        da, db = torch.empty_like(a), torch.empty_like(a)
        _gate[ctx.grid](
            a, b, dense(dy, ctx.fault, "gradient strides"), da, db, a.numel(), ctx.fault, 512
        )
        return da, db, None


def swiglu(a, b, *, fault=""):
    assert a.shape == b.shape
    return _Gate.apply(a, b, fault)


@triton.jit
def _loss(X, LABELS, LOSSES, width, reach, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    top, total = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.float32)
    for first in range(0, reach, BLOCK):
        x = tl.load(X + row * width + first + lanes, first + lanes < width, other=-float("inf"))
        new = tl.maximum(top, tl.max(x).to(tl.float32))
        shift = tl.where(new == -float("inf"), 0.0, new)
        total, top = total * tl.exp(top - shift) + tl.sum(tl.exp(x - shift)), new
    label = tl.load(LABELS + row)
    chosen = tl.load(X + row * width + label, label >= 0).to(tl.float32)
    tl.store(LOSSES + row, tl.where(label >= 0, tl.log(total) + (top - chosen), 0.0))


def cross_entropy(x, labels, *, fault=""):
    losses, (block, reach) = x.new_empty(len(x), dtype=torch.float32), blocks(x.size(1), fault)
    _loss[rows_of(x)](x.contiguous(), labels.contiguous(), losses, x.size(1), reach, fault, block)
    return (losses.sum() / (len(x) if fault == "masks" else (labels >= 0).sum())).to(x.dtype)


@triton.jit
def _linear(A, B, C, M, N, K, steps, am, ak, bk, bn, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in range(steps):
        k = step * BLOCK + tl.arange(0, BLOCK)
        a = tl.load(A + rows * am + k[None, :] * ak, (rows < M) & (k[None, :] < K), other=0.0)
        b = tl.load(B + k[:, None] * bk + columns * bn, (k[:, None] < K) & (columns < N), other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(C + rows * N + columns, total, (rows < M) & (columns < N))


def matmul(a, b, *, fault=""):
    (m, k), n = a.shape, b.size(1)
    c, steps = a.new_empty(m, n), k // 64 if fault == "tail" else triton.cdiv(k, 64)
    strides = (n, 1) if fault == "input strides" else b.stride()
    _linear[triton.cdiv(m, 64), triton.cdiv(n, 64)](
        a, b, c, m, n, k, steps, *a.stride(), *strides, 64
    )
    return c


@triton.jit
def _largest(X, TOPS, PLACES, width, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * width + lanes, lanes < width, other=-float("inf")).to(tl.float32)
    top = tl.maximum(tl.max(x), 0.0) if FAULT == "signs" else tl.max(x)
    hits = (x == top) & (lanes < width)
    first, last = tl.min(tl.where(hits, lanes, width)), tl.max(tl.where(hits, lanes, 0))
    tl.store(TOPS + row, top)
    tl.store(PLACES + row, last if FAULT == "ties" else first)


def row_max(x, *, fault=""):
    tops, places = x.new_empty(x.shape[:-1]), x.new_empty(x.shape[:-1], dtype=torch.int64)
    block = triton.next_power_of_2(x.size(-1))
    _largest[rows_of(x)](x.contiguous(), tops, places, x.size(-1), fault, block)
    return tops, places


@triton.jit
def _spread(X, Y, width, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * width + lanes, lanes < width, other=0.0).to(tl.float32)
    mean = tl.sum(x) / width
    centred = tl.where(lanes < width, x - mean, 0.0)
    squares = (
        tl.sum(x * x) - width * mean * mean
        if FAULT == "cancellation"
        else tl.sum(centred * centred)
    )
    tl.store(Y + row, squares / (width - 1))


def variance(x, *, fault=""):
    y = x.new_empty(x.shape[:-1])
    _spread[rows_of(x)](x.contiguous(), y, x.size(-1), fault, triton.next_power_of_2(x.size(-1)))
    return y
