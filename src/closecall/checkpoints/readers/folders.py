"""Checkpoints that span several files: shards with or without an index, and pipelines."""

import re
from collections import defaultdict
from pathlib import Path

from closecall.checkpoints.readers.contents import Contents, Format, Unreadable, natural_order
from closecall.checkpoints.readers.formats import HEAD_BYTES, read_file, reader_for, reading
from closecall.checkpoints.readers.raw import beside, map_file, parse_json
from closecall.types.wording import some

_SHARD = re.compile(r"(.*)-([0-9]{1,6})-of-([0-9]{1,6})(.*)")
# Content decides the format. These only keep a broken file from being passed over in a folder.
_WEIGHT_SUFFIXES = frozenset(
    {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pt2", ".onnx", ".npy", ".npz"}
)
# What Hugging Face libraries load from a folder, in their order of preference.
_MAIN_FILES = [
    f"{stem}{suffix}{index}"
    for stems, suffix in (
        (("model", "diffusion_pytorch_model", "adapter_model"), ".safetensors"),
        (("pytorch_model", "diffusion_pytorch_model", "adapter_model"), ".bin"),
    )
    for stem in stems
    for index in ("", ".index.json")
]
_TRAINER_FILE = re.compile(r"(optimizer|scheduler|scaler|rng_state|random_states|training_args)")


def read_path(path: Path, *, trust: bool = False) -> Contents:
    with reading(path):
        contents = _read_folder(path, trust, True) if path.is_dir() else _read_entry(path, trust)
        if contents is None or not contents.tensors:
            raise Unreadable("it holds no tensors", "Pass a checkpoint, or the folder of one.")
        return contents


def _head(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def _read_entry(path: Path, trust: bool) -> Contents:
    head = _head(path)
    if path.suffix == ".distcp":
        raise Unreadable("it is one shard of a distributed checkpoint", "Pass its folder.")
    if head.lstrip().startswith(b"{") and not reader_for(head):
        with reading(path):
            return _read_index(path, trust)
    return read_file(path, trust)


def _read_index(path: Path, trust: bool) -> Contents:
    places = parse_json(map_file(path), "it").get("weight_map")
    if not isinstance(places, dict):
        raise Unreadable("it is JSON, but no index of shards", "Pass the weights or their folder.")
    shards = [beside(path, name, "shard") for name in sorted(set(places.values()))]
    contents = _read_shards(shards, trust)
    for name, shard in places.items():
        if (name,) not in contents.tensors:
            raise Unreadable(f"it lists {name} in {shard}, which holds no such tensor")
    return contents


def _read_shards(paths: list[Path], trust: bool) -> Contents:
    contents = Contents(Format.FOLDER)
    for path in paths:
        shard = read_file(path, trust)
        shard.shards = dict.fromkeys(shard.tensors, path.name)
        contents.include(shard)
    return contents


def _read_folder(folder: Path, trust: bool, descend: bool) -> Contents | None:
    if (folder / ".metadata").exists():
        return read_file(folder / ".metadata", trust)
    entries = sorted(folder.iterdir(), key=lambda path: natural_order(path.name))
    entries = [path for path in entries if not path.name.startswith(".")]
    if any(path.suffix == ".distcp" for path in entries):
        raise Unreadable("its .metadata file is missing", "Copy hidden files too.")
    files = [path for path in entries if not path.is_dir() and _holds_weights(path)]
    unread = [path.name for path in files if _TRAINER_FILE.match(path.name.lower())]
    # A model under the name that it would have in one file -> its files.
    models: dict[str, list[Path]] = defaultdict(list)
    for path in files:
        if path.name not in unread:
            models[_SHARD.sub(r"\1\4", path.name)].append(path)
    for name in [name for name in models if name.lower().endswith(".index.json")]:
        unsharded = name[: -len(".index.json")]
        if unsharded in models and _SHARD.fullmatch(models[unsharded][0].name):
            del models[unsharded]
    by_case = {name.lower(): name for name in models}
    main = next((by_case[name] for name in _MAIN_FILES if name in by_case), None)
    main = main or next((name for name in models if name.lower().endswith(".index.json")), None)
    found: dict[str, Contents] = {}
    for name, paths in models.items():
        if main in (None, name):
            stem = Path(name).stem
            found[name if stem in found else stem] = _read_model(paths, trust)
    # One level down lie the components of a pipeline; deeper folders are other things.
    for path in entries if descend and not main else ():
        if path.is_dir():
            with reading(path):
                if inner := _read_folder(path, trust, False):
                    found[path.name] = inner
    if not found:
        return None
    contents = _joined(found)
    if main:
        read = set(contents.shards.values())
        unread += [name for name in models if name != main and name not in read]
        unread += [f"{path.name}/" for path in entries if path.is_dir()]
    if unread:
        contents.notes.append(f"Not read in {folder}: {some(unread)}. Pass a path to compare it.")
    return contents


def _holds_weights(path: Path) -> bool:
    name = path.name.lower()
    by_name = path.suffix.lower() in _WEIGHT_SUFFIXES or name.endswith(".index.json")
    return by_name or reader_for(_head(path)) is not None


def _read_model(paths: list[Path], trust: bool) -> Contents:
    numbered = [match for path in paths if (match := _SHARD.fullmatch(path.name))]
    if not numbered:
        return _read_entry(paths[0], trust)
    stem, digits, total, suffix = numbered[0].groups()
    present = {int(match[2]) for match in numbered}
    first = 0 if 0 in present else 1
    for number in range(first, first + int(total)):
        if number not in present:
            beside(paths[0], f"{stem}-{number:0{len(digits)}}-of-{total}{suffix}", "shard")
    return _read_shards(paths, trust)


def _joined(found: dict[str, Contents]) -> Contents:
    if len(found) == 1:
        return next(iter(found.values()))
    contents = Contents(Format.FOLDER)
    for name, inner in found.items():
        contents.include(inner, (name,))
    return contents
