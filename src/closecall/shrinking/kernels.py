"""The user's own ops in a script: their source where it stands alone, or else an import."""

import ast
import inspect
import sys
import textwrap
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from closecall.shadow import private
from closecall.shadow.call import plan_for
from closecall.shadow.custom_ops import definition
from closecall.shrinking import launches
from closecall.shrinking.program import Unshrinkable
from closecall.shrinking.source import call, literal


def registrations(ops: Iterable[private.Op], *, compiled: bool) -> str:
    """Code that makes the ops exist. Apart from Triton's, it stays inside one function."""
    ops = list(ops)
    lines = [
        block
        for op in dict.fromkeys(ops)
        if not (plan_for(op).builtin or launches.is_launch(op))
        for block in _registration(op, compiled)
    ]
    body = textwrap.indent("\n".join(dict.fromkeys(lines)), "    ")
    loading = f"def load_kernels():\n{body}\n\n\nload_kernels()" if lines else ""
    return "\n\n\n".join(filter(None, (launches.definitions(ops), loading)))


def _registration(op: private.Op, compiled: bool) -> list[str]:
    name, made = private.schema(op).name, definition(op)
    if made is None:
        return _from_library(name.partition("::")[0])
    try:
        lines = list(_with_helpers(made.kernel, set()))
        options = [f"mutates_args={list(made.mutates)!r}", f"schema={made.schema!r}"]
        define = call("_op = torch.library.custom_op", [repr(name), made.kernel.__name__, *options])
        lines.append(define)
        if compiled and made.fake and _is_users(made.fake):
            lines += [*_with_helpers(made.fake, set()), f"_op.register_fake({_handle(made.fake)})"]
    except Unshrinkable:
        if not _importable(module := made.kernel.__module__):
            raise
        return [f"import {module}"]
    return lines


def _from_library(namespace: str) -> list[str]:
    if _importable(namespace):
        return [f"import {namespace}"]
    paths = sorted(torch.ops.loaded_libraries)
    return [f"torch.ops.load_library({path!r})" for path in paths] or ["pass"]


def _importable(name: str) -> bool:
    """A script or a case file has no spec, and running it again would start the study again."""
    plain = all(map(str.isidentifier, name.split("."))) and name != "__main__"
    return plain and getattr(sys.modules.get(name), "__spec__", None) is not None


def _is_users(function: Callable[..., Any]) -> bool:
    return not function.__module__.startswith("torch.")


def _handle(function: Callable[..., Any]) -> str:
    return function.__name__ if function.__name__.isidentifier() else "_fake"


def _with_helpers(function: Callable[..., Any], seen: set[str]) -> Iterator[str]:
    tree = _parsed(function)
    scope = inspect.getclosurevars(function)
    known = {**function.__globals__, **scope.nonlocals}
    own = {*function.__code__.co_varnames, *function.__code__.co_cellvars, function.__name__}
    for name in sorted({n.id for n in ast.walk(tree) if isinstance(n, ast.Name)} - own):
        if name in seen or name not in known or (name == "torch" and known[name] is torch):
            continue
        seen.add(name)
        value = known[name]
        if isinstance(value, types.ModuleType) and _importable(value.__name__):
            yield f"import {value.__name__}" + ("" if value.__name__ == name else f" as {name}")
        elif isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__:
            yield from _with_helpers(value, seen)
            yield from [f"{name} = {_handle(value)}"] if _handle(value) != name else []
        elif _importable(home := getattr(value, "__module__", None) or "") and (
            getattr(sys.modules[home], name, None) is value
        ):
            yield f"from {home} import {name}"
        else:
            yield f"{name} = {literal(value)}"
    yield ast.unparse(tree) if isinstance(tree, ast.FunctionDef) else f"_fake = {ast.unparse(tree)}"


def _parsed(function: Callable[..., Any]) -> ast.FunctionDef | ast.Lambda:
    """Without its decorators and annotations; the schema says the same."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError) as error:
        raise Unshrinkable("the source of a custom op cannot be read") from error
    kind = ast.FunctionDef if function.__name__.isidentifier() else ast.Lambda
    found = next((node for node in ast.walk(tree) if isinstance(node, kind)), None)
    if not isinstance(found, ast.FunctionDef | ast.Lambda):
        raise Unshrinkable("the source of a custom op cannot be read")
    if isinstance(found, ast.FunctionDef):
        found.decorator_list, found.returns = [], None
        for argument in (*found.args.posonlyargs, *found.args.args, *found.args.kwonlyargs):
            argument.annotation = None
    return found
