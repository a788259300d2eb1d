"""Stores the list of files that a snapshot should have, and checks those on disk."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from nox_tiers.digests import file_digest
from nox_tiers.models.repo import Repo

_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_QUICK_TO_HASH = 32 << 20


class ListedFile(NamedTuple):
    """A file of a model, as the hub lists it."""

    name: str
    size: int | None
    digest: str | None  # its SHA-256 or git's SHA-1, which is also the name of its blob


def listed_file(name: str, size: int | None, digest: str | None) -> ListedFile:
    """Return a validated entry. A bad name could make a repair move a file outside the cache."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name!r} lies outside the model's folder")
    # The hub masks the hashes of a gated model.
    digest = digest if digest and _DIGEST.fullmatch(digest) else None
    return ListedFile(name, None if size is None else int(size), digest)


def save_listing(repo: Repo, commit: str, files: Sequence[ListedFile]) -> None:
    repo.write(_listing_path(repo, commit), json.dumps(files))


def forget_listing(repo: Repo, commit: str) -> None:
    _listing_path(repo, commit).unlink(missing_ok=True)


def load_listing(repo: Repo, commit: str) -> list[ListedFile] | None:
    """Return the listing that we saved, or else the one that a recent `snapshot_download` left."""
    unusable = (OSError, ValueError, LookupError, TypeError, AttributeError)
    with suppress(*unusable):
        return [listed_file(*row) for row in json.loads(_listing_path(repo, commit).read_bytes())]
    with suppress(*unusable):
        tree = json.loads((repo.folder / "trees" / f"{commit}.json").read_bytes())
        if tree["format_version"] == 1:
            return [
                listed_file(name, entry["size"], entry.get("lfs_sha256") or entry["blob_id"])
                for name, entry in tree["files"].items()
            ]
    return None


def guess_listing(snapshot: Path) -> list[ListedFile]:
    """Return the files that a snapshot has, with no sizes. Each hash comes from a link's target."""
    return [
        listed_file(name, None, path.readlink().name if path.is_symlink() else None)
        for name, path in files_under(snapshot).items()
    ]


def files_under(folder: Path) -> dict[str, Path]:
    paths = sorted(path for path in folder.rglob("*") if not path.is_dir())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def matching(files: Iterable[ListedFile], patterns: Sequence[str]) -> list[ListedFile]:
    """Return the files that match, by the rules of `allow_patterns` in huggingface_hub."""
    globs = [pattern + "*" if pattern.endswith("/") else pattern for pattern in patterns] or ["*"]
    return [file for file in files if any(fnmatchcase(file.name, glob) for glob in globs)]


def is_pattern(name: str) -> bool:
    """Return whether an entry of `files=` may match more than one file."""
    return name.endswith("/") or any(sign in name for sign in "*?[")


def problems_in(snapshot: Path, files: Iterable[ListedFile], *, hashes: bool = False) -> list[str]:
    problems = (problem_with(snapshot / file.name, file, hashes=hashes) for file in files)
    return [problem for problem in problems if problem]


def problem_with(path: Path, file: ListedFile, *, hashes: bool = False) -> str | None:
    """Return how the file on disk differs from its entry in the listing, if it does.

    Without `hashes`, the file is hashed only if the size that it should have is unknown, or if it
    is small and the model's repository keeps it in git itself, and not in LFS.
    """
    if not path.is_file():
        return f"{file.name} is missing"
    size, expected = path.stat().st_size, file.size
    if expected is None and size > _QUICK_TO_HASH and file.name.endswith(".safetensors"):
        expected = _size_by_header(path)
    # The files in git itself, and not in LFS, are the ones that people edit, such as config.json.
    is_in_git = len(file.digest or "") == 40
    if expected is None or (is_in_git and size <= _QUICK_TO_HASH):
        hashes = True
    if expected is not None and size != expected:
        what = "is cut short" if size < expected else "is too long"
        return f"{file.name} {what} ({size:,} bytes, not {expected:,})"
    if hashes and file.digest and file_digest(path, as_git=is_in_git) != file.digest:
        return f"{file.name} does not match its hash"
    return None


def _size_by_header(safetensors: Path) -> int | None:
    """Return the size that the file should have according to its own header."""
    with safetensors.open("rb") as file, suppress(ValueError, LookupError, TypeError):
        length = int.from_bytes(file.read(8), "little")
        header = dict(json.loads(file.read(min(length, _QUICK_TO_HASH))))
        header.pop("__metadata__", None)
        return 8 + length + max(int(tensor["data_offsets"][1]) for tensor in header.values())
    return None


def _listing_path(repo: Repo, commit: str) -> Path:
    return repo.folder / "nox-tiers" / f"{commit}.json"
