"""Sorts the files that differ between a recorded tree and this one, by how each can be traced."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from nox_tiers.usage.outlining import is_test_file
from nox_tiers.usage.reach import Reach
from nox_tiers.usage.record import (
    EMPTY,
    EXECUTABLE,
    FACTS,
    LINK,
    LISTED,
    OPENED,
    STARTS_PROGRAMS,
    Outline,
    Usage,
    outline_key,
)
from nox_tiers.usage.tree import Tree

# Something is built from these files. One test may read such a file, while all use the result.
_COMPILED = (
    *(".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".hip", ".pyx", ".pxd", ".rs"),
    *(".so", ".ptx", ".cubin", ".cmake", "CMakeLists.txt", "setup.py"),
)


@dataclass
class Difference:
    """Says what has changed since one tree was recorded for one part."""

    reach: Reach
    # These are all changed files, except those that the recorded run wrote itself.
    changed: list[str] = field(default_factory=list)
    # For some of them, no record can tell which tests need the file. This says why.
    untraced: dict[str, str] = field(default_factory=dict)
    # No test loaded these Python files, so only a build step could run them.
    unloaded: list[str] = field(default_factory=list)
    first: str = ""  # This is the first file that changed in more than comments and formatting.


def difference_of(usage: Usage, tree: Tree, recorded: str, key: tuple[str, str, str]) -> Difference:
    """Compare `tree` with the tree whose digest is `recorded`, for the part with this key."""
    then, now = usage.trees[recorded], tree.files
    written, used, test_files, opened = set[str](), set[str](), set[str](), set[str]()
    for recording in usage.recordings:
        opened.update(path for path, names in recording.used.items() if OPENED in names)
        if (recording.tree, recording.key) == (recorded, key):
            written.update(recording.written)
            used.update(recording.used)
            test_files.update(recording.test_files)
    outlines = ((path, usage.outlines.get(outline_key(path, then.get(path, "")))) for path in used)
    before = {path: outline for path, outline in outlines if outline}
    reach = Reach(before, {*then, *now}, test_files)
    changed = sorted(path for path in {*then, *now} if then.get(path) != now.get(path))
    difference = Difference(reach, [path for path in changed if path not in written])
    after: dict[str, Outline] = {}  # These Python files can be compared by their outlines.
    others: list[str] = []
    for path in changed:
        old, new = then.get(path), now.get(path)
        # What sessions/ declares is already part of the key.
        if path not in used and (path.startswith("sessions/") or (path in written and not old)):
            continue
        _reach_readers(reach, path, is_listed=not (old and new and path.endswith(".py")))
        if why := _changed_kind(old, new):
            difference.untraced[path] = why
        is_test = is_test_file(path) or path in test_files
        if path in before or (is_test and not old):
            outline = tree.outline(path) if new else None
            if is_test and not new:  # A deleted test file is like an empty one.
                outline = EMPTY
            if outline:
                was = before.get(path, EMPTY)
                if outline.digest != was.digest:
                    after[path] = replace(outline, aliases=was.aliases)
                continue
        others.append(path)
        is_unloaded = path.endswith(".py") and path not in before and not path.endswith(_COMPILED)
        if old and new and is_unloaded and (is_test or _is_beside(path, before)):
            difference.unloaded.append(path)
            reach.note_test_file(path, f"{path} changed")
        elif path not in written and (why := _untraced(path, old, new, before, opened)):
            difference.untraced[path] = why
        # If a test has opened or written the file, a program that a test starts may read it too.
        if path in opened or path in written:
            reach.add_unit((FACTS, STARTS_PROGRAMS), f"{path} changed")
    only_code = set(difference.unloaded) - opened
    reach.follow(after, [path for path in others if path not in only_code])
    difference.first = min([*after, *others], default="")
    return difference


def _reach_readers(reach: Reach, path: str, *, is_listed: bool) -> None:
    """Reach the tests that read this file or its folders, to whom even a comment is a change.

    A test that lists the folder counts too, since it may hand the data files to native code.
    """
    folders = [str(folder) for folder in PurePosixPath(path).parents]
    for place in (path, *folders):
        reach.add_unit((place, OPENED), f"{path} changed")
    if is_listed:
        reach.add_unit((folders[0], LISTED), f"{path} changed")


def _changed_kind(old: str | None, new: str | None) -> str:
    """Return how the file's kind has changed in a way that no record shows, or ""."""
    if not (old and new):
        return ""
    if old.endswith(LINK) or new.endswith(LINK):
        return "is a link that has changed"
    if old.endswith(EXECUTABLE) and not new.endswith(EXECUTABLE):
        return "is no longer executable"
    return ""


def _untraced(
    path: str, old: str | None, new: str | None, loaded: Collection[str], opened: Collection[str]
) -> str:
    """Return why no record can tell which tests need this changed file, or "" if one can."""
    if not (old and new):
        return f"is {'new' if new else 'gone'} since the record"
    if path in loaded:
        return "cannot be read as Python"
    if path.endswith(_COMPILED):
        return "changed, and Python cannot trace what is built from it"
    return "" if path in opened else "changed, and no record names it"


def _is_beside(path: str, loaded: Collection[str]) -> bool:
    """Return whether the file lies among the tests, or in a package that they load."""
    folders = PurePosixPath(path).parents
    tests = (PurePosixPath(file).parent for file in loaded if is_test_file(file))
    return any(f"{folder}/__init__.py" in loaded for folder in folders) or folders[0] in tests
