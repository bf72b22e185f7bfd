"""Tensors that only one side names: renamed, split or fused."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from closecall.judge.weights.blocks import is_constant, same_values
from closecall.judge.weights.drift import is_related
from closecall.judge.weights.index import Index
from closecall.judge.weights.pair import Pair

# Among 64 independent values, a correlation that counts as related is four sigma out.
_FEWEST_TO_CORRELATE = 64


class Joined(NamedTuple):
    """`whole` is `parts`, laid one after another."""

    whole: str
    parts: list[str]
    how: str


def wrapper_prefixes(outer: list[str], inner: list[str]) -> list[str]:
    """The prefixes under which `outer` holds most of `inner`, as a wrapping module adds one."""
    wanted = set(inner)
    found: dict[str, int] = defaultdict(int)
    for name in outer:
        for at in (at + 1 for at, letter in enumerate(name) if letter == "."):
            found[name[:at]] += name[at:] in wanted
    return [prefix for prefix, hits in found.items() if 2 * hits > len(inner)]


def renames(missing: Mapping[str, Tensor], extra: Mapping[str, Tensor]) -> dict[str, str]:
    """Candidate name -> reference name, by values first and then by the names' pattern."""
    index = Index(missing)
    pairs: dict[str, str] = {}

    def by_values(names: list[str]) -> None:
        for name in names:
            for view in _views(extra[name]):
                matches = [
                    match
                    for match in index.find(view)
                    if same_values(missing[match].squeeze(), view.squeeze())
                ]
                if matches:
                    # Among equal tensors, a weight is likelier to have been a weight.
                    leaf = name.rpartition(".")[2]
                    pairs[name] = min(matches, key=lambda match: not match.endswith(leaf))
                    index.remove(pairs[name])
                    break

    by_values([name for name in extra if missing and not is_constant(extra[name])])
    rules = dict(rule for name, old in pairs.items() for rule in _rules(name, old))
    taken = set(pairs.values())
    for name in [name for name in extra if name not in pairs]:
        for old in _rewritten(name, rules):
            if old in missing and old not in taken and missing[old].numel() == extra[name].numel():
                pairs[name] = old
                taken.add(old)
                index.remove(old)
                break
    by_values([name for name in extra if name not in pairs and is_constant(extra[name])])
    return pairs


def _views(tensor: Tensor) -> Iterator[Tensor]:
    yield tensor
    if tensor.dim() == 2:
        yield tensor.T
    if tensor.dim() == 4:
        # Convolution kernels: torch stores [out, in, h, w], TensorFlow and Flax [h, w, in, out].
        yield tensor.permute(3, 2, 0, 1)
        yield tensor.permute(2, 3, 1, 0)


def _rules(new: str, old: str) -> Iterator[tuple[str, str]]:
    """What one known rename suggests: of its module, and of single parts of a name."""
    yield new.rpartition(".")[0] + ".", old.rpartition(".")[0] + "."
    new_parts, old_parts = new.split("."), old.split(".")
    if len(new_parts) == len(old_parts):
        yield from (pair for pair in zip(new_parts, old_parts, strict=True) if pair[0] != pair[1])


def _rewritten(name: str, rules: dict[str, str]) -> Iterator[str]:
    module, _, leaf = name.rpartition(".")
    if f"{module}." in rules:
        for spelling in (leaf, rules.get(leaf, leaf)):
            yield (rules[f"{module}."] + spelling).removeprefix(".")
    yield ".".join(rules.get(part, part) for part in name.split("."))


def look_alikes(missing: Mapping[str, Tensor], extra: Mapping[str, Tensor]) -> dict[str, str]:
    """Renamed and changed: tensors that take the same turn among those of their shape."""
    waiting: dict[object, list[str]] = defaultdict(list)
    for name in reversed(list(missing)):
        waiting[missing[name].shape].append(name)
    pairs = {}
    for name, tensor in extra.items():
        if waiting[tensor.shape] and tensor.numel() >= _FEWEST_TO_CORRELATE:
            old = waiting[tensor.shape].pop()
            if is_related(Pair(missing[old], tensor)):
                pairs[name] = old
    return pairs


def joins(wholes: Mapping[str, Tensor], parts: Mapping[str, Tensor]) -> list[Joined]:
    """Each part is filed under its first slice, so a whole is recognised in one walk along it."""
    if not wholes or len(parts) < 2:
        return []
    forms: dict[tuple[str, int, bool], Tensor] = {}
    for name, part in parts.items():
        if part.numel():
            forms |= {(name, axis, False): part for axis in range(part.dim())}
            forms[name, 0, True] = part.unsqueeze(0)
    index = Index({key: form.select(key[1], 0) for key, form in forms.items()})
    found = []
    for name, whole in wholes.items():
        ways = [(whole, axis, "") for axis in range(whole.dim())]
        ways += [(whole.T, axis, ", transposed") for axis in (0, 1)] if whole.dim() == 2 else []
        for view, axis, note in ways:
            if keys := _walk(view, axis, forms, index):
                how = "stacked" if keys[0][2] else f"along axis {axis}"
                found.append(Joined(name, [key[0] for key in keys], how + note))
                for part_name, _, _ in keys:
                    index.remove((part_name, 0, True))
                    for part_axis in range(parts[part_name].dim()):
                        index.remove((part_name, part_axis, False))
                break
    return found


def _walk(
    whole: Tensor,
    axis: int,
    forms: Mapping[tuple[str, int, bool], Tensor],
    index: Index[tuple[str, int, bool]],
) -> list[tuple[str, int, bool]]:
    keys: dict[str, tuple[str, int, bool]] = {}
    position = 0
    while position < whole.shape[axis]:
        for key in index.find(whole.select(axis, position)):
            if key[1] != axis or key[0] in keys:
                continue
            length = forms[key].shape[axis]
            fits = position + length <= whole.shape[axis]
            if fits and same_values(whole.narrow(axis, position, length), forms[key]):
                keys[key[0]] = key
                position += length
                break
        else:
            return []
    return list(keys.values()) if len(keys) > 1 else []
