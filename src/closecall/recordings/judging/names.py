"""The names under which a report shows a recording's tensors. Files number their repeats."""

import dataclasses
import re
from collections import Counter
from pathlib import PurePath

from closecall.recordings.records import UNNAMED, Recording, stem_of

_NUMBERED = re.compile(r" #(\d+)(?=\.|$)")
_ENDINGS = {1: "st", 2: "nd", 3: "rd"}


def with_plain_names(recording: Recording) -> Recording:
    """`x #3` becomes `x (3rd)`, and a tensor without a name is known by the line that read it."""
    names, uses = dict[str, str](), Counter[str]()
    for source in recording.sources:
        if stem_of(source.name) == UNNAMED and source.name not in names:
            line = recording.nodes[source.node].place.source
            name = f"the constant at {PurePath(line).name}" if line else "a constant"
            uses[name] += 1
            names[source.name] = name if uses[name] == 1 else f"{name} #{uses[name]}"

    def plain(name: str) -> str:
        return _NUMBERED.sub(lambda found: f" ({_ordinal(int(found[1]))})", names.get(name, name))

    return dataclasses.replace(
        recording,
        sources=[dataclasses.replace(s, name=plain(s.name)) for s in recording.sources],
        outcomes=[dataclasses.replace(o, name=plain(o.name)) for o in recording.outcomes],
        nodes=[
            dataclasses.replace(n, name=plain(n.name)) if n.name else n for n in recording.nodes
        ],
    )


def _ordinal(number: int) -> str:
    return f"{number}{'th' if number % 100 in (11, 12, 13) else _ENDINGS.get(number % 10, 'th')}"
