"""Running the two-sided comparison inside a study that has one side, or many."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.align.names import unwrapped
from closecall.judge.asks import Inquiry
from closecall.judge.comparison import Options, judge_pair
from closecall.types.errors import SideError
from closecall.types.finding import Finding
from closecall.types.trace import Trace, Watch


class Relayed(NamedTuple):
    finding: Finding
    # The first plain run of the reference and of the candidate.
    plain: tuple[Trace, Trace]


def relay(
    options: Options, sides: tuple[int, int], plain: Sequence[Trace] = ()
) -> Inquiry[Relayed]:
    """Compare two of the study's sides. `plain` are runs already made, to be judged as they are."""
    inquiry = judge_pair(options)
    first: dict[int, Trace] = {}
    try:
        ask = next(inquiry)
        while True:
            opening = ask.side not in first and ask.request.watch is Watch.PLAIN
            try:
                if opening and plain:
                    trace = plain[ask.side]
                else:
                    trace = yield ask._replace(side=sides[ask.side])
            except SideError as error:
                ask = inquiry.throw(error)
            else:
                if opening:
                    first[ask.side] = trace
                ask = inquiry.send(trace)
    except StopIteration as finished:
        return Relayed(finished.value, (first[0], first[1]))


def names_that_fit(names: Mapping[str, str], trace: Trace) -> dict[str, str]:
    """One mapping serves several candidates. Each takes the entries that it has a tensor for."""
    held = [f"{way}." for name in trace.state.tensors for way in (name, unwrapped(name))]
    return {
        own: theirs
        for own, theirs in names.items()
        if not own or any(name.startswith(f"{own}.") for name in held)
    }


def digest(tensor: Tensor) -> bytes:
    """Equal for equal bits, so that results can be told apart without being kept."""
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().flatten()
    data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    made = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    made.update(data.data)
    return made.digest()
