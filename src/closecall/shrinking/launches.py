"""A Triton launch as a custom op, so that it goes on a tape and into a script like any other."""

import ast
import contextlib
import inspect
import sys
import textwrap
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from closecall.shadow import private
from closecall.shadow.triton import Kernels
from closecall.shadow.triton.call import Call
from closecall.shrinking import source
from closecall.shrinking.program import Unshrinkable, is_dense
from closecall.types.trace import RunRequest

NAMESPACE = "triton_launch"
# Triton reads this as it is imported.
_WITHOUT_A_GPU = 'import os\n\nos.environ["TRITON_INTERPRET"] = "1"'
_IMPORTS = "import triton\nimport triton.language as tl"


class _Launch(NamedTuple):
    # Top-level statements that define the op in a script.
    blocks: tuple[str, ...]
    on_device: bool


_launches: dict[str, _Launch] = {}


def is_launch(op: private.Op) -> bool:
    return str(op).startswith(f"{NAMESPACE}.")


def needs_interpreter(ops: Iterable[private.Op]) -> bool:
    return any(not _launches[str(op)].on_device for op in filter(is_launch, ops))


def definitions(ops: Iterable[private.Op]) -> str:
    """At the top level of a script, where alone Triton's interpreter finds a kernel's helpers."""
    if not (launches := list(filter(is_launch, ops))):
        return ""
    first = [_WITHOUT_A_GPU] * needs_interpreter(launches)
    blocks = dict.fromkeys(block for op in launches for block in _launches[str(op)].blocks)
    imports = [block for block in blocks if "\n" not in block]
    functions = (block for block in blocks if "\n" in block)
    return "\n\n\n".join(["\n".join([*first, _IMPORTS, *imports]), *functions])


def interpreting() -> contextlib.AbstractContextManager[None]:
    return Kernels("candidate", RunRequest(), None, {}).interpreting()


def as_op(call: Call, written: set[str]) -> Any:
    """An op of the launch's tensors, with its sizes fixed. None if a script cannot spell it."""
    tensors = {n: value for n, value in call.parameters.items() if isinstance(value, Tensor)}
    try:
        helpers = tuple(_with_helpers(call.kernel, call.on_device, set()))
        given = (f"{n}={n if n in tensors else _literal(v)}" for n, v in call.parameters.items())
        launch = source.call(f"{call.kernel.__name__}[{call.grid}]", given, indent="    ")
    except Unshrinkable:
        return None
    layouts = [_layout(name, tensor, name in written) for name, tensor in tensors.items()]
    body = "\n".join([*filter(None, layouts), launch])
    name = (
        f"{call.kernel.__name__}_{zlib.crc32(repr((helpers, body, call.on_device)).encode()):08x}"
    )
    types_ = (
        f"Tensor(t{i}!) {n}" if n in written else f"Tensor {n}" for i, n in enumerate(tensors)
    )
    schema, mutated = f"({', '.join(types_)}) -> ()", [n for n in tensors if n in written]
    if (key := f"{NAMESPACE}.{name}.default") not in _launches:
        options = [repr(f"{NAMESPACE}::{name}"), f"mutates_args={mutated!r}", f"schema={schema!r}"]
        function = f"def launch({', '.join(tensors)}):\n{body}"
        decorated = f"{source.call('@torch.library.custom_op', options)}\n{function}"
        _launches[key] = _Launch((*helpers, decorated), call.on_device)
        names = {"tl": sys.modules["triton.language"], "torch": torch}
        exec(function, scope := names | {call.kernel.__name__: call.kernel})

        def run(*operands: Tensor) -> None:
            with interpreting():
                scope["launch"](*operands)  # type: ignore[operator]

        torch.library.custom_op(f"{NAMESPACE}::{name}", run, mutates_args=mutated, schema=schema)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _layout(name: str, tensor: Tensor, written: bool) -> str | None:
    """The strides among the launch's arguments are fixed, and a script's inputs are dense."""
    if tensor.is_contiguous():
        return None
    shape, strides = tuple(tensor.shape), tensor.stride()
    if written or 0 in strides or is_dense(tensor):
        return f"    assert {name}.stride() == {strides}"
    room = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return f"    {name} = {name}.new_zeros({room}).as_strided({shape}, {strides}).copy_({name})"


def _literal(value: Any) -> str:
    language = sys.modules["triton.language"]
    if isinstance(value, language.constexpr):
        return f"tl.constexpr({_literal(value.value)})"
    if isinstance(value, language.dtype):
        return f"tl.{value.codegen_name()}"
    if isinstance(value, tuple):
        return f"({''.join(f'{_literal(item)}, ' for item in value)})"
    return source.literal(value)


def _with_helpers(kernel: Any, on_device: bool, seen: set[str]) -> Iterator[str]:
    function = kernel.fn
    try:
        text = textwrap.dedent(inspect.getsource(function))
    except OSError as error:
        raise Unshrinkable("the source of a kernel cannot be read") from error
    tree = ast.parse(text).body[0]
    assert isinstance(tree, ast.FunctionDef)
    tree.decorator_list = []
    known = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & known.keys()
    for name in sorted(used - {*function.__code__.co_varnames, "tl", "triton"} - seen):
        seen.add(name)
        value, home = known[name], str(getattr(known[name], "__module__", ""))
        if isinstance(value, types.ModuleType):
            yield f"import {value.__name__} as {name}"
        elif "libdevice" in home and not on_device and hasattr(known.get("tl"), value.__name__):
            # Triton's interpreter has no libdevice.
            yield f"{name} = lambda *operands: tl.{value.__name__}(*operands)"
        elif callable(value) and home.startswith("triton.") and hasattr(value, "__name__"):
            yield f"from {home} import {value.__name__} as {name}"
        elif isinstance(value, type(kernel)) and value.__name__ == name:
            yield from _with_helpers(value, on_device, seen)
        else:
            yield f"{name} = {_literal(value)}"
    yield "\n".join(["@triton.jit", *text.splitlines()[tree.lineno - 1 :]])
