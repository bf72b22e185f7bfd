"""`compare_models`: two language models, checked in the order in which things break."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from closecall.backends.dump import Dump
from closecall.backends.files import as_path
from closecall.comparison.arguments import make_options
from closecall.host.mapped_files import left_in_files
from closecall.host.progress import Progress
from closecall.language_models.checks import Checks
from closecall.language_models.conclusion import run_checks
from closecall.language_models.gguf_files import GgufChecks
from closecall.language_models.loading import Loading, load_model, quiet_transformers
from closecall.language_models.logprobs import ServerChecks
from closecall.language_models.onnx_files import OnnxChecks
from closecall.language_models.prompts import checked_prompts
from closecall.language_models.samplers import SamplerChecks
from closecall.language_models.server import Server, is_url
from closecall.language_models.torch_models import TorchChecks
from closecall.report.report import Report
from closecall.shadow import private
from closecall.types.errors import Error
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES

# One value for both sides, or a pair with one for each.
PerSide = Any

_FILES: dict[str, Callable[..., Checks]] = {".gguf": GgufChecks, ".onnx": OnnxChecks}


def compare_models(
    reference: object,
    candidate: object,
    *,
    prompts: str | Sequence[str] | None = None,
    dtype: PerSide = None,
    attention: PerSide = None,
    device: PerSide = None,
    precision: Any = None,
    trust: bool = False,
) -> Report:
    """Tell whether two language models are the same model, and name the first thing that differs.

        print(closecall.compare_models("checkpoints/base", "checkpoints/converted"))

    Args:
        reference: A folder, a hub id or a PEFT adapter; a loaded model; or (model, tokenizer).
        candidate: Any of those, a .gguf or .onnx file, the URL of an OpenAI-compatible server,
            or a `Dump` of a sampler's log-probabilities.
        prompts: Texts to run in place of the built-in one.
        dtype: What to load the weights as. Like the next two, it may be a pair: one for each side.
        attention: The attention kernel, such as "eager" or "sdpa".
        device: Where to run.
        precision: What the candidate computes in, if that cannot be read from it.
        trust: Run the Python code that a model's folder brings along.
    """
    texts = checked_prompts(prompts)
    options = make_options(backward=False, names=None, min_effect=0.0, precision=precision)
    pairs = _pair("dtype", dtype), _pair("attention", attention), _pair("device", device)
    loadings = [Loading.checked(*own, trust=trust) for own in zip(*pairs, strict=True)]
    if _is_engine(reference):
        raise Error(
            "The reference must be a model that transformers runs, as its steps are the measure. "
            "Give the file or the server second, after the folder that it was made from."
        )
    if isinstance(candidate, Dump) and prompts is not None:
        raise Error("A dump brings its own tokens. Leave prompts out.")
    with quiet_transformers(), Progress() as progress:
        server = Server(str(candidate)) if is_url(candidate) else None
        progress.say("loading the reference")
        # Against an engine there is no second shadow, so the reference's own noise must be small.
        wide = loadings[REFERENCE].wide() if _is_engine(candidate) else loadings[REFERENCE]
        model = load_model(ROLES[REFERENCE], reference, wide)
        checks: Checks
        if server:
            checks = ServerChecks(model, server, texts, options)
        elif isinstance(candidate, Dump):
            checks = SamplerChecks(model, candidate, options)
        elif (path := as_path(candidate)) and _is_engine(candidate):
            checks = _FILES[path.suffix.lower()](model, path, texts, options)
        else:
            progress.say("loading the candidate")
            other = load_model(ROLES[CANDIDATE], candidate, loadings[CANDIDATE])
            checks = TorchChecks(model, other, texts, options)
        # Remote code, or a caller's own module, might write to its weights.
        own = [
            m
            for m, given in zip(checks.models, (reference, candidate), strict=False)
            if as_path(given) and not trust
        ]
        with left_in_files(w for m in own for w in m.module.parameters() if private.has_storage(w)):
            return Report(run_checks(checks, progress))


def _is_engine(given: object) -> bool:
    """Whether something other than transformers runs it."""
    if is_url(given) or isinstance(given, Dump):
        return True
    path = as_path(given)
    if path is None or path.suffix.lower() not in _FILES or os.path.isdir(path):
        return False
    if not os.path.isfile(path):
        raise Error(f"There is no file {path}. Check the path.")
    return True


def _pair(name: str, value: PerSide) -> Sequence[Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) not in (1, 2):
        raise Error(f"{name} has {len(value)} values. Give one for both sides, or one for each.")
    return value[0], value[-1]
