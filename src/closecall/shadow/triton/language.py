"""`triton.language`, redirected to a `Builder` for the length of one launch.

Triton's interpreter does the same, but only for functions that were decorated under
TRITON_INTERPRET, and it leaves some of its patches behind, which would break a later compilation.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import triton.language as tl
from triton.language.extra import libdevice as any_libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from closecall.shadow.triton import reductions, source
from closecall.shadow.triton.builder import Builder
from closecall.shadow.triton.sites import FUNCTION_NAME, user_frame
from closecall.shadow.triton.values import Unsupported, Value
from closecall.types.graph import Origin

Function = Callable[..., Any]
_KERNEL_TYPES = JITFunction, interpreter.InterpretedFunction


class _Semantic(TritonSemantic):  # type: ignore[misc]
    """Triton takes the atomic maximum of floats through their bits, which the shadow lacks."""

    def atomic_max(self, pointers: Any, value: Any, mask: Any, *_: Any) -> Any:
        return self._extreme("max", pointers, value, mask)

    def atomic_min(self, pointers: Any, value: Any, mask: Any, *_: Any) -> Any:
        return self._extreme("min", pointers, value, mask)

    def _extreme(self, name: str, *given: Any) -> Any:
        pointers, value, mask = self.atom_red_typechecking_impl(*given, name)
        old = self.builder.accesses.atomic(name, pointers.handle, mask.handle, value.handle)
        return tl.tensor(old, value.type)


class Language:
    def __init__(self, builder: Builder) -> None:
        self.semantic = _Semantic(builder)
        self._builder, self._sites = builder, builder.arithmetic.sites
        self._functions: dict[Function, Function] = {}

    @contextlib.contextmanager
    def redirected(self) -> Iterator[None]:
        scope = interpreter._LangPatchScope()
        try:
            self._patch(scope)
            yield
        finally:
            scope.restore()

    def function(self, kernel: Any) -> Function:
        """A function that `triton.jit` has wrapped, ready to be called."""
        if (original := kernel.fn) not in self._functions:
            cells = (cell.cell_contents for cell in original.__closure__ or ())
            seen = original.__globals__ | dict(
                zip(original.__code__.co_freevars, cells, strict=True)
            )
            names = self._helpers() | {name: self._bound(value) for name, value in seen.items()}
            if not _is_tritons(original):
                names[FUNCTION_NAME] = original.__name__
            made = FunctionType(source.code_of(original), names, None, original.__defaults__)
            made.__kwdefaults__ = original.__kwdefaults__
            self._functions[original] = made
        return self._functions[original]

    def _patch(self, scope: Any) -> None:
        owners = tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base
        for owner in (*owners, any_libdevice, cuda_libdevice):
            for name, member in list(vars(owner).items()):
                if owner is tl.tensor and isinstance(member, _KERNEL_TYPES):
                    scope.set_attr(owner, name, functools.partialmethod(_call_method, member))
                elif (bound := self._bound(member)) is not member:
                    scope.set_attr(owner, name, bound)
        for module in (tl, tl.core):
            interpreter._patch_lang_core(module, scope)
            scope.set_attr(module, "range", self._range)
            scope.set_attr(module, "map_elementwise", _map_elementwise)
        reduce = functools.partial(reductions.reduce, self._builder.arithmetic)
        for name, function in (("reduce", reduce), ("associative_scan", reductions.scan)):
            for owner in (tl, tl.core, tl.tensor):
                scope.set_attr(owner, name, self._as_one_op(name, function))
        for kind in _KERNEL_TYPES:
            scope.set_attr(kind, "__call__", lambda *given, **named: self._call(*given, **named))
        scope.set_attr(tl.tensor, "__index__", lambda tensor: int(self._scalar(tensor)))
        scope.set_attr(tl.tensor, "__bool__", lambda tensor: bool(self._scalar(tensor)))
        scope.set_attr(tl.tensor, "T", property(lambda tensor: tl.trans(tensor)))

    def _bound(self, member: Any) -> Any:
        """A builtin needs the semantic that the compiler would pass. Anything else stays."""
        if type(member) is not FunctionType:
            return member
        if member.__module__ == interpreter.__name__:
            # A patch that Triton's interpreter left behind.
            member = (member.__kwdefaults__ or {}).get("member", member)
        elif member.__module__ == any_libdevice.__name__:
            member = getattr(cuda_libdevice, member.__name__, member)
            member = getattr(member, "unbound", member)
        # Some methods of tensors lack the mark of a builtin, and have only its signature.
        declared = getattr(member, "__signature__", None)
        if not (tl.core.is_builtin(member) or (declared and "_semantic" in declared.parameters)):
            return member

        def bound(*given: Any, **named: Any) -> Any:
            named["_semantic"] = self.semantic
            return member(*given, **named)

        vars(bound)["unbound"] = member
        return bound

    def _call(self, kernel: Any, /, *given: Any, **named: Any) -> Any:
        function, sites = self.function(kernel), self._sites
        if _is_tritons(kernel.fn):
            return self._as_one_op(kernel.fn.__name__, function)(*given, **named)
        outer, sites.path = sites.path, (*sites.path, user_frame().f_lasti)
        try:
            return function(*given, **named)
        finally:
            sites.path = outer

    def _as_one_op(self, name: str, function: Function) -> Function:
        def call(*given: Any, **named: Any) -> Any:
            sites = self._sites
            if sites.muted or not self._builder.arithmetic.shadowed:
                return function(*given, **named)
            sites.muted = True
            try:
                returned = function(*given, **named)
            finally:
                sites.muted = False
            for output, tensor in enumerate(returned if type(returned) is tuple else [returned]):
                value = getattr(tensor, "handle", None)
                if type(value) is Value and value.exact is not None and value.number is None:
                    if any(tensor is operand for operand in given):
                        continue
                    tensor.handle = value.retyped(value.dtype)
                    sites.record(tensor.handle, f"tl.{name}", Origin.COMPUTED, [], output)
            return returned

        return call

    def _scalar(self, tensor: Any) -> Any:
        if tensor.handle.data.size > 1:
            # Triton's own code writes `if mask` for "a mask was given".
            return True
        self._builder.memory.used(tensor.handle)
        return tensor.handle.data.item()

    def _range(self, *bounds: Any, step: Any = None, **_: Any) -> Iterator[Any]:
        """The counter of a loop is a tensor, with the type of its bounds."""
        bounds = tuple(bound for bound in (*bounds[:3], step) if bound is not None)
        wide = any(getattr(bound, "dtype", tl.int32).primitive_bitwidth > 32 for bound in bounds)
        dtype = tl.int64 if wide else tl.int32
        for count in range(*bounds):
            self._builder.arithmetic.spend(0)
            yield tl.tensor(self._builder.arithmetic.constant(count, dtype), dtype)

    def _helpers(self) -> dict[str, Any]:
        return {
            source.ASSIGNED: lambda value: self.semantic.to_tensor(value, False),
            source.BOTH: functools.partial(_logical, "logical_and", False),
            source.EITHER: functools.partial(_logical, "logical_or", True),
            source.NEGATED: lambda x: self.semantic.not_(x) if isinstance(x, tl.tensor) else not x,
            "range": self._range,
            "min": functools.partial(_extreme, min, "minimum"),
            "max": functools.partial(_extreme, max, "maximum"),
        }


def _is_tritons(function: Function) -> bool:
    return str(function.__module__).startswith("triton.language")


def _call_method(tensor: Any, function: Function, /, *given: Any, **named: Any) -> Any:
    return function(tensor, *given, **named)


def _map_elementwise(*_: Any, **__: Any) -> None:
    raise Unsupported("uses tl.map_elementwise")


def _logical(method: str, settles: bool, *operands: Callable[[], Any]) -> Any:
    """Constants cut the evaluation short, as in Python. Tensors are combined lane by lane."""
    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) is settles:
            return value
    return functools.reduce(getattr(tl.tensor, method), tensors) if tensors else value


def _extreme(python: Function, name: str, *operands: Any, **options: Any) -> Any:
    if any(isinstance(operand, tl.tensor) for operand in operands):
        return functools.reduce(functools.partial(getattr(tl, name), **options), operands)
    return python(*operands)
