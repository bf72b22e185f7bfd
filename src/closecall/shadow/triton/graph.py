"""Entering an interpreted launch in the shadow memory and the graph of an observed run."""

import numpy as np
import torch
from torch import Tensor

from closecall.measure.fingerprints import UNMEASURED, measure
from closecall.shadow import families
from closecall.shadow.backlog import fill
from closecall.shadow.observer import Observer
from closecall.shadow.storage import covers_storage, distinct, laid_over
from closecall.shadow.triton.buffers import Argument, Buffer, host_copy
from closecall.shadow.triton.interpretation import Interpretation
from closecall.shadow.triton.sites import Site
from closecall.shadow.triton.values import Array, Unsupported
from closecall.types.graph import Node, Origin, Place
from closecall.types.precision import Precision, precision_of

_TF32 = Precision("TF32", 2.0**-11)
# A GPU's exp, log and division are a few last places off, where the interpreter's are exact.
# A device that is further than this from the interpreter's error did not compute what that did.
_DEVICE_APPROXIMATES = 8


class LaunchGraph:
    def __init__(self, observer: Observer, launch: Interpretation) -> None:
        """Gives the launch the exact values of its tensors."""
        self._observer, self._memory, self._launch = observer, observer.memory, launch
        self._place, self._forward_index = observer.places.here(len(self._memory.nodes))
        self._sites = launch.arithmetic.sites
        self._nodes: dict[Site, int] = {}
        for argument in launch.memory.arguments:
            index = self._nodes[argument.site] = self._memory.node_of(argument.tensor, self._place)
            launch.arithmetic.live |= argument.site.bit * self._memory.nodes[index].live
        for buffer in launch.buffers.values():
            self._read_shadow(buffer)

    def enter(self) -> None:
        """Call this once the real tensors hold the results."""
        launch, decisions = self._launch, self._observer.decisions
        decisions.flips += launch.arithmetic.flips
        decisions.taken |= launch.arithmetic.decided
        decisions.fragile |= launch.arithmetic.fragile
        stores = [site for buffer in launch.written for site in buffer.stores]
        for site in self._sites.all:
            if site not in self._nodes and site not in stores:
                self._add(site)
        for argument in launch.memory.arguments:
            for site, footprint in argument.footprints.items():
                self._measure_load(site, argument, footprint)
        for buffer in launch.written:
            self._write(buffer)

    def _read_shadow(self, buffer: Buffer) -> None:
        tensor, shadow = buffer.tensor, self._memory.shadow_of(buffer.tensor)
        if shadow.dtype != tensor.dtype:
            raise Unsupported("is given a tensor whose bytes were reinterpreted")
        if tensor.is_floating_point():
            buffer.exact = host_copy(self._memory.exact(tensor))
            if np.isnan(buffer.real).any():
                # The observer fills new floats with ones in every bit.
                words = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
                buffer.unwritten = host_copy(words) == -1
        elif self._memory.nodes[shadow.node].op.removeprefix("aten.") in families.ALLOCATES:
            buffer.unwritten = np.ones(len(buffer.real), bool)

    def _place_of(self, site: Site) -> Place:
        path = hash((self._place.call_path, site.key))
        return self._place._replace(**site.line._asdict(), call_path=path)

    def _parents(self, bits: int) -> tuple[int, ...]:
        """In a loop a site also reads later ones, but the graph has no cycles."""
        known = (self._nodes[site] for site in self._sites.named(bits) if site in self._nodes)
        return tuple(dict.fromkeys(known))

    def _in_order(self, operands: list[int], bits: int) -> tuple[int, ...]:
        first = [index for operand in operands for index in self._parents(operand)]
        return (*first, *(index for index in self._parents(bits) if index not in first))

    def _add(self, site: Site) -> None:
        nodes, found = self._memory.nodes, site.measured()
        parents = self._in_order(site.operands, site.parents)
        node = Node(
            *(site.op, site.origin, self._place_of(site), parents),
            *((found.fingerprint.numel,), (1,)),
            *(_TF32 if site.tf32 else precision_of(site.dtype), UNMEASURED.fingerprint),
            settings=site.settings,
            forward_index=self._forward_index,
            flips=site.flips,
            kernel=self._launch.call.kernel.__name__,
            steps=site.steps,
            from_input=any(nodes[parent].from_input for parent in parents),
            live=any(nodes[parent].live for parent in parents),
        )
        fill(node, found)
        self._nodes[site] = len(nodes)
        nodes.append(node)

    def _measure_load(self, site: Site, argument: Argument, footprint: Array) -> None:
        buffer = argument.buffer
        real, exact = buffer.before or (buffer.real, buffer.exact)
        node, values = self._memory.nodes[self._nodes[site]], torch.from_numpy(real[footprint])
        wide = None if exact is None else torch.from_numpy(exact[footprint])
        fill(node, measure(values.to(buffer.tensor.dtype), wide))
        node.shape = (len(values),)
        if (footprint & ~_elements_of(argument.tensor, len(footprint))).any():
            # As when a stride is ignored. That is no harmless move.
            node.op, node.origin = f"tl.load outside {argument.name}", Origin.COMPUTED

    def _write(self, buffer: Buffer) -> None:
        memory, written = self._memory, buffer.written
        shadow, store = memory.shadow_of(buffer.tensor), next(reversed(buffer.stores))
        given = (a for a in self._launch.memory.arguments if a.buffer is buffer)
        tensor = next((a.tensor for a in given if _holds(a, written)), buffer.tensor)
        replayed = self._launch.call.on_device and _departs(buffer, written)
        if buffer.exact is not None:
            shadow.write(buffer.tensor, torch.from_numpy(buffer.exact))
        elif replayed and not self._launch.arithmetic.pinned:
            # Integers have no shadow, so the program follows the exact ones.
            self._launch.deliver(buffer)
        parents = self._behind(buffer)
        memory.written(
            tensor,
            store.op,
            store.origin,
            self._place_of(store),
            parents if written.all() else (*parents, shadow.node),
            forward_index=self._forward_index,
            overwrites=shadow.node,
            partial=not covers_storage(tensor),
            kernel=self._launch.call.kernel.__name__,
            replayed=replayed,
        )

    def _behind(self, buffer: Buffer) -> tuple[int, ...]:
        """What is stored, and then the sites that only a later turn of a loop leads to."""
        stored = 0
        for store in buffer.stores:
            stored |= store.parents
        reached = {False: stored, True: stored}
        for backwards in reached:
            before = -1
            while before != reached[backwards]:
                before = reached[backwards]
                for site in self._sites.named(before):
                    reached[backwards] |= site.parents & (-1 if backwards else site.bit - 1)
        first = [operand for store in buffer.stores for operand in store.operands]
        return self._in_order(first, stored) + self._parents(reached[True] & ~reached[False])


