"""Copies of a model that keep what `deepcopy` loses, and a guard for the caller's own."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from closecall.backends.torch.discovery import Holdings, find_roots
from closecall.backends.torch.snapshot import Snapshot
from closecall.shadow import private, pytrees
from closecall.types.bits import digest
from closecall.types.errors import Error
from closecall.types.wording import some

T = TypeVar("T")
S = TypeVar("S", bound=torch.jit.ScriptModule)

_REGISTRIES = ("_parameters", "_buffers", "_modules")
# Reaches `self.config.rope_scaling["factor"]`.
_SETTINGS_DEPTH = 5


def require_copyable(model: Any) -> None:
    holder = isinstance(model, Mapping | torch.export.ExportedProgram)
    if isinstance(model, type) or not (holder or callable(model)):
        what = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise Error(f"The model is {what}. Pass a module or a dict of tensors.")
    roots = find_roots(model)
    if roots and not (holder or isinstance(model, nn.Module)):
        raise Error(
            f"The model is a function that uses {some(roots)}, so it cannot be copied, and a "
            "stage could change the original. Pass an nn.Module that holds what it uses."
        )
    for name, tensor in Holdings(roots).state().tensors.items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise Error(
                f"{name} of the model has no values yet. "
                "Load the weights, or call a lazy module once, before comparing."
            )


def faithful_copy(model: T) -> T:
    """Parameters that are views of one buffer stay so, since that is what some loaders get wrong.

    A function cannot be copied, and comes back as it is.
    """
    if isinstance(model, torch.jit.ScriptModule):
        return _scripted_copy(model)
    if isinstance(model, torch.export.ExportedProgram):
        # Copying a graph renames some nodes, which then no longer fit the program's signature.
        return copy.deepcopy(model, {id(model.graph_module): model.graph_module})
    if not isinstance(model, nn.Module | Mapping):
        return model
    try:
        return copy.deepcopy(model, _tensor_copies(model))
    except Exception:
        pass
    try:
        return copy.deepcopy(model, _uncopyable(model) | _tensor_copies(model))
    except Exception as error:
        raise Error(
            f"The stages work on a copy, but copy.deepcopy(model) raised "
            f"{type(error).__name__}: {error}. Remove what cannot be copied."
        ) from error


def same_modules(reference: object, candidate: object) -> bool:
    """Whether both are modules of the same classes, with the same plain settings and hooks."""

    def described(model: nn.Module) -> Iterator[object]:
        for name, module in model.named_modules(remove_duplicate=False):
            held = {key: value for key, value in vars(module).items() if key not in _REGISTRIES}
            yield name, type(module), _described(held, _SETTINGS_DEPTH)

    if not (isinstance(reference, nn.Module) and isinstance(candidate, nn.Module)):
        return False
    # Their code is a graph, so the class says nothing about it.
    graphs = torch.jit.ScriptModule | torch.fx.GraphModule
    if any(isinstance(module, graphs) for module in candidate.modules()):
        return False
    return list(described(reference)) == list(described(candidate))


@contextlib.contextmanager
def guarded(model: Any) -> Iterator[None]:
    """Put the model's modules and tensors back as they were."""
    holdings = Holdings(find_roots(model))
    modules = [module for _, module in holdings.modules()]
    snapshot = Snapshot(modules, holdings.state().tensors.values())
    try:
        yield
    finally:
        snapshot.restore()


def _described(value: Any, depth: int) -> object:
    """Equal for a value and its copy. Tensors count by their values, and code by its identity."""
    if isinstance(value, Tensor):
        return digest(pytrees.dense(value.detach()))
    if isinstance(value, functools.partial):
        value = value.func, value.args, value.keywords
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return getattr(value, "__func__", value)
    inside = [] if isinstance(value, nn.Module) or not depth else pytrees.children(value)
    if inside or hasattr(value, "__dict__"):
        return type(value), {key: _described(item, depth - 1) for key, item in inside}
    return repr(value)


def _scripted_copy(model: S) -> S:
    # TorchScript copies in C++, and with autograd on its copies are no leaves.
    with torch.no_grad():
        made = copy.deepcopy(model)
    for copied, original in zip(made.parameters(), model.parameters(), strict=True):
        copied.requires_grad_(original.requires_grad)
    return made


def _tensor_copies(model: Any) -> dict[int, Any]:
    holdings = Holdings(find_roots(model))
    held = (*holdings.state().tensors.values(), *holdings.attribute_tensors().values())
    tensors = [t for t in held if type(t) in (Tensor, nn.Parameter) and private.has_storage(t)]
    copies = pytrees.copy_tensors(tensors)
    for tensor in tensors:
        if isinstance(tensor, nn.Parameter):
            copies[id(tensor)] = nn.Parameter(copies[id(tensor)], tensor.requires_grad)
        vars(copies[id(tensor)]).update(vars(tensor))
    return copies


def _uncopyable(model: Any) -> dict[int, Any]:
    """Locks, open files and leftovers of earlier calls are shared with the copy."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    shared = {}
    for value in (value for module in modules for value in vars(module).values()):
        try:
            copy.deepcopy(value, {id(module): module for module in modules})
        except Exception:
            shared[id(value)] = value
    return shared
