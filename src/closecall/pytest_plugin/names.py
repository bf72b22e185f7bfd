"""Names for tests and their files. A test's id may hold any text."""

import hashlib
import re

import pytest

# With the digest and a suffix, well inside the 255 bytes that file systems allow.
_READABLE_LENGTH = 80
# 48 bits: two of a million tests that read alike share a digest once in 500 suites.
_DIGEST_LENGTH = 12


def file_stem(*parts: str) -> str:
    """The same on every system, and distinct for distinct parts even where case is ignored."""
    words = re.findall(r"[A-Za-z0-9_]+", " ".join(parts))
    readable = "-".join(words)[-_READABLE_LENGTH:].lstrip("-") or "test"
    digest = hashlib.sha256(ascii(parts).encode()).hexdigest()
    return f"{readable}-{digest[:_DIGEST_LENGTH]}"


def name_in_file(item: pytest.Item) -> str:
    """Not from its id, which depends on pytest's root folder and on xdist's groups."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return "::".join((*classes, item.name))


def as_argument(item: pytest.Item) -> str:
    """What selects the test on the command line, in the folder where pytest was started."""
    folder = item.config.invocation_params.dir
    path = item.path.relative_to(folder) if item.path.is_relative_to(folder) else item.path
    return f"{path}::{name_in_file(item)}"
