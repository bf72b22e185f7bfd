"""What happens when a side launches a Triton kernel."""

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from closecall.shadow import private
from closecall.shadow.escapes import kernel_operands
from closecall.shadow.observer import Observer
from closecall.shadow.tape import Recorder
from closecall.shadow.triton import Kernels
from closecall.shadow.triton.arithmetic import TOO_LARGE, Arithmetic
from closecall.shadow.triton.buffers import Violation
from closecall.shadow.triton.call import Call
from closecall.shadow.triton.sites import Sites
from closecall.shadow.triton.values import Unsupported
from closecall.types.faults import MemoryFault
from closecall.types.finding import Culprit, Phase
from closecall.types.trace import Watch

# Where a GPU could run the kernels, one call of a side interprets at most this many ops, with a
# block of 2,048 elements counted as one more. That takes 7 to 30 s; a verdict needs a few calls.
MOST_WORK = 250_000
# What launches on a GPU took, by their outline. A plain run does not check those again.
_WORK: dict[object, float] = {}
_MOST_REMEMBERED = 10_000
_KERNEL_TYPES = JITFunction, InterpretedFunction


def on_device(kernel: Any, operands: list[Tensor]) -> bool:
    while hasattr(kernel, "fn") and not isinstance(kernel, _KERNEL_TYPES):
        kernel = kernel.fn
    on_cpu = operands and all(tensor.is_cpu for tensor in operands)
    return isinstance(kernel, JITFunction) and not on_cpu


