"""Running a program in float32 or float64, with some of its values replaced by another side's.

The program gets the wide tensors themselves, so that its decisions follow the replaced values.
"""

import collections
import contextlib
import re
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from closecall.shadow import families, private, rules
from closecall.shadow.call import Call, map_tensors, tensors_in
from closecall.shadow.control_noise import ControlNoise
from closecall.shadow.escapes import uncompiled
from closecall.shadow.places import Places
from closecall.shadow.rules.table import InLayoutOf
from closecall.shadow.storage import geometry
from closecall.types.graph import Place
from closecall.types.precision import FLOAT32, precision_of
from closecall.types.steps import Forcing, Site, StepNode
from closecall.types.trace import State

# These pick a few elements of a large table, which is not worth widening as a whole.
_LOOK_UPS = frozenset({"embedding", "index", "index_select", "gather"})
# Engines keep norms and activations in float32 registers. Products read values that were stored in
# the narrow format, and so do these: the residual sums, and what takes the scores.
_READ_STORED = frozenset({"add", "_softmax", "_log_softmax"})
_PRODUCTS = ("mm", "mv", "dot", "convolution", "attention", "rnn", "linear", "transformer")
# These compare their operands' dtypes before they reach the dispatcher.
_CHECK_DTYPES = re.compile(r"conv|_norm|lstm|gru|rnn|attention|bilinear|prelu|tensordot")
_CHOICES = frozenset({"topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "median"})


@dataclass
class _Made:
    """A storage that this run has filled."""

    node: int
    # It depends on a weight or a float input. Masks and position tables do not.
    live: bool
    # Whole numbers made from whole numbers, such as counts. They may become indices again, so a
    # control must not move them.
    whole: bool
    views: dict[object, int] = field(default_factory=dict)


class Forcer(private.TorchDispatchMode):
    def __init__(
        self,
        forcing: Forcing,
        inputs: Mapping[str, Tensor],
        state: State,
        module_names: Mapping[int, str],
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[StepNode] = []
        # What the program itself made of each value that was replaced.
        self.unforced: dict[Site, Tensor] = {}
        self._forcing, self._places = forcing, Places(module_names)
        self._dtype = torch.float64 if forcing.float64 else torch.float32
        self._noise = None if forcing.seed is None else ControlNoise(forcing.seed)
        self._counts = collections.Counter[object]()
        self._made = weakref.WeakKeyDictionary[UntypedStorage, _Made]()
        self._substitutes = {id(state.tensors[n]): s.values for n, s in forcing.substitutes.items()}
        self._tables = {
            id(state.tensors[name]): substitute.table
            for name, substitute in forcing.substitutes.items()
            if substitute.table is not None
        }
        held = {n: self._substitutes.get(id(t), t) for n, t in reversed([*state.tensors.items()])}
        self._names = {_storage(tensor): name for name, tensor in held.items()}
        for name, substitute in forcing.substitutes.items():
            self._names |= {} if substitute.table is None else {_storage(substitute.table): name}
        self._parameters = state.parameters
        self._float_inputs = {_storage(t) for t in inputs.values() if t.is_floating_point()}
        self._round_inputs = {
            _storage(substitute.values): substitute.round_input
            for substitute in forcing.substitutes.values()
        }

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with uncompiled(), torch.no_grad(), _SameDtypes(self), self:
            yield

    def widen_early(self, tensor: Tensor) -> Tensor:
        """From above the dispatcher. A weight's copy stays known as that weight."""
        held = self._substitutes.get(id(tensor), tensor)
        if (name := self._names.get(_storage(held))) is None:
            return self._widened(tensor)
        with private.unwatched():
            wide = self._widened(held).to(tensor.device)
        self._names[_storage(wide)] = name
        self._round_inputs[_storage(wide)] = self._round_inputs.get(_storage(held))
        return wide

    def node_of(self, tensor: Tensor) -> int | None:
        made = self._made_of(tensor)
        return made.views.get(geometry(tensor), made.node) if made else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        if call.plan.family == "embedding" and id(args[0]) in self._tables:
            call = call.replace(weight=self._tables[id(args[0])].to(args[0].device))
        if self._substitutes and any(id(t) in self._substitutes for t in call.tensors()):
            call = call.map(lambda t: self._substitutes.get(id(t), t).to(t.device))
        if not call.tensors() and call.plan.label.startswith("profiler"):
            return call.run()
        place, _ = self._places.here(0)
        key = place.module, place.call_path, call.plan.label
        first = Site(*key, self._counts[key])
        live = any(map(self._is_live, call.operands()))
        returned = call.run() if call.plan.view else self._compute(call, first, live)
        outputs = call.outputs(returned)
        self._counts[key] += len(outputs)
        for position, output in enumerate(outputs):
            if private.has_storage(output) and not (call.plan.view and not self._made_of(output)):
                site = first._replace(occurrence=first.occurrence + position)
                self._enter(call, output, site, place, live)
        return returned

    def _compute(self, call: Call, site: Site, live: bool) -> Any:
        written = call.written()
        if call.plan.family in _LOOK_UPS:
            return map_tensors(self._widened, call.run())
        least, quantise = self._forcing.rounding
        least = least if _multiplies(call) or call.plan.family in _READ_STORED else FLOAT32
        precision = self._forcing.precisions.get(site, least) if live else FLOAT32
        round_input = next(
            filter(None, (self._round_inputs.get(_storage(t)) for t in call.tensors())), None
        )

        def operand(tensor: Tensor) -> Tensor:
            if any(tensor is own for own in written):
                return tensor
            wide = self._widened(tensor)
            if self._noise is None or self._is_whole(tensor):
                return wide
            if (name := self._names.get(_storage(tensor))) in self._parameters:
                if quantise and wide.ndim > 1 and _multiplies(call):
                    # As the second factor, a weight has a column for each output.
                    wide = quantise(wide.mT.flatten(0, -2)).reshape_as(wide.mT).mT
                return self._noise.weight(wide, precision)
            if name is not None:
                wide = self._noise.table(wide, precision_of(tensor.dtype))
            elif round_input and _multiplies(call):
                wide = round_input(wide)
            return self._noise.operand(wide, precision)

        wide = call.map(operand)
        dtypes = {n: v for n, v in wide.named.items() if isinstance(v, torch.dtype)}
        wide = wide.replace(**{n: self._wide_dtype(v) for n, v in dtypes.items()})
        try:
            returned = wide.run()
        except RuntimeError:
            returned = _without_kernel(wide, call)
        return returned if written else map_tensors(self._widened, returned)

    def _enter(self, call: Call, output: Tensor, site: Site, place: Place, live: bool) -> None:
        index, view = len(self.nodes), call.plan.view
        parents = tuple(n for n in map(self.node_of, call.tensors()) if n is not None)
        owner = index
        if view:
            made = self._made[output.untyped_storage()]
            made.views[geometry(output)] = index
            if parents and call.tensors()[0].numel() == output.numel():
                owner = self.nodes[parents[0]].owner
        else:
            whole = (
                self._noise is not None
                and output.is_floating_point()
                and call.plan.family not in families.ALLOCATES
                and all(map(self._is_whole, call.operands()))
                and output.equal(output.round())
            )
            self._made[output.untyped_storage()] = _Made(index, live, whole)
        # An expanded view cannot be written to.
        usable = live and output.is_floating_point() and 0 not in output.squeeze().stride()
        sample = self._forcing.sample
        names = (self._names.get(_storage(tensor)) for tensor in call.tensors())
        family = call.plan.family
        self.nodes.append(
            StepNode(
                site,
                place,
                parents,
                owner,
                tuple(output.shape),
                weights=tuple(name for name in names if name and name in self._parameters),
                multiplies=live and _multiplies(call),
                jumps=live
                and (family in _CHOICES or family in families.JUMPS)
                and any(operand.is_floating_point() for operand in call.operands()),
                moves=view or not live or family in families.MOVES,
                sample=sample(output) if sample and usable else None,
            )
        )
        forced = self._forcing.forced.get(site)
        if usable and forced is not None and forced.shape == output.shape:
            self.unforced[site] = output.to("cpu", copy=True)
            output.copy_(forced)

    def _made_of(self, tensor: Tensor) -> _Made | None:
        return self._made.get(tensor.untyped_storage()) if private.has_storage(tensor) else None

    def _is_whole(self, tensor: Tensor) -> bool:
        made = self._made_of(tensor)
        return not precision_of(tensor.dtype).rounds or bool(made and made.whole)

    def _is_live(self, tensor: Tensor) -> bool:
        if made := self._made_of(tensor):
            return made.live
        storage = _storage(tensor)
        if storage in self._names:
            return self._names[storage] in self._parameters
        # A float from elsewhere may be a weight that a function holds, or NumPy's work.
        return storage in self._float_inputs or (tensor.is_floating_point() and tensor.ndim > 1)

    def _wide_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if not precision_of(dtype).rounds:
            return dtype
        return self._dtype.to_complex() if dtype.is_complex else self._dtype

    def _widened(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._wide_dtype(tensor.dtype))


class _SameDtypes(TorchFunctionMode):
    def __init__(self, forcer: Forcer) -> None:
        self._forcer = forcer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _CHECK_DTYPES.search(getattr(func, "__name__", "")):
            args = map_tensors(self._forcer.widen_early, args)
            kwargs = {name: map_tensors(self._forcer.widen_early, v) for name, v in kwargs.items()}
        return func(*args, **kwargs)


def _storage(tensor: Tensor) -> UntypedStorage | None:
    return tensor.untyped_storage() if private.has_storage(tensor) else None


def _multiplies(call: Call) -> bool:
    family = call.plan.family
    return not call.plan.pointwise and any(part in family for part in _PRODUCTS)


def _without_kernel(wide: Call, real: Call) -> Any:
    """By the shadow's rule for the op. Failing that, float32 is the best there is."""
    with contextlib.suppress(RuntimeError):
        found = rules.evaluate(wide, real)
        found = found.values if isinstance(found, InLayoutOf) else found
        if isinstance(found, Tensor) or len(tensors_in(found)) == len(found or ()):
            return found
    return real.map(lambda t: t.float() if t.dtype == torch.float64 else t).run()
