"""Values as bytes that another version of NumPy or torch can read."""

import contextlib
import importlib
import io
import marshal
import pickle
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def pack(
    value: object, *, as_arrays: bool = False, bytecode: bool = True, file_names: bool = False
) -> bytes:
    """`as_arrays` turns tensors into arrays. `bytecode`: the reader runs this Python version.

    With `file_names`, code that travels by value still knows the file that it is from.
    """
    stream = io.BytesIO()
    packer = _Packer(stream, as_arrays, bytecode)
    packer.file_names = file_names
    packer.dump(value)
    return stream.getvalue()


def pack_message(value: object, *, as_arrays: bool = False) -> list[bytes | memoryview]:
    """The pickle, then the tensors' own memory: copying a model's gradients costs seconds."""
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Packer(stream, as_arrays, True, buffer_callback=buffers.append).dump(value)
    return [stream.getvalue(), *(buffer.raw() for buffer in buffers)]


def unpack_message(parts: list[bytearray]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    file_names = False

    def __init__(self, stream: io.BytesIO, as_arrays: bool, bytecode: bool, **more: Any) -> None:
        super().__init__(stream, protocol=5, **more)
        self._as_arrays, self._bytecode = as_arrays, bytecode
        self._torch = sys.modules.get("torch")

    def reducer_override(self, value: Any) -> Any:
        # NumPy 2's own pickles name modules that NumPy 1 lacks, and they drop strides.
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return _reduce_array(value)
        if isinstance(value, np.generic):
            return _scalar, (np.asarray(value),)
        if self._torch and isinstance(value, self._torch.Tensor | self._torch.UntypedStorage):
            from closecall.workers import tensors

            return (
                _reduce_array(tensors.as_array(value)) if self._as_arrays else tensors.reduce(value)
            )
        # Left alone, pickle would look for it in any module that has imported torch.
        if self._torch and isinstance(value, self._torch.memory_format):
            return getattr, (self._torch, str(value).removeprefix("torch."))
        if type(value).__module__ == "triton.runtime.jit" and hasattr(value, "raw_src"):
            # A Triton function holds a lock and compiled code. Its source makes it again.
            return type(value), (value.fn,)
        # `torch.backends.cudnn` and its like are instances of subclasses, which do not pickle.
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
            return importlib.import_module, (value.__name__,)
        if isinstance(value, types.CodeType) and not self._bytecode:
            raise pickle.PicklingError(
                f"{value.co_name} cannot travel to another version of Python. "
                "Define it at the top of a module that the worker can import"
            )
        if isinstance(value, types.CodeType) and self.file_names:
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _reduce_array(array: Array) -> tuple[Any, ...]:
    axes = zip(array.shape, array.strides, strict=True)
    reaches = [(size - 1) * step for size, step in axes if array.size]
    offset = -sum(reach for reach in reaches if reach < 0)
    memory = bytearray(sum(map(abs, reaches)) + array.itemsize)
    layout = array.shape, array.dtype, pickle.PickleBuffer(memory), offset, array.strides
    _array(*layout)[...] = array
    return _array, layout


def _array(*layout: Any) -> Array:
    return np.ndarray(*layout)


def _scalar(array: Array) -> Any:
    return array[()]


def own_modules() -> dict[str, str]:
    """The file of each loaded module that is the user's own code, not an installed library."""
    libraries = (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
    files = {
        name: vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if type(module) is types.ModuleType and module.__name__ == name
    }
    return {
        name: file
        for name, file in files.items()
        if isinstance(file, str) and file.endswith(".py") and not file.startswith(libraries)
        if name.partition(".")[0] not in ("closecall", "cloudpickle", "numpy", "torch")
    }


@contextlib.contextmanager
def by_value(modules: Iterable[str]) -> Iterator[None]:
    """Inside, these modules' functions and classes are packed whole, with the globals they use."""
    with contextlib.ExitStack() as stack:
        for name in set(modules) - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield
