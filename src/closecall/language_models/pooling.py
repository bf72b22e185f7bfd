"""What sentence-transformers does around the model: prompts, truncation, pooling, dense layers."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from closecall.checkpoints import state_finding
from closecall.checkpoints.findings import combined
from closecall.checkpoints.library_defaults import read_settings
from closecall.checkpoints.readers import read_path
from closecall.checkpoints.settings import changes, judge_settings
from closecall.types.coverage import Coverage
from closecall.types.finding import Finding
from closecall.types.wording import count

_MODULES = "modules.json"
_SETTINGS = (_MODULES, "sentence_bert_config.json", "config_sentence_transformers.json")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# A module's weights go by this name in either format.
_STORED = "weights"


def pooling_files(library: Any, name: str) -> dict[str, Path] | None:
    """`library` is transformers, and `name` a folder or a hub id. None for a plain model."""

    def found(*files: str) -> Iterator[tuple[str, Path]]:
        for file in files:
            quietly = {"_raise_exceptions_for_missing_entries": False}
            if path := library.utils.cached_file(name, file, **quietly):
                yield file, Path(path)

    if not any(found(_MODULES)):
        return None
    files = dict(found(*_SETTINGS))
    for folder in filter(None, (module["path"] for module in read_settings(files[_MODULES]))):
        files.update(found(f"{folder}/config.json"))
        if weights := next(found(*(f"{folder}/{file}" for file in _WEIGHTS)), None):
            files[f"{folder}/{_STORED}"] = weights[1]
    return files


def compare_pooling(reference: dict[str, Path], candidate: dict[str, Path]) -> Finding:
    old, new = (
        {name: read_settings(path) for name, path in own.items() if not name.endswith(_STORED)}
        for own in (reference, candidate)
    )
    findings = [judge_settings(change for change in changes(old, new) if not change.is_unset)]
    for name in reference | candidate:
        if name.endswith(_STORED):
            held = (_tensors(name, own) for own in (reference, candidate))
            findings.append(state_finding(*held, names=None))
    finding = combined(findings)
    checked = (f"{count(len(reference), 'file')} of sentence-transformers",)
    return dataclasses.replace(
        finding, coverage=Coverage(checked=checked, gaps=finding.coverage.gaps)
    )


def _tensors(name: str, files: dict[str, Path]) -> dict[str, Tensor]:
    held = read_path(files[name]).tensors if name in files else {}
    return {f"{name}: {'.'.join(keys)}": tensor for keys, tensor in held.items()}
