"""File names for tests, whose ids may hold any text."""

import hashlib
import re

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
