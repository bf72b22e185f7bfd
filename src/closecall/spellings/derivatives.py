"""Where torch defines each autograd node: the wheel ships the file that they are generated from."""

import functools
import importlib.util
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from closecall.spellings.ops import Definition

_ENTRY = re.compile(r"- name: (\w+)[\w.]*\((.*)\) ->")
_FIELD = re.compile(r" +(\w+(?:, *\w+)*): *(.*)")
# Under `dispatch:`, a backend's name opens its own set of formulas.
_BACKEND = re.compile(r" {4}(Default|Autograd\w*):")


@dataclass
class _Entry:
    # The name of its node, without the number that counts overloads.
    stem: str
    line: int
    formulas: list[str] = field(default_factory=list)


@functools.cache
def definitions() -> dict[str, Definition]:
    """By node name, such as "ExpandBackward0". Empty for a build that leaves the file out."""
    package = importlib.util.find_spec("torchgen")
    if package is None or package.origin is None:
        return {}
    path = Path(package.origin).parent / "packaged" / "autograd" / "derivatives.yaml"
    try:
        lines = path.read_text(encoding="utf-8").splitlines()
    except OSError:
        return {}
    found, overloads = {}, Counter[str]()
    for entry in list(_entries(lines)):
        if entry.formulas:
            name = f"{entry.stem}{overloads[entry.stem]}"
            found[name] = Definition(str(path), entry.line, "; ".join(entry.formulas))
            overloads[entry.stem] += 1
    return found


def _entries(lines: list[str]) -> Iterator[_Entry]:
    """Read by line: a YAML parser is no dependency of torch's, and would drop the line numbers."""
    entry, stem, arguments = None, "", set[str]()
    for number, line in enumerate(lines, 1):
        if start := _ENTRY.match(line):
            stem = "".join(map(str.title, start[1].split("_"))) + "Backward"
            stem = stem.replace("ForwardBackward", "Backward")
            arguments = set(re.findall(r" (\w+)(?==|,|$)", start[2]))
            yield (entry := _Entry(stem, number))
        elif backend := _BACKEND.match(line):
            if backend[1] != "Default":
                yield (entry := _Entry(stem + backend[1], number))
        elif entry and (pair := _FIELD.match(line)):
            formula = pair[2].strip('"')
            if pair[1].partition(",")[0] in arguments and formula != "non_differentiable":
                entry.formulas.append(formula)
