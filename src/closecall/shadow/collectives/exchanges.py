"""Each c10d op is followed by the same op on float64 copies of the shadows.

Whether it is depends on the op and the dtype alone, so that all ranks stay in step.
"""

import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from closecall.shadow.call import Call, tensors_in
from closecall.shadow.collectives import private
from closecall.shadow.memory import ShadowMemory
from closecall.shadow.places import Places
from closecall.shadow.private import has_storage
from closecall.shadow.storage import covers_storage
from closecall.shadow.unshadowed import UnshadowedCode
from closecall.types.graph import Origin, Place
from closecall.types.precision import is_float
from closecall.types.ranks import EXCHANGE, REDUCTION

# These write to their first argument, and read it too.
_IN_PLACE = {"allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_"}
# These write to their first argument, and read the second.
_OUT_OF_PLACE = {
    *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("alltoall_", "alltoall_base_", "gather_", "scatter_"),
}
_RECEIVES = {"recv_", "recv_any_source_"}
_WITHOUT_VALUES = {"barrier", "monitored_barrier_", "check_for_nan"}
# Shadows travel under a tag of their own, so that no receive of the program's gets one.
_SHADOW_TAG = 1 << 30


class _Receive(NamedTuple):
    call: Call
    place: Place
    earlier: int
    # The real handle, if the sender is known only from that; otherwise the shadow's.
    work: Any
    exact: Tensor | None
    exchange: str | None


