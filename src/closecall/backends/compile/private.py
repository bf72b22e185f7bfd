"""Every private API of torch.compile that closecall leans on.

PyTorch's `CompilerBisector` is not among them: it resets dynamo at each step, which would throw
away the caller's compiled code, and it reaches only code that is compiled after it starts.
"""

import contextlib
import copy
import importlib
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

Compiled = Callable[..., Any]
# A function's file, first line and name.
CodeKey = tuple[str, int, str]
Backend = Callable[[GraphModule, list[Any]], Compiled]

# Dynamo's wrappers point to what they wrap under one of these names, depending on the release.
_WRAPPED = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable")


def _torch(name: str) -> Any:
    """Importing the compiler takes seconds, so it waits until a fault calls for it."""
    return importlib.import_module(f"torch.{name}")


def _unwrap_once(wrapper: Any) -> Any:
    return next((getattr(wrapper, name) for name in _WRAPPED if hasattr(wrapper, name)), None)


def _innermost(wrapper: Any) -> Any:
    inner = _unwrap_once(wrapper)
    return wrapper if inner is None else _innermost(inner)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@dataclass
class Usage:
    # The program called something that torch.compile returned.
    entered: bool = False
    # A graph ran there. Past its recompile limit, dynamo runs the source instead.
    ran_a_graph: bool = False


@contextlib.contextmanager
def noticing_compiled_code(on_entry: Callable[[], None] = lambda: None) -> Iterator[Usage]:
    usage, frames = Usage(), sys.modules.get("torch._dynamo.eval_frame")
    if frames is None or not hasattr(frames, "_callback_from_stance"):
        yield usage
        return
    choose, rewritten = frames._callback_from_stance, _torch("_dynamo.utils").orig_code_map

    def notice(callback: Any) -> Any:
        # Dynamo asks for the stance on the way into a region, and again on the way into a graph.
        if callable(callback):
            usage.entered = True
            on_entry()
        if not usage.ran_a_graph:
            stack = traceback.walk_stack(sys._getframe())
            usage.ran_a_graph = any(frame.f_code in rewritten for frame, _ in stack)
        return choose(callback)

    with _replaced(frames, "_callback_from_stance", notice):
        yield usage


def is_loaded() -> bool:
    return "torch._dynamo.eval_frame" in sys.modules


def compile_was_called() -> bool:
    """`torch.compile` imports this module; an optimizer, which loads dynamo too, does not."""
    return "torch._inductor.compiler_bisector" in sys.modules


def switched_off() -> str | None:
    """The setting that keeps dynamo from compiling, if one does."""
    stance = _torch("_dynamo.eval_frame")._stance.stance
    if stance == "force_eager":
        return 'set_stance("force_eager")'
    return "torch._dynamo.config.disable" if _torch("_dynamo.config").disable else None


@contextlib.contextmanager
def without_default_recompile_limit() -> Iterator[None]:
    """A study of many shapes would use it up. A limit that the caller has chosen stands."""
    config = _torch("_dynamo.config")
    limit = config.recompile_limit
    if limit == config._config["recompile_limit"].default:
        config.recompile_limit = config.accumulated_recompile_limit
    try:
        yield
    finally:
        config.recompile_limit = limit


def code_key(code: CodeType) -> CodeKey:
    return code.co_filename, code.co_firstlineno, code.co_name


def is_rewritten(code: CodeType) -> bool:
    return code in _torch("_dynamo.utils").orig_code_map


def failed_compilations() -> Iterator[tuple[CodeKey, str]]:
    """The functions that dynamo has lately given up on, and why. Graph breaks are left out."""
    errors, records = _torch("_dynamo.exc"), _torch("_dynamo.utils").get_compilation_metrics()
    # The record of a used-up limit has the function's number, but not its name.
    functions: dict[str, CodeKey] = {}
    for record in records:
        number = str(record.compile_id).partition("/")[0]
        if record.co_name:
            functions[number] = record.co_filename, record.co_firstlineno, record.co_name
        if not record.fail_type or number not in functions:
            continue
        kind = getattr(errors, record.fail_type, Exception)
        if re.search("recompile.limit", f"{record.fail_type} {record.fail_reason}"[:80], re.I):
            yield functions[number], "the recompile limit is used up"
        elif not issubclass(kind, errors.Unsupported | errors.UserError):
            yield functions[number], f"suppress_errors hid a {record.fail_type}"


class Diversion:
    """Has dynamo trace every compiled region anew, for a backend made from the region's own."""

    def __init__(self, stand_in: Callable[[Backend], Backend]) -> None:
        self._stand_in = stand_in
        self._backends: list[tuple[Backend, Backend]] = []
        self._frames = _torch("_dynamo.eval_frame")
        # Traces under an id of their own do not count towards the caller's recompile limit.
        ids = getattr(self._frames, "_next_isolate_recompiles_id", None)
        self._region = ids and next(ids)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        choose = self._frames._callback_from_stance
        with _replaced(self._frames, "_callback_from_stance", lambda c: choose(self._divert(c))):
            yield

    def _divert(self, callback: Any) -> Any:
        own = _innermost(callback)
        if not callable(callback) or any(own is made for _, made in self._backends):
            return callback
        stand_in = next((made for given, made in self._backends if given == own), None)
        if stand_in is None:
            stand_in = self._stand_in(own)
            self._backends.append((own, stand_in))
        if self._region is not None:
            # The region's wrapper puts the former id back on its way out.
            self._frames.set_eval_frame_isolate_recompiles_id(self._region)
        compiler = self._frames.get_compiler_fn(stand_in)
        converter = _unwrap_once(callback)._clone_with_backend(compiler)
        return _torch("_dynamo.convert_frame").catch_errors_wrapper(converter, callback.hooks)


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [getattr(module, f"_{kind}_hooks", {}) for kind in kinds]


