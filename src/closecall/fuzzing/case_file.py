"""Fuzzing the pair that a case file describes, and writing the failure as another case file."""

import contextlib
import pprint
from pathlib import Path
from typing import Any

from closecall.comparison.cases import read_case
from closecall.fuzzing import FuzzReport, fuzz, make_example
from closecall.fuzzing.example import Example
from closecall.fuzzing.sizes import Dimension, Slot
from closecall.fuzzing.variations import SIZES, Change, applied
from closecall.host.atomic import write_atomically
from closecall.host.global_state import seeded_and_restored
from closecall.sweeps.case_file import cluster
from closecall.types.errors import Error

_TEMPLATE = '''\
"""Written by `closecall fuzz`. Run it with `closecall run`."""

from closecall.fuzzing.case_file import varied_case

ORIGINAL = {original!r}
# {words}
CHANGES = {changes}


def case():
    return varied_case(ORIGINAL, CHANGES)
'''
# A case file's changes to weights last as long as its process.
_applied = contextlib.ExitStack()


def fuzz_case_file(
    path: Path, *, failing: Path | None, scheduler: str | None, **options: Any
) -> FuzzReport:
    """`failing` is checked first, so that a minute's work does not end in a typing mistake."""
    if failing and (failing.suffix != ".py" or failing.resolve() == path.resolve()):
        raise Error(f"--case is {failing}. Give a new name that ends in .py.")
    if failing and not failing.parent.is_dir():
        raise Error(f"Cannot write {failing}: {failing.parent} is no folder. Create it first.")
    arguments = _example(path).case
    with cluster(scheduler) if scheduler else contextlib.nullcontext() as executor:
        report = fuzz(**arguments, executor=executor, **options)
    if failing and report.variation is not None:
        words = f"It fails when {report.condition}." if report.condition else "It fails as it is."
        text = _TEMPLATE.format(
            original=str(path.resolve()),
            words=" ".join(words.split()),
            changes=pprint.pformat(_plain(report.variation), width=88),
        )
        write_atomically(failing, text.encode())
    return report


def varied_case(original: str, changes: list[Any]) -> dict[str, Any]:
    variation = []
    for aspect, target, value in changes:
        if aspect == SIZES:
            length, slots, with_numbers = target
            target = Dimension(length, tuple(Slot(*slot) for slot in slots), with_numbers)
        variation.append(Change(aspect, tuple(target) if type(target) is list else target, value))
    example = _example(Path(original))
    return dict(_applied.enter_context(applied(example, tuple(variation))).case)


def _example(path: Path) -> Example:
    """Seeded, so that the file that is written varies the very same example."""
    with seeded_and_restored(0):
        return make_example(read_case(path))


def _plain(value: Any) -> Any:
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
