"""Folders: which files are the weights, and what the others are.

Every file that is not documentation or a log is either read, or listed in `other_files`.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from closecall.checkpoints.readers.contents import (
    Contents,
    OtherFile,
    Unreadable,
    natural_order,
    reading,
)
from closecall.checkpoints.readers.distributed import is_distributed, read_distributed
from closecall.checkpoints.readers.formats import FORMATS, GZIP, format_of
from closecall.checkpoints.readers.shards import SHARD, read_file_or_index, read_model
from closecall.checkpoints.readers.source import Format, Source
from closecall.types.wording import some

# A pipeline has two levels of folders, and a training run four.
_MAX_DEPTH = 12
# Far more than any checkpoint has. A home folder given by mistake ends here.
_MAX_FILES = 100_000

_INDEX = ".index.json"
# Hugging Face libraries store one model under these names, by framework and precision.
_MAIN_STEM = re.compile(r"(diffusion_)?((pytorch|tf|flax|rust|openvino)_)?model|consolidated")
_VARIANT = re.compile(r"\.(fp16|bf16|fp32)\b")
# Of several forms of one model, the first with one of these suffixes is read.
_PREFERRED = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|training_args)([_.-].*)?"
)
# Subfolders with the same model in another form, or at an earlier step.
_COPIES = re.compile(r"onnx|openvino|coreml|original|checkpoint-[0-9]+|global_step[0-9]+")
_SETTINGS = re.compile(r".*\.(json|jinja|model|spm|tiktoken)|(.*[_.-])?(vocab|merges)\.txt")
_DOCUMENTS = re.compile(
    r"(readme|licen[cs]e|notice|events\.out\.tfevents)\b.*|.*\.(md|rst|log|png|jpe?g|gif|svg|pdf)"
    r"|(.*_)?(trainer_state|results|metrics)\.json|__pycache__"
)


def read_path(path: Path, *, trust: bool = False, may_be_empty: bool = False) -> Contents:
    with reading(path):
        if path.is_dir():
            contents = _FolderReader(trust).read(_snapshot(path))
        else:
            contents = read_file_or_index(path, trust)
        if not (contents.tensors or contents.unknown or may_be_empty):
            raise Unreadable("it holds no tensors", "Pass a checkpoint, or the folder of one.")
        return contents


def _snapshot(folder: Path) -> Path:
    """The revision that `from_pretrained` would load, if this is a Hugging Face cache entry."""
    snapshots, main = folder / "snapshots", folder / "refs" / "main"
    if not (snapshots.is_dir() and ((folder / "blobs").is_dir() or main.parent.is_dir())):
        return folder
    names = sorted(path.name for path in snapshots.iterdir() if path.is_dir())
    if main.is_file() and (revision := main.read_text("utf-8-sig").strip()) in names:
        return snapshots / revision
    if len(names) != 1:
        raise Unreadable(
            f"it is a Hugging Face cache with {len(names)} revisions, and none is main",
            f"Pass one of the folders in {snapshots}: {some(names) or 'there is none yet'}.",
        )
    return snapshots / names[0]


class _FolderReader:
    def __init__(self, trust: bool) -> None:
        self._trust = trust
        self._listings: dict[Path, list[Path]] = {}
        self._formats: dict[Path, Format | None] = {}
        self._seen = 0

    def read(self, root: Path) -> Contents:
        files = list(self._files(root, 0))
        # Exports are the model only where nothing else is.
        contents = self._weights(root, exports=False) or Contents()
        if not contents.tensors:
            contents = self._weights(root, exports=True) or contents
        for path in files:
            name = path.relative_to(root)
            if path not in contents.sources and not path.name.lower().endswith(_INDEX):
                if not is_distributed(path):
                    contents.other_files[name.as_posix()] = self._other(path, name, contents)
                elif path.parent not in contents.sources:
                    other = OtherFile(path.parent, "weights", optional=True)
                    contents.other_files[name.parent.as_posix()] = other
        return contents

    def _files(self, folder: Path, depth: int) -> Iterator[Path]:
        if depth > _MAX_DEPTH:
            raise Unreadable(
                f"its folders are nested more than {_MAX_DEPTH} deep, or link to each other",
                "Pass the folder of one checkpoint.",
            )
        self._listings[folder] = [
            path
            for path in sorted(folder.iterdir(), key=lambda path: natural_order(path.name))
            if is_distributed(path)
            or not (path.name.startswith(".") or _DOCUMENTS.fullmatch(path.name.lower()))
        ]
        self._seen += len(self._listings[folder])
        if self._seen > _MAX_FILES:
            raise Unreadable(
                f"it holds more than {_MAX_FILES:,} files", "Pass the folder of one checkpoint."
            )
        for path in self._listings[folder]:
            yield from self._files(path, depth + 1) if path.is_dir() else (path,)

    def _format(self, path: Path) -> Format | None:
        if path not in self._formats:
            suffix = Path(path.name.lower().removesuffix(".gz").removesuffix(_INDEX)).suffix
            found = next((format for format in FORMATS if suffix in format.suffixes), None)
            if not found and not _SETTINGS.fullmatch(path.name.lower()):
                # Other archives and unreadable files count as unknown, not as broken weights.
                with contextlib.suppress(Unreadable, OSError):
                    found = format_of(Source(path))
            self._formats[path] = None if found is GZIP else found
        return self._formats[path]

    def _weights(self, folder: Path, *, exports: bool) -> Contents | None:
        """The models in this folder and below it. The main one needs no prefix."""
        entries = self._listings[folder]
        found: dict[str, Contents] = {}
        with reading(folder):
            if any(map(is_distributed, entries)):
                found[""] = read_distributed(folder)
                found[""].sources.add(folder)
            for name, paths in self._models(entries, exports).items():
                if not any(paths[0] in model.sources for model in found.values()):
                    found[name] = read_model(paths, self._trust)
        # Beside a model, these are other forms of it. Alone, they may be all there is.
        has_model = bool(found)
        for path in filter(self._listings.__contains__, entries):
            name = path.name.lower()
            copy = _COPIES.fullmatch(name) and (has_model or not (exports or name[-1].isdigit()))
            wanted = not (copy or _TRAINING_STATE.fullmatch(name))
            if wanted and (inner := self._weights(path, exports=exports)):
                found[f"{path.name}/"] = inner
        return _joined(found) if found else None

    def _models(self, entries: list[Path], exports: bool) -> dict[str, list[Path]]:
        """Each model's name, and the files of its preferred form."""
        forms: dict[str, list[Path]] = defaultdict(list)
        for path in entries:
            if path in self._listings or is_distributed(path):
                continue
            format = self._format(path)
            wanted = format and format.is_export == exports and not self._is_data(path, entries)
            if wanted and not _TRAINING_STATE.fullmatch(path.name.lower()):
                forms[SHARD.sub(r"\1\4", path.name)].append(path)
        for name in [name for name in forms if name.lower().endswith(_INDEX)]:
            if SHARD.fullmatch(forms.get(name[: -len(_INDEX)], [Path()])[0].name):
                del forms[name[: -len(_INDEX)]]
        models: dict[str, list[Path]] = {}
        for name in sorted(forms, key=_preference):
            stem = _stem(name)
            # An exporter writes variants such as model_fp16.onnx beside model.onnx.
            if not (exports and any(stem.startswith(f"{_stem(other)}_") for other in forms)):
                models.setdefault(stem, forms[name])
        return models

    def _is_data(self, path: Path, entries: list[Path]) -> bool:
        """Exports keep raw weights in .bin files too, which are no checkpoints of their own."""
        if path.suffix != ".bin" or not path.is_file() or format_of(Source(path)):
            return False
        return any(other.suffix in (".xml", ".onnx") for other in entries)

    def _other(self, path: Path, name: Path, read: Contents) -> OtherFile:
        folders = [part.lower() for part in name.parts[:-1]]
        aside = any(
            _TRAINING_STATE.fullmatch(part)
            or (_COPIES.fullmatch(part) and not any(part in at.parts for at in read.sources))
            for part in folders
        )
        if _SETTINGS.fullmatch(path.name.lower()):
            # A pipeline's scheduler is a setting, although a trainer's is not.
            return OtherFile(path, "settings", aside and "scheduler" not in folders[-1:])
        if self._format(path) and not self._is_data(path, self._listings[path.parent]):
            # transformers prefers such a file to the shards of its index, and vLLM the shards.
            rival = path.with_name(path.name + _INDEX) in self._listings[path.parent]
            is_read = any(
                own.parent == path.parent and own.suffix == path.suffix for own in read.sources
            )
            return OtherFile(path, "weights", optional=not (rival and is_read))
        copy = ".onnx" in path.name or _stem(path.name) == "model"
        return OtherFile(path, "unknown", aside or copy)


def _stem(name: str) -> str:
    """The name that all forms of one model share."""
    bare = _VARIANT.sub("", re.sub(r"\.index(\.\w+)?\.json$|\.gz$", "", name, flags=re.IGNORECASE))
    stem = Path(bare).stem
    return "model" if _MAIN_STEM.fullmatch(stem.lower()) else stem


def _preference(name: str) -> tuple[bool, int, bool, bool]:
    suffixes = Path(name.lower()).suffixes
    rank = next((at for at, suffix in enumerate(_PREFERRED) if suffix in suffixes), len(_PREFERRED))
    # Shards that an index names come after it, whatever they are called.
    return bool(_VARIANT.search(name)), rank, "consolidated" in name, not name.endswith(_INDEX)


def _joined(found: dict[str, Contents]) -> Contents:
    if len(found) == 1 and not next(iter(found)).endswith("/"):
        return next(iter(found.values()))
    contents = Contents(format="folder")
    # A lone array needs its file's name.
    main = next((name for name in ("", "model") if name in found), None)
    main = None if main and () in found[main].tensors else main
    for name in sorted(found, key=lambda name: (name != main, natural_order(name))):
        contents.include(found[name], () if name == main else (name.removesuffix("/"),))
    return contents
