"""The common ways to save a model and load it again, as stages for `compare_stages`."""

import contextlib
import inspect
import io
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from torch.export import ExportedProgram

from closecall.backends.job import Job
from closecall.shadow import pytrees
from closecall.stages.copies import faithful_copy, guarded
from closecall.types.errors import Error


@dataclass(frozen=True)
class RoundTrip:
    kind: str

    def __call__(self, model: Any) -> NoReturn:
        raise Error(
            f"round_trip({self.kind!r}) takes its inputs and its files from compare_stages. "
            "Give it there as a stage of its own."
        )

    def run(self, model: Any, job: Job, folder: Path) -> Any:
        if isinstance(model, ExportedProgram) and self.kind not in ("torch.export", "onnx"):
            model = model.module()
        if not isinstance(model, nn.Module | ExportedProgram):
            raise Error(
                f"round_trip({self.kind!r}) needs a module, but was given {type(model).__name__}."
            )
        # Tracing runs the model, which must move neither its statistics nor the caller's inputs.
        tensors = [
            t
            for t in pytrees.argument_leaves(job.args, job.kwargs).values()
            if isinstance(t, Tensor)
        ]
        inputs = pytrees.rebuilt((job.args, dict(job.kwargs)), dict(pytrees.copy_tensors(tensors)))
        args, kwargs = _adapted(inputs, model)
        return _KINDS[self.kind](model, args, kwargs, Path(tempfile.mkdtemp(dir=folder)))


def round_trip(kind: str) -> RoundTrip:
    """A stage for `compare_stages` that saves the model and returns what loading it gives.

    `kind` is "torch.save", "safetensors", "torchscript", "torch.export" or "onnx".
    """
    if not isinstance(kind, str) or kind.lower() not in _KINDS:
        raise Error(f"There is no round trip {kind!r}. Choose from: {', '.join(_KINDS)}.")
    return RoundTrip(kind.lower())


def _adapted(inputs: Any, model: nn.Module | ExportedProgram) -> Any:
    """An earlier stage may have cast or moved the model, and the inputs have to follow."""
    weights = [weight for weight in model.parameters() if weight.is_floating_point()]
    dtypes, devices = {w.dtype for w in weights}, {w.device for w in weights}
    moved = {}
    for _, leaf in pytrees.leaves(inputs, ""):
        if isinstance(leaf, Tensor):
            dtype = next(iter(dtypes)) if len(dtypes) == 1 and leaf.is_floating_point() else None
            device = next(iter(devices)) if len(devices) == 1 else None
            moved[id(leaf)] = leaf.detach().to(device, dtype)
    return pytrees.rebuilt(inputs, moved)


def _blank_copy(model: nn.Module) -> nn.Module:
    """Whatever loading fails to fill stays NaN, and shows."""
    copied = faithful_copy(model)
    saved = {id(tensor) for tensor in copied.state_dict(keep_vars=True).values()}
    with torch.no_grad():
        for tensor in (*copied.parameters(), *copied.buffers()):
            if (
                id(tensor) in saved
                and tensor.is_floating_point()
                and tensor.layout is torch.strided
            ):
                tensor.fill_(math.nan)
    return copied


def _torch_save(model: Any, args: Any, kwargs: Any, folder: Path) -> nn.Module:
    torch.save(model.state_dict(), folder / "model.pt")
    copied = _blank_copy(model)
    # Extra state may be any object, and this file was written a moment ago, in a private folder.
    copied.load_state_dict(torch.load(folder / "model.pt", weights_only=False))
    return copied


def _safetensors(model: Any, args: Any, kwargs: Any, folder: Path) -> nn.Module:
    save_model(model, str(folder / "model.safetensors"))
    copied = _blank_copy(model)
    load_model(copied, folder / "model.safetensors")
    return copied


def _torchscript(model: Any, args: Any, kwargs: Any, folder: Path) -> Any:
    buffer = io.BytesIO()
    torch.jit.save(_scripted(model, args, kwargs), buffer)
    buffer.seek(0)
    return torch.jit.load(buffer)


def _scripted(model: nn.Module, args: Any, kwargs: Any) -> Any:
    if isinstance(model, torch.jit.ScriptModule):
        return model
    leaves = [leaf for _, leaf in pytrees.leaves((args, kwargs), "")]
    if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
        return torch.jit.script(model)
    inputs = {"example_inputs": args}
    if kwargs:
        named = inspect.signature(model.forward).bind_partial(*args).arguments if args else {}
        inputs = {"example_kwarg_inputs": {**named, **kwargs}}
    with guarded(model):
        return torch.jit.trace(model, **inputs, strict=False, check_trace=False)


def _export(model: Any, args: Any, kwargs: Any, folder: Path) -> ExportedProgram:
    if not isinstance(model, ExportedProgram):
        with guarded(model):
            model = torch.export.export(model, args, kwargs)
    torch.export.save(model, folder / "model.pt2")
    return torch.export.load(folder / "model.pt2")


def _onnx(model: Any, args: Any, kwargs: Any, folder: Path) -> Path:
    path = folder / "model.onnx"
    # Only the older exporter takes TorchScript.
    dynamo = not isinstance(model, torch.jit.ScriptModule)
    with guarded(model), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(model, args, path, kwargs=kwargs, dynamo=dynamo, verbose=False)
    return path


_KINDS: dict[str, Callable[[Any, Any, Any, Path], Any]] = {
    "torch.save": _torch_save,
    "safetensors": _safetensors,
    "torchscript": _torchscript,
    "torch.export": _export,
    "onnx": _onnx,
}
