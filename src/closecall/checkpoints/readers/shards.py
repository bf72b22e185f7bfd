"""One model in several files, with or without an index."""

import re
from pathlib import Path

from closecall.checkpoints.readers.contents import Contents, Unreadable, reading
from closecall.checkpoints.readers.formats import format_of, read_file
from closecall.checkpoints.readers.raw import beside, parse_json
from closecall.checkpoints.readers.source import Source

SHARD = re.compile(r"(.*)-([0-9]{1,6})-of-([0-9]{1,6})(.*)")
# White space, and the bytes of byte-order marks and of UTF-16.
_BEFORE_JSON = b" \t\r\n\xef\xbb\xbf\xff\xfe\0"


def read_model(paths: list[Path], trust: bool) -> Contents:
    """`paths` is one file, an index, or numbered shards."""
    numbered = [match for path in paths if (match := SHARD.fullmatch(path.name))]
    if not numbered:
        return read_file_or_index(paths[0], trust)
    stem, digits, total, suffix = numbered[0].groups()
    present = {int(match[2]) for match in numbered}
    first = 0 if 0 in present else 1
    for number in range(first, first + int(total)):
        if number not in present:
            beside(paths[0], f"{stem}-{number:0{len(digits)}}-of-{total}{suffix}", "shard")
    return _read_shards(paths, trust)


def read_file_or_index(path: Path, trust: bool) -> Contents:
    with reading(path):
        if path.suffix == ".distcp":
            raise Unreadable("it is one shard of a distributed checkpoint", "Pass its folder.")
        source = Source(path)
        if source.head.lstrip(_BEFORE_JSON).startswith(b"{") and not format_of(source):
            return _read_index(source, trust)
    return read_file(path, trust)


def _read_index(source: Source, trust: bool) -> Contents:
    places = parse_json(source.data, "it").get("weight_map")
    if not isinstance(places, dict):
        raise Unreadable("it is JSON, but no index of shards", "Pass the weights or their folder.")
    shards = [beside(source.path, name, "shard") for name in sorted(set(places.values()))]
    contents = _read_shards(shards, trust)
    for name, shard in places.items():
        if contents.shards.get((name,)) != Path(shard).name:
            raise Unreadable(f"it lists {name} in {shard}, which holds no such tensor")
    contents.sources.add(source.path)
    return contents


def _read_shards(paths: list[Path], trust: bool) -> Contents:
    contents = Contents(format="folder")
    for path in paths:
        shard = read_file(path, trust)
        shard.shards = dict.fromkeys(shard.tensors, path.name)
        contents.include(shard)
    return contents
