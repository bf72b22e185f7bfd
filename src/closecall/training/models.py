"""A side's model. Training runs take turns on it, each putting its own state in and out.

Copies of the model would be simpler, but hooks, closures and compiled code would go on using the
original.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from closecall.backends.compile.private import noticing_compiled_code
from closecall.backends.torch.discovery import Holdings, find_roots
from closecall.backends.torch.run import LOSS
from closecall.backends.torch.snapshot import Snapshot
from closecall.host.global_state import seeded_and_restored
from closecall.shadow import pytrees
from closecall.shadow.op_list import OpList
from closecall.training.batches import StepInput, copy_of, regrouped, tensors_of
from closecall.training.recipe import Recipe
from closecall.types.bits import same_bits
from closecall.types.errors import Error, SideError
from closecall.types.trace import Key, Kind, Result, State, Trace

Loss = Callable[[Any, Any], Tensor]
LOSS_KEY = Key(Kind.OUTPUT, LOSS)


class TrainState(NamedTuple):
    """A run's state at one time."""

    snapshot: Snapshot
    # Copies of the parameters and buffers, and of the tensors in plain attributes.
    values: dict[str, Tensor]
    attributes: dict[str, Tensor]
    trainable: frozenset[str]

    def restore(self) -> None:
        self.snapshot.restore()


class Pass(NamedTuple):
    """One forward and backward pass."""

    before: TrainState
    # The loss, every gradient there is, and the buffers and weights that the pass wrote to.
    trace: Trace
    # In their own layouts. An optimizer skips a parameter that has none.
    gradients: dict[str, Tensor]
    # The loss scale that the backward pass ran under. The gradients above are free of it.
    scale: float
    # It called compiled code, and that ran uncompiled.
    fell_back: bool
    # Tensors in plain attributes that it wrote to, such as a workspace or a hidden state.
    written: frozenset[str]


