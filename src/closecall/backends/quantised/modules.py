"""A quantised torch model. Its float form is made in place, for as long as a run lasts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from closecall.backends.job import Job
from closecall.backends.quantised.float_ops import QuantisedOps
from closecall.backends.quantised.libraries import LIBRARIES
from closecall.backends.quantised.libraries.found import Forward, Found, comes_from
from closecall.backends.quantised.model import Call, Layer, Visit
from closecall.backends.torch.discovery import Holdings, find_roots
from closecall.backends.torch.side import TorchSide
from closecall.shadow import pytrees
from closecall.types.trace import Kind, RunRequest

Finds = dict[str, tuple[nn.Module, list[Found]]]


def try_open(role: str, given: object, job: Job) -> "QuantisedModules | None":
    if not callable(given) or isinstance(given, type):
        return None
    holdings, finds = Holdings(find_roots(given)), Finds()
    for name, module in holdings.modules():
        if found := [item for library in LIBRARIES for item in library(module)]:
            finds[name] = module, found
    model = QuantisedModules(role, given, job, holdings, finds) if finds else None
    # A function may have a quantised model within reach, and call another.
    return model if model and (isinstance(given, nn.Module) or model.is_called()) else None


class _FloatModule(nn.Module):
    """Takes the place of a quantised module's class. The module's plain attributes stay."""

    float_forward: Forward

    def forward(self, input: Tensor) -> Tensor:
        return self.float_forward(self, input)


@functools.cache
def _float_class(kind: type) -> type[_FloatModule]:
    """Python changes an object's class only to one that gets its `__dict__` from the same base."""
    while kind.__dictoffset__ and kind.__base__:
        kind = kind.__base__
    return type("FloatModule", (type("Base", (kind,), {}), _FloatModule), {})


