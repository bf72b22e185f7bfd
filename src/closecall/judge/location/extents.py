"""Where in a tensor some elements lie, as an index that can be pasted."""

from torch import Tensor

# More stretches along one axis are no pattern that a reader can use.
_MOST_STRETCHES = 3
# Scattered elements touch only some indices of a long axis too, but fill little of their box.
_DENSE = 0.25
# Among more elements than this, a single one agrees by chance, or because it is zero.
_FEW = 64


def extent(marked: Tensor) -> str | None:
    """Such as "only at [:, 32:, :]". None if they lie all over."""
    number = int(marked.count_nonzero())
    if number in (0, marked.numel()) or number == marked.numel() - 1 >= _FEW:
        return None
    rest = ~marked
    (box, size), (rest_box, rest_size) = _box(marked), _box(rest)
    if box and number == size:
        return f"only at {box}"
    if rest_box and marked.numel() - number == rest_size:
        return f"everywhere but at {rest_box}"
    if width := _border(marked):
        return f"only in a border, {width} wide, of the last two axes"
    if marked.ndim > 1 and min(marked.shape[-2:]) > 2 and (side := _triangle(marked)):
        return f"only {side} of the last two axes"
    share = f"{number:,} of {marked.numel():,} elements"
    if box and (number >= _DENSE * size or size <= _DENSE * marked.numel()):
        return f"only within {box}, in {share}"
    return f"in only {share}" if number <= _DENSE * marked.numel() else None


def box_text(box: tuple[slice, ...], shape: tuple[int, ...]) -> str:
    spans = zip(box, shape, strict=True)
    return f"[{', '.join(_stretch(part.start, part.stop, length) for part, length in spans)}]"


def _box(marked: Tensor) -> tuple[str | None, int]:
    """The indices that each axis has marked elements at, and how many elements those select."""
    parts, size = [], 1
    for axis, length in enumerate(marked.shape):
        hit = marked.movedim(axis, 0).reshape(length, -1).any(1)
        first, last = int(hit.byte().argmax()), length - 1 - int(hit.byte().flip(0).argmax())
        text = _indices(hit, first, last)
        parts.append(text or _stretch(first, last + 1, length))
        size *= int(hit.count_nonzero()) if text else last + 1 - first
    return (None if size == marked.numel() else f"[{', '.join(parts)}]"), size


def _indices(hit: Tensor, first: int, last: int) -> str | None:
    """`hit` marks the indices of one axis, from `first` to `last`."""
    length, number = len(hit), int(hit.count_nonzero())
    step, uneven = divmod(last - first, max(number - 1, 1))
    if number > 2 and step > 1 and not uneven and hit[first : last + 1 : step].all():
        return f"{first or ''}:{'' if last + step >= length else last + 1}:{step}"
    edges = hit.diff(prepend=hit.new_zeros(1), append=hit.new_zeros(1))
    if edges.count_nonzero() > 2 * _MOST_STRETCHES:
        return None
    spans = edges.nonzero().view(-1, 2).tolist()
    return " and ".join(_stretch(start, stop, length) for start, stop in spans)


def _stretch(start: int, stop: int, length: int) -> str:
    if stop - start == 1 < length:
        return str(start)
    return f"{start or ''}:{'' if stop == length else stop}"


def _border(marked: Tensor) -> int | None:
    """The width of a frame that holds all the elements, if it leaves an inside worth naming."""
    widths = range(1, min(marked.shape[-2:]) // 4 + 1) if marked.ndim > 2 else ()
    frames = (w for w in widths if not marked[..., w:-w, w:-w].any())
    width = next(frames, None)
    # Along one axis alone, an index says it better.
    both = width and marked[..., width:-width, :].any() and marked[..., width:-width].any()
    return width if both else None


def _triangle(marked: Tensor) -> str | None:
    above, below = bool(marked.triu(1).any()), bool(marked.tril(-1).any())
    on = "on and " if marked.diagonal(0, -2, -1).any() else ""
    if above == below:
        return None if above else "on the diagonal"
    return f"{on}{'above' if above else 'below'} the diagonal"
