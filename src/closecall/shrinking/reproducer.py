"""The public face of a shrunk pair."""

import os
from pathlib import Path
from typing import NoReturn

from closecall.report.report import Report
from closecall.shrinking.script import Script
from closecall.types.errors import Error
from closecall.types.wording import printable


def script_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or Path(path).suffix != ".py":
        raise Error(f"Cannot write a script to {str(path)!r}. Give a file name that ends in .py.")
    return Path(path)


class Reproducer:
    """A script that fails because of the fault, or the reason why there is none."""

    def __init__(self, report: Report, script: Script | None, lines: list[str]) -> None:
        self._report, self._script, self._lines = report, script, lines

    @property
    def report(self) -> Report:
        """The comparison of the whole pair."""
        return self._report

    @property
    def verified(self) -> bool:
        """Whether there is a script. It has then failed at its assertion in a fresh process."""
        return self._script is not None

    @property
    def script(self) -> str | None:
        return self._script.text if self._script else None

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write the script, and beside it any inputs too large to spell. Returns the files."""
        target = script_path(path)
        if self._script is None:
            raise Error(f"There is no script to save: {self._lines[0]}")
        return self._script.save(target)

    def __str__(self) -> str:
        first, *rest = map(printable, self._lines)
        head = "SHRUNK" if self.verified else "NOT SHRUNK"
        return "\n".join(
            [f"{head}  {first[0].upper()}{first[1:]}", *(f"  {line}" for line in rest)]
        )

    __repr__ = __str__

    def __bool__(self) -> NoReturn:
        raise TypeError("A Reproducer has no truth value. Use reproducer.verified.")
