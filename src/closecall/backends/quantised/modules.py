"""A quantised torch model. Its float form is made in place, for as long as a run lasts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from closecall.align.names import unwrapped, unwrapped_module
from closecall.backends.job import Job
from closecall.backends.quantised.float_modules import call_in_floats, dequantised, holding
from closecall.backends.quantised.float_ops import QuantisedOps
from closecall.backends.quantised.model import Call, Layer, Loss, Visit, outputs_of
from closecall.backends.quantised.steps import beyond_rounding
from closecall.backends.torch.discovery import Holdings, find_roots
from closecall.backends.torch.side import TorchSide
from closecall.quantisation.libraries import LIBRARIES
from closecall.quantisation.libraries.found import Found, comes_from
from closecall.shadow import pytrees
from closecall.shadow.escapes import uncompiled
from closecall.types.coverage import Gap
from closecall.types.trace import RunRequest, Trace

# By module name: the module, and each thing that is quantised in it.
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


class QuantisedModules:
    unread = stored_format = None

    def __init__(
        self, role: str, given: Callable[..., Any], job: Job, holdings: Holdings, finds: Finds
    ) -> None:
        self._role, self._given, self._job = role, given, job
        self._holdings, self._finds = holdings, finds
        self._layers = {
            name: [_layer(name, item) for item in found] for name, (_, found) in finds.items()
        }
        self.layers = [layer for layers in self._layers.values() for layer in layers]
        self.gaps: list[Gap] = []
        self._has_quantised_ops = any(
            comes_from(module, "torch.ao") and found[0].outputs for module, found in finds.values()
        )
        # How many quantised modules are running.
        self._depth = 0
        self._compiled = False

    def is_called(self) -> bool:
        calls: list[Call] = []
        self._watched(calls.append, None)
        return bool(calls)

    def floats(self) -> dict[str, Tensor]:
        # A module that gets another forward says itself which floats it has. The rest are scales.
        replaced = tuple(
            f"{name}." if name else "" for name, (_, f) in self._finds.items() if f[0].forward
        )
        tensors = {
            name: tensor
            for name, tensor in self._unquantised().items()
            if tensor.is_floating_point() and not name.startswith(replaced)
        }
        for name, (_, found) in self._finds.items():
            own = found[0].floats().items()
            tensors |= {_joined(name, key): tensor for key, tensor in own if tensor is not None}
        return tensors

    def keeps_norm(self, prefix: str) -> bool:
        names = [name for name in self._holdings.state().tensors if name.endswith("running_var")]
        return any(unwrapped(name).startswith(unwrapped(prefix)) for name in names)

    @contextlib.contextmanager
    def float_form(self, tensors: Mapping[str, Tensor]) -> Iterator[Callable[..., Any]]:
        with self._in_floats(tensors), uncompiled() if self._compiled else contextlib.nullcontext():
            yield self._with_ops(None, in_floats=True)

    def run(self, visit: Visit, names: tuple[str, ...] | None) -> dict[str, Tensor]:
        watched = outputs_of(self._watched(visit, names))
        # Hooks would change what is compiled, and switch torch's fused paths off.
        real = self._trace(self._given, self.floats(), names)
        self._compiled, self.gaps = real.compiled, list(real.gaps)
        results = outputs_of(real)
        both = watched.keys() & results.keys() if real.compiled else ()
        if apart := max((beyond_rounding(watched[n], results[n]) for n in both), default=0.0):
            what = (
                f"the layers were checked uncompiled, and compiling moves the output by {apart:.2g}"
            )
            self.gaps.append(Gap(what, "compare the uncompiled model, and the compiled float one"))
        return results

    def run_in_floats(
        self,
        visit: Visit,
        names: tuple[str, ...],
        tensors: Mapping[str, Tensor],
        loss: Loss | None = None,
    ) -> dict[str, Tensor]:
        with self._in_floats(tensors), self._visited(visit), uncompiled():
            given = self._with_ops(visit, in_floats=True)
            return outputs_of(self._trace(given, self._unquantised(), names, loss))

    def _watched(self, visit: Visit, names: tuple[str, ...] | None) -> Trace:
        with self._visited(visit), uncompiled():
            return self._trace(self._with_ops(visit, in_floats=False), self.floats(), names)

    def _trace(
        self,
        given: Callable[..., Any],
        state: Mapping[str, Any],
        names: tuple[str, ...] | None,
        loss: Loss | None = None,
    ) -> Trace:
        """Only `state` is put back afterwards. A quantised weight never changes."""

        def of_result(result: Any) -> Tensor:
            assert loss is not None
            leaves = pytrees.leaves(result, "output")
            return loss({name: leaf for name, leaf in leaves if isinstance(leaf, Tensor)})

        job = dataclasses.replace(self._job, loss=loss and of_result, needs_grad=bool(loss))
        side = TorchSide(self._role, lambda *a, **k: dequantised(given(*a, **k)), job, dict(state))
        return side.run(RunRequest(backward=bool(loss), output_names=names))

    def _unquantised(self) -> dict[str, Tensor]:
        tensors = self._holdings.state().tensors
        weights = {id(tensors.get(layer.weight_name or "")) for layer in self.layers}
        names = {layer.weight_name for layer in self.layers}
        # A float module may be tied to a quantised weight.
        return {
            name: tensor
            for name, tensor in tensors.items()
            if name not in names and (id(tensor) not in weights or type(tensor) is nn.Parameter)
        }

    def _with_ops(self, visit: Visit | None, *, in_floats: bool) -> Callable[..., Any]:
        """The model, with the quantised ops between its modules shown to `visit`."""
        given, inside = self._given, functools.partial(getattr, self, "_depth")

        def call(*args: Any, **kwargs: Any) -> Any:
            with QuantisedOps(visit, in_floats=in_floats, inside=inside):
                return given(*args, **kwargs)

        return call if self._has_quantised_ops else given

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
                    stack.enter_context(holding(module, by_owner.get(name, {}), found))
            yield

    @contextlib.contextmanager
    def _visited(self, visit: Visit) -> Iterator[None]:
        inputs: list[Tensor | None] = []

        def before(_: nn.Module, args: tuple[Any, ...]) -> None:
            self._depth += 1
            given = dequantised(args[0]) if len(args) == 1 else None
            inputs.append(given.detach().clone() if isinstance(given, Tensor) else None)

        def after(name: str, module: nn.Module, args: Any, output: Any) -> Tensor | None:
            self._depth -= 1
            input, layers = inputs.pop(), self._layers[name]
            if input is None or len(layers) > 1 or not isinstance(output, Tensor):
                return None
            step = functools.partial(call_in_floats, module, self._finds[name][1][0])
            return visit(Call(layers[0], input, dequantised(output), step))

        with contextlib.ExitStack() as stack:
            for name, (module, _) in self._finds.items():
                stack.enter_context(module.register_forward_pre_hook(before, prepend=True))
                stack.enter_context(module.register_forward_hook(functools.partial(after, name)))
            yield


def _layer(module: str, found: Found) -> Layer:
    path = _joined(module, found.attribute)
    return Layer(
        name=unwrapped_module(module) if found.attribute == "weight" else unwrapped(path),
        weight_name=path if found.weight else None,
        weight=found.weight,
        inputs=found.inputs,
        outputs=found.outputs,
        precision=found.precision,
    )


def _joined(module: str, attribute: str) -> str:
    return f"{module}.{attribute}".removeprefix(".")
