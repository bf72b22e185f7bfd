"""Loading a folder, a hub id or an adapter with transformers."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import torch

from closecall.checkpoints.library_defaults import has_vocabulary, quiet
from closecall.language_models.pooling import pooling_files
from closecall.types.coverage import Gap
from closecall.types.errors import Error
from closecall.types.precision import Precision, coarsest, precision_of

_DTYPES = ("auto", "float64", "float32", "float16", "bfloat16")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# The library's messages can list every architecture that it knows.
_REASON_SHOWN = 300


@dataclass(frozen=True)
class Loading:
    # "auto" is what the checkpoint says.
    dtype: str
    attention: str | None
    device: str | None
    trust: bool

    @classmethod
    def checked(cls, dtype: object, attention: object, device: object, *, trust: bool) -> Self:
        name = "auto" if dtype is None else precision_of(str(dtype)).name
        if name not in _DTYPES:
            raise Error(f"dtype is {dtype!r}. Choose from: {', '.join(_DTYPES)}.")
        try:
            torch.empty(0, device="cpu" if device is None else str(device))
        except (RuntimeError, AssertionError, ImportError) as error:
            raise Error(f"The device {device!r} cannot be used. Give one such as cpu.") from error
        kernel = None if attention in (None, "auto") else str(attention)
        return cls(name, kernel, None if device is None else str(device), trust)

    def wide(self) -> Self:
        return dataclasses.replace(self, dtype="float32") if self.dtype == "auto" else self


@dataclass(frozen=True, eq=False)
class Model:
    role: str
    # A model of transformers, or PEFT's wrapper around one.
    module: Any
    tokenizer: Any | None
    # Weights that the checkpoint lacks, which were drawn at random, and those that nothing reads.
    missing: frozenset[str] = frozenset()
    unused: frozenset[str] = frozenset()
    gaps: tuple[Gap, ...] = ()
    # The files that make it a model of sentence-transformers.
    pooling: dict[str, Path] | None = None

    @property
    def base(self) -> Any:
        return self.module.get_base_model() if self.is_adapter else self.module

    @property
    def is_adapter(self) -> bool:
        return hasattr(self.module, "get_base_model")

    @property
    def is_causal(self) -> bool:
        return bool(self.base.can_generate())

    @property
    def config(self) -> Any:
        """Of the text model, where there is one for images too."""
        return self.base.config.get_text_config()

    @property
    def precision(self) -> Precision:
        return coarsest(precision_of(weight.dtype) for weight in self.module.parameters())


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its warnings about a checkpoint become findings, and its bars would break our own line."""
    logging = _library("transformers").utils.logging
    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with quiet():
            yield
    finally:
        if bars:
            logging.enable_progress_bar()


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise Error(
            f"Comparing these models needs {name}. Run: pip install 'closecall[transformers]'"
        ) from error


def load_model(role: str, given: object, loading: Loading) -> Model:
    if not isinstance(given, str | os.PathLike):
        return _as_given(role, given)
    name = os.path.expanduser(given)
    if os.path.isfile(name):
        raise Error(
            f"The {role} is the file {name}. Give the folder that holds it and its config.json, "
            "or compare weights alone with `closecall diff`."
        )
    if not os.path.isdir(name) and not _HUB_ID.fullmatch(name):
        raise Error(f"The {role}, {name!r}, is no folder and no hub id. Check the path.")
    try:
        # Weights that a checkpoint lacks are drawn, which must not move the caller's generator.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return _load(role, name, loading)
    except Error:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:_REASON_SHOWN]
        advice = "Check that it holds a model that the installed transformers knows."
        if "trust_remote_code" in str(error):
            reason, advice = "it brings its own code", "If you trust that code, pass --trust."
        elif not os.path.isdir(name):
            reason = f"there is no such folder, and as a hub id: {reason}"
        raise Error(f"Cannot load the {role}, {name}: {reason.rstrip('.')}. {advice}") from error


