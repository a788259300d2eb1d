"""Digests of values and files. Many are stored, so the way they are computed must not change."""

from __future__ import annotations

import hashlib
from pathlib import Path


def digest(value: object) -> str:
    """Return the SHA-256 of plain data. Sort any set first, since its order varies."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def file_digest(path: Path, *, as_git: bool = False) -> str:
    """Return the SHA-256 of a file's content. With `as_git`, return git's SHA-1 of it instead."""
    state = hashlib.sha256()
    if as_git:
        state = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()
