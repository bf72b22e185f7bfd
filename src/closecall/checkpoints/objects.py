"""Objects of unknown classes that may hold weights, such as quantised tensors.

Their parts can be compared with those of the same class. Against anything else they are a gap.
"""

from collections.abc import Iterator, Mapping

from closecall.checkpoints.readers.contents import Keys
from closecall.checkpoints.selection import Selection
from closecall.types.coverage import Gap
from closecall.types.wording import some

RUN_THEM = "Run closecall.compare on the two models."
_TRUST = "If you trust the file and have its classes, pass --trust (trust=True in Python)."


def _that_count(objects: Mapping[Keys, str], side: Selection, other: Selection) -> dict[str, str]:
    """Name -> class, without the objects in parts that are rightly left out."""
    found = {}
    for keys, class_name in objects.items():
        path, entry = side.path(keys), side.part.entry_of(keys)
        if not entry:
            counts = path is not None
        elif other.part.chosen or side.is_training_state(entry):
            counts = path is not None and side.included[entry] in other.included.values()
        else:
            counts = path is not None or not side.is_copy(entry)
        if counts:
            found[".".join(keys if path is None else path)] = class_name
    return found


def _unknown(side: Selection, other: Selection) -> dict[str, str]:
    return _that_count(side.part.contents.unknown, side, other)


def match_objects(old: Selection, new: Selection) -> set[str]:
    """The names at which both sides hold one class. Drops the tensors that say nothing."""
    objects = _unknown(old, new), _unknown(new, old)
    matched = {name for name, _ in objects[0].items() & objects[1].items()}
    for side, names in zip((old, new), objects, strict=True):
        subclasses = names.keys() & side.tensors.keys()
        # A wrapper has no values of its own, and its parts mean nothing to another class.
        wrappers = {name for name in subclasses & matched if not side.tensors[name].data_ptr()}
        unmatched = tuple(f"{name}." for name in subclasses - matched)
        side.tensors = {
            name: tensor
            for name, tensor in side.tensors.items()
            if name not in wrappers and not name.startswith(unmatched)
        }
    return matched


def set_aside_hidden(
    old: Selection, new: Selection, pairs: Mapping[str, str], matched: set[str]
) -> None:
    """A tensor is not known to be missing while an object may hold it. That object is a gap."""
    sides = (old, new), (new, old)
    if any(_unknown(side, other).keys() - matched - side.tensors.keys() for side, other in sides):
        old.tensors = {name: old.tensors[name] for name in pairs.values()}
        new.tensors = {name: new.tensors[name] for name in pairs}


def object_gaps(side: Selection, other: Selection, equal: set[str]) -> Iterator[Gap]:
    contents = side.part.contents
    unknown = {name: kind for name, kind in _unknown(side, other).items() if name not in equal}
    unread = _that_count(contents.unread, side, other)
    way_out = _TRUST if contents.has_placeholders else RUN_THEM
    for objects, what, advice in (
        (unknown, "may hold weights in a form that only its class knows", way_out),
        (unread, "could not be looked into", "Put its tensors in a dict."),
    ):
        if objects:
            names = some(f"{name or 'the content'} ({kind})" for name, kind in objects.items())
            yield Gap(f"{names} in {side.part.label} {what}", advice)
