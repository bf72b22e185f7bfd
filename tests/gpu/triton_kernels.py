import torch
import triton
import triton.language as tl


@triton.jit
def _softmax(source, target, width, BLOCK: tl.constexpr, PAD: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(source + places, inside, other=PAD).to(tl.float32)
    powers = tl.exp(row - tl.max(row))
    tl.store(target + places, powers / tl.sum(powers), inside)


def softmax(x, pad=float("-inf"), skipped_rows=0):
    y = torch.empty_like(x)
    _softmax[(len(x) - skipped_rows,)](x, y, x.size(1), triton.next_power_of_2(x.size(1)), pad)
    return y


@triton.jit
def _product(left, right, target, SIZE: tl.constexpr, PRECISION: tl.constexpr):
    places = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    found = tl.dot(tl.load(left + places), tl.load(right + places), input_precision=PRECISION)
    tl.store(target + places, found)


def product(a, b, precision):
    y = torch.empty_like(a)
    _product[(1,)](a, b, y, len(a), precision)
    return y


@triton.autotune(
    [triton.Config({"BLOCK": size}) for size in (128, 256)], ["count"], restore_value=["source"]
)
@triton.jit
def _swish(source, target, count, slope, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + places, places < count).to(tl.float32)
    tl.store(target + places, x * tl.sigmoid(slope * x), places < count)


def swish(x, slope=1.0, out=None):
    y = torch.empty_like(x) if out is None else out
    _swish[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel(), slope)
    return y
