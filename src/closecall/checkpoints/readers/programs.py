"""The weights in TorchScript and torch.export archives.

`torch.jit.load` and `torch.export.load` can run code in the file, so they are not used.
"""

import hashlib
import re
from typing import Any

from torch import Tensor

from closecall.checkpoints.readers.archive import Archive
from closecall.checkpoints.readers.contents import Contents, Keys, Unreadable
from closecall.checkpoints.readers.placeholders import Placeholder
from closecall.checkpoints.readers.raw import dtype_named, parse_json, strided
from closecall.checkpoints.readers.rebuild import Storage
from closecall.checkpoints.readers.source import Format, Source
from closecall.checkpoints.readers.torch_files import load_archive
from closecall.checkpoints.readers.walk import MAX_DEPTH, contents_of

_DECLARATION = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\])?", re.M
)

_MANGLING = re.compile(r"___torch_mangle_[0-9]+\.")
_OLD_PROGRAM = "serialized_exported_program.json"

# ScalarType in torch/_export/serde/schema.py.
_EXPORT_DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
# A table of raw storages from torch 2.9, a nested torch.save in 2.8, and the same on top before.
_EXPORT_MEMBER = re.compile(
    r"data/(weights|constants)/(.+?)(?:_\1_config\.json|\.pt)"
    r"|serialized_(state_dict|constants)\.(?:pt|json)"
)


def _read_torchscript(source: Source) -> Contents:
    archive = source.archive
    code = {
        member: bytes(archive.read(member)).decode()
        for member in archive.names
        if member.startswith("code/") and member.endswith(".py")
    }
    # TorchScript numbers classes of one name in the order in which a process compiled them.
    classes = {part for text in code.values() for part in _classes(_MANGLING.sub("", text))}
    contents = Contents(keeps_ties=True, graph=_digest(sorted(classes)))
    declared = _declared_state(code)

    def visit(module: Placeholder, prefix: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise Unreadable(f"its modules are nested more than {MAX_DEPTH} levels deep")
        own = module.state if isinstance(module.state, dict) else {"state": module.state}
        state = {name: own[name] for name in declared.get(module.name, ()) if name in own}
        for name, value in (state | own).items():
            if isinstance(value, Placeholder) and value.name in declared:
                visit(value, f"{prefix}{name}.", depth + 1)
            # An RNN lists its parameters a second time.
            elif name != "_flat_weights":
                inner = contents_of(value)
                for keys, tensor in inner.tensors.items():
                    contents.add((".".join((prefix + name, *keys)),), tensor, listed=name in state)
                if name != "training" and not name.startswith("_"):
                    for keys, setting in inner.values.items():
                        contents.values["attributes", prefix + name, *keys] = setting

    visit(load_archive(archive), "", 0)
    # Freezing turns every weight into a nameless constant.
    contents.rewritten = not contents.tensors
    for keys, tensor in contents_of(load_archive(archive, "constants")).tensors.items():
        contents.add((f"CONSTANTS.c{'.'.join(keys)}",), tensor, listed=contents.rewritten)
    return contents


def _classes(code: str) -> list[str]:
    return re.split(r"^(?=class |def )", code, flags=re.M)


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()


def _declared_state(code: dict[str, str]) -> dict[str, list[str]]:
    """Class name -> its parameters and buffers, from the text of the archive's code."""
    declared = {}
    for member, text in code.items():
        package = member.removeprefix("code/").removesuffix(".py").replace("/", ".")
        for name, *lists in _DECLARATION.findall(text):
            declared[f"{package}.{name}"] = re.findall(r'"([^"]*)"', "".join(lists))
    return declared


def _is_export(source: Source) -> bool:
    return "archive_format" in source.members or _OLD_PROGRAM in source.members


def _export_graph(archive: Archive) -> bytes:
    """The ops and their arguments, without the stack traces that come with them."""
    steps = []
    for member in sorted(archive.names):
        if member == _OLD_PROGRAM or re.fullmatch(r"models/.*\.json", member):
            program = parse_json(archive.read_checked(member), member)
            steps.append(_without_metadata(program["graph_module"]["graph"]))
    return _digest(steps)


def _without_metadata(value: Any) -> Any:
    if isinstance(value, dict):
        skipped = ("metadata", "tensor_values")
        return {key: _without_metadata(item) for key, item in value.items() if key not in skipped}
    return list(map(_without_metadata, value)) if isinstance(value, list) else value


def _read_export(source: Source) -> Contents:
    archive = source.archive
    members = [match for name in archive.names if (match := _EXPORT_MEMBER.fullmatch(name))]
    if not members:
        raise Unreadable(
            "it is a compiled package without separate weights",
            "Pass the file that torch.export.save wrote.",
        )
    contents = Contents(graph=_export_graph(archive))
    several = len({match[2] for match in members}) > 1
    for match in members:
        under: Keys = (match[2],) if several else ()
        for name, value in _payloads(archive, match[0]).items():
            if isinstance(value, Tensor):
                contents.add((*under, name), value, listed="constants" not in (match[1], match[3]))
            elif value is None:
                contents.unread[*under, name] = "custom object"
            else:
                contents.include(contents_of(value, in_file=True), (*under, name))
    return contents


def _payloads(archive: Archive, member: str) -> dict[str, Any]:
    if not member.endswith("_config.json"):
        data = archive.read(member)
        return dict(load_archive(Archive(data))) if len(data) else {}
    folder = member.rpartition("/")[0]
    storages: dict[str, Storage] = {}
    payloads: dict[str, Any] = {}
    for name, entry in parse_json(archive.read_checked(member), member)["config"].items():
        path, meta = f"{folder}/{entry['path_name']}", entry["tensor_meta"]
        if meta is None:
            payloads[name] = None
        elif entry["use_pickle"]:
            payloads[name] = load_archive(Archive(archive.read(path)))
        else:
            dtype = dtype_named(_EXPORT_DTYPES.get(meta["dtype"], f"number {meta['dtype']}"))
            if path not in storages:
                storages[path] = Storage(archive.read(path), dtype)
            shape, strides = (
                [size["as_int"] for size in meta[key]] for key in ("sizes", "strides")
            )
            offset = meta["storage_offset"]["as_int"]
            payloads[name] = strided(storages[path].flat(dtype), offset, shape, strides)
    return payloads


EXPORT = Format("torch.export", (".pt2",), _is_export, _read_export, is_export=True)
TORCHSCRIPT = Format(
    "TorchScript", (), lambda source: "constants.pkl" in source.members, _read_torchscript
)
