"""Settings files as they are written, and as the library that reads them completes them.

A newer library writes out defaults that an older one left unsaid, and moves settings between
files. Loading both sides with the installed one puts them into one form. No remote code runs.
"""

import contextlib
import inspect
import json
import logging
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from closecall.checkpoints.readers.contents import reading
from closecall.checkpoints.readers.raw import map_file, parse_json

# File name -> its content.
Settings = dict[str, Any]

# Libraries keep these as sets, so their order changes from one save to the next.
_UNORDERED = ("target_modules", "modules_to_save", "ignore")


def read_settings(path: Path) -> Any:
    with reading(path):
        if path.suffix.lower() == ".json":
            return parse_json(map_file(path), "it", object_hook=_in_one_spelling)
        if path.suffix.lower() not in (".txt", ".jinja"):
            return path.read_bytes()
        return path.read_text("utf-8-sig", "backslashreplace").removesuffix("\n").split("\n")


def _in_one_spelling(entry: dict[str, Any]) -> dict[str, Any]:
    if isinstance(entry.get("torch_dtype", 0), str | None) and "dtype" not in entry:
        entry["dtype"] = entry.pop("torch_dtype")
    if isinstance(merges := entry.get("merges"), list):
        entry["merges"] = [pair.split(" ") if isinstance(pair, str) else pair for pair in merges]
    for name in _UNORDERED:
        if isinstance(entry.get(name), list):
            entry[name] = sorted(entry[name], key=str)
    return entry


class Library(NamedTuple):
    files: re.Pattern[str]
    complete: Callable[[Path], Settings | None]

    def load(self, folder: Path) -> Settings | None:
        """None if the folder is not for this library. ImportError if that is not installed."""
        try:
            with quiet():
                return self.complete(folder)
        except ImportError:
            raise
        except Exception:
            # It refuses a model that it does not know in many ways. The files then decide.
            return None


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _as_written(settings: dict[str, Any]) -> Any:
    return json.loads(json.dumps(settings, default=str), object_hook=_in_one_spelling)


def _model_config(folder: Path) -> Settings | None:
    written = read_settings(folder / "config.json")
    if "_class_name" in written:
        return _diffusers_config(folder / "config.json")
    if "model_type" not in written:
        return None
    library = import_module("transformers")
    config = library.AutoConfig.from_pretrained(folder, **_LOCAL)
    if (folder / "generation_config.json").exists():
        return model_settings(config, library.GenerationConfig.from_pretrained(folder))
    return model_settings(config, library.GenerationConfig.from_model_config(written))


def model_settings(config: Any, generation_config: Any | None) -> Settings:
    """Of a model that transformers has loaded."""
    settings = {"config.json": _as_written(config.to_dict())}
    if generation_config is None:
        return settings
    generation = generation_config.to_dict()
    # From version 5 on, None stands for a default that is filled in when text is generated.
    defaults: Any = getattr(generation_config, "_get_default_generation_params", dict)()
    generation |= {key: value for key, value in defaults.items() if generation.get(key) is None}
    return settings | {"generation_config.json": _as_written(generation)}


def _diffusers_config(path: Path) -> Settings:
    written = read_settings(path)
    signature = inspect.signature(getattr(import_module("diffusers"), written["_class_name"]))
    defaults = {name: one.default for name, one in signature.parameters.items()}
    written.pop("_use_default_values", None)
    return {path.name: _as_written(defaults) | written}


def _tokenizer(folder: Path) -> Settings | None:
    if not has_vocabulary(path.name for path in folder.iterdir()):
        return None
    library = import_module("transformers")
    return tokenizer_settings(library.AutoTokenizer.from_pretrained(folder, **_LOCAL))


def has_vocabulary(files: Iterable[str]) -> bool:
    """Without one, the library makes an empty tokenizer from the model's config."""
    return any(_VOCABULARY.fullmatch(name) for name in files)


def tokenizer_settings(tokenizer: Any) -> Settings:
    with tempfile.TemporaryDirectory() as saved:
        tokenizer.save_pretrained(saved)
        settings = {path.name: read_settings(path) for path in Path(saved).glob("*.*")}
    for name in _TOKENIZER_ATTRIBUTES:
        settings["tokenizer_config.json"][name] = getattr(tokenizer, name)
    return settings


_LOCAL = {"trust_remote_code": False, "local_files_only": True}
_VOCABULARY = re.compile(r"tokenizer\.json|vocab\.(txt|json)|.*\.(model|spm)")
# These are saved only if they were set.
_TOKENIZER_ATTRIBUTES = ("padding_side", "truncation_side", "clean_up_tokenization_spaces")

LIBRARIES = (
    Library(re.compile(r"(generation_)?config\.json"), _model_config),
    Library(
        re.compile(r"scheduler_config\.json"),
        lambda folder: _diffusers_config(folder / "scheduler_config.json"),
    ),
    Library(
        re.compile(
            rf"{_VOCABULARY.pattern}|merges\.txt|chat_template\.jinja"
            r"|(tokenizer_config|special_tokens_map|added_tokens)\.json"
        ),
        _tokenizer,
    ),
)
