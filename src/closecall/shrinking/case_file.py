"""Shrinking the pair that a case file describes."""

import inspect
from collections.abc import Mapping
from pathlib import Path

from closecall.comparison.cases import read_case
from closecall.shrinking import shrink
from closecall.shrinking.reproducer import Reproducer, script_path
from closecall.types.errors import Error


def shrink_case_file(path: Path, output: Path, budget: float | None) -> Reproducer:
    """`output` is checked first, so that a minute's work does not end in a typing mistake."""
    if script_path(output).resolve() == path.resolve():
        raise Error(f"--output names the case file {path} itself. Give another name.")
    if not output.parent.is_dir():
        raise Error(f"Cannot write {output}: {output.parent} is no folder. Create it first.")
    case = read_case(path)
    if not isinstance(case, Mapping):
        raise Error(f"case() returned {type(case).__name__}. Return a dict of compare's arguments.")
    arguments = {**case, **({} if budget is None else {"budget": budget})}
    if (study := arguments.pop("study", "compare")) != "compare":
        raise Error(f"The case asks for study {study!r}. Only a pair for compare can be shrunk.")
    signature = inspect.signature(shrink)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        keys = ", ".join(signature.parameters)
        raise Error(f"The case does not fit shrink(): {error}. Its keys are: {keys}.") from error
    return shrink(**arguments)
