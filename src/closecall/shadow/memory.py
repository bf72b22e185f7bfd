"""Every value of an observed run: its shadow, and its node in the graph."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from closecall.measure.fingerprints import UNMEASURED, hash_values, measure
from closecall.shadow import private
from closecall.shadow.backlog import Backlog, fill
from closecall.shadow.call import widen
from closecall.shadow.inspection import Inspector
from closecall.shadow.perturbation import Perturber, moved_off_ties
from closecall.shadow.provenance import Prior, Provenance
from closecall.shadow.raw_writes import RawWrites
from closecall.shadow.sharing import Sharing
from closecall.shadow.storage import (
    ShadowStorage,
    component,
    covers_storage,
    distinct,
    geometry,
    laid_over,
    whole,
)
from closecall.types.graph import Node, Origin, Place
from closecall.types.precision import FLOAT32, is_float, precision_of
from closecall.types.trace import RunRequest

RAW_WRITE = "a write through a raw pointer"
BIT_CAST = "a bit cast"


class Named(NamedTuple):
    """A tensor that exists before the call."""

    name: str
    origin: Origin
    tensor: Tensor


class UnshadowedOp(NamedTuple):
    """Code that the dispatcher does not show, and the nodes that it was given."""

    label: str
    place: Place
    parents: tuple[int, ...]
    # It may have written to any buffer, even the values that were there already.
    anywhere: bool = False
    # It was only handed some values, so a tensor that turns up later need not come from it.
    handed_values: bool = False


class ShadowMemory:
    def __init__(
        self, request: RunRequest, named: Iterable[Named], *, keeps_copies: bool = True
    ) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[int, Tensor] = {}
        self.perturber = Perturber(request.perturbation) if request.perturbation else None
        self.inspector = Inspector(request.inspection) if request.inspection else None
        # The latest code to take values out of sight. New values may have come from it.
        self.latest_unshadowed: UnshadowedOp | None = None
        self.provenance = Provenance(Prior())
        self.raw_writes = RawWrites(keeps_copies=keeps_copies)
        self._request, self._backlog = request, Backlog()
        self._shadows: weakref.WeakKeyDictionary[UntypedStorage, ShadowStorage] = (
            weakref.WeakKeyDictionary()
        )
        self.sharing = Sharing(request.shared, self._shadows) if request.shared else None
        self._storageless = WeakIdKeyDictionary()
        self._named: dict[UntypedStorage, list[Named]] = {}
        self.name(named)
        # Raw kernels write into buffers and inputs, even before any op has read them.
        # Weights are too large to keep twice.
        for storage, (first, *_) in self._named.items():
            if first.origin is not Origin.PARAMETER:
                self.raw_writes.remember_start(storage)

    def name(self, named: Iterable[Named]) -> None:
        """A name counts only if it is given before an op first reads its tensor."""
        for entry in named:
            if private.has_numbers(entry.tensor):
                entry = entry._replace(tensor=private.numbers_of(entry.tensor))
                self._named.setdefault(entry.tensor.untyped_storage(), []).append(entry)

    def measured_nodes(self) -> list[Node]:
        """The latest of `nodes` may still lack their sums, error and bits; these do not."""
        self._backlog.settle()
        return self.nodes

    def shadow_of(self, tensor: Tensor) -> ShadowStorage:
        return self._shadows[tensor.untyped_storage()]

    def knows(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._shadows

    def exact(self, tensor: Tensor) -> Tensor:
        shadow = self._shadows.get(tensor.untyped_storage())
        return (
            shadow.read(tensor)
            if shadow and shadow.dtype == component(tensor.dtype)
            else widen(tensor)
        )

    def node_of(self, tensor: Tensor, place: Place, *, verify: bool = True) -> int:
        """The node of a tensor that is being read. Its shadow is up to date afterwards."""
        shadow = self._shadows.get(tensor.untyped_storage()) or self._first_sight(tensor, place)
        if verify and shadow.dtype != component(tensor.dtype):
            return self._reinterpreted(tensor, shadow, place)
        if verify and self.raw_writes.happened(tensor, shadow):
            shadow.restart(tensor)
            made = self.nodes[shadow.node]
            earlier = (shadow.node, len(self.nodes) - 1)
            self.restart(
                tensor,
                self.latest_unshadowed or UnshadowedOp(RAW_WRITE, made.place, earlier),
                shadow.node,
            )
        if verify and self.nodes[shadow.node].partial:
            # The last op stands for the slice that it wrote, not for what is read now.
            self.viewed(
                tensor, self.nodes[shadow.node].op, self.nodes[shadow.node].place, shadow.node
            )
        return shadow.views.get(geometry(tensor), shadow.node) if shadow.views else shadow.node

    def is_unread_slice(self, tensor: Tensor) -> bool:
        """Whether it shares the storage of a stored tensor, and no op of this run made it."""
        shadow = self._shadows.get(tensor.untyped_storage())
        if shadow is None or not shadow.views or shadow.dtype != component(tensor.dtype):
            return False
        return self.nodes[shadow.node].origin.stored and geometry(tensor) not in shadow.views

    def add_slice(self, tensor: Tensor, place: Place) -> None:
        shadow = self.shadow_of(tensor)
        origin = self.nodes[shadow.node].origin
        shadow.views[geometry(tensor)] = self._add_stored(tensor, "", origin, place)

    def about_to_write(self, tensor: Tensor, place: Place) -> int:
        """Returns the node that will be overwritten."""
        self.node_of(tensor, place)
        shadow = self.shadow_of(tensor)
        shadow.materialise(tensor)
        return shadow.node

    def copied_bytes(self, target: Tensor, source: Tensor, place: Place) -> bool:
        """`deepcopy` copies a float storage as bytes. If that is what this is, copy the shadow."""
        shadow = self._shadows.get(source.untyped_storage())
        if not (shadow and shadow.dtype.is_floating_point and target.shape == source.shape):
            return False
        if not all(t.ndim == 1 and covers_storage(t) for t in (target, source)):
            return False
        self.node_of(whole(source.untyped_storage(), shadow.dtype), place)
        if target.device != source.device:
            return False
        self._shadows[target.untyped_storage()] = shadow.duplicate(target)
        return True

    def start(self, tensor: Tensor) -> ShadowStorage:
        shadow = self._shadows[tensor.untyped_storage()] = ShadowStorage(component(tensor.dtype))
        return shadow

    def restart(self, tensor: Tensor, maker: UnshadowedOp, overwrites: int | None = None) -> None:
        """Record a value that has no shadow but its real one."""
        shadow = self.shadow_of(tensor)
        parents = maker.parents if overwrites is None else (*maker.parents, overwrites)
        if self.perturber and self.perturber.perturbation.unshadowed and is_float(tensor):
            carried = [self.measured_nodes()[parent].relative_error for parent in parents]
            error = min(max(precision_of(tensor.dtype).roundoff, FLOAT32.roundoff, *carried), 1.0)
            shadow.write(tensor, self.perturber.unshadowed(shadow.read(tensor), error))
        self.written(
            tensor, maker.label, Origin.UNSHADOWED, maker.place, parents, overwrites=overwrites
        )

    def add_storageless(self, tensor: Tensor, maker: UnshadowedOp) -> None:
        """Record a quantised or oneDNN tensor. It has no storage to shadow."""
        sources = [self.nodes[parent] for parent in maker.parents]
        self._storageless[tensor] = len(self.nodes)
        self.nodes.append(
            Node(
                *(maker.label, Origin.UNSHADOWED, maker.place, maker.parents, (), ()),
                *(precision_of(tensor.dtype), UNMEASURED.fingerprint),
                from_input=any(node.from_input for node in sources),
                live=any(node.live for node in sources),
            )
        )

    def storageless_node(self, tensor: Tensor) -> int:
        if tensor not in self._storageless:
            self.add_storageless(
                tensor, UnshadowedOp(f"a {tensor.layout} tensor", Place("forward"), ())
            )
        return int(self._storageless[tensor])

    def written(
        self,
        tensor: Tensor,
        op: str,
        origin: Origin,
        place: Place,
        parents: tuple[int, ...],
        **details: Any,
    ) -> None:
        shadow = self.shadow_of(tensor)
        shadow.node = self._measure(
            tensor, self._add(tensor, op, origin, place, parents, **details)
        )
        shadow.views.clear()
        self.raw_writes.remember(tensor, shadow)

    def viewed(self, view: Tensor, op: str, place: Place, parent: int) -> None:
        shadow, base = self.shadow_of(view), self.nodes[parent]
        if geometry(view) in shadow.views or shadow.dtype != component(view.dtype):
            return
        alike = (tuple(view.shape), view.stride()) == (base.shape, base.strides)
        if alike and covers_storage(view) and not base.partial:
            shadow.views[geometry(view)] = parent
        elif base.partial or view.numel() * (1 + view.is_complex()) < base.fingerprint.numel:
            node = self._add(view, op, Origin.VIEW, place, (parent,))
            shadow.views[geometry(view)] = self._measure(view, node)
        else:
            node = self._add(view, op, Origin.VIEW, place, (parent,))
            self._backlog.add_view(node, base)
            shadow.views[geometry(view)] = len(self.nodes) - 1

    def _measure(self, tensor: Tensor, node: Node) -> int:
        """Returns the index of `node`, which is the latest."""
        shadow, request = self.shadow_of(tensor), self._request
        if request.stored_bits:
            fill(node, measure(tensor, shadow.peek(tensor)))
            if node.bits in request.stored_bits and node.error and not node.origin.stored:
                shadow.write(tensor, widen(tensor))
                fill(node, measure(tensor, None))
        elif request.fingerprints:
            if self.sharing and node.origin.stored and (known := self.sharing.measured(tensor)):
                fill(node, known)
            else:
                self._backlog.add(node, tensor, shadow.peek(tensor))
        return len(self.nodes) - 1

    def _add(
        self,
        tensor: Tensor,
        op: str,
        origin: Origin,
        place: Place,
        parents: tuple[int, ...],
        **details: Any,
    ) -> Node:
        """A new node that has not been measured."""
        layout = tuple(tensor.shape), tensor.stride()
        precision = precision_of(tensor.dtype)
        node = Node(
            op, origin, place, parents, *layout, precision, UNMEASURED.fingerprint, **details
        )
        node.from_input = origin is Origin.INPUT
        node.live = origin is Origin.PARAMETER or (node.from_input and is_float(tensor))
        for source in map(self.nodes.__getitem__, parents):
            node.from_input |= source.from_input
            node.live |= source.live
        if self.inspector:
            self.inspector.visit(len(self.nodes), tensor, self.shadow_of(tensor))
        self.nodes.append(node)
        return node

    def _first_sight(self, tensor: Tensor, place: Place) -> ShadowStorage:
        storage = tensor.untyped_storage()
        named, at_start = self._named.get(storage), self.raw_writes.copy_from_start(storage)
        maker = self._maker_of(tensor, named, place)
        shadow = self.start(tensor)
        if maker:
            self.restart(tensor, maker)
            return shadow
        if at_start is not None and at_start.nbytes() == storage.nbytes():
            shadow.snapshot = at_start
            if named and shadow.was_overwritten(whole(storage, torch.uint8)):
                self._shadows[at_start] = shadow
                named = [
                    entry._replace(tensor=laid_over(at_start, entry.tensor, entry.tensor.dtype))
                    for entry in named
                ]
        unnamed = Named("", Origin.PARAMETER if tensor.requires_grad else Origin.CONSTANT, tensor)
        for name, origin, stored in named or [unnamed]:
            if component(stored.dtype) == shadow.dtype and geometry(stored) not in shadow.views:
                shadow.views[geometry(stored)] = self._add_stored(stored, name, origin, place)
        if not shadow.views:
            shadow.views[geometry(tensor)] = self._add_stored(tensor, "", Origin.CONSTANT, place)
        shadow.node = next(iter(shadow.views.values()))
        if shadow.snapshot is None and self.nodes[shadow.node].origin is not Origin.PARAMETER:
            self.raw_writes.remember(tensor, shadow)
        return shadow

    def _maker_of(
        self, tensor: Tensor, named: list[Named] | None, place: Place
    ) -> UnshadowedOp | None:
        """What made a tensor that no op of this run made; None if it was simply there."""
        latest = self.latest_unshadowed
        if named:
            written = latest and latest.anywhere and named[0].origin is Origin.CONSTANT
            return latest if written else None
        if self.provenance.is_declared(tensor):
            return None
        if latest and not latest.handed_values:
            return latest
        if not (label := self.provenance.maker_of(tensor, floats_left=latest is not None)):
            return None
        if latest:
            return latest
        # Nothing tells what that code was given. The inputs and the latest value are a guess.
        parents = [*range(len(self.nodes))[-1:]]
        for first, *_ in self._named.values():
            if first.origin is Origin.INPUT:
                parents.append(self.node_of(first.tensor, place))
        return UnshadowedOp(label, place, tuple(dict.fromkeys(parents)))

    def _add_stored(self, tensor: Tensor, name: str, origin: Origin, place: Place) -> int:
        shadow, request = self.shadow_of(tensor), self._request
        values = tensor.detach()[distinct(tensor)]
        if is_float(tensor) and origin is not Origin.INPUT:
            perturbed = self.perturber.perturbation.constants if self.perturber else ()
            wanted = perturbed or request.exact_overrides or origin is Origin.CONSTANT
            bits = hash_values(tensor) if wanted else 0
            if origin is Origin.CONSTANT and request.fingerprints:
                self.constants[bits] = tensor.detach().clone()
            override = request.exact_overrides.get(name, request.exact_overrides.get(bits))
            if override is not None and override.numel() == tensor.numel():
                shadow.override(values, override.detach().reshape(tensor.shape)[distinct(tensor)])
            if self.perturber and bits in perturbed:
                shadow.write(values, self.perturber.constant(shadow.read(values), tensor.dtype))
        if is_float(tensor) and request.off_ties:
            shadow.write(values, moved_off_ties(shadow.read(values)))
        return self._measure(
            tensor, self._add(tensor, "stored", origin, place, (), name=name or None)
        )

    def _reinterpreted(self, tensor: Tensor, shadow: ShadowStorage, place: Place) -> int:
        """The shadow has no bits to cast, so whatever is made of them has none either."""
        maker = UnshadowedOp(BIT_CAST, place, (shadow.node,))
        if is_float(tensor):
            self.start(tensor)
            self.restart(tensor, maker)
            return self.shadow_of(tensor).node
        origin = Origin.UNSHADOWED if self.measured_nodes()[shadow.node].error else Origin.MOVED
        return self._measure(tensor, self._add(tensor, maker.label, origin, place, maker.parents))
