"""Choosing what to compare, where weights lie beside an optimizer, an average or an epoch."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product

from closecall.align.names import pair_by_name
from closecall.checkpoints.readers.contents import Contents, Keys
from closecall.checkpoints.training_state import is_training_state
from closecall.types.errors import Error

# The key that asks for everything.
WHOLE = "."

# Where trainers put the weights, the likeliest first.
_WEIGHT_KEYS = (
    *("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network"),
    *("weights", "model_weights", "params", "net_state_dict", "network_weights"),
)


@dataclass
class Part:
    """The model of one side, and what lies beside it."""

    contents: Contents
    label: str
    # The dotted path of the model. Empty for bare weights.
    key: str = ""
    # How many dicts wrap the model, if it was not chosen by key.
    depth: int = 0
    # The user chose it, and so wants nothing else compared.
    chosen: bool = False
    # The name under which each tensor is compared -> its keys.
    tensors: dict[str, Keys] = field(default_factory=dict)
    # The keys of each entry beside the model -> those of its tensors, if it has any.
    beside: dict[Keys, list[Keys]] = field(default_factory=dict)

    def within(self, keys: Keys) -> Keys | None:
        """The keys from the model down, or None for something that is not in the model."""
        if self.entry_of(keys):
            return None
        if not self.key:
            return keys
        rest = self.key
        for at, step in enumerate(keys):
            if rest == step:
                return keys[at + 1 :]
            if step.startswith(f"{rest}."):
                return (step[len(rest) + 1 :], *keys[at + 1 :])
            if not rest.startswith(f"{step}."):
                break
            rest = rest[len(step) + 1 :]
        return None

    def entry_of(self, keys: Keys) -> Keys | None:
        """The entry beside the model that holds `keys`."""
        starts = (keys[:end] for end in range(1, len(keys) + 1)) if self.beside else ()
        return next((start for start in starts if start in self.beside), None)

    def add(self, name: str, keys: Keys) -> None:
        if name in self.tensors:
            raise Error(
                f"The keys {self.tensors[name]} and {keys} both spell {name}. Rename one of them."
            )
        self.tensors[name] = keys


def choose_parts(
    sides: tuple[Contents, Contents], labels: tuple[str, str], keys: tuple[str | None, str | None]
) -> tuple[Part, Part]:
    asked = [_by_key(*given) for given in zip(sides, labels, keys, strict=True)]
    for index in (0, 1) if keys[0] == keys[1] else ():
        own, other = asked[index], asked[1 - index]
        # `model` names a wrapper in one file, and may be just the first module in the other.
        if own and other and _fit(_under(sides[index], "", ()), other) > _fit(own, other):
            asked[index] = None
    # One key for both sides may fit only one: the other is often the bare weights.
    for index, (key, part) in enumerate(zip(keys, asked, strict=True)):
        if key is not None and not part and not (key == keys[1 - index] and asked[1 - index]):
            entries = ", ".join(list(_entries(sides[index].tensors, ()))[:10])
            raise Error(f"{labels[index]} has no tensors under {key!r}. Its keys: {entries}.")
    options = [
        [part] if part else [_under(side, label, prefix) for prefix in _wrappings(side)]
        for side, label, part in zip(sides, labels, asked, strict=True)
    ]
    choices = list(product(options[0], options[1]))
    fitting = next((choice for choice in choices if _fit(*choice)), None)
    first, second = fitting or choices[0]
    for part, other in () if fitting else ((first, second), (second, first)):
        if not part.chosen:
            _refuse_ambiguity(part, other)
    return first, second


def _fit(first: Part, second: Part) -> int:
    return len(pair_by_name(first.tensors, second.tensors))


def _entries(held: Iterable[Keys], prefix: Keys) -> dict[str, list[Keys]]:
    entries: dict[str, list[Keys]] = {}
    for keys in held:
        if keys[: len(prefix)] == prefix and len(keys) > len(prefix):
            entries.setdefault(keys[len(prefix)], []).append(keys)
    return entries


def _wrappings(side: Contents) -> list[Keys]:
    """The keys that lead to the weights, and every shorter path to them; the longest first."""
    prefixes: list[Keys] = [()]
    while True:
        prefix = prefixes[0]
        entries = _entries(side.tensors, prefix)
        kept = [name for name, held in entries.items() if not is_training_state(side, name, held)]
        nested = {name.lower(): name for name in kept if len(entries[name][0]) > len(prefix) + 1}
        main = next((nested[name] for name in _WEIGHT_KEYS if name in nested), None)
        if main is None and not (len(kept) == len(nested) == 1):
            return prefixes
        prefixes.insert(0, (*prefix, main or kept[0]))


def _under(side: Contents, label: str, prefix: Keys) -> Part:
    part = Part(side, label, ".".join(prefix), len(prefix))
    depth = len(prefix)
    entries = _entries(side.tensors, prefix)
    training = {name for name, held in entries.items() if is_training_state(side, name, held)}
    # Beside loose tensors, only a whole container can be a trainer's: `step` may be a buffer.
    flat = any(len(held[0]) == depth + 1 for name, held in entries.items() if name not in training)
    if flat or training == entries.keys():
        training = {name for name in training if flat and len(entries[name][0]) > depth + 3}
    for keys in (*side.tensors, *side.values, *side.unknown, *side.unread):
        shared = next((at for at, key in enumerate(keys[:depth]) if key != prefix[at]), depth)
        if shared < depth or (len(keys) > depth and keys[depth] in training):
            part.beside.setdefault(keys[: shared + 1], [])
    for keys in side.tensors:
        if entry := part.entry_of(keys):
            part.beside[entry].append(keys)
        else:
            part.add(".".join(keys[depth:]), keys)
    return part


def _by_key(side: Contents, label: str, key: str | None) -> Part | None:
    if key is None:
        return None
    # The key may be given from the top, or from inside the dict that wraps the weights.
    spellings = [".".join((*prefix, key)) for prefix in reversed(_wrappings(side))]
    for spelling in [""] if key == WHOLE else spellings:
        part = Part(side, label, spelling, chosen=True)
        for keys in side.tensors:
            if (inner := part.within(keys)) is not None:
                part.add(".".join(inner), keys)
        if part.tensors or key == WHOLE:
            return part
    return None


def _refuse_ambiguity(part: Part, other: Part) -> None:
    depth = part.depth
    nested = [keys for keys in part.tensors.values() if len(keys) > depth + 1]
    models = list(dict.fromkeys(".".join(keys[: depth + 1]) for keys in nested))
    if len(models) > 1 and any(".".join(keys[depth + 1 :]) in other.tensors for keys in nested):
        raise Error(
            f"{part.label} holds several sets of weights: {', '.join(models[:10])}. "
            f"Choose one, as in --key {models[0]} (key= in Python)."
        )
