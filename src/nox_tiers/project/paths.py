"""Matching declared paths against files and test ids, without touching the disk.

A path is a folder, a file, a glob or a test id. All are relative to the folder of the noxfile.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from nox_tiers.digests import digest


def file_of(test_id: str) -> str:
    return test_id.partition("::")[0]


def is_glob(path: str) -> bool:
    return any(character in path for character in "*?[")


def fixed_part(path: str) -> str:
    """Return the start of a path, up to its first wildcard. All matches lie within it."""
    parts = file_of(path).split("/")
    fixed = next((index for index, part in enumerate(parts) if is_glob(part)), len(parts))
    return "/".join(parts[:fixed]) or "."


def folders_above(path: str) -> Iterator[str]:
    """Yield the folders that contain a path, the nearest first, without the noxfile's own."""
    while (path := path.rpartition("/")[0]).strip("/"):
        yield path


def covers(path: str, test_id: str) -> bool:
    """Return whether a path selects this test or file. "tests/a" does not select "tests/ab"."""
    place, _, names = path.partition("::")
    file, _, test_names = test_id.partition("::")
    if names and names != test_names and not test_names.startswith((names + "::", names + "[")):
        return False
    if place in (".", file) or file.startswith(place + "/"):
        return True
    return is_glob(place) and _matcher(place)(file)


def may_overlap(one: str, other: str) -> bool:
    """Return False only if the two paths certainly select no test in common."""
    first, second = fixed_part(one), fixed_part(other)
    return covers(first, second) or covers(second, first)


@lru_cache(maxsize=4096)
def _matcher(glob: str) -> Callable[[str], bool]:
    """Return a function that says whether a file, or a folder above it, matches the glob."""
    from pathspec import GitIgnoreSpec

    # In a declaration, `src/**.py` reaches into subfolders. git would take it for `src/*.py`.
    anchored = "/" + re.sub(r"\*\*(?=[^/*])", "**/*", glob).replace("\\", "\\\\")
    try:
        return GitIgnoreSpec.from_lines([anchored, f"{anchored}/**"]).match_file
    except (re.error, ValueError):  # A glob such as [z-a] matches nothing, as in a shell.
        return lambda file: False


def matches_python_files(file: str, patterns: Iterable[str]) -> bool:
    """Match a file as pytest does: by its name, or by its path's end if a pattern has a slash."""
    name = file.rpartition("/")[2]
    return any(
        fnmatchcase(f"/{file}", f"*/{pattern}") if "/" in pattern else fnmatchcase(name, pattern)
        for pattern in patterns
    )


def slug(*names: str) -> str:
    """Join names into a readable file name or key. Different names give different results."""
    text = "_".join(names)
    if len(text) <= 80 and all(re.fullmatch(r"[a-z0-9][a-z0-9-]*", name) for name in names):
        return text
    return f"{re.sub(r'[^a-z0-9_]+', '-', text.lower()).strip('-')[:70]}-{digest(names)[:8]}"


class Scope:
    """Tells quickly whether a list of paths selects a file or a test. An empty list selects all."""

    def __init__(self, paths: Iterable[str]) -> None:
        # For each folder, file or glob, this has the test names that follow its "::". An empty
        # name means that all of it is selected.
        self._names: dict[str, set[str]] = {}
        for path in paths:
            place, _, names = path.partition("::")
            self._names.setdefault(place, set()).add(names)
        self._globs = list(filter(is_glob, self._names))
        self._by_file: dict[str, set[str]] = {}

    def _names_in(self, file: str) -> set[str]:
        if file not in self._by_file:
            places = [".", file, *(file[: slash.start()] for slash in re.finditer("/", file))]
            places += [glob for glob in self._globs if covers(glob, file)]
            self._by_file[file] = set().union(*(self._names.get(place, ()) for place in places))
        return self._by_file[file]

    def has_file(self, file: str) -> bool:
        return not self._names or bool(self._names_in(file))

    def has_test(self, test_id: str) -> bool:
        file, _, names = test_id.partition("::")
        if not self._names or "" in (wanted := self._names_in(file)) or names in wanted:
            return True
        return any(names[: cut.start()] in wanted for cut in re.finditer(r"(?=::|\[)", names))


def common_to(paths: Sequence[str], others: Sequence[str]) -> list[str]:
    """Return paths that select just what both lists select. Neither list may contain globs."""
    if not paths or not others:
        return []
    both = [*filter(Scope(paths).has_test, others), *filter(Scope(others).has_test, paths)]
    return list(dict.fromkeys(both))


class PathIndex:
    """A sorted set of file names, which finds those under a path without checking every one."""

    def __init__(self, files: Iterable[str]) -> None:
        self._files = frozenset(files)
        self._sorted = sorted(self._files)

    def __contains__(self, file: str) -> bool:
        return file in self._files

    def __len__(self) -> int:
        return len(self._files)

    def under(self, path: str) -> list[str]:
        """Return the files that a folder, file, glob or test id selects."""
        place = file_of(path)
        start = "" if (fixed := fixed_part(place)) == "." else fixed
        near = self._sorted[
            bisect_left(self._sorted, start) : bisect_left(self._sorted, start + "\U0010ffff")
        ]
        return [file for file in near if covers(place, file)]