class Exchanges:
    def __init__(self, memory: ShadowMemory, places: Places, unshadowed: UnshadowedCode) -> None:
        self._memory, self._places, self._unshadowed = memory, places, unshadowed
        self._turns: Counter[str] = Counter()
        self._receives: list[_Receive] = []
        self._sends: list[threading.Thread] = []
        self._batched: list[Call] = []

    def run(self, call: Call) -> Any:
        name = call.plan.label.removeprefix("c10d.")
        if name in _WITHOUT_VALUES:
            return call.run()
        plain = all(map(has_storage, call.tensors()))
        if plain and name == "send":
            return self._send(call)
        if plain and name in _RECEIVES:
            return self._receive(call)
        if plain and name in _IN_PLACE | _OUT_OF_PLACE:
            return self._collective(call, in_place=name in _IN_PLACE)
        tensors = call.tensors()
        return self._unshadowed.run(call.plan.label, tensors, tensors, lambda: _completed(call))

    def arrive(self, tensors: Iterable[Tensor]) -> None:
        """These tensors are about to be used, so the program has waited for them."""
        for tensor in filter(has_storage, tensors) if self._receives else ():
            arrived = [r for r in self._receives if _overlap(r.call.tensors()[0], tensor)]
            self._receives = [r for r in self._receives if not any(r is a for a in arrived)]
            for receive in arrived:
                self._finish(receive)

    def settle(self) -> None:
        """Leave no shadow on its way, where a later run would find it."""
        self.arrive([receive.call.tensors()[0] for receive in self._receives])
        while self._sends:
            self._sends.pop().join()
        self._batched.clear()

    def _collective(self, call: Call, *, in_place: bool) -> Any:
        """It is waited for at once. Its callbacks then run in this thread, where they are seen."""
        memory, (place, _) = self._memory, self._places.here(len(self._memory.nodes))
        ranks = private.ranks_in(call["process_group"])
        outputs, inputs = (list(tensors_in(call.args[i])) for i in (0, 0 if in_place else 1))
        if call.plan.label == "c10d.broadcast_" and ranks[call["root_rank"]] != dist.get_rank():
            inputs = []
        parents = tuple(memory.node_of(tensor, place) for tensor in inputs)
        overwritten = [memory.about_to_write(tensor, place) for tensor in outputs]
        wide = call.map(self._exact) if any(map(is_float, call.tensors())) else None
        returned = _completed(call)
        if wide:
            _completed(wide)
        settings = [(EXCHANGE, self._next(f"among {ranks}"))]
        if call["reduce_op"] is not None:
            how = private.reduction(call["reduce_op"], call["process_group"], outputs[0])
            settings.append((REDUCTION, how))
        exacts = tensors_in(wide.args[0]) if wide else [None] * len(outputs)
        for real, exact, earlier in zip(outputs, exacts, overwritten, strict=True):
            self._record(call, place, real, exact, parents, earlier, settings)
        if not outputs:
            self._given_away(call, place, parents, settings)
        return returned

    def _send(self, call: Call) -> Any:
        """Not waited for: the program may post its receives only after its sends."""
        place, _ = self._places.here(len(self._memory.nodes))
        (tensor,) = call.tensors()
        parent = self._memory.node_of(tensor, place)
        returned = call.run()
        if is_float(tensor):
            wide = call.map(self._exact).replace(tag=call["tag"] ^ _SHADOW_TAG)
            if work := private.work_in(wide.run()):
                waiter = threading.Thread(target=work.wait, daemon=True)
                waiter.start()
                self._sends = [*filter(threading.Thread.is_alive, self._sends), waiter]
            else:
                # In a batch, NCCL sends only when the batch ends, under one handle for all of it.
                # https://github.com/pytorch/pytorch/issues/134833
                self._batched.append(wide)
        receiver = private.ranks_in(call["process_group"])[call["dst"]]
        exchange = self._next(f"from {dist.get_rank()} to {receiver} as {call['tag']}")
        self._given_away(call, place, (parent,), [(EXCHANGE, exchange)])
        return returned

    def _receive(self, call: Call) -> Any:
        place, _ = self._places.here(len(self._memory.nodes))
        earlier = self._memory.about_to_write(call.tensors()[0], place)
        returned = call.run()
        receive = _Receive(call, place, earlier, private.work_in(returned), None, None)
        self._receives.append(receive if call["src"] is None else self._post(receive, call["src"]))
        return returned

    def _post(self, receive: _Receive, source: int) -> _Receive:
        call, (real,), work, exact = receive.call, receive.call.tensors(), None, None
        if is_float(real):
            exact, tag = self._exact(real), call["tag"] ^ _SHADOW_TAG
            work = private.work_in(
                torch.ops.c10d.recv_([exact], call["process_group"], source, tag)
            )
        sender = private.ranks_in(call["process_group"])[source]
        exchange = self._next(f"from {sender} to {dist.get_rank()} as {call['tag']}")
        return receive._replace(work=work, exact=exact, exchange=exchange)

    def _finish(self, receive: _Receive) -> None:
        if receive.exchange is None:
            receive = self._post(receive, private.sender(receive.work))
        call, place, earlier, work, exact, exchange = receive
        if work:
            work.wait()
        self._record(call, place, call.tensors()[0], exact, (), earlier, [(EXCHANGE, exchange)])

    def _record(
        self,
        call: Call,
        place: Place,
        real: Tensor,
        exact: Tensor | None,
        parents: tuple[int, ...],
        earlier: int,
        settings: Iterable[tuple[str, object]],
    ) -> None:
        memory, reduces = self._memory, call["reduce_op"] is not None
        if exact is not None and is_float(real):
            if memory.perturber and reduces:
                exact = memory.perturber.result(exact, real.dtype, True)
            memory.shadow_of(real).write(real, exact)
        partial = not covers_storage(real)
        memory.written(
            real,
            call.plan.label,
            Origin.COMPUTED if reduces else Origin.MOVED,
            place,
            (*parents, earlier) if partial else parents,
            settings=tuple(settings),
            overwrites=earlier,
            partial=partial,
        )

    def _given_away(
        self, call: Call, place: Place, parents: tuple[int, ...], settings: list[tuple[str, str]]
    ) -> None:
        """A node without values, which tells the receivers' nodes where theirs came from."""
        nothing = call.tensors()[0].new_empty(0)
        self._memory.start(nothing)
        self._memory.written(
            nothing, call.plan.label, Origin.MOVED, place, parents, settings=tuple(settings)
        )

    def _exact(self, tensor: Tensor) -> Tensor:
        return self._memory.exact(tensor).clone()

    def _next(self, channel: str) -> str:
        self._turns[channel] += 1
        return f"{self._turns[channel]} {channel}"


def _completed(call: Call) -> Any:
    returned = call.run()
    if (work := private.work_in(returned)) is None:
        return returned
    work.wait()
    return private.as_finished(returned, list(tensors_in(call.args[0])))


def _overlap(first: Tensor, second: Tensor) -> bool:
    def span(tensor: Tensor) -> tuple[int, int]:
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()

    (start, stop), (other_start, other_stop) = span(first), span(second)
    return first is second or (start < other_stop and other_start < stop)
