"""In a rank: what FSDP and DTensors keep where a side's own snapshot does not reach."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from closecall.backends.torch.discovery import Holdings
from closecall.backends.torch.snapshot import Snapshot
from closecall.shadow.collectives import private
from closecall.types.trace import Key, Kind, Trace


class Shards:
    def __init__(self, holdings: Holdings) -> None:
        modules = (module for _, module in holdings.modules())
        self._held = holdings.state().tensors
        self._sharded: list[Any] = list(filter(private.is_fully_sharded, modules))
        self._values = Snapshot(
            [], [private.local(t) for t in self._held.values() if private.is_dtensor(t)]
        )

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            for module in self._sharded:
                # Only the root can do this, and not in every release.
                with contextlib.suppress(RuntimeError, AttributeError):
                    module.reset_iter_state()
            raise

    def restore(self) -> None:
        self.reshard()
        self._values.restore()

    def without_gathered_weights(self, trace: Trace) -> Trace:
        """FSDP's whole copies look like further leaves, or like weights that the call replaced."""
        if not self._sharded:
            return trace
        before = trace.state.tensors
        tensors = {name: t for name, t in before.items() if name in self._held or _has_memory(t)}

        def stays(key: Key, real: Tensor) -> bool:
            if key.kind is Kind.AFTER and private.is_dtensor(held := self._held.get(key.name)):
                return getattr(real, "placements", None) == getattr(held, "placements", ())
            return key.name in tensors or key.name not in before

        parameters = trace.state.parameters.intersection(tensors)
        return dataclasses.replace(
            trace,
            state=dataclasses.replace(trace.state, tensors=tensors, parameters=parameters),
            results={key: r for key, r in trace.results.items() if stays(key, r.real)},
        )

    def reshard(self) -> None:
        """After a forward pass alone, FSDP keeps weights whole for a backward that never comes."""
        for module in self._sharded:
            module.reshard()


def _has_memory(tensor: Tensor) -> bool:
    return private.local(tensor).untyped_storage().nbytes() > 0