class QuantisedModules:
    def __init__(
        self, role: str, given: Callable[..., Any], job: Job, holdings: Holdings, finds: Finds
    ) -> None:
        self._role, self._given, self._job = role, given, job
        self._holdings, self._finds = holdings, finds
        self._depth = 0
        self._layers = {
            name: [_layer(name, item) for item in found] for name, (_, found) in finds.items()
        }
        self.layers = [layer for layers in self._layers.values() for layer in layers]
        self._static = any(comes_from(m, "torch.ao") and f[0].outputs for m, f in finds.values())

    def is_called(self) -> bool:
        calls: list[Call] = []
        self.run(calls.append, None)
        return bool(calls)

    def floats(self) -> dict[str, Tensor]:
        replaced = tuple(
            f"{name}." if name else "" for name, (_, f) in self._finds.items() if f[0].forward
        )
        weights = {layer.weight_name for layer in self.layers}
        tensors = {
            name: tensor
            for name, tensor in self._holdings.state().tensors.items()
            if tensor.is_floating_point() and name not in weights and not name.startswith(replaced)
        }
        for name, (_, found) in self._finds.items():
            own = found[0].floats().items()
            tensors |= {_joined(name, key): tensor for key, tensor in own if tensor is not None}
        return tensors

    @contextlib.contextmanager
    def float_form(self, tensors: Mapping[str, Tensor]) -> Iterator[Callable[..., Any]]:
        with self._in_floats(tensors):
            yield self._under_mode(None, in_floats=True)

    def run(
        self,
        visit: Visit,
        names: tuple[str, ...] | None,
        tensors: Mapping[str, Tensor] | None = None,
        loss: Callable[[Mapping[str, Tensor]], Tensor] | None = None,
    ) -> dict[str, Tensor]:
        def of_result(result: Any) -> Tensor:
            leaves = pytrees.leaves(result, "output")
            return loss({n: t for n, t in leaves if isinstance(t, Tensor)})  # type: ignore[misc]

        job = dataclasses.replace(self._job, loss=loss and of_result, needs_grad=bool(loss))
        with contextlib.ExitStack() as stack:
            if tensors is not None:
                stack.enter_context(self._in_floats(tensors))
            for name in self._finds:
                stack.enter_context(self._visited(name, visit))
            # Only what can be copied is put back afterwards. A quantised weight never changes.
            roots: dict[str, Any] = dict(self.floats()) if tensors is None else self._unquantised()
            given = self._under_mode(visit, in_floats=tensors is not None)
            side = TorchSide(self._role, lambda *a, **k: _in_floats(given(*a, **k)), job, roots)
            trace = side.run(RunRequest(backward=bool(loss), output_names=names))
        return {key.name: r.real for key, r in trace.results.items() if key.kind is Kind.OUTPUT}

    def _unquantised(self) -> dict[str, Any]:
        weights = {layer.weight_name for layer in self.layers}
        return {n: t for n, t in self._holdings.state().tensors.items() if n not in weights}

    def _under_mode(self, visit: Visit | None, *, in_floats: bool) -> Callable[..., Any]:
        given = self._given
        if not self._static:
            return given

        def call(*args: Any, **kwargs: Any) -> Any:
            with QuantisedOps(visit, in_floats=in_floats, inside=inside):
                return given(*args, **kwargs)

        inside = functools.partial(getattr, self, "_depth")
        return call

    @contextlib.contextmanager
    def _in_floats(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        by_owner: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            owner, _, attribute = name.rpartition(".")
            by_owner.setdefault(owner, {})[attribute] = tensor
        with contextlib.ExitStack() as stack:
            for name, module in self._holdings.modules():
                found = self._finds[name][1][0] if name in self._finds else None
                if found or name in by_owner:
                    stack.enter_context(_holding(module, by_owner.get(name, {}), found))
            yield

    @contextlib.contextmanager
    def _visited(self, name: str, visit: Visit) -> Iterator[None]:
        (module, found), layers = self._finds[name], self._layers[name]
        inputs: list[Any] = []

        def in_floats(input: Tensor, weight: Tensor | None) -> Tensor:
            held = (
                found[0].floats()
                if found[0].forward
                else dict(module.named_parameters(recurse=False))
            )
            floats = {
                k: t.float() for k, t in held.items() if t is not None and k != found[0].attribute
            }
            if weight is None and (own := held.get(found[0].attribute)) is not None:
                weight = own.float()
            floats |= {} if weight is None else {found[0].attribute: weight}
            with _holding(module, floats, found[0]), torch.no_grad():
                output: Tensor = module(input)
            return output

        def before(_: nn.Module, args: tuple[Any, ...]) -> None:
            self._depth += 1
            inputs.append(_in_floats(args[0]).detach().clone() if len(args) == 1 else None)

        def after(_: nn.Module, args: Any, output: Any) -> Tensor | None:
            self._depth -= 1
            input = inputs.pop()
            if input is None or len(layers) > 1 or not isinstance(output, Tensor):
                return None
            return visit(Call(layers[0], input, _in_floats(output), in_floats))

        with (
            module.register_forward_pre_hook(before, prepend=True),
            module.register_forward_hook(after),
        ):
            yield


@contextlib.contextmanager
def _holding(
    module: nn.Module, tensors: Mapping[str, Tensor], found: Found | None
) -> Iterator[None]:
    """The module with these float tensors, and with a float forward if it needs one."""
    kind, attributes = type(module), vars(module)
    changed = attributes | {name: dict(attributes[name]) for name in ("_parameters", "_buffers")}
    if found and found.forward:
        tensors = {**found.floats(), **tensors}  # type: ignore[dict-item]
        changed |= vars(nn.Module()) | {"training": module.training, "float_forward": found.forward}
        changed.pop("forward", None)
        module.__class__ = _float_class(kind)
    for name, tensor in tensors.items():
        if name in changed["_buffers"]:
            changed["_buffers"][name] = tensor
        else:
            changed["_parameters"][name] = (
                None if tensor is None else nn.Parameter(tensor.detach(), False)
            )
    object.__setattr__(module, "__dict__", changed)
    try:
        yield
    finally:
        object.__setattr__(module, "__dict__", attributes)
        module.__class__ = kind


def _layer(module: str, found: Found) -> Layer:
    weight_name = _joined(module, found.attribute) if found.weight else None
    return Layer(
        name=module if found.attribute == "weight" else _joined(module, found.attribute),
        weight_name=weight_name,
        weight=found.weight,
        inputs=found.inputs,
        outputs=found.outputs,
        precision=found.precision,
    )


def _joined(module: str, attribute: str) -> str:
    return f"{module}.{attribute}".removeprefix(".")


def _in_floats(value: Any) -> Any:
    """Quantised activations, dequantised."""

    def is_quantised(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and (
            leaf.is_quantized or comes_from(leaf, "optimum.quanto")
        )

    found = {
        id(leaf): leaf.dequantize() for _, leaf in pytrees.leaves(value, "") if is_quantised(leaf)
    }
    return pytrees.rebuilt(value, found) if found else value
