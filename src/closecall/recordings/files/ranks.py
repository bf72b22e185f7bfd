"""Each rank of a distributed run has its own file, and all go by one name."""

import glob
import re
from pathlib import Path

from closecall.recordings.files.container import is_recording
from closecall.recordings.files.reading import read_recording
from closecall.recordings.records import Rank, Recording
from closecall.types.errors import Error

# Any name will do, but a file with this one is never taken for a checkpoint.
SUFFIX = ".closecall"


def path_of(path: Path, rank: Rank) -> Path:
    return path if rank.world_size == 1 else _numbered(path, rank.number)


def names_a_recording(path: Path) -> bool:
    return path.suffix == SUFFIX or is_recording(path) or bool(_rank_files(path))


def read_ranks(path: Path) -> list[Recording]:
    """In the order of the ranks. `path` is the name that they were given, or one's own file."""
    files = _rank_files(path)
    if files and path.exists():
        raise Error(
            f"There is both {path} and {files[0]}, from a single run and a distributed one. "
            "Remove the one that is out of date, or name a rank's file."
        )
    first = read_recording(files[0] if files else path)
    number, world_size, launch = first.rank
    if world_size == 1:
        return [first]
    if not files:
        parts = re.fullmatch(rf"(.*)\.rank{number}(\.[^.]*)?", path.name)
        if not parts:
            raise Error(
                f"{path} is rank {number} of {world_size}, but was renamed. "
                f"Name each rank's file like {_numbered(path, number).name}."
            )
        path = path.with_name(parts[1] + (parts[2] or ""))
    ranks = []
    for wanted in range(world_size):
        if not (file := _numbered(path, wanted)).exists():
            raise Error(
                f"Rank {wanted} of {world_size} is missing: there is no {file}. "
                "Copy every rank's file into one folder, or see why that rank wrote none."
            )
        ranks.append(first if wanted == number else read_recording(file))
        if ranks[-1].rank != Rank(wanted, world_size, launch):
            raise Error(
                f"{file} is from another run than {_numbered(path, number)}. "
                "Remove the files of all ranks, and record again."
            )
    return ranks


def _numbered(path: Path, number: int | str) -> Path:
    return path.with_name(f"{path.stem}.rank{number}{path.suffix}")


def _rank_files(path: Path) -> list[Path]:
    if not path.name:
        return []
    pattern = _numbered(Path(glob.escape(path.name)), "[0-9]*").name
    return sorted(filter(is_recording, path.parent.glob(pattern)))
