"""A model file as a side. Each backend that runs files says which kind it takes."""

import importlib
import os
from dataclasses import dataclass
from pathlib import Path

from closecall.types.errors import Error


def as_path(given: object) -> Path | None:
    return Path(given).expanduser() if isinstance(given, str | os.PathLike) else None


@dataclass(frozen=True)
class FileKind:
    name: str
    # In lower case, with their dots.
    suffixes: tuple[str, ...]
    # The modules that running such a file needs, and the extra of closecall that installs them.
    needs: tuple[str, ...] = ()
    extra: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(self.suffixes)})"

    def path_of(self, given: object) -> Path | None:
        """None unless `given` is the path of a file of this kind."""
        path = as_path(given)
        return (
            path if path and path.suffix.lower() in self.suffixes and os.path.isfile(path) else None
        )

    def require(self, role: str) -> None:
        """Imports the libraries, or says how to install them."""
        try:
            for module in self.needs:
                importlib.import_module(module)
        except ImportError as error:
            raise Error(
                f"The {role} is a file, and running {self.name} files needs {error.name}. "
                f"Run: pip install 'closecall[{self.extra}]'"
            ) from error
