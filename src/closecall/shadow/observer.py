"""The dispatch mode that applies every op to the real tensors and to their shadows."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from closecall.host import free_memory
from closecall.host.allocation import copy_of
from closecall.shadow import families, kernels, private, rules
from closecall.shadow.call import Call, tensors_in, widen
from closecall.shadow.decisions import Decisions, decides, needs_operands_kept
from closecall.shadow.draws import Draw, draws
from closecall.shadow.escapes import noticing_escapes, noticing_reads, uncompiled
from closecall.shadow.memory import BIT_CAST, Named, ShadowMemory, UnshadowedOp
from closecall.shadow.piecewise import piece_by_piece
from closecall.shadow.places import Places
from closecall.shadow.private import Op, TorchDispatchMode
from closecall.shadow.registry import user_rule
from closecall.shadow.routine import routine_shadow
from closecall.shadow.storage import component, covers_storage, whole
from closecall.shadow.structured import StructuredOps
from closecall.shadow.unshadowed import UnshadowedCode
from closecall.types.errors import Error
from closecall.types.graph import Origin, Place
from closecall.types.precision import is_float
from closecall.types.trace import Result, RunRequest


class Observer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        request: RunRequest,
        named: Iterable[Named],
        module_names: Mapping[int, str],
        *,
        keeps_copies: bool = True,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory = ShadowMemory(request, named, keeps_copies=keeps_copies)
        self.decisions = Decisions(request)
        self.places = Places(module_names)
        self.autocast: set[torch.dtype] = set()
        self._request = request
        self._unshadowed = UnshadowedCode(self.memory, self.places)
        self._structured = StructuredOps(self.memory, self.places, self._unshadowed)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        private.admit_higher_order_ops(Observer)
        with (
            uncompiled(),
            noticing_escapes(self, self._unshadowed),
            noticing_reads(self, self._unshadowed.read_out),
            self,
        ):
            yield

    def expect_unshadowed(self, label: str) -> None:
        """Results that no op made are then not taken for constants."""
        latest = self.memory.latest_unshadowed or UnshadowedOp(label, Place("forward"), ())
        self.memory.latest_unshadowed = latest._replace(handed_values=False)

    def result(self, tensor: Tensor) -> Result:
        """Call this outside `watching`."""
        if not private.has_numbers(tensor):
            return Result(tensor.detach(), None, self.memory.storageless_node(tensor))
        tensor = tensor.detach()
        node = self.memory.node_of(private.numbers_of(tensor), Place("forward"))
        return Result(tensor, self._structured.dense(tensor) if is_float(tensor) else None, node)

    def lasting(self, tensor: Tensor, exact: Tensor) -> Tensor:
        """The exact values of a result, safe from whatever the run goes on to write."""
        if private.has_storage(tensor) and covers_storage(tensor) and self.memory.knows(tensor):
            self.memory.shadow_of(tensor).borrowed = True
            return exact
        return copy_of(exact)

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, Op):
            return self._higher_order(func, args, kwargs)
        call = Call(func, args, kwargs)
        tensors = call.tensors()
        if not all(map(private.has_storage, tensors)):
            if any(map(private.is_subclass, tensors)):
                return call.run() if any(map(private.is_traced, tensors)) else NotImplemented
            return self._structured.compute(call, call.run)
        if call.plan.family in families.FROM_PYTHON:
            self.memory.provenance.made_from_python(tensors[0])
        device = tensors[0].device if tensors else torch.device("cpu")
        if user_rule(func) is None:
            if private.is_composite(func, device):
                with self:
                    return private.call_composite(func, args, kwargs)
            if not call.plan.builtin:
                if tensors:
                    return self._unshadowed.look_inside(call, device, self)
                return self._unshadowed.run(call.plan.label, [], [], call.run)
        if call.plan.family == "_to_copy" and (dtype := private.autocast_dtype(device)):
            self.autocast |= {dtype} & {call["dtype"]}
        if not call.plan.view:
            return self._compute(call)
        # A Python number can stand in for a tensor, even as the base of a view.
        return self._view(call, tensors[0]) if tensors else call.run()

    def _higher_order(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in((*args, *kwargs.values()))
        program = private.higher_order_program(op)
        if program is None or any(map(private.is_subclass, tensors)):
            return self._unshadowed.run(op.name(), tensors, [], lambda: op(*args, **kwargs))
        with self:
            return program(*args, **kwargs)

    def _view(self, call: Call, base: Tensor) -> Any:
        place, _ = self.places.here(len(self.memory.nodes))
        resizes = call.plan.family in families.RESIZES
        parent = self.memory.node_of(base, place, verify=resizes)
        returned = call.run()
        if resizes:
            self.memory.shadow_of(base).resized(base)
        if call.plan.family == "set":
            # This is how `torch.load` and `pickle` give a tensor its memory.
            self.memory.provenance.made_from_python(base)
        if call.plan.written:
            return returned
        for view in tensors_in(returned):
            numbers = private.numbers_of(view) if private.has_numbers(view) else None
            if numbers is not None and self.memory.knows(numbers):
                self.memory.viewed(numbers, call.plan.label, place, parent)
            else:
                self._unshadowed.restart([view], UnshadowedOp(call.plan.label, place, (parent,)))
        return returned

    def _compute(self, call: Call) -> Any:
        memory, plan = self.memory, call.plan
        if call.named.get("non_blocking"):
            # The result is measured at once, so it must have arrived.
            call = call.replace(non_blocking=False)
        place, forward_index = self.places.here(len(memory.nodes))
        if _copies_bytes(call) and memory.copied_bytes(call["self"], call["src"], place):
            call.run()
            memory.shadow_of(call["self"]).remember(call["self"])
            return call["self"]
        parents = tuple(memory.node_of(operand, place) for operand in call.operands())
        overwritten = {id(t): memory.about_to_write(t, place) for t in call.written()}
        scratch = {id(t): widen(t).clone() for t in call.written() if not is_float(t)}
        draw = Draw(call, self.decisions.choose) if draws(call) else None
        asked = len(memory.nodes) in self._request.check_kernels
        audited = not draw and (asked or user_rule(call.op) is not None)
        before = kernels.frozen(call) if audited or needs_operands_kept(call) else call

        returned = call.run()

        origin = Origin.MOVED if plan.family in families.MOVES else Origin.COMPUTED
        details: dict[str, Any] = {"settings": call.settings(), "forward_index": forward_index}
        if plan.family in families.TF32_SWITCHES:
            details["tf32"] = kernels.tf32_switch(call)
        routine = self._request.shadows and not audited
        if routine and (exact := routine_shadow(call, returned, memory)) is not None:
            free_memory.require(returned.nbytes + exact.nbytes if exact.is_cpu else 0)
            memory.start(returned).adopt(returned, exact)
            memory.written(returned, plan.label, origin, place, parents, **details)
            return returned
        outputs = call.outputs(returned)
        if not all(map(private.has_storage, outputs)):
            return self._structured.compute(call, lambda: returned)
        if not outputs and not plan.reads_values:
            return returned
        if not outputs and not isinstance(returned, bool):
            memory.provenance.read_a_float |= any(map(is_float, call.operands()))
            self._unshadowed.nodes_read(parents)
        if outputs and not overwritten and all(map(memory.knows, outputs)) and parents:
            for view in outputs:
                memory.viewed(view, plan.label, place, parents[0])
            return returned

        flips = self.decisions.flips + self.decisions.reads
        live = any(memory.nodes[parent].live for parent in parents)
        returned, exacts = self._shadow(call, before, returned, scratch, draw, live)
        if flips := self.decisions.flips + self.decisions.reads - flips:
            # A table of limits is not to blame for where the data falls.
            for operand in map(memory.nodes.__getitem__, parents):
                operand.flips += flips if operand.live == live else 0
        if exacts is None:
            self._unshadowed.restart(outputs, UnshadowedOp(plan.label, place, parents))
            return returned
        checks = kernels.check_kernel(before, returned, outputs) if audited and parents else None
        for index, (real, exact) in enumerate(zip(outputs, exacts, strict=True)):
            earlier = overwritten.get(id(real))
            if earlier is None and exact is None and memory.knows(real):
                continue
            if earlier is not None and memory.shadow_of(real).dtype != component(real.dtype):
                self._unshadowed.restart([real], UnshadowedOp(BIT_CAST, place, (*parents, earlier)))
                continue
            self._store(real, exact, fresh=earlier is None)
            partial = earlier is not None and not covers_storage(real)
            memory.written(
                real,
                plan.label,
                Origin.RANDOM if draw else origin,
                place,
                (*parents, earlier) if partial and earlier is not None else parents,
                output=index,
                overwrites=earlier,
                partial=partial,
                kernel_error=checks[index].error if checks else 0.0,
                kernel_wrong=checks[index].wrong if checks else False,
                **details,
            )
        return returned

    def _shadow(
        self,
        call: Call,
        before: Call,
        returned: Any,
        scratch: dict[int, Tensor],
        draw: Draw | None,
        live: bool,
    ) -> tuple[Any, list[Tensor | None] | None]:
        """What the program gets, and the exact outputs, or None if the op has no shadow."""
        outputs, memory, perturber = call.outputs(returned), self.memory, self.memory.perturber
        if call.plan.family in families.ALLOCATES:
            # Poison shows a read of memory that nothing wrote, and lets every raw write be seen.
            for tensor in filter(is_float, outputs):
                whole(tensor.untyped_storage(), torch.uint8).fill_(0xFF)
            return returned, [None] * len(outputs)
        if not (self._request.shadows and any(map(is_float, (*outputs, *call.operands())))):
            return returned, [None] * len(outputs)
        # For the shadow, and for the next op's real result.
        free_memory.require(sum((8 + t.element_size()) * t.numel() for t in outputs if t.is_cpu))
        reaches = call.plan.family in families.READS_STORAGE
        for tensor in call.tensors() if reaches else call.written():
            memory.shadow_of(tensor).materialise(tensor)

        def widened(call: Call) -> Call:
            wide = call.widened(lambda t: scratch[id(t)] if id(t) in scratch else memory.exact(t))
            if perturber and outputs and not draw:
                wide = perturber.scalars(wide)
                if _rounds(call, outputs[0]):
                    wide = perturber.operands(wide, outputs[0].dtype, live)
            return wide

        exacts: list[Tensor | None]
        try:
            if draw:
                return returned, draw.exact(widened(call), returned)
            if not outputs or decides(call, outputs):
                returned, exacts = self.decisions.evaluate(call, before, widened(call), returned)
            else:
                compute = functools.partial(self._evaluate, call, returned, widened)
                exacts = (
                    memory.sharing.product(call, outputs, compute) if memory.sharing else compute()
                )
        except Error:
            raise
        except Exception as error:
            if private.is_out_of_memory(error):
                raise
            return returned, None
        for index, (real, exact) in enumerate(zip(outputs, exacts, strict=True)):
            if exact is None or not is_float(real):
                continue
            if exact.shape != real.shape or exact.is_complex() != real.is_complex():
                return returned, None
            if perturber and _rounds(call, real):
                exacts[index] = perturber.result(exact, real.dtype, live)
        return returned, exacts

    def _evaluate(
        self, call: Call, returned: Any, widened: Callable[[Call], Call]
    ) -> list[Tensor | None]:
        """The exact outputs of an op that decides nothing."""
        if not user_rule(call.op) and (
            exacts := piece_by_piece(call, returned, self.memory, widened)
        ):
            return exacts
        wide = widened(call)
        return rules.aligned(call, returned, wide, rules.evaluate(wide, call))

    def _store(self, real: Tensor, exact: Tensor | None, *, fresh: bool) -> None:
        shadow = self.memory.shadow_of(real) if self.memory.knows(real) else None
        if exact is None or not is_float(real):
            if shadow is None:
                self.memory.start(real)
        elif shadow is None and fresh:
            shadow, sharing = self.memory.start(real), self.memory.sharing
            shadow.adopt(real, exact)
            shadow.borrowed = bool(sharing and sharing.has_lent(exact))
        elif shadow is not None and shadow.dtype == component(real.dtype):
            shadow.write(real, exact)


def _copies_bytes(call: Call) -> bool:
    return call.plan.label == "aten.copy_" and all(
        isinstance(t, Tensor) and t.dtype is torch.uint8 for t in call.args[:2]
    )


def _rounds(call: Call, output: Tensor) -> bool:
    if call.plan.family in families.MOVES:
        return any(
            operand.dtype != output.dtype for operand in call.operands() if is_float(operand)
        )
    return call.plan.family not in families.STEPS
