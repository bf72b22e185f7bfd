"""What a report keeps of the process that it was made in, before that can change."""

import dataclasses
import linecache
import textwrap

from closecall.host.environment import describe_environment
from closecall.shadow.places import FILES_RUN
from closecall.types.finding import Culprit, Finding
from closecall.types.pictures import Environments, Excerpt

_LINES_BEFORE, _LINES_AFTER = 6, 3
_DEFINITIONS = ("def ", "class ", "@")
# Generated code can have lines of any length.
_LONGEST_LINE = 200


def this_process() -> Environments:
    return {"this process": describe_environment()}


def with_surroundings(finding: Finding) -> Finding:
    """Runs that were read from files bring their own environments, and have no source here."""
    if finding.environments:
        return finding
    pictures = dataclasses.replace(finding.pictures, excerpt=_excerpt(finding.culprit))
    return dataclasses.replace(finding, pictures=pictures, environments=this_process())


def _excerpt(culprit: Culprit | None) -> Excerpt | None:
    file, _, number = ((culprit and culprit.source) or "").rpartition(":")
    # An ONNX file or an exported program can name any path.
    if file not in FILES_RUN or not number.isdecimal():
        return None
    linecache.checkcache(file)
    lines, marked = linecache.getlines(file), int(number)
    if not 0 < marked <= len(lines):
        return None
    first = max(marked - _LINES_BEFORE, 1)
    last = min(marked + _LINES_AFTER, len(lines))
    # Other functions would only distract.
    heads = [n for n in range(first, last + 1) if lines[n - 1].lstrip().startswith(_DEFINITIONS)]
    first = max((n for n in heads if n <= marked), default=first)
    last = min((n - 1 for n in heads if n > marked), default=last)
    while first < marked and not lines[first - 1].strip():
        first += 1
    text = textwrap.dedent("".join(lines[first - 1 : last]).expandtabs(4))
    shown = (line[:_LONGEST_LINE] for line in text.rstrip().split("\n"))
    return Excerpt(first_line=first, lines=tuple(shown), marked_line=marked)
