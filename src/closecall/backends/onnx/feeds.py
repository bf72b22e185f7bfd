"""Giving a call's arguments to a graph's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from closecall.shadow import pytrees
from closecall.types.errors import Error
from closecall.types.wording import count, dtype_name

_DTYPES = {"float": "float32", "double": "float64"}


class Port(NamedTuple):
    """An input of the graph."""

    name: str
    dtype: torch.dtype
    # A string or None for a dynamic axis. Empty also where the rank is not known.
    shape: tuple[int | str | None, ...]

    def __str__(self) -> str:
        axes = ", ".join("?" if axis is None else str(axis) for axis in self.shape)
        return f"{self.name} ({dtype_name(self.dtype)} [{axes}])"


def read_ports(file: str, described: Sequence[Any]) -> list[Port]:
    """From a session's `get_inputs()` or `get_outputs()`."""
    ports = []
    for port in described:
        name = port.type.removeprefix("tensor(").removesuffix(")")
        dtype = getattr(torch, _DTYPES.get(name, name), None)
        if not isinstance(dtype, torch.dtype):
            raise Error(
                f"{port.name} of {file} is a {port.type}, and only tensors of numbers can be "
                "compared. Cut the graph there with onnx.utils.extract_model."
            )
        ports.append(Port(port.name, dtype, tuple(port.shape)))
    return ports


def bind(
    file: str, ports: list[Port], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Tensor], list[str]]:
    """A tensor for each port, in order, and notes on what had to be adapted."""
    names = [port.name for port in ports]
    only = args[0] if len(args) == 1 else None
    if isinstance(only, Mapping) and set(names) <= {*only, *kwargs}:
        args, kwargs = (), {**only, **kwargs}
    given = {name: value for name, value in kwargs.items() if name in names}
    spare = {name: value for name, value in kwargs.items() if name not in names}
    if left := [name for name in names if name not in given]:
        # The exporter numbers the tensors of a nested keyword argument, such as a cache.
        nested = [spare.pop(n) for n in list(spare) if pytrees.as_tensor(spare[n]) is None]
        given |= _by_position(file, ports, left, [*args, *nested], list(spare))
    elif _numbers(args, arrays_only=True):
        raise Error(f"{_takes(file, ports)}, all given by name. Leave args out.")
    unused = [name for name, value in spare.items() if isinstance(value, Tensor)]
    notes = [f"{file} has no input named {name}, so it did not get that one" for name in unused]
    feeds = {}
    for port in ports:
        tensor = _checked(file, port, given[port.name])
        if tensor.dtype != port.dtype and tensor.is_floating_point():
            notes.append(f"{port.name} was cast to {dtype_name(port.dtype)} for {file}")
        feeds[port.name] = tensor.to("cpu", port.dtype)
    return feeds, notes


def _takes(file: str, ports: list[Port]) -> str:
    return f"{file} takes {count(len(ports), 'input')}: {', '.join(map(str, ports))}"


def _numbers(values: Any, *, arrays_only: bool) -> list[Any]:
    leaves = (leaf for _, leaf in pytrees.leaves(values, ""))
    numbers = [leaf for leaf in leaves if pytrees.as_tensor(leaf) is not None]
    return [leaf for leaf in numbers if hasattr(leaf, "shape") or not arrays_only]


def _by_position(
    file: str, ports: list[Port], names: list[str], values: list[Any], unknown_names: list[str]
) -> dict[str, Any]:
    # An exporter bakes most Python numbers into the graph, and makes inputs of some.
    for arrays_only in (True, False):
        if len(found := _numbers(values, arrays_only=arrays_only)) == len(names):
            return dict(zip(names, found, strict=True))
    given = count(len(_numbers(values, arrays_only=True)), "tensor")
    unknown = f", and it knows no {', '.join(unknown_names)}" if unknown_names else ""
    raise Error(
        f"{_takes(file, ports)}. It got {given} by position for {', '.join(names)}{unknown}. "
        "Pass them in that order, or by those names as kwargs."
    )


def _checked(file: str, port: Port, value: Any) -> Tensor:
    tensor = pytrees.as_tensor(value)
    if tensor is None:
        raise Error(f"{file} takes {port}, and got a {type(value).__name__}. Pass a tensor.")
    got = f"{file} takes {port}, and got {dtype_name(tensor.dtype)} {list(tensor.shape)}"
    fixed = ((axis, size) for axis, size in zip(port.shape, tensor.shape, strict=False))
    if (port.shape and len(port.shape) != tensor.ndim) or any(
        isinstance(axis, int) and axis != size for axis, size in fixed
    ):
        raise Error(f"{got}. Pass that shape, or export again with dynamic_shapes=.")
    floats = tensor.is_floating_point() and port.dtype.is_floating_point
    if not (floats or tensor.dtype == port.dtype) and (
        tensor.is_floating_point() or not tensor.to(port.dtype).to(tensor.dtype).equal(tensor)
    ):
        raise Error(f"{got}. Check the order of the arguments, or convert this one.")
    return tensor