class Model:
    """A side as the caller gave it."""

    def __init__(self, role: str, given: Any, loss: Loss, recipe: Recipe, per_step: int) -> None:
        """`per_step` is the number of batches in one step."""
        if isinstance(given, torch.export.ExportedProgram):
            given = given.module()
        if isinstance(given, type) or not callable(given):
            what = f"the class {given.__name__}" if isinstance(given, type) else f"{given!r:.60}"
            raise Error(f"The {role} is {what}. Pass an instance of a torch.nn.Module.")
        self.role, self._given, self._loss = role, given, loss
        self.recipe, self._per_step = recipe, per_step
        self.holdings = Holdings(find_roots(given))
        state = self.holdings.state()
        for name, tensor in state.tensors.items():
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise Error(
                    f"{name} of the {role} has no values yet. "
                    "Load the weights, or call a lazy module once, before comparing."
                )
        aliases = {name for tie in state.ties for name in tie[1:]}
        self.parameters = {
            name: tensor
            for name, tensor in state.tensors.items()
            if name in state.parameters and name not in aliases
        }
        if not any(parameter.requires_grad for parameter in self.parameters.values()):
            raise Error(f"The {role} has no parameter that requires a gradient: nothing can train.")
        # A teacher or a learnt temperature in the loss has state and gradients too.
        self._borrowed = Holdings(
            {
                name: root
                for name, root in find_roots(loss).items()
                if isinstance(root, nn.Module) or (root.requires_grad and root.is_leaf)
            }
        )
        self._input_dtype: torch.dtype | None = None
        self.original = self.now()

    def now(self) -> TrainState:
        state = self.holdings.state()
        own, attributes = state.tensors, self.holdings.attribute_tensors()
        modules = [
            module for held in (self.holdings, self._borrowed) for _, module in held.modules()
        ]
        snapshot = Snapshot(modules, [*own.values(), *self._borrowed.state().tensors.values()])
        values, plain = (
            {name: snapshot.before(tensor) for name, tensor in tensors.items()}
            for tensors in (own, attributes)
        )
        return TrainState(snapshot, values, plain, state.trainable)

    def differs_from(self, state: TrainState) -> bool:
        now = self.holdings.state()
        return (
            state.snapshot.attributes_changed()
            or (now.tensors.keys(), now.trainable) != (state.values.keys(), state.trainable)
            or not all(
                same_bits(pytrees.dense(tensor.detach()), pytrees.dense(before[name]))
                for tensors, before in (
                    (now.tensors, state.values),
                    (self.holdings.attribute_tensors(), state.attributes),
                )
                for name, tensor in tensors.items()
            )
        )

    def loss_of(self, batch: Any, scale: float) -> Tensor:
        """The mean loss of a step's batches. The last one's backward pass is left to the caller."""
        parts = regrouped(batch, self.recipe.accumulate) if self._per_step > 1 else [batch]
        earlier: list[Tensor] = []
        for number, part in enumerate(parts, 1):
            loss = self._one_loss(part)
            loss = loss / len(parts) if len(parts) > 1 else loss
            if scale != 1 and loss.requires_grad:
                loss.register_hook(lambda gradient: gradient * scale)
            if number < len(parts):
                if loss.requires_grad:
                    loss.backward()
                earlier.append(loss.detach())
        return sum(earlier, loss)

    def _one_loss(self, batch: Any) -> Tensor:
        devices = {parameter.device for parameter in self.parameters.values()}
        tensors = list(tensors_of(batch).values())
        device = devices.pop() if len(devices) == 1 else None
        if any(tensor.device == device for tensor in tensors):
            device = None
        if device or self._input_dtype:
            moved = {
                id(t): t.to(device, self._input_dtype if t.is_floating_point() else None)
                for t in tensors
            }
            batch = pytrees.rebuilt(batch, moved)
        loss = self._loss(self._given, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise Error(f"loss= returned {found}. It must return a tensor of one element.")
        return loss

    def run_pass(self, start: TrainState, step: StepInput, scale: float) -> Pass:
        """Leaves the model as the pass does, without gradients."""
        try:
            return self._pass(start, step, scale)
        except SideError as error:
            held = {p.dtype for p in self.parameters.values() if p.is_floating_point()}
            given = {t.dtype for t in tensors_of(step.batch).values() if t.is_floating_point()}
            if self._input_dtype or len(held) != 1 or given <= held:
                raise
            # A model that was cast refuses its original's batches; casting them is what was meant.
            self._input_dtype = held.pop()
            try:
                return self._pass(start, step, scale)
            except SideError:
                raise error from error.__cause__

    def _pass(self, start: TrainState, step: StepInput, scale: float) -> Pass:
        start.restore()
        start.snapshot.clear_gradients()
        batch = copy_of(step.batch)
        inputs, before = tensors_of(batch), self.holdings.state()
        attributes = self.holdings.attribute_tensors()
        with user_code(f"The {self.role}", step.seed), noticing_compiled_code() as compiler:
            loss = self._forward_backward(batch, scale)
        leaves = {n: t for n, t in (inputs | dict(before.tensors)).items() if t.requires_grad}
        gradients = {n: t.grad for n, t in leaves.items() if t.is_leaf and t.grad is not None}
        if scale != 1:
            gradients = {name: gradient / scale for name, gradient in gradients.items()}
        results = {LOSS_KEY: loss} | {Key(Kind.GRADIENT, n): g for n, g in gradients.items()}
        for name, tensor in self.holdings.state().tensors.items():
            if name not in before.tensors or start.snapshot.changed(tensor, before.tensors[name]):
                results[Key(Kind.AFTER, name)] = tensor
        trace = Trace(
            results={key: Result(pytrees.dense(t.detach()).clone()) for key, t in results.items()},
            state=State(tensors=start.values, parameters=before.parameters, ties=before.ties),
            backward=loss.requires_grad,
        )
        start.snapshot.clear_gradients()
        written = frozenset(
            name
            for name, tensor in self.holdings.attribute_tensors().items()
            if name in attributes and start.snapshot.changed(tensor, attributes[name])
        )
        fell_back = compiler.entered and not compiler.ran_a_graph
        return Pass(start, trace, gradients, scale, fell_back, written)

    def program(self, done: Pass, step: StepInput) -> bytes | None:
        """A digest of the pass's ops and scalars. None if it does not show all that ran."""
        if done.fell_back:
            return None
        done.before.restore()
        done.before.snapshot.clear_gradients()
        batch = copy_of(step.batch)
        # These change with every step, so they go by name. Any other tensor goes by its values.
        named = {n: t for n, t in self.holdings.attribute_tensors().items() if n in done.written}
        ops = OpList({**named, **self.holdings.state().tensors, **tensors_of(batch)}, {})
        try:
            with user_code(f"The {self.role}", step.seed), ops.listing():
                ops.returned(self._forward_backward(batch, done.scale))
        except SideError:
            return None
        finally:
            done.before.snapshot.clear_gradients()
        return ops.digest

    def _forward_backward(self, batch: Any, scale: float) -> Tensor:
        loss = self.loss_of(batch, scale)
        if loss.requires_grad:
            loss.backward()
        return loss


@contextlib.contextmanager
def user_code(who: str, seed: int) -> Iterator[None]:
    try:
        with seeded_and_restored(seed):
            yield
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise SideError(f"{who} raised {type(error).__name__}: {error}") from error
