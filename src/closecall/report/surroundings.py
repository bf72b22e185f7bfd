"""What a report keeps of the process that it was made in, before that can change."""

import dataclasses
import linecache
import textwrap
from collections.abc import Sequence

from closecall.host.environment import describe_environment
from closecall.report.lines import short_path, source_line
from closecall.shadow.places import FILES_RUN, TORCH_FOLDER
from closecall.types.finding import Culprit, Finding
from closecall.types.pictures import Environments, Excerpt

_LINES_BEFORE, _LINES_AFTER = 6, 3
# Marked lines that lie further from the first would make too long an excerpt.
_LINES_APART = 12
# With its file's name, a statement takes at most two lines of a terminal.
_LONGEST_STATEMENT = 130
_DEFINITIONS = ("def ", "class ", "@")
# Generated code can have lines of any length.
_LONGEST_LINE = 200


def this_process() -> Environments:
    return {"this process": describe_environment()}


def with_surroundings(finding: Finding) -> Finding:
    """Runs that were read from files bring their own environments, and have no source here."""
    if finding.environments:
        return finding
    computations = finding.explained.computations if finding.explained else ()
    sources = [source for computation in computations for source in computation.sources]
    statements = {source: text for source in sources if (text := _statement(source))}
    pictures = dataclasses.replace(
        finding.pictures, excerpts=_excerpts(finding), statements=statements
    )
    return dataclasses.replace(finding, pictures=pictures, environments=this_process())


def _excerpts(finding: Finding) -> tuple[Excerpt, ...]:
    """Each side's lines. If those are the same, or only one side has any, the culprit's."""
    computations = finding.explained.computations if finding.explained else ()
    sides = [_excerpt(own.role.capitalize(), own.sources) for own in computations]
    if len({own.sources for own in computations}) > 1 and all(sides):
        return tuple(filter(None, sides))
    culprit = finding.culprit or Culprit()
    excerpt = _excerpt("Source", [culprit.source] if culprit.source else [], source_line(culprit))
    return (excerpt,) if excerpt else ()


def _lines_at(source: str) -> tuple[list[str], int] | None:
    """The lines of the file, and the number of this one."""
    file, _, number = source.rpartition(":")
    # An ONNX file or an exported program can name any path.
    if file not in FILES_RUN or not number.isdecimal():
        return None
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    return (lines, int(number)) if 0 < int(number) <= len(lines) else None


def _statement(source: str) -> str | None:
    """The line, and those over which its brackets stay open. Torch's own would tell nothing."""
    if source.startswith(TORCH_FOLDER) or (found := _lines_at(source)) is None:
        return None
    lines, number = found
    text = ""
    for line in lines[number - 1 :]:
        code = line.partition("  # ")[0].strip()
        closes = code.startswith((")", "]"))
        text = text.removesuffix(",") if closes else text
        text += ("" if closes or text.endswith(("(", "[")) else " ") + code
        if len(text) > _LONGEST_STATEMENT or sum(map(text.count, "([")) <= sum(
            map(text.count, ")]")
        ):
            break
    text = text.strip()
    return text if len(text) <= _LONGEST_STATEMENT else text[: _LONGEST_STATEMENT - 1] + "…"


def _excerpt(title: str, sources: Sequence[str], place: str | None = None) -> Excerpt | None:
    """Around the first of the sources, and the others that lie near it."""
    if not sources or (found := _lines_at(sources[0])) is None:
        return None
    lines, anchor = found
    file = sources[0].rpartition(":")[0]
    near = range(max(anchor - _LINES_APART, 1), min(anchor + _LINES_APART, len(lines)) + 1)
    marked = [number for number in near if f"{file}:{number}" in sources]
    first = max(marked[0] - _LINES_BEFORE, 1)
    last = min(marked[-1] + _LINES_AFTER, len(lines))
    # Other functions would only distract.
    heads = [n for n in range(first, last + 1) if lines[n - 1].lstrip().startswith(_DEFINITIONS)]
    first = max((n for n in heads if n <= marked[0]), default=first)
    last = min((n - 1 for n in heads if n > marked[-1]), default=last)
    while first < marked[0] and not lines[first - 1].strip():
        first += 1
    text = textwrap.dedent("".join(lines[first - 1 : last]).expandtabs(4))
    return Excerpt(
        title=title,
        place=place or short_path(sources[0]),
        first_line=first,
        lines=tuple(line[:_LONGEST_LINE] for line in text.rstrip().split("\n")),
        marked_lines=frozenset(marked),
    )
