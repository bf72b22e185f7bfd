"""Finding, naming and summarising the tensors that a recorded run starts from."""

import dataclasses
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from closecall.backends.torch.discovery import Holdings
from closecall.recordings.capture import scope
from closecall.recordings.capture.tensors import Reader, is_readable, local
from closecall.recordings.capture.threads import Storages
from closecall.recordings.records import UNNAMED, Role, Source
from closecall.shadow import private
from closecall.shadow.memory import Named
from closecall.shadow.recording_mode import RecordingMode
from closecall.shadow.storage import covers_storage
from closecall.types.graph import Origin, Place
from closecall.types.precision import is_float

_NOWHERE = Place("forward")
# Token ids and masks are kept whole up to this many in all, because they show what is padding.
_WHOLE_INTEGERS = 2**17


class Sources:
    def __init__(self, frame: FrameType | None, on_leaf: Callable[[str, Tensor], None]) -> None:
        """`frame` has the user's variables. `on_leaf` gets each tensor that may get a gradient."""
        self.found: list[Source] = []
        self.training: dict[str, bool] = {}
        # Indices of constants that turned out to be inputs, and were added again as such.
        self.replaced: set[int] = set()
        self.step = 0
        self.computed_elsewhere = Storages()
        self.read_other_threads_work = False
        self._frame, self._on_leaf = frame, on_leaf
        self._module_names: dict[int, str] = {}
        self._roots: dict[str, nn.Module] = {}
        self._weight_names = WeakIdKeyDictionary()
        # Tensor -> its index in `found`.
        self._met = WeakIdKeyDictionary()
        # A tensor of an optimizer's state -> its key there, and its weight.
        self._optimizer_state = WeakIdKeyDictionary()
        self._room = _WHOLE_INTEGERS
        # Inputs and DTensors. FSDP puts stand-ins for the latter into their modules.
        self._held: dict[str, Tensor] = {}
        # Tensors outside any module that may be running averages of the weights.
        self._averages = weakref.WeakValueDictionary[str, Tensor]()
        self._variables: set[int] = set()
        self._uses: Counter[str] = Counter()
        self.mode = RecordingMode(self._module_names, self._is_new, self._meet, self._drawn)
        self.reader = Reader(self.mode)
        self._memory = self.mode.memory

    def name_of(self, module: nn.Module) -> str:
        if id(module) not in self._module_names:
            root = scope.outermost_module(lambda m: module in set(m.modules()), self._frame)
            self._adopt(module if root is None else root)
        return self._module_names[id(module)]

    def name_of_weight(self, weight: Tensor) -> str | None:
        name: str | None = self._weight_names.get(weight)
        return name

    def note_modes(self, module: nn.Module) -> None:
        self.training |= {
            self._module_names[id(part)]: part.training
            for part in module.modules()
            if id(part) in self._module_names
        }

    def expect_state(self, state: Mapping[Tensor, Any]) -> None:
        """An optimizer's tensors are named after their weights."""
        for weight, entries in state.items():
            for key, tensor in entries.items() if isinstance(entries, dict) else ():
                if isinstance(tensor, Tensor):
                    self._optimizer_state[tensor] = key, weight

    def guard(self, tensors: Iterable[Tensor]) -> None:
        """Keep a copy of these weights, so that a write which no op shows is noticed."""
        for weight in filter(self._memory.knows, map(local, filter(is_readable, tensors))):
            self._memory.shadow_of(weight).remember(weight)

    def take_arguments(self, arguments: Mapping[str, Tensor]) -> None:
        """What a top-level module is given is an input, unless the recorded code computed it."""
        memory, nodes = self._memory, self._memory.nodes
        for name, tensor in arguments.items():
            self._if_unnamed_make_input(name, tensor)
        plain = {name: t for name, t in arguments.items() if t not in self._met}
        new = {name: t for name, t in plain.items() if not memory.knows(t)}
        variables = {name: scope.variable_holding(t, self._frame) for name, t in new.items()}
        names = {name: self._unique(variables[name] or name) for name in new}
        memory.name(Named(names[name], Origin.INPUT, tensor) for name, tensor in new.items())
        for name, tensor in plain.items():
            if tensor in self._met:
                continue
            index = start = self._node_of(tensor, _NOWHERE)
            while nodes[start].origin in (Origin.VIEW, Origin.MOVED) and nodes[start].parents:
                start = nodes[start].parents[0]
            computed = nodes[index].live and nodes[start].origin is not Origin.INPUT
            if name in new or not (computed or start in self._variables):
                label = names.get(name) or self._unique(
                    scope.variable_holding(tensor, self._frame) or name
                )
                nodes[index].from_input = True
                nodes[index].live |= bool(nodes[index].roundoff)
                self._add(label, Role.INPUT, tensor, index)
                if variables.get(name):
                    self._variables.add(index)

    def _if_unnamed_make_input(self, name: str, tensor: Tensor) -> None:
        """A batch that a loader builds from lists is first seen as a constant, a step early."""
        if (index := self._met.get(tensor)) is None or self.found[index].stem != UNNAMED:
            return
        if not (source := self.found[index]).trainable:
            node = self._memory.node_of(tensor, _NOWHERE)
            self._memory.nodes[node].from_input = True
            self._memory.nodes[node].live |= is_float(tensor)
            self._add(self._unique(name), Role.INPUT, tensor, node)
            if node == source.node:
                self.replaced.add(index)

    def current(self) -> dict[str, Tensor]:
        """What each weight and input is now. A module may have replaced a buffer."""
        found: dict[str, Tensor] = {}
        for prefix, root in self._roots.items():
            found.update((*root.named_parameters(prefix), *root.named_buffers(prefix)))
        return found | dict(self._averages) | self._held

    def _is_new(self, tensor: Tensor) -> bool:
        if not self._memory.knows(tensor) or self._memory.is_unread_slice(tensor):
            return True
        # Under no_grad, a view of a weight looks like a leaf.
        is_leaf = tensor.requires_grad and tensor.is_leaf and not private.is_view_of_trained(tensor)
        if (index := self._met.get(tensor)) is not None:
            if is_leaf and not (source := self.found[index]).trainable:
                # It was unfrozen after its first use.
                self.found[index] = dataclasses.replace(source, trainable=True)
                self._on_leaf(source.name, tensor)
            return False
        if not (is_leaf or tensor in self._weight_names):
            return False
        if isinstance(tensor, nn.Parameter) and tensor not in self._weight_names:
            # Its module is being built or initialised.
            return False
        # A checkpoint makes leaves of its own in backward.
        return private.running_backward_node() is None

    def _meet(self, tensor: Tensor, place: Place) -> None:
        memory, known = self._memory, self._memory.knows(tensor)
        # A model's arguments do not come here: a loader's thread may well compute those.
        self.read_other_threads_work |= (
            not known and tensor.untyped_storage() in self.computed_elsewhere
        )
        if isinstance(tensor, nn.Parameter) and tensor not in self._weight_names:
            owner = scope.outermost_module(lambda m: tensor in set(m.parameters()), self._frame)
            if owner is not None:
                self._adopt(owner)
        if (name := self._weight_names.get(tensor)) is not None:
            self._add(name, Role.WEIGHT, tensor, self._weight_node(name, tensor, place))
        elif (variable := scope.variable_holding(tensor, self._frame)) is not None:
            name = self._unique(variable)
            memory.name([] if known else [Named(name, Origin.INPUT, tensor)])
            self._add(name, Role.INPUT, tensor, index := self._node_of(tensor, place))
            memory.nodes[index].live |= tensor.requires_grad
            self._variables.add(index)
        elif memory.nodes[index := self._node_of(tensor, place)].origin.stored or known:
            key, weight = self._optimizer_state.get(tensor, (None, None))
            owner_name = key and self.name_of_weight(weight)
            name = f"the optimizer's {key} of {owner_name}" if owner_name else UNNAMED
            self._add(name := self._unique(name), Role.CONSTANT, tensor, index)
            if key is None and self._may_be_an_average(tensor):
                self._averages[name] = tensor

    def _may_be_an_average(self, tensor: Tensor) -> bool:
        """Tensors that start at zero are left out, as nothing tells which is which."""
        weights = (source for source in self.found if source.trainable)
        if not (is_float(tensor) and any(w.value.shape == tensor.shape for w in weights)):
            return False
        with private.unwatched():
            return bool(tensor.any())

    def _node_of(self, tensor: Tensor, place: Place) -> int:
        """Batches that were cut from one tensor before the recording each get their own node."""
        if self._memory.is_unread_slice(tensor):
            self._memory.add_slice(tensor, place)
        return self._memory.node_of(tensor, place)

    def _weight_node(self, name: str, weight: Tensor, place: Place) -> int:
        """A weight that was made or loaded inside the recording starts from its real values."""
        memory, origin, tensor = self._memory, _origin(weight), local(weight)
        node = memory.nodes[self._node_of(tensor, place)]
        if not (node.live or node.name == name) and covers_storage(tensor):
            memory.start(tensor)
            memory.written(tensor, "stored", origin, place, (), name=name)
        return memory.node_of(tensor, place)

    def _drawn(self, tensor: Tensor, node: int) -> None:
        name = self._unique(self._memory.nodes[node].op)
        self.found.append(
            Source(name, Role.DRAW, node, self.reader.read(tensor)[0], step=self.step)
        )

    def _add(self, name: str, role: Role, tensor: Tensor, node: int) -> None:
        self._met[tensor] = len(self.found)
        trainable = tensor.requires_grad and tensor.is_leaf
        whole = role is Role.INPUT and not is_float(tensor) and tensor.numel() <= self._room
        self._room -= tensor.numel() * whole
        value, _ = self.reader.read(tensor, whole=whole)
        self.found.append(Source(name, role, node, value, trainable, step=self.step))
        if role is Role.INPUT or private.is_subclass(tensor):
            self._held[name] = tensor
        if trainable:
            self._on_leaf(name, tensor)

    def _adopt(self, root: nn.Module) -> None:
        """The first model has the names of its own `state_dict`; later ones add their class."""
        is_model = has_weights(root) and "" not in self._roots
        prefix = "" if is_model else self._unique(type(root).__name__)
        self._roots[prefix] = root
        for name, module in root.named_modules(prefix=prefix):
            self._module_names.setdefault(id(module), name)
            self.training.setdefault(name, getattr(module, "training", False))
        holdings = Holdings({"": root})
        for name, tensor in (
            *holdings.state().tensors.items(),
            *holdings.attribute_tensors().items(),
        ):
            if tensor in self._weight_names:
                continue
            name = self._weight_names[tensor] = f"{prefix}.{name}" if prefix else name
            if not nn.parameter.is_lazy(tensor):
                self._memory.name([Named(name, _origin(tensor), local(tensor))])
            if private.is_subclass(tensor) and is_readable(tensor):
                # No op is ever seen to read a DTensor itself.
                self._add(name, Role.WEIGHT, tensor, self._weight_node(name, tensor, _NOWHERE))

    def _unique(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name} #{self._uses[name]}"


def has_weights(module: nn.Module) -> bool:
    """Losses and the transforms of a data set are modules too, but no models."""
    return next(module.parameters(), None) is not None


def _origin(weight: Tensor) -> Origin:
    return Origin.PARAMETER if isinstance(weight, nn.Parameter) else Origin.CONSTANT
