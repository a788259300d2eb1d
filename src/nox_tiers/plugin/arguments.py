"""Builds pytest's command line for a part, and converts the paths in it."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nox_tiers.plugin import handover
from nox_tiers.project.paths import file_of, is_glob
from nox_tiers.run.messages import PytestRun

_NEEDED_PLUGINS = ("nox_tiers", "xdist", "rerunfailures")


def arguments_for(run: PytestRun) -> list[str]:
    """Return pytest's arguments for the whole part, as one would type them in the suite's `cwd`.

    The paths of our own command line are not applied here, because pytest picks its root and its
    settings from the paths that it is given. narrowing.py applies them later.
    """
    args = [
        *as_typed(run.root, expanded(run.root, run.paths) or run.paths),
        "-p",
        handover.__name__,
    ]
    if os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD"):
        args += [f"-p{name}" for name in _NEEDED_PLUGINS]
    others = list(run.args)
    for option, expressions in (("-m", run.marks), ("-k", run.keywords)):
        if expressions:  # pytest obeys only the last, so no empty expression may follow these.
            others = [word for word in others if word != f"{option}="]
        if len(expressions) > 1:
            args += [option, " and ".join(f"({expression})" for expression in expressions)]
        elif expressions:
            args += [option, expressions[0]]
    return [*args, *others]


def narrowing_of(run: PytestRun) -> list[str]:
    """Return the existing paths to which the command line or --lf narrows the run.

    Whatever names no file is dropped, such as a command, or a deleted test that --lf remembers.
    """
    paths = expanded(run.root, run.narrowing)
    return [path for path in paths if (run.root / file_of(path)).exists()]


def expanded(root: Path, paths: Iterable[str]) -> list[str]:
    """Return the paths with each glob replaced by its matches, and without duplicates."""
    matches = (
        os.path.normpath(match) + path.removeprefix(file_of(path))
        for path in paths
        for match in _matches(root, file_of(path))
    )
    return list(dict.fromkeys(matches))


def incidental_files(root: Path, paths: Iterable[str]) -> set[Path]:
    """Return the files that a glob matches, although they may well not be meant as tests."""
    return {
        Path(os.path.normpath(root / match))
        for place in map(file_of, paths)
        for match in _matches(root, place)
        if match != place and _is_incidental(Path(match), place) and (root / match).is_file()
    }


def _is_incidental(match: Path, pattern: str) -> bool:
    """Return whether a match is a conftest, or of a kind that a glob like `tests/*` leaves open."""
    any_kind = not Path(pattern).suffix.strip(".*")
    return match.name == "conftest.py" or (any_kind and match.suffix != ".py")


def _matches(root: Path, place: str) -> Iterator[str]:
    """Yield the matches of a glob, or the path itself if it is no glob or matches nothing."""
    matches = []
    if is_glob(place) and not (root / place).exists():
        matches = sorted(glob.glob(place, root_dir=root, recursive=True))  # noqa: PTH207
    for match in map(Path, matches):
        # pytest refuses a broken link, and takes some names for the ids of tests.
        can_be_named = (root / match).is_file() and "[" not in str(match) and "::" not in str(match)
        is_refused = _is_incidental(match, place) and not (can_be_named or (root / match).is_dir())
        if "__pycache__" not in match.parts and not is_refused:
            yield str(match)
    if not matches:
        yield place


def as_typed(root: Path, paths: Sequence[str]) -> list[str]:
    """Convert paths that start at the noxfile into pytest's arguments in the current folder."""
    here = Path.cwd()
    places = {path: Path(os.path.normpath(root / file_of(path))) for path in paths}
    whole = {place for path, place in places.items() if "::" not in path}
    typed = []
    for path, place in places.items():
        names = path.removeprefix(file_of(path))
        # Older pytest releases drop the rest of a folder when one of its files is named too.
        if whole.isdisjoint(place.parents) and not (names and place in whole):
            text = str(place.relative_to(here) if place.is_relative_to(here) else place)
            if text.startswith(("-", "@")):  # pytest would take it for an option.
                text = f"./{text}"
            typed.append(text + names)
    return typed


def from_noxfile(root: Path, typed: str) -> str:
    """Convert one of pytest's arguments into a path that starts at the noxfile."""
    return os.path.relpath(file_of(typed), root) + typed.removeprefix(file_of(typed))


def folder_of_part(basetemp: str, run: PytestRun) -> str:
    """Return the folder that this part uses in place of the user's --basetemp.

    Parts cannot share one. pytest empties the folder while other parts may be running, and the
    session fixtures of a part's workers may share results through files in it, as xdist advises.
    """
    if not run.several:
        return basetemp
    Path(basetemp).mkdir(parents=True, exist_ok=True)
    return str(Path(basetemp, str(run.number)))
