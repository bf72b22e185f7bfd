"""Pairing the parts of two results that are text: strings, enums, None, an object's attributes."""

from collections.abc import Collection, Mapping

from closecall.types.trace import Attribute, Trace

Labels = Mapping[str, str]

_NONE = repr(None)


def unequal_labels(reference: Labels, candidate: Labels, tensors: Collection[str]) -> list[str]:
    """The names at which the results differ. `tensors` names the reference's outputs."""
    shared = [name for name in reference if name in candidate]
    if unequal := [name for name in shared if reference[name] != candidate[name]]:
        return unequal
    # An export leaves None out, so it counts only where both sides can return it.
    moved = [name for name, text in candidate.items() if text == _NONE and name in tensors]
    if moved and _NONE in reference.values():
        return moved
    first, second = (
        {name: text for name, text in own.items() if text != _NONE and type(text) is not Attribute}
        for own in (reference, candidate)
    )
    # A tuple meets a dict by position.
    if list(first.values()) == list(second.values()):
        return []
    return [name for name in (*first, *second) if reference.get(name) != candidate.get(name)]


def one_sided_attributes(own: Labels, other: Labels) -> list[str]:
    return [name for name, text in own.items() if type(text) is Attribute and name not in other]


def unlike_caches(reference: Trace, candidate: Trace) -> list[str]:
    """Each class lays its cache out in its own way, so that equal field names mean nothing."""
    return [
        name for name, kind in reference.caches.items() if candidate.caches.get(name, kind) != kind
    ]


def unequal_floats(reference: Labels, candidate: Labels) -> frozenset[str]:
    """Attributes that may differ by rounding alone, and so must be judged as numbers."""
    return frozenset(
        name
        for name in reference.keys() & candidate.keys()
        if reference[name] != candidate[name]
        and all(map(_is_float, (reference[name], candidate[name])))
    )


def _is_float(text: str) -> bool:
    try:
        complex(text)
    except ValueError:
        return False
    return type(text) is Attribute and not text.lstrip("-").isdigit()
