"""Choosing what to compare, where weights lie beside an optimizer, an average or an epoch."""

import re
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass, field
from itertools import product

from closecall.checkpoints.readers.contents import Contents, Keys
from closecall.types.errors import Error

# The key that asks for everything.
WHOLE = "."

# Where trainers put the weights, the likeliest first.
_WEIGHT_KEYS = (
    *("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network"),
    *("weights", "model_weights", "params", "net_state_dict", "network_weights"),
)
_TRAINING_STATE = re.compile(
    r"(.*_)?(opt|optim|optimi[sz]ers?|schedulers?|scaler|amp|rng|random_states?|callbacks|loops"
    r"|epochs?|steps?|iter|iteration|loss|losses|best|metrics|history|args|config|cfg|hparams"
    r"|hyper_parameters)([_0-9][^.]*)?",
    re.IGNORECASE,
)


@dataclass
class Part:
    """The chosen tensors and values of one side, by the name under which each is compared."""

    key: str = ""
    tensors: dict[str, Keys] = field(default_factory=dict)
    values: dict[str, Keys] = field(default_factory=dict)
    # Entries with tensors that lie beside the chosen one: those compared too, and those not.
    also: list[str] = field(default_factory=list)
    left_out: dict[str, list[Keys]] = field(default_factory=dict)


def choose_parts(
    sides: tuple[Contents, Contents],
    labels: tuple[str, str],
    keys: tuple[str | None, str | None],
    pair: Callable[[Iterable[str], Iterable[str]], Sized],
) -> tuple[Part, Part]:
    """`pair` gives the names that two sides share, wrapper prefixes aside."""

    def fit(first: Part, second: Part) -> int:
        return len(pair(first.tensors, second.tensors))

    asked = [_by_key(side, key) for side, key in zip(sides, keys, strict=True)]
    for index in (0, 1) if keys[0] == keys[1] else ():
        own, other = asked[index], asked[1 - index]
        # `model` names a wrapper in one file, and may be just the first module in the other.
        if own and other and fit(_under(sides[index], ()), other) > fit(own, other):
            asked[index] = None
    # One key for both sides may fit only one: the other is often the bare weights.
    for index, (key, part) in enumerate(zip(keys, asked, strict=True)):
        if key is not None and not part and not (key == keys[1 - index] and asked[1 - index]):
            entries = ", ".join(list(_entries(sides[index], ()))[:10])
            raise Error(f"{labels[index]} has no tensors under {key!r}. Its keys: {entries}.")
    options = [
        [part] if part else [_under(side, prefix) for prefix in _wrappings(side)]
        for side, part in zip(sides, asked, strict=True)
    ]
    choices = list(product(options[0], options[1]))
    fitting = next((choice for choice in choices if fit(*choice)), None)
    first, second = fitting or choices[0]
    if not fitting:
        for side, label, part, other, chosen in zip(
            sides, labels, (first, second), (second, first), asked, strict=True
        ):
            if not chosen:
                _refuse_ambiguity(side, label, part, other)
    # What both sides keep beside the weights, such as an average, is state too.
    for name in [name for name in first.left_out if name in second.left_out]:
        added = [{".".join(at): at for at in part.left_out[name]} for part in (first, second)]
        taken = (first.tensors.keys() | second.tensors.keys()) & (added[0].keys() | added[1].keys())
        if not taken and not _is_training_state(sides[0], first.left_out[name], name):
            for part, tensors in zip((first, second), added, strict=True):
                part.tensors |= tensors
                part.also.append(name)
                del part.left_out[name]
    return first, second


def _entries(side: Contents, prefix: Keys) -> dict[str, list[Keys]]:
    entries: dict[str, list[Keys]] = {}
    for keys in side.tensors:
        if keys[: len(prefix)] == prefix and len(keys) > len(prefix):
            entries.setdefault(keys[len(prefix)], []).append(keys)
    return entries


def _is_training_state(side: Contents, tensors: list[Keys], name: str) -> bool:
    # An optimizer shows by its layout, whatever it is called.
    layout = (*tensors[0][:-3], "param_groups", "0", "lr")
    optimizer = len(tensors[0]) > 3 and layout in side.values
    return optimizer or _TRAINING_STATE.fullmatch(name.rpartition(".")[2]) is not None


def _wrappings(side: Contents) -> list[Keys]:
    """The keys that lead to the weights, and every shorter path to them; the longest first."""
    prefixes: list[Keys] = [()]
    while True:
        prefix = prefixes[0]
        entries = _entries(side, prefix)
        kept = [name for name, held in entries.items() if not _is_training_state(side, held, name)]
        nested = {name.lower(): name for name in kept if len(entries[name][0]) > len(prefix) + 1}
        main = next((nested[name] for name in _WEIGHT_KEYS if name in nested), None)
        if main is None and not (len(kept) == len(nested) == 1):
            return prefixes
        prefixes.insert(0, (*prefix, main or kept[0]))


def _under(side: Contents, prefix: Keys) -> Part:
    part = Part(".".join(prefix))
    depth = len(prefix)
    entries = _entries(side, prefix)
    training = {name for name, held in entries.items() if _is_training_state(side, held, name)}
    # Beside loose tensors, only a whole container can be a trainer's: `step` may be a buffer.
    flat = any(len(held[0]) == depth + 1 for name, held in entries.items() if name not in training)
    if flat or training == entries.keys():
        training = {name for name in training if flat and len(entries[name][0]) > depth + 3}
    for keys in side.tensors:
        shared = next((at for at in range(depth) if keys[at] != prefix[at]), depth)
        if shared < depth or (len(keys) > depth and keys[depth] in training):
            part.left_out.setdefault(".".join(keys[: shared + 1]), []).append(keys)
        else:
            _name(part.tensors, ".".join(keys[depth:]), keys)
    for keys in side.values if flat else ():
        if keys[:depth] == prefix and not _TRAINING_STATE.fullmatch(keys[depth]):
            part.values[".".join(keys[depth:])] = keys
    return part


def _name(named: dict[str, Keys], name: str, keys: Keys) -> None:
    if name in named:
        raise Error(f"The keys {named[name]} and {keys} both spell {name}. Rename one of them.")
    named[name] = keys


def _by_key(side: Contents, key: str | None) -> Part | None:
    if key is None:
        return None
    if key == WHOLE:
        return _named(side, "")
    # The key may be given from the top, or from inside the dict that wraps the weights.
    spellings = (".".join((*prefix, key)) for prefix in reversed(_wrappings(side)))
    return next(filter(None, (_named(side, spelling) for spelling in spellings)), None)


def _named(side: Contents, key: str) -> Part | None:
    part = Part(key)
    for found, named in ((side.tensors, part.tensors), (side.values, part.values)):
        for keys in found:
            name = ".".join(keys)
            if not key or name == key or name.startswith(f"{key}."):
                _name(named, name[len(key) :].removeprefix("."), keys)
    return part if part.tensors else None


def _refuse_ambiguity(side: Contents, label: str, part: Part, other: Part) -> None:
    depth = next((len(at) for at in _wrappings(side) if ".".join(at) == part.key), 0)
    nested = [keys for keys in part.tensors.values() if len(keys) > depth + 1]
    models = list(dict.fromkeys(".".join(keys[: depth + 1]) for keys in nested))
    if len(models) > 1 and any(".".join(keys[depth + 1 :]) in other.tensors for keys in nested):
        raise Error(
            f"{label} holds several sets of weights: {', '.join(models[:10])}. "
            f"Choose one, as in --key {models[0]} (key= in Python)."
        )