def _holds(argument: Argument, written: Array) -> bool:
    tensor = argument.tensor
    expanded = 0 in tensor.stride() and tensor.numel() > 1
    return not (expanded or (written & ~_elements_of(tensor, len(written))).any())


def _elements_of(tensor: Tensor, length: int) -> Array:
    """Which elements of its storage a tensor shows."""
    inside = torch.zeros(length, dtype=torch.bool, device="cpu")
    laid_over(inside.untyped_storage(), tensor, torch.bool)[distinct(tensor)].fill_(True)
    return inside.numpy()


def _departs(buffer: Buffer, written: Array) -> bool:
    """Whether the device took another side of a near-tie, or its compiler changed the maths."""
    device, interpreted = host_copy(buffer.tensor)[written], buffer.real[written]
    if buffer.exact is None:
        return bool((device != interpreted).any())
    exact = buffer.exact[written]
    finite = np.isfinite(exact) & np.isfinite(interpreted)

    def size(values: Array) -> float:
        return float(Tensor.norm(torch.from_numpy(values[finite])))

    with np.errstate(all="ignore"):
        floor = size(exact) * precision_of(buffer.tensor.dtype).roundoff
        expected = max(size(interpreted - exact), floor)
        return not size(device - exact) <= _DEVICE_APPROXIMATES * expected
