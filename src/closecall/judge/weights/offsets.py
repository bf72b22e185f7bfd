"""Tracing the bytes of a damaged tensor to the place in the reference's memory that they are from.

A few 8-byte words are sampled from each damaged tensor, and looked up in one pass over that memory.
Each hit is then extended in both directions, for as long as the bytes agree.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from closecall.judge.weights.blocks import BLOCK, MIXER, Array
from closecall.judge.weights.explanation import Explanation
from closecall.judge.weights.memory import extent, storages
from closecall.types.wording import count, some

_WORD = 8
# Looking up this many words takes about 0.1 s. Larger memories are sampled at a wider stride.
_WORDS_SCANNED = 2**24
# Each tensor is sampled in this many places, since its parts may have different sources.
_SAMPLES = 3
# Words such as small integers occur all over. A few hits of each are enough.
_HITS = 4
# A run must be too long and too varied to occur by chance, even among bfloat16 values.
_SHORTEST_RUN, _FEWEST_DISTINCT_BYTES = 16, 8
_FILTER_BITS = 22

_ADVICE = "Check how the loader or the copy treats storage offsets and strides."


class _Run(NamedTuple):
    """Bytes `start` to `end` of a damaged tensor are those `shift` further on in a storage."""

    start: int
    end: int
    storage: int
    shift: int


def explain_offsets(
    reference: Mapping[str, Tensor], damaged: Mapping[str, Tensor]
) -> dict[str, Explanation]:
    if not damaged:
        return {}
    groups = storages(reference)
    memories = [_storage_bytes(reference[names[0]]) for names in groups]
    homes = {name: number for number, names in enumerate(groups) for name in names}
    stride = 1 + sum(map(len, memories)) // _WORD // _WORDS_SCANNED
    samples: dict[int, list[tuple[str, int]]] = defaultdict(list)
    for name, tensor in damaged.items():
        for word, position in _samples(_own_bytes(tensor), stride):
            if len(samples[word]) < _HITS * _SAMPLES:
                samples[word].append((name, position))
    leads: dict[str, dict[tuple[int, int], int]] = defaultdict(dict)
    for word, storage, found_at in _scan(memories, list(samples), stride):
        for name, position in samples[word]:
            leads[name].setdefault((storage, found_at - position), position)
    explanations = {}
    for name, found in leads.items():
        own, home = _own_bytes(damaged[name]), (homes.get(name), _start(reference[name]))
        runs = [
            run
            for (storage, shift), position in found.items()
            if (run := _run(own, memories[storage], storage, shift, position))
        ]
        if any((run.storage, run.shift) != home for run in runs):
            explanations[name] = _explain_runs(name, own, _disjoint(runs), reference, groups)
    return explanations


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _storage_bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _own_bytes(tensor: Tensor) -> Tensor:
    """In the order of memory, where the tensor fills a stretch of it."""
    span = extent(tensor)
    if span.dense:
        return _storage_bytes(tensor)[_start(tensor) :][: span.end - span.start]
    return tensor.contiguous().view(-1).view(torch.uint8)


def _array(data: Tensor) -> Array:
    return data.cpu().numpy()


def _samples(own: Tensor, stride: int) -> Iterator[tuple[int, int]]:
    """Words at every byte of a stretch, so that one of them lines up with a scanned word."""
    reach = _WORD * stride
    first, end = _written_span(own)
    room = max(end - first - reach - _WORD + 1, 0)
    for start in sorted({first + room * step // (_SAMPLES - 1) for step in range(_SAMPLES)}):
        stretch = _array(own[start : start + reach + _WORD - 1]).tobytes()
        for at in range(len(stretch) - _WORD + 1):
            word = stretch[at : at + _WORD]
            if word[: _WORD // 2] != word[_WORD // 2 :]:
                yield int(np.frombuffer(word, np.uint64)[0]), start + at


def _written_span(own: Tensor) -> tuple[int, int]:
    """Without the zeros at either end, which could have come from anywhere."""
    blocks = range(0, len(own), BLOCK)
    ends = []
    for order, pick in ((blocks, 0), (blocks[::-1], -1)):
        for at in order:
            if len(found := np.flatnonzero(_array(own[at : at + BLOCK]))):
                ends.append(at + int(found[pick]))
                break
    return (ends[0], ends[1] + 1) if ends else (0, 0)


def _scan(memories: list[Tensor], words: list[int], stride: int) -> Iterator[tuple[int, int, int]]:
    """Word, storage and byte position of each hit."""
    drop = np.uint64(64 - _FILTER_BITS)
    wanted = np.zeros(2**_FILTER_BITS, bool)
    wanted[(np.array(words, np.uint64) * MIXER) >> drop] = True
    remaining = dict.fromkeys(words, _HITS)
    for storage, memory in enumerate(memories):
        for start in range(0, len(memory), BLOCK * _WORD * stride):
            data = _array(memory[start : start + BLOCK * _WORD * stride])
            scanned = data[: len(data) // _WORD * _WORD].view(np.uint64)[::stride]
            hits = np.flatnonzero(wanted[(scanned * MIXER) >> drop])
            # One hit of a word per block keeps repetitive data from flooding this loop.
            found, first = np.unique(scanned[hits], return_index=True)
            for word, at in zip(found.tolist(), hits[first].tolist(), strict=True):
                if remaining.get(word):
                    remaining[word] -= 1
                    yield word, storage, start + at * stride * _WORD


def _run(own: Tensor, memory: Tensor, storage: int, shift: int, seen_at: int) -> _Run | None:
    """The stretch around a hit in which the bytes agree."""
    start, end = max(0, -shift), min(len(own), len(memory) - shift)

    def mismatches(low: int, high: int) -> Array:
        differ = _array(own[low:high]) != _array(memory[low + shift : high + shift])
        return np.flatnonzero(differ) + low

    for at in range(seen_at, end, BLOCK):
        if len(found := mismatches(at, min(at + BLOCK, end))):
            end = int(found[0])
            break
    for at in range(seen_at, start, -BLOCK):
        if len(found := mismatches(max(at - BLOCK, start), at)):
            start = int(found[-1]) + 1
            break
    varied = len(np.unique(_array(own[start:end][:BLOCK]))) >= _FEWEST_DISTINCT_BYTES
    return _Run(start, end, storage, shift) if end - start >= _SHORTEST_RUN and varied else None


def _disjoint(runs: list[_Run]) -> list[_Run]:
    kept: list[_Run] = []
    for run in sorted(runs, key=lambda run: run.start - run.end):
        # Neighbouring runs can agree on a few bytes of each other by chance.
        if all(min(run.end, other.end) - max(run.start, other.start) < _WORD for other in kept):
            kept.append(run)
    return sorted(kept)


def _explain_runs(
    name: str,
    own: Tensor,
    runs: list[_Run],
    reference: Mapping[str, Tensor],
    groups: list[list[str]],
) -> Explanation:
    size = reference[name].element_size()
    parts, position, misplaced = [], 0, False
    for run in runs:
        parts += _filler(own[position : run.start])
        position = run.end
        low, high = run.start + run.shift, run.end + run.shift
        holders = [
            other
            for other in sorted(groups[run.storage], key=lambda other: _start(reference[other]))
            if min(high, _start(reference[other]) + reference[other].nbytes)
            - max(low, _start(reference[other]))
            >= size
        ]
        part = f"bytes of {some(holders) or 'no tensor'}"
        if name in groups[run.storage]:
            moved = run.shift - _start(reference[name])
            unit = (abs(moved), "byte") if moved % size else (abs(moved) // size, "element")
            late = f"{part}, read {count(*unit)} too {'late' if moved > 0 else 'early'}"
            part, misplaced = (late, True) if moved else ("its own values", misplaced)
        parts.append(part)
    parts += _filler(own[position:])
    kind = "read at a wrong offset" if misplaced else "holds foreign data"
    return Explanation(kind, f": {', then '.join(parts)}", advice=_ADVICE)


def _filler(gap: Tensor) -> list[str]:
    if len(gap) < _WORD:
        return []
    return ["other data" if gap.max() else "zeros"]
