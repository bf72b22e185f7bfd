"""Values that are no tensors: a config, a learning rate, a tokenizer. Any may change results."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import zip_longest
from pathlib import PurePath
from typing import Any, NamedTuple

from closecall.checkpoints.findings import of_coverage
from closecall.checkpoints.readers.contents import Keys
from closecall.checkpoints.readers.walk import CLASS
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Culprit, Finding, TensorFinding, Verdict
from closecall.types.wording import count, some

# Longer values, such as a chat template, would bury the report.
_LETTERS_SHOWN = 40
# One token put into a vocabulary moves all the others. The JSON report lists this many.
_CHANGES_LISTED = 100

# Bookkeeping says where, when and with what a file was written. The value counts as well as the
# name: drop_path is a rate, and a quantiser's version is "gemm" or "gemv".
_PLACE_OR_TIME = re.compile(
    r"(.*_)?(path|dir|directory|folder|file|filename|root|url|date|time|timestamp|hostname|commit)"
    r"|.*_(hash|at)|dirpath|logdir|resume|run_(name|id)|date_saved|created|device"
)
# This path chooses the weights under an adapter. Only the folders above them may move.
_BASE_MODEL = "base_model_name_or_path"
_VERSION_NAME, _VERSION = re.compile(r".*version_*"), re.compile(r"v?[0-9]+\.[0-9].*")
_NO_EFFECT = frozenset(
    {"_from_model_config", "is_local", "local_files_only", "use_cache", "gradient_checkpointing"}
    | {"_attn_implementation_autoset", "local_rank", "num_workers", "timestamp", "param_names"}
)
# What a trainer writes at the top of a checkpoint to say how far it got, and how well.
_LOG = re.compile(
    r"(global_|current_|start_)?(epoch|step|iter|iteration)s?|callbacks|loops|version"
    r"|best(?!.*(threshold|param|config))(_.*)?"
    r"|(.*_)?(loss|losses|acc|accuracy|metrics?|history|score)"
)
# In these the keys are data, so a key that one side lacks is no default.
_TABLE = re.compile(r".*(vocab|merges|added_tokens|id2label|label2id).*")


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT = _Absent()


class Change(NamedTuple):
    path: Keys
    reference: Any
    candidate: Any

    @property
    def name(self) -> str:
        first, *rest = self.path
        # A file's name has dots of its own.
        return f"{first}: {'.'.join(rest)}" if "." in first and rest else ".".join(self.path)

    @property
    def is_certain(self) -> bool:
        """A setting that one side lacks may just be a default that the other writes out."""
        if ABSENT not in (self.reference, self.candidate):
            return True
        return len(self.path) > 1 and (self.path[-1].isdigit() or self._in_table)

    @property
    def is_unset(self) -> bool:
        """Absent on one side, and switched off on the other."""
        given = self.candidate if self.reference is ABSENT else self.reference
        # torch's optimizers fill in False for the options that an older file lacks.
        off = given is None or (given is False and "param_groups" in self.path)
        return not self.is_certain and (off or given in ({}, []))

    @property
    def is_bookkeeping(self) -> bool:
        name = self.path[-1].lower()
        given = [value for value in self[1:] if value is not ABSENT and value is not None]
        if self._in_table:
            return False
        if name == _BASE_MODEL:
            return len({PurePath(str(value)).name for value in given}) < 2
        if given and all(isinstance(value, PurePath) for value in given):
            return True
        if _PLACE_OR_TIME.fullmatch(name) and all(isinstance(v, str | PurePath) for v in given):
            return True
        if _VERSION_NAME.fullmatch(name) or "__version__" in self.path:
            return all(isinstance(v, dict) or _VERSION.fullmatch(str(v)) for v in given)
        return not _NO_EFFECT.isdisjoint(self.path) or (name == CLASS and len(given) == 1)

    @property
    def _in_table(self) -> bool:
        return any(map(_TABLE.fullmatch, self.path[:-1]))

    def __str__(self) -> str:
        old, new = repr(self.reference), repr(self.candidate)
        # Show long values from where they part.
        pairs = enumerate(zip_longest(old, new))
        start = next((at for at, (one, other) in pairs if one != other), 0) - _LETTERS_SHOWN // 2
        return f"changed from {_brief(old, start)} to {_brief(new, start)}"


def _brief(text: str, start: int) -> str:
    if start > 0 and len(text) > _LETTERS_SHOWN:
        text = f"...{text[start:]}"
    return text if len(text) <= _LETTERS_SHOWN else f"{text[:_LETTERS_SHOWN]}..."


def changes(reference: Any, candidate: Any, path: Keys = ()) -> Iterator[Change]:
    """Where two trees of dicts and lists differ, bookkeeping aside."""
    # NaN is the one value that differs from itself.
    if reference == candidate or (reference != reference and candidate != candidate):
        return
    if isinstance(reference, list | tuple) and isinstance(candidate, list | tuple):
        reference, candidate = dict(enumerate(reference)), dict(enumerate(candidate))
    if isinstance(reference, dict) and isinstance(candidate, dict):
        for key in reference | candidate:
            old, new = reference.get(key, ABSENT), candidate.get(key, ABSENT)
            yield from changes(old, new, (*path, str(key)))
    elif not (change := Change(path, reference, candidate)).is_bookkeeping:
        yield change


def compare_values(
    reference: Mapping[Keys, Any], candidate: Mapping[Keys, Any], *, logs: bool
) -> Finding:
    """The values in two checkpoints. With `logs`, an epoch or a best score counts too."""
    found = list(changes(_tree(reference), _tree(candidate)))
    logged = [] if logs else [change for change in found if _LOG.fullmatch(change.path[0])]
    found = [
        change
        for change in found
        if (logs or not _LOG.fullmatch(change.path[0])) and not change.is_unset
    ]
    # Most formats cannot hold such values at all.
    alone = [change.name for change in found if len(change.path) == 1 and not change.is_certain]
    finding = judge_settings(
        change for change in found if len(change.path) > 1 or change.is_certain
    )
    skipped = [f"{some(alone)}: not tensors, and only on one side"] if alone else []
    if counters := [f"{change.name} ({change})" for change in logged if change.is_certain]:
        skipped.append(f"{some(counters)}: a record of training, not a setting")
    return finding.covering(Coverage(skipped=tuple(skipped)))


def _tree(values: Mapping[Keys, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for keys, value in values.items():
        node = tree
        for key in keys[:-1]:
            if not isinstance(node.setdefault(key, {}), dict):
                node[key] = {"": node[key]}
            node = node[key]
        if isinstance(node.get(keys[-1]), dict):
            node[keys[-1]][""] = value
        else:
            node[keys[-1]] = value
    return tree


def judge_settings(found: Iterable[Change]) -> Finding:
    certain: list[Change] = []
    alone: dict[str, list[str]] = {"reference": [], "candidate": []}
    for change in found:
        if change.is_certain:
            certain.append(change)
        else:
            alone["reference" if change.candidate is ABSENT else "candidate"].append(change.name)
    advice = "Add what is missing to the other side, or compare the weights alone with --key."
    coverage = Coverage(
        gaps=tuple(
            Gap(f"only the {role} has {some(names)}, which may change results", advice)
            for role, names in alone.items()
            if names
        )
    )
    if not certain:
        return of_coverage(coverage)
    return Finding(
        verdict=Verdict.DIFFERENT,
        summary=f"The two sides differ in {count(len(certain), 'setting')}.",
        culprit=Culprit(phase="state", tensor=certain[0].name),
        cause=some(f"{change.name} {change}" for change in certain) + ".",
        coverage=coverage,
        tensors=tuple(
            TensorFinding(name=one.name, kind="state", verdict=Verdict.DIFFERENT, detail=str(one))
            for one in certain[:_CHANGES_LISTED]
        ),
    )
