"""The weights in TorchScript and torch.export archives. Their programs are never loaded."""

import re
from typing import Any

from torch import Tensor

from closecall.checkpoints.readers.archive import Archive
from closecall.checkpoints.readers.contents import Contents, Format, Keys, Unreadable
from closecall.checkpoints.readers.nests import MAX_DEPTH, contents_of
from closecall.checkpoints.readers.raw import dtype_named, parse_json, strided
from closecall.checkpoints.readers.rebuild import Storage
from closecall.checkpoints.readers.standins import StandIn
from closecall.checkpoints.readers.torch_save import load_archive

_DECLARATION = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\])?", re.M
)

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


def read_torchscript(archive: Archive, lenient: bool) -> Contents:
    contents = Contents(Format.TORCHSCRIPT)
    declared = _declared_state(archive)

    def visit(module: StandIn, prefix: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise Unreadable(f"its modules are nested more than {MAX_DEPTH} levels deep")
        own = module.state if isinstance(module.state, dict) else {"state": module.state}
        state = {name: own[name] for name in declared.get(module.name, ()) if name in own}
        for name, value in (state | own).items():
            if isinstance(value, StandIn) and value.name in declared:
                visit(value, f"{prefix}{name}.", depth + 1)
            # An RNN lists its parameters a second time.
            elif name != "_flat_weights":
                for keys, tensor in contents_of(value).tensors.items():
                    contents.add((".".join((prefix + name, *keys)),), tensor, listed=name in state)

    visit(load_archive(archive, lenient), "", 0)
    # Freezing turns every weight into a nameless constant.
    contents.rewritten = not contents.tensors
    for keys, tensor in contents_of(load_archive(archive, lenient, "constants")).tensors.items():
        contents.add((f"CONSTANTS.c{'.'.join(keys)}",), tensor, listed=contents.rewritten)
    return contents


def _declared_state(archive: Archive) -> dict[str, list[str]]:
    """Class name -> its parameters and buffers, from the text of the archive's code."""
    declared = {}
    for member in archive.names:
        if member.startswith("code/") and member.endswith(".py"):
            package = member.removeprefix("code/").removesuffix(".py").replace("/", ".")
            for name, *lists in _DECLARATION.findall(bytes(archive.read(member)).decode()):
                declared[f"{package}.{name}"] = re.findall(r'"([^"]*)"', "".join(lists))
    return declared


def is_export(archive: Archive) -> bool:
    return "archive_format" in archive or "serialized_exported_program.json" in archive


def read_export(archive: Archive, lenient: bool) -> Contents:
    members = [match for name in archive.names if (match := _EXPORT_MEMBER.fullmatch(name))]
    if not members:
        raise Unreadable(
            "it is a compiled package without separate weights",
            "Pass the file that torch.export.save wrote.",
        )
    contents = Contents(Format.EXPORT)
    several = len({match[2] for match in members}) > 1
    for match in members:
        under: Keys = (match[2],) if several else ()
        for name, value in _payloads(archive, match[0], lenient).items():
            if isinstance(value, Tensor):
                contents.add((*under, name), value, listed="constants" not in (match[1], match[3]))
            else:
                contents.notes.append(f"{name} is not a plain tensor, and was not compared.")
    return contents


def _payloads(archive: Archive, member: str, lenient: bool) -> dict[str, Any]:
    data = archive.read(member)
    if not member.endswith("_config.json"):
        return dict(load_archive(Archive(data), lenient)) if len(data) else {}
    folder = member.rpartition("/")[0]
    storages: dict[str, Storage] = {}
    payloads: dict[str, Any] = {}
    for name, entry in parse_json(data, member)["config"].items():
        path, meta = f"{folder}/{entry['path_name']}", entry["tensor_meta"]
        if meta is None:
            payloads[name] = None
        elif entry["use_pickle"]:
            payloads[name] = load_archive(Archive(archive.read(path)), lenient)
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
