"""Short names for contents, so that a changed input can never match an old result."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

DIGEST_LENGTH = 24
MEANING = 1
"""Part of every result's name. Raising it has all stored results computed again."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:DIGEST_LENGTH]


def bytes_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


def content_digest(files: Iterable[Path]) -> str:
    found = []
    for path in files:
        with path.open("rb") as file:
            found.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
    return digest(found)


def stamp(files: Iterable[Path]) -> str:
    """Changes with any write, even one that keeps the size and restores the modification time."""
    stats = [(path.name, path.stat()) for path in files]
    return digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats])
