"""Finding the quantised weights among a checkpoint's entries, and giving each one entry."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from closecall.checkpoints.library_defaults import read_settings
from closecall.checkpoints.readers.contents import Contents, Keys
from closecall.quantisation.layouts import LAYOUTS
from closecall.quantisation.layouts.stored import Settings, Stored
from closecall.types.errors import Error

# By the keys that the float weight would have.
Weights = dict[Keys, Stored]
# The keys of a state dict, and the prefix of one module's names in it.
_Module = tuple[Keys, str]

_FLOATS = torch.float64, torch.float32, torch.bfloat16, torch.float16
_CONFIG = "quantization_config"
_OWN_FILES = "quantize_config.json", "quant_config.json", "quantization_map.json", "recipe.yaml"


def describes_quantisation(path: Keys) -> bool:
    """Whether a setting, given as a file and the keys in it, says how the weights are stored."""
    return path[0] in _OWN_FILES or path[:2] == ("config.json", _CONFIG)


def unpack(reference: Contents, candidate: Contents) -> tuple[Weights, Weights]:
    """An empty tensor takes the place of each weight's parts, unless both sides have such parts."""
    found = [dict(_modules(side)) for side in (reference, candidate)]
    layouts = [Counter(stored.layout for stored in side.values() if stored.read) for side in found]
    if layouts[0] == layouts[1]:
        return {}, {}
    return _replaced(reference, found[0]), _replaced(candidate, found[1])


def _places(keys: Keys) -> Iterator[tuple[_Module, str]]:
    """The modules that an entry may belong to, each with the entry's name in it."""
    for depth, key in enumerate(keys):
        starts = [0, *(at + 1 for at, letter in enumerate(key) if letter == ".")]
        # No layout nests its entries deeper than this.
        for start in starts[-3:]:
            yield (keys[:depth], key[:start]), ".".join((key[start:], *keys[depth + 1 :]))


def _modules(contents: Contents) -> Iterator[tuple[_Module, Stored]]:
    tensors = contents.tensors.values()
    if all(type(t) in (Tensor, torch.nn.Parameter) and t.dtype in _FLOATS for t in tensors):
        return
    entries: dict[_Module, dict[str, Tensor]] = defaultdict(dict)
    for keys, tensor in contents.tensors.items():
        for module, name in _places(keys):
            entries[module][name] = tensor
    settings = _settings(contents)
    for module, own in entries.items():
        if stored := next(filter(None, (find(own, settings) for find in LAYOUTS)), None):
            yield module, stored


def _settings(contents: Contents) -> Settings:
    settings: dict[str, Any] = {}
    for name in ("quantize_config.json", "quant_config.json", "config.json"):
        file = contents.other_files.get(name)
        read = None
        # The comparison of the settings reports a damaged file.
        with contextlib.suppress(Error):
            read = read_settings(file.path) if file else None
        read = read.get(_CONFIG) if name == "config.json" and isinstance(read, dict) else read
        settings |= read if isinstance(read, dict) else {}
    return settings


def _replaced(contents: Contents, modules: dict[_Module, Stored]) -> Weights:
    def owner(keys: Keys) -> _Module | None:
        for module, name in _places(keys):
            if module in modules and name.partition(".")[0] in modules[module].parts:
                return module
        return None

    if not any(stored.read for stored in modules.values()):
        return {}
    weights, tensors = Weights(), dict[Keys, Tensor]()
    for keys, tensor in contents.tensors.items():
        if (module := owner(keys)) is None:
            tensors[keys] = tensor
        elif modules[module].read and (own := (*module[0], f"{module[1]}weight")) not in weights:
            weights[own], tensors[own] = modules[module], torch.empty(0, device="cpu")
            floats = modules[module].floats.items()
            tensors |= {(*module[0], module[1] + name): value for name, value in floats}
    contents.tensors = tensors
    contents.values = {keys: value for keys, value in contents.values.items() if not owner(keys)}
    contents.unknown = {keys: kind for keys, kind in contents.unknown.items() if not owner(keys)}
    contents.unread = {keys: kind for keys, kind in contents.unread.items() if not owner(keys)}
    return weights
