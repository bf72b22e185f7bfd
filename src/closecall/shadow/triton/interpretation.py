"""One launch, run program by program on copies of its tensors."""

import itertools
import math
import threading
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor, UntypedStorage
from triton.tools.tensor_descriptor import TensorDescriptor

from closecall.shadow.triton.arithmetic import Arithmetic
from closecall.shadow.triton.buffers import Argument, Buffer, Memory
from closecall.shadow.triton.builder import Builder
from closecall.shadow.triton.call import Call
from closecall.shadow.triton.language import Language
from closecall.shadow.triton.values import TORCH_DTYPES, Unsupported, Value

_TRITON_DTYPES = {dtype: tl.dtype(name) for name, dtype in TORCH_DTYPES.items()}
# In ops on each element. It also keeps the copies of one launch under a gigabyte.
_COST_OF_A_COPY = 32
# `triton.language` is redirected for the whole process.
_ONE_AT_A_TIME = threading.RLock()


class Interpretation:
    """It changes no tensor: the results are in `buffers`."""

    def __init__(self, call: Call, arithmetic: Arithmetic) -> None:
        self.call, self.arithmetic, self.memory = call, arithmetic, Memory()
        self.builder = Builder(self.memory, arithmetic, on_device=call.on_device)
        self.buffers: dict[UntypedStorage, Buffer] = {}
        self._language = Language(self.builder)
        self._given = {}
        with _ONE_AT_A_TIME, self._language.redirected(), np.errstate(all="ignore"):
            for name, value in call.parameters.items():
                declared = call.kernel.fn.__annotations__.get(name)
                is_constant = "constexpr" in str(declared)
                self._given[name] = value if is_constant else self._converted(name, value, declared)

    @property
    def written(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers.values() if buffer.stores]

    def run(self) -> None:
        sizes = (*self.call.grid, 1, 1)[:3]
        self.builder.set_grid_dim(*sizes)
        before = self.arithmetic.work
        with _ONE_AT_A_TIME, self._language.redirected(), np.errstate(all="ignore"):
            function = self._language.function(self.call.kernel)
            for number, position in enumerate(itertools.product(*map(range, sizes))):
                self.builder.set_grid_idx(*position)
                self.memory.start_program(number)
                function(**self._given)
                each = (self.arithmetic.work - before) / (number + 1)
                self.arithmetic.expect(before + each * math.prod(sizes))

    def deliver(self, buffer: Buffer) -> None:
        """Write the interpreter's real results to the storage."""
        target, written = buffer.tensor, torch.from_numpy(buffer.written)
        values = torch.from_numpy(buffer.real).to(target.dtype).to(target.device)
        # Through integers, which every dtype has and which keep the bits of what was not written.
        words = getattr(torch, f"int{8 * target.element_size()}")
        kept = target.view(words)
        kept.copy_(values.view(words).where(written.to(target.device), kept))

    def _converted(self, name: str, value: Any, declared: Any = None) -> Any:
        semantic = self._language.semantic
        if isinstance(value, Tensor):
            return self._pointer(name, value)
        if isinstance(value, bool | int | float):
            if isinstance(declared, tl.dtype) and not declared.is_ptr():
                return semantic.scalar_constant(value, declared)
            if isinstance(value, float):
                return semantic.scalar_constant(value, tl.float32)
            return semantic.to_tensor(value)
        if isinstance(value, tuple):
            items = [self._converted(f"{name}[{i}]", item) for i, item in enumerate(value)]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(value, TensorDescriptor):
            return semantic.make_tensor_descriptor(
                self._pointer(name, value.base),
                [semantic.to_tensor(size) for size in value.shape],
                [*map(semantic.to_tensor, value.strides[:-1]), tl.constexpr(1)],
                [tl.constexpr(size) for size in value.block_shape],
                value.padding,
            )
        if hasattr(value, "data_ptr"):
            raise Unsupported(f"reinterprets the bytes of {name}")
        return value

    def _pointer(self, name: str, tensor: Tensor) -> Any:
        if tensor.dtype not in _TRITON_DTYPES:
            raise Unsupported(f"is given {tensor.dtype}")
        tensor, storage = tensor.detach(), tensor.untyped_storage()
        if storage not in self.buffers:
            self.arithmetic.spend(_COST_OF_A_COPY * storage.nbytes() // tensor.element_size())
            self.buffers[storage] = Buffer(tensor)
        if (buffer := self.buffers[storage]).tensor.dtype != tensor.dtype:
            raise Unsupported(f"reinterprets the bytes of {name}")
        site = self.arithmetic.sites.argument(name, tensor.dtype)
        address = self.memory.address(Argument(name, tensor, buffer, site))
        pointer = tl.pointer_type(_TRITON_DTYPES[tensor.dtype])
        return tl.tensor(Value(np.array([address], np.uint64), pointer), pointer)
