"""One small use of each part of Triton's language, beside the torch code that means the same."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

SIDE = 16


@triton.jit
def _merge(count, mean, squares, other_count, other_mean, other_squares):
    total, step = count + other_count, other_mean - mean
    squares += other_squares + step * step * count * other_count / total
    return total, mean + step * other_count / total, squares


@triton.jit
def _chain(gain, value, next_gain, next_value):
    return gain * next_gain, value * next_gain + next_value


@triton.jit
def _apply(X, Y, WHAT: tl.constexpr, SIDE: tl.constexpr):
    rows, columns = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    x = tl.load(X + rows * SIDE + columns)
    if WHAT == "methods":
        y = x.abs().sqrt() - x.max(1)[:, None] + x.sum(0, keep_dims=True) + x.T.sigmoid()
    elif WHAT == "argmax":
        top, place = tl.max(x, 1, return_indices=True)
        y = x * (top + place)[:, None]
    elif WHAT == "reduce":
        y = x * tl.reduce((x * 0 + 1, x, x * 0), 1, _merge)[2][:, None]
    elif WHAT == "scans":
        y = tl.associative_scan((x * 0 + 0.5, x), 1, _chain)[1] + tl.cumsum(x, 0, reverse=True)
    elif WHAT == "sort":
        y = tl.sort(x, 1) * 3
    elif WHAT == "steps":
        y = tl.floor(x * 3) + (x * 5).to(tl.int32) + x % 0.75 + tl.clamp(x, -0.5, 0.25)
    elif WHAT == "float8":
        y = x.to(tl.float8e5).to(tl.float32) * 3
    elif WHAT == "bits":
        y = (x.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True) * 3
    elif WHAT == "pairs":
        even, odd = tl.split(tl.reshape(x, (SIDE, SIDE // 2, 2)))
        y = tl.reshape(tl.join(-odd, even * 3), (SIDE, SIDE))
    elif WHAT == "libdevice":
        y = libdevice.pow(tl.abs(x), 1.5) + libdevice.log1p(x * x) + libdevice.rint(x) + tl.erf(x)
    elif WHAT == "python":
        y = tl.where(rows > 2 and not columns > 9 or x > 1, x, max(x, 0.5))  # noqa: RUF021
        for step in range(3):
            y += step.to(tl.float32) / 4
    elif WHAT == "integers":
        y = x * ((rows - 7) // 3 + (columns - 7) % 3 + ((rows - 8) >> 1) + (columns << 2))
    tl.store(Y + rows * SIDE + columns, y)


@triton.jit
def _locked_sum(X, Y, LOCK, SIDE: tl.constexpr):
    columns = tl.arange(0, SIDE)
    row = tl.load(X + tl.program_id(0) * SIDE + columns)
    tl.atomic_max(Y + SIDE + columns, row)
    while tl.atomic_cas(LOCK, 0, 1) == 1:
        pass
    tl.store(Y + columns, tl.load(Y + columns, volatile=True) + row)
    tl.debug_barrier()
    tl.atomic_xchg(LOCK, 0)


def run(what, x):
    y = torch.zeros_like(x)
    if what == "lock":
        _locked_sum[(SIDE,)](x, y, x.new_zeros(1, dtype=torch.int32), SIDE)
    else:
        _apply[(1,)](x, y, what, SIDE)
    return y


def _grid(x):
    positions = torch.arange(SIDE, device=x.device)
    return positions[:, None], positions[None, :]


def _scans(x):
    rows, columns = _grid(x)
    return x @ (0.5 ** (columns - rows).to(x)).triu() + x.flip(0).cumsum(0).flip(0)


def _python(x):
    rows, columns = _grid(x)
    return x.where((rows > 2) & (columns <= 9) | (x > 1), x.clamp(min=0.5)) + 0.75


def _integers(x):
    rows, columns = _grid(x)
    quotient = (rows - 7).div(3, rounding_mode="trunc")
    return x * (quotient + (columns - 7).fmod(3) + (rows - 8) // 2 + columns * 4)


MEANINGS = {
    "methods": lambda x: x.abs().sqrt() - x.amax(1, True) + x.sum(0) + x.T.sigmoid(),
    "argmax": lambda x: x * (x.amax(1, True) + x.argmax(1, True)),
    "reduce": lambda x: x * x.var(1, correction=0, keepdim=True) * SIDE,
    "scans": _scans,
    "sort": lambda x: x.sort(1).values * 3,
    "steps": lambda x: (x * 3).floor() + (x * 5).int() + x.fmod(0.75) + x.clamp(-0.5, 0.25),
    "float8": lambda x: x.to(torch.float8_e5m2).float() * 3,
    "bits": lambda x: x.abs() * 3,
    "pairs": lambda x: torch.stack([-x[:, 1::2], x[:, ::2] * 3], -1).flatten(1),
    "libdevice": lambda x: x.abs() ** 1.5 + (x * x).log1p() + x.round() + x.erf(),
    "python": _python,
    "integers": _integers,
    "lock": lambda x: torch.cat([x.sum(0, True), x.amax(0, True).relu(), x[2:] * 0]),
}
