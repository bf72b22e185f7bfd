"""A pickle reader that imports nothing, and calls only functions of ours.

It stands here because it is safer than `torch.load`, which either runs the file's code or refuses
a whole checkpoint for one unknown object. Here such an object becomes a `Placeholder`.
"""

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import IO, Any

import torch

from closecall.checkpoints.readers.contents import Unreadable
from closecall.checkpoints.readers.placeholders import placeholder_class
from closecall.checkpoints.readers.rebuild import REBUILDERS, STORAGE_DTYPES

_PLAIN: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "collections.Counter": dict,
    "collections.deque": lambda items=(), *_: list(items),
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"", *_: data,
    "_codecs.encode": lambda text, _encoding: text.encode("latin1"),
}


class Unpickler(pickle._Unpickler):
    """The Python implementation: one wrong byte can make the C one allocate a 64 GB memo."""

    def __init__(
        self,
        file: IO[bytes],
        *,
        storage: Callable[[Any], Any] | None = None,
        rebuilders: Mapping[str, Callable[..., Any]] = REBUILDERS,
    ) -> None:
        # Python 2 wrote array data as text, and latin1 keeps its bytes.
        super().__init__(file, encoding="latin1")
        self._storage = storage
        self._functions = {**_PLAIN, **rebuilders}
        self.dispatch = {**self.dispatch, pickle.BYTEARRAY8[0]: _load_bytearray}  # type: ignore[misc]

    def find_class(self, module: str, name: str) -> Any:
        full = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if function := self._functions.get(full):
            # A pickle can set attributes on what it is given, so it gets a throwaway.
            return lambda *args: function(*args)
        if module in ("torch", "torch.cuda", "torch.storage"):
            if name in STORAGE_DTYPES:
                return STORAGE_DTYPES[name]
            if isinstance(constant := vars(torch).get(name), torch.dtype | torch.qscheme):
                return constant
        return placeholder_class(full)

    def persistent_load(self, key: Any) -> Any:
        if self._storage is None:
            raise Unreadable("it refers to data outside itself", "Pass the whole checkpoint.")
        return self._storage(key)

    def load(self) -> Any:
        try:
            return super().load()
        except (EOFError, pickle.UnpicklingError, struct.error) as error:
            raise Unreadable(f"it is truncated or damaged ({error!r})") from None


def _load_bytearray(unpickler: Any) -> None:
    """The library fills as many bytes as the file claims before it reads any."""
    unpickler.append(unpickler.read(int.from_bytes(unpickler.read(8), "little")))