def named_backend(name: str) -> Backend:
    backend: Backend = _torch("_dynamo").lookup_backend(name)
    return backend


def backend_name(backend: Backend) -> str:
    name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", None)
    return str(name or type(backend).__name__)


def inductor_options(backend: Backend) -> Mapping[str, Any] | None:
    """What `mode=` and `options=` set; None for any backend but inductor."""
    is_inductor = isinstance(backend, torch._TorchCompileInductorWrapper)
    return vars(backend)["config"] if is_inductor else None


def inductor_settings() -> Mapping[str, Any]:
    settings: Mapping[str, Any] = _torch("_inductor.config").get_config_copy()
    return settings


def with_options(backend: Backend, options: Mapping[str, Any]) -> Backend:
    if (own := inductor_options(backend)) is None:
        return backend
    changed = copy.copy(backend)
    vars(changed)["config"] = {**own, **options}
    return changed


@contextlib.contextmanager
def without_graph_caches() -> Iterator[None]:
    """A graph loaded from disk is no fresh compile. Built kernels are cached by their source."""
    with (
        _torch("_inductor.config").patch(fx_graph_cache=False, fx_graph_remote_cache=False),
        _torch("_functorch.config").patch(
            enable_autograd_cache=False, enable_remote_autograd_cache=False
        ),
    ):
        yield


@contextlib.contextmanager
def noticing_passes(changed: list[str]) -> Iterator[None]:
    """Collects the names of inductor's passes that change a graph."""
    observer = _torch("fx.passes.graph_transform_observer").GraphTransformObserver

    def noticing(apply: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            before = str(self.gm.graph)
            result = apply(self, *args, **kwargs)
            if str(self.gm.graph) != before and self.passname not in changed:
                changed.append(self.passname)
            return result

        return method

    with contextlib.ExitStack() as stack:
        for name in ("apply_gm_pass", "apply_graph_pass"):
            stack.enter_context(_replaced(observer, name, noticing(getattr(observer, name))))
        yield


def compile_alone(
    backend: Backend, graph: GraphModule, values: Sequence[Any], traced: Sequence[Any]
) -> Compiled:
    """Compile outside dynamo, with the sizes symbolic that are so in `traced`."""
    shapes, guards = _torch("fx.experimental.symbolic_shapes"), _torch("_guards")
    environment, kinds = shapes.ShapeEnv(), shapes.DimDynamic
    mode = _torch("_subclasses").FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True)

    def example(index: int, value: Any, like: Any) -> Any:
        source = _torch("_dynamo.source").LocalSource(f"input{index}")
        if isinstance(like, torch.SymInt):
            symbol = environment.create_symbol(value, source, kinds.DUCK, positive=None)
            return environment.create_symintnode(symbol, hint=value, source=source)
        if not isinstance(value, Tensor):
            return value
        sizes = like.shape if isinstance(like, Tensor) and like.ndim == value.ndim else value.shape
        context = shapes.StatelessSymbolicContext(
            dynamic_sizes=[kinds.STATIC if isinstance(n, int) else kinds.DUCK for n in sizes]
        )
        return mode.from_tensor(value, source=source, symbolic_context=context)

    examples = [example(i, *pair) for i, pair in enumerate(zip(values, traced, strict=True))]
    with guards.tracing(guards.TracingContext(mode)):
        return backend(graph, examples)


@contextlib.contextmanager
def before_compiled_calls(notice: Callable[[Any, Any, Any, Any], None]) -> Iterator[None]:
    """`notice` gets the source callable, its compiled form, and the call's args and kwargs.

    The wrapper that torch.compile returns has no hook, but it asks for the stance at every call.
    """
    eval_frame = importlib.import_module("torch._dynamo.eval_frame")
    original = eval_frame._callback_from_stance

    def callback_from_stance(callback: Any) -> Any:
        wrapper = sys._getframe(1)
        if callback and wrapper.f_code.co_name == "compile_wrapper":
            held = wrapper.f_locals
            source = held["fn"]
            module = getattr(source, "__self__", getattr(source, "__wrapped__", None))
            is_call = getattr(source, "__name__", "") in ("_wrapped_call_impl", "inner")
            source = module if is_call and isinstance(module, torch.nn.Module) else source
            notice(source, held["self"](source), held["args"], held["kwargs"])
        return original(callback)

    vars(eval_frame)["_callback_from_stance"] = callback_from_stance
    try:
        yield
    finally:
        vars(eval_frame)["_callback_from_stance"] = original
