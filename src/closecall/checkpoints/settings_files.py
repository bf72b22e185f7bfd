"""Comparing the configs and tokenizers in two folders."""

from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from closecall.checkpoints.library_defaults import LIBRARIES, Library, Settings, read_settings
from closecall.checkpoints.readers.contents import Keys, reading
from closecall.checkpoints.settings import ABSENT, Change, changes, judge_settings
from closecall.types.finding import Finding

Files = dict[str, Path]


def compare_settings(
    reference: Files,
    candidate: Files,
    dtypes: tuple[set[str], set[str]],
    excused: Callable[[Keys], bool],
) -> Finding:
    """`dtypes` are those of each side's weights. Files go by their paths within the checkpoint."""
    found: list[Change] = []
    for folder in dict.fromkeys(PurePosixPath(name).parent for name in reference | candidate):
        old, new = (
            {path.name: path for name, path in side.items() if PurePosixPath(name).parent == folder}
            for side in (reference, candidate)
        )
        for change in _changes_in_folder(old, new):
            if not (_describes_a_cast(change, dtypes) or excused(change.path)):
                found.append(change._replace(path=(str(folder / change.path[0]), *change.path[1:])))
    return judge_settings(found)


def _changes_in_folder(reference: Files, candidate: Files) -> Iterator[Change]:
    equal = {
        name
        for name in reference.keys() & candidate.keys()
        if _content(reference[name]) == _content(candidate[name])
    }
    old, new = (
        {name: read_settings(path) for name, path in side.items() if name not in equal}
        for side in (reference, candidate)
    )
    with reading(next(iter((reference | candidate).values())).parent):
        found = list(changes(old, new))
    for library in LIBRARIES if reference and candidate else ():
        own = [change for change in found if library.files.fullmatch(change.path[0])]
        if not all(change.is_certain for change in own):
            found = [change for change in found if not library.files.fullmatch(change.path[0])]
            yield from _with_defaults(own, library, reference, candidate)
    yield from (change for change in found if not change.is_unset)


def _content(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes()


def _with_defaults(
    found: list[Change], library: Library, reference: Files, candidate: Files
) -> list[Change]:
    """Where a setting is on one side only, the library that reads it knows its default."""
    try:
        old, new = (
            library.load(next(iter(side.values())).parent) for side in (reference, candidate)
        )
    except ImportError:
        # Without the library, even null may differ from the default.
        return found
    if old is None or new is None:
        return [change for change in found if not change.is_unset]
    # What this library drops, another program may read.
    dropped = [
        change
        for change in found
        if change.is_certain and _at(old, change) is ABSENT and _at(new, change) is ABSENT
    ]
    return dropped + [change for change in changes(old, new) if not change.is_unset]


def _at(settings: Settings, change: Change) -> Any:
    value: Any = settings
    for key in change.path:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(key, ABSENT) if isinstance(value, dict) else ABSENT
    return value


def _describes_a_cast(change: Change, dtypes: tuple[set[str], set[str]]) -> bool:
    """A dtype that only names how the weights are stored. Another one casts them on loading."""
    return change.path[-1] == "dtype" and all(
        value is ABSENT or value is None or str(value).removeprefix("torch.") in stored
        for value, stored in zip(change[1:], dtypes, strict=True)
    )