class Launches:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._tuning = kernels, False

    @contextlib.contextmanager
    def diverted(self) -> Iterator[None]:
        methods = [(kind, "run", self._run) for kind in _KERNEL_TYPES]
        methods += [(Autotuner, "run", self._tuned_run), (Autotuner, "_bench", self._bench)]
        with contextlib.ExitStack() as stack:
            for kind, name, instead in methods:
                original = vars(kind)[name]
                stack.callback(setattr, kind, name, original)
                setattr(kind, name, _method(torch.compiler.disable(instead), original))
            yield

    def _bench(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._tuning = True
        try:
            return original(*args, **kwargs)
        finally:
            self._tuning = False

    def _tuned_run(self, original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Without a GPU there is nothing to time, so one configuration is picked."""
        if len(tuner.configs) > 1 and not on_device(tuner, kernel_operands(args, kwargs)):
            tuner = copy.copy(tuner)
            tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
            tuner.configs = [
                self._kernels.pick(tuner.base_fn.__name__, tuner.prune_configs(kwargs))
            ]
        return original(tuner, *args, **kwargs)

    def _run(self, original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        launch = functools.partial(original, kernel, *args, **kwargs)
        if self._tuning or kwargs.get("warmup") or str(kernel.fn.__module__).startswith("torch."):
            return launch()
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            # A copy to the host would break the capture of a CUDA graph.
            return launch()
        if self._kernels.as_op and any(isinstance(m, Recorder) for m in private.active_modes()):
            with private.unwatched():
                device = on_device(kernel, kernel_operands(args, kwargs))
                call = _call(kernel, args, kwargs, device)
                op = (written := _written(call)) and self._kernels.as_op(call, written)
            if op:
                return op(*(t.detach() for t in call.parameters.values() if isinstance(t, Tensor)))
        # An op on each, for a mode that is finding out which tensors a side reads.
        operands = [tensor.detach() for tensor in kernel_operands(args, kwargs)]
        with private.unwatched():
            observer, device = self._kernels.observer, on_device(kernel, operands)
            if observer and not all(map(observer.memory.knows, operands)):
                # It runs inside an op that has an `exact_rule`.
                observer = None
            for hook in () if device else kernel.pre_run_hooks:
                hook(*args, **kwargs)
            try:
                deliver = self._interpret(_call(kernel, args, kwargs, device), observer)
            except Violation as violation:
                raise self._kernels.remember(self._fault(kernel, violation)) from None
            except Exception as error:
                if isinstance(kernel, JITFunction) and not device:
                    raise
                why = error if type(error) is Unsupported else f"cannot be interpreted ({error!r})"
                self._kernels.not_interpreted(kernel.__name__, str(why))
                deliver = None
            returned = launch() if device or deliver is None else None
            if deliver:
                deliver()
        return returned

    def _interpret(self, call: Call, observer: Observer | None) -> Callable[[], None] | None:
        """Returns what is left to do once the GPU, if there is one, has run the kernel."""
        # Imported late, so that a Triton whose internals differ fails only here.
        from closecall.shadow.triton.graph import LaunchGraph
        from closecall.shadow.triton.interpretation import Interpretation

        request, outline = self._kernels.request, call.outline
        left = MOST_WORK - self._kernels.work if call.on_device else math.inf
        if call.on_device and outline in _WORK and not observer:
            return None
        if _WORK.get(outline, 0) > left:
            raise Unsupported(TOO_LARGE)

        def attempt(taken_as_exact: frozenset[object]) -> tuple[Interpretation, LaunchGraph | None]:
            sites = Sites(measuring=request.fingerprints, taken_as_exact=taken_as_exact)
            arithmetic = Arithmetic(sites, shadowed=observer is not None, most_work=left)
            arithmetic.pinned = request.watch is not Watch.EXACT
            arithmetic.perturber = observer.memory.perturber if observer else None
            try:
                launch = Interpretation(call, arithmetic)
                graph = LaunchGraph(observer, launch) if observer else None
                launch.run()
            except Unsupported:
                _remember(call, arithmetic.expected)
                raise
            _remember(call, arithmetic.work)
            return launch, graph

        launch, graph = attempt(frozenset())
        # Which sites have the values that the judge names is known only once all have run.
        if graph and (wanted := launch.arithmetic.sites.holding(request.stored_bits)):
            launch, graph = attempt(wanted)
        self._kernels.work += launch.arithmetic.work

        def finish() -> None:
            if not call.on_device:
                for buffer in launch.written:
                    launch.deliver(buffer)
                self._kernels.interpreted(call.kernel.__name__, launch.builder.tf32_line)
            if line := launch.arithmetic.padded_sum:
                self._kernels.summed_padding(*line)
            if graph:
                graph.enter()

        return finish

    def _fault(self, kernel: Any, violation: Violation) -> MemoryFault:
        phase: Phase = "forward" if private.running_backward_node() is None else "backward"
        module = self._kernels.places.here(0)[0].module
        op = f"{violation.op} in the Triton kernel {kernel.__name__}"
        culprit = Culprit(phase=phase, module=module, op=op, **violation.line._asdict())
        return MemoryFault(self._kernels.role, culprit, f"{kernel.__name__} {violation}")


def _method(instead: Callable[..., Any], original: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: instead(original, *args, **kwargs)


def _call(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: bool) -> Call:
    """Keywords that are no parameters, such as `num_warps`, are options of the launch."""
    signature = inspect.signature(kernel.fn)
    bound = signature.bind(*args, **{n: v for n, v in kwargs.items() if n in signature.parameters})
    bound.apply_defaults()
    grid = kwargs["grid"](bound.arguments) if callable(kwargs["grid"]) else kwargs["grid"]
    return Call(kernel, bound.arguments, tuple(map(int, grid)), device)


def _written(call: Call) -> set[str]:
    """The parameters that a launch writes to. Empty if it cannot be interpreted to its end."""
    from closecall.shadow.triton.interpretation import Interpretation

    most_work = MOST_WORK if call.on_device else math.inf
    try:
        launch = Interpretation(
            call, Arithmetic(Sites(measuring=False), shadowed=False, most_work=most_work)
        )
        launch.run()
    except (Unsupported, Violation):
        return set()
    return {argument.name for argument in launch.memory.arguments if argument.buffer.stores}


def _remember(call: Call, work: float) -> None:
    if call.on_device and len(_WORK) < _MOST_REMEMBERED:
        _WORK[call.outline] = work