def _as_given(role: str, given: Any) -> Model:
    module, tokenizer = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    if not (isinstance(module, torch.nn.Module) and hasattr(module, "can_generate")):
        raise Error(
            f"The {role} is a {type(module).__name__}. Give a folder, a hub id, a model of "
            "transformers, or a pair of one and its tokenizer. For other modules use compare."
        )
    if module.training:
        raise Error(f"The {role} is in training mode, where dropout is on. Call .eval() on it.")
    model = Model(role, module, tokenizer)
    _refuse_encoder_decoder(role, model.base.config)
    return model


def _load(role: str, name: str, loading: Loading) -> Model:
    library = _library("transformers")
    if library.utils.find_adapter_config_file(name):
        return _load_adapter(role, name, loading)
    config = library.AutoConfig.from_pretrained(name, trust_remote_code=loading.trust)
    _refuse_encoder_decoder(role, config)
    # transformers downloads a kernel that is named like a repository.
    kernel = loading.attention or config._attn_implementation
    if "/" in str(kernel) and not loading.trust:
        raise Error(f"The {role}'s kernel {kernel} is remote code. If you trust it, pass --trust.")
    module, outcome = _model_class(library, config, loading.trust).from_pretrained(
        name,
        dtype=loading.dtype,
        device_map=loading.device,
        trust_remote_code=loading.trust,
        output_loading_info=True,
        **({"attn_implementation": loading.attention} if loading.attention else {}),
    )
    gaps = []
    if getattr(config, "auto_map", None) and not loading.trust:
        what = f"the {role} brings its own code, and the library's ran in its place"
        gaps.append(Gap(what, "pass --trust, if you trust that code"))
    missing, unused = frozenset(outcome["missing_keys"]), frozenset(outcome["unexpected_keys"])
    tokenizer, pooling = _tokenizer(name, loading), pooling_files(library, name)
    return Model(role, module.eval(), tokenizer, missing, unused, tuple(gaps), pooling)


def _load_adapter(role: str, name: str, loading: Loading) -> Model:
    peft = _library("peft")
    config = peft.PeftConfig.from_pretrained(name)
    if config.is_prompt_learning:
        raise Error(f"The {role} adds virtual tokens, so no positions pair up. Use compare.")
    if config.base_model_name_or_path in (None, "", name):
        raise Error(f"{name} names no base model. Set it in adapter_config.json.")
    base = load_model(f"{role}'s base model", config.base_model_name_or_path, loading)
    module = peft.PeftModel.from_pretrained(base.module, name).eval()
    tokenizer = _tokenizer(name, loading) or base.tokenizer
    return dataclasses.replace(base, role=role, module=module, tokenizer=tokenizer)


def _model_class(library: Any, config: Any, trust: bool) -> Any:
    own = [key for key in getattr(config, "auto_map", None) or () if key.startswith("AutoModel")]
    if own and trust:
        return getattr(library, "AutoModelForCausalLM" if "AutoModelForCausalLM" in own else own[0])
    for name in config.architectures or ():
        kind = getattr(library, name, None)
        if isinstance(kind, type) and issubclass(kind, library.PreTrainedModel):
            return kind
    is_encoder = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING
    return library.AutoModel if is_encoder else library.AutoModelForCausalLM


def _tokenizer(name: str, loading: Loading) -> Any | None:
    library = _library("transformers")
    files = ("tokenizer_config.json", "tokenizer.json")
    if os.path.isdir(name):
        found = has_vocabulary(os.listdir(name)) or os.path.exists(os.path.join(name, files[0]))
    else:
        quietly = {"_raise_exceptions_for_missing_entries": False}
        found = any(library.utils.cached_file(name, file, **quietly) for file in files)
    if not found:
        return None
    return library.AutoTokenizer.from_pretrained(name, trust_remote_code=loading.trust)


def _refuse_encoder_decoder(role: str, config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise Error(
            f"The {role} has an encoder and a decoder, and this takes causal models and text "
            "encoders. Load both models and pass them to closecall.compare."
        )
