"""A pickle reader that imports nothing and calls only functions of ours.

Unlike `torch.load(weights_only=True)`, it also reads TorchScript archives, distributed
checkpoints and the settings that trainers store beside the weights.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import IO, Any

import torch

from closecall.checkpoints.readers.contents import NeedsTrust, Unreadable
from closecall.checkpoints.readers.rebuild import REBUILDERS, STORAGE_DTYPES
from closecall.checkpoints.readers.standins import stand_in_for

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

# Records whose pickled fields are all there is to them, so a stand-in loses nothing.
_RECORDS = frozenset(
    {
        *(f"builtins.{name}" for name in ("dict", "list", "tuple", "int", "long", "float")),
        *(f"builtins.{name}" for name in ("bool", "str", "unicode", "range", "xrange", "slice")),
        *(f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core")),
        *(f"numpy.{core}.multiarray.scalar" for core in ("core", "_core")),
        *(f"numpy.{core}.numeric._frombuffer" for core in ("core", "_core")),
        "numpy.ndarray",
        "numpy.dtype",
        "argparse.Namespace",
        "types.SimpleNamespace",
        "typing.Any",
        "easydict.EasyDict",
        "lightning.fabric.utilities.data.AttributeDict",
        "lightning_fabric.utilities.data.AttributeDict",
        "pytorch_lightning.utilities.parsing.AttributeDict",
        "torch.Tensor",
        "torch.nn.parameter.Parameter",
        "torch.torch_version.TorchVersion",
    }
)
_RECORD_PACKAGES = (
    "__torch__.",
    "datetime.",
    "omegaconf.",
    "pathlib.",
    "torch.distributed.checkpoint.",
)


class Unpickler(pickle.Unpickler):
    def __init__(
        self,
        file: IO[bytes],
        *,
        lenient: bool,
        storage: Callable[[Any], Any] | None = None,
        rebuilders: Mapping[str, Callable[..., Any]] = REBUILDERS,
    ) -> None:
        # Python 2 wrote array data as text, and latin1 keeps its bytes.
        super().__init__(file, encoding="latin1")
        self._lenient, self._storage = lenient, storage
        self._functions = {**_PLAIN, **rebuilders}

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
        if self._lenient or full in _RECORDS or full.startswith(_RECORD_PACKAGES):
            return stand_in_for(full)
        raise NeedsTrust(full)

    def persistent_load(self, key: Any) -> Any:
        if self._storage is None:
            raise Unreadable("it refers to data outside itself", "Pass the whole checkpoint.")
        return self._storage(key)

    def load(self) -> Any:
        try:
            return super().load()
        except (EOFError, pickle.UnpicklingError) as error:
            raise Unreadable(f"it is truncated or damaged: {error}") from None
