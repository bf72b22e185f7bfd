"""`compare_state`: two modules, dicts or checkpoints, tensor by tensor."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor, nn
from torch.export import ExportedProgram

from closecall.align.names import Names, pair_by_name, pair_names
from closecall.checkpoints.readers import (
    Contents,
    Format,
    Part,
    choose_parts,
    contents_of,
    read_path,
)
from closecall.checkpoints.readers.formats import reading
from closecall.host.progress import Progress
from closecall.judge.weights import judge_state, same_tensors, tied_names
from closecall.judge.weights.settings import brief, with_settings
from closecall.report.report import Report
from closecall.types.coverage import Coverage
from closecall.types.errors import Error
from closecall.types.finding import Finding
from closecall.types.wording import some


@dataclass
class _Side:
    role: str
    label: str
    contents: Contents
    part: Part

    def __post_init__(self) -> None:
        self.tensors: dict[str, Tensor] = {
            name: self.contents.tensors[keys] for name, keys in self.part.tensors.items()
        }
        self.bare = list(self.tensors) == [""]

    def values(self) -> dict[str, str]:
        return {name: self.contents.values[keys] for name, keys in self.part.values.items()}

    def left_out(self, name: str) -> dict[tuple[str, ...], Tensor]:
        return {keys: self.contents.tensors[keys] for keys in self.part.left_out.get(name, ())}

    def source(self) -> list[str]:
        """What was taken from where, if that is not plain."""
        return [f"{self.part.key} of {self.label}"] if self.part.key else []


def compare_state(
    reference: object,
    candidate: object,
    *,
    names: Names | None = None,
    key: str | tuple[str | None, str | None] | None = None,
    trust: bool = False,
) -> Report:
    """Say what happened to each tensor between two modules, dicts, arrays or checkpoints.

        print(closecall.compare_state(model, "exported/model.safetensors"))

    names: candidate name -> reference name, as a mapping (of tensors or modules) or a function.
    key: the dotted path of the part to compare, such as "ema"; or one for each side.
    trust: allow files that can only be read by running code in them.
    """
    return Report(state_finding(reference, candidate, names=names, key=key, trust=trust))


def state_finding(
    reference: object,
    candidate: object,
    *,
    names: Names | None,
    key: str | tuple[str | None, str | None] | None = None,
    trust: bool = False,
) -> Finding:
    keys = (key, key) if isinstance(key, str | None) else key
    if (
        not isinstance(keys, tuple | list)
        or [isinstance(k, str | None) for k in keys] != [True] * 2
    ):
        raise Error(f"key is {key!r}. Give one key, or a pair with one for each side.")
    with Progress() as progress:
        progress.say("reading")
        first_label, first = _open(reference, "reference", trust)
        second_label, second = _open(candidate, "candidate", trust)
        if not first.tensors and not second.tensors:
            raise Error("Neither side holds a tensor. Pass modules, dicts of tensors or files.")
        parts = choose_parts((first, second), (first_label, second_label), keys, pair_by_name)
        old = _Side("reference", first_label, first, parts[0])
        new = _Side("candidate", second_label, second, parts[1])
        progress.say("comparing")
        return _judge(old, new, names)


def _open(side: object, role: str, trust: bool) -> tuple[str, Contents]:
    if isinstance(side, str | os.PathLike):
        if not os.fspath(side):
            raise Error(f"The {role}'s path is empty. Pass a file or a folder.")
        return os.fspath(side), read_path(Path(side), trust=trust)
    holder = isinstance(side, nn.Module | Mapping | list | tuple | ExportedProgram)
    if not holder and not hasattr(side, "__array__"):
        if not callable(state_dict := getattr(side, "state_dict", None)):
            raise Error(
                f"The {role} is a {type(side).__name__}. "
                "Pass a module, a dict of tensors, an array, or the path of a checkpoint."
            )
        side = state_dict()
    with reading(f"the {role}"):
        return f"the {role}", contents_of(side)


def _judge(old: _Side, new: _Side, names: Names | None) -> Finding:
    if (old.bare or new.bare) and len(old.tensors) == len(new.tensors) == 1:
        name = next(iter(old.tensors)) or next(iter(new.tensors)) or "array"
        old.tensors, new.tensors = ({name: side.tensors.popitem()[1]} for side in (old, new))
    elif old.bare or new.bare:
        single, several = (old, new) if old.bare else (new, old)
        raise Error(
            f"There is one array in {single.label}, and {len(several.tensors):,} in "
            f"{several.label}. Choose one with --key (key= in Python): {some(several.tensors)}."
        )
    pairs, _ = pair_names(list(old.tensors), list(new.tensors), names)
    notes = [*old.contents.notes, *new.contents.notes]
    rewritten = old.contents.rewritten or new.contents.rewritten
    found = len(pairs) == len(old.tensors), len(pairs) == len(new.tensors)
    notes += _excuse_absent(old, set(pairs.values()), new, found[1])
    notes += _excuse_absent(new, set(pairs), old, found[0])
    if rewritten:
        notes.append("Only stored tensors were compared, not how the graph uses them.")
    finding = judge_state(
        old.tensors,
        new.tensors,
        # By now the mapping is checked, and may mention tensors that were just excused.
        pairs.get if isinstance(names, Mapping) else names,
        ties=_ties_count(old, new),
        rewritten=rewritten,
        outputs=old.bare and new.bare and not (old.part.key and new.part.key),
        shards={
            name: new.contents.shards[keys]
            for name, keys in new.part.tensors.items()
            if keys in new.contents.shards
        },
    )
    finding = with_settings(finding, old.values(), new.values())
    return replace(
        finding,
        coverage=finding.coverage | Coverage(checked=(*old.source(), *new.source())),
        notes=(*finding.notes, *notes, *_notes_on_the_rest(old, new)),
    )


def _excuse_absent(side: _Side, paired: set[str], other: _Side, all_found: bool) -> list[str]:
    """Drop the tensors that the other side has no way to hold."""
    unlisted, twins = [], []
    if {side.contents.format, other.contents.format} != {Format.MODULE}:
        absent = (name for name in side.tensors if name not in paired)
        unlisted = [name for name in absent if side.part.tensors[name] in side.contents.unlisted]
    # An exporter may have kept the twin under another name.
    if not other.contents.format.keeps_ties and (all_found or not other.contents.rewritten):
        for group in tied_names(side.tensors) if len(paired) < len(side.tensors) else ():
            if not paired.isdisjoint(group):
                twins += [name for name in group if name not in paired and name not in unlisted]
    for name in (*unlisted, *twins):
        del side.tensors[name]
    reasons = (
        (unlisted, "A state_dict leaves out non-persistent buffers and constants."),
        (twins, "Each is tied to a compared tensor, which such files store once."),
    )
    return [f"Only the {side.role} has {some(names)}. {why}" for names, why in reasons if names]


def _ties_count(old: _Side, new: _Side) -> bool:
    """A dict's ties say little about a module's: `clone` and `half` drop them from a snapshot."""
    formats = {old.contents.format, new.contents.format}
    if Format.MODULE in formats:
        return len(formats) == 1
    dtypes = [{tensor.dtype for tensor in side.tensors.values()} for side in (old, new)]
    return all(format.keeps_ties for format in formats) and dtypes[0] == dtypes[1]


def _notes_on_the_rest(old: _Side, new: _Side) -> Iterator[str]:
    for name in old.part.also:
        yield f"Both sides also hold {name}, which was compared too. Alone: --key {name}."
    apart: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys((*old.part.left_out, *new.part.left_out)):
        first, second = old.left_out(name), new.left_out(name)
        if not first or not second:
            apart[f"only in the {old.role if first else new.role}"].append(name)
        elif first.keys() == second.keys() and all(
            same_tensors(first[k], second[k]) for k in first
        ):
            apart["with equal tensors"].append(name)
        else:
            apart["and different"].append(name)
    for state, names in apart.items():
        keys = some(f"--key {name}" for name in names)
        yield f"Left out of the verdict, {state}: {some(names)}. To compare: {keys}."
    compared = set(old.part.values.values())
    settings = [
        f"{'.'.join(keys)} ({brief(text)} against {brief(new.contents.values[keys])})"
        for keys, text in old.contents.values.items()
        if keys not in compared and new.contents.values.get(keys, text) != text
    ]
    if settings:
        yield f"Settings beside the weights differ: {some(settings)}."
