"""Translates the rules by which changed files ran an old step into `sources` or `if_changed`.

Where a rule has no exact translation, the step runs for more changes than before, never for fewer.
"""

from __future__ import annotations

import glob
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from nox_tiers.ci.importing.documents import Entry
from nox_tiers.project.paths import is_glob

# This splits a regular expression into its plain start and the rest. A dot counts as plain text.
_PLAIN_START = re.compile(r"\^?((?:(?:[\w/ -]|\\[./_+-]|\.)(?![*?{+]))*)(.*)", re.DOTALL)


def as_sources(dependencies: Iterable[str], root: Path) -> list[str]:
    """Return `source_file_dependencies` as `sources`.

    In the old list an exclusion wins wherever it stands, so exclusions come last. Exclusions alone
    matched no file, but as `sources` they would match all other files, so they are dropped.
    """
    entries = dict.fromkeys(entry.strip() for entry in dependencies if entry.strip("! "))
    included = [_with_longer_names(entry, root) for entry in _included(entries)]
    return included + _excluded(entries) if included else []


def _included(sources: Iterable[str]) -> list[str]:
    return [source for source in sources if not source.startswith("!")]


def _excluded(sources: Iterable[str]) -> list[str]:
    return [source for source in sources if source.startswith("!")]


def _with_longer_names(path: str, root: Path) -> str:
    """Add a * to a path that may be meant as a prefix, as `vllm/sampling` for `sampling_params`."""
    if path.endswith("/") or is_glob(path):
        return path
    names = glob.glob(f"{path}*", root_dir=root)  # noqa: PTH207 - pathlib would change the names.
    return path if names == [path] or (not names and "." in Path(path).name) else f"{path}*"


def run_all_sources(config: Entry, notes: list[str]) -> list[str]:
    """Return as sources vLLM's run_all_patterns, which are regexes for the start of a path."""
    sources = []
    for key, sign in (("run_all_patterns", ""), ("run_all_exclude_patterns", "!")):
        for pattern in config.texts(key):
            source, is_exact = _as_glob(pattern)
            if is_exact or not sign:
                sources.append(sign + source)
            if not is_exact:
                note = f"{pattern} has no exact glob, so steps now run for more changes"
                notes.append(f"{config.place(key)}: {note}")
    return sources if config.texts("run_all_patterns") else []


def _as_glob(pattern: str) -> tuple[str, bool]:
    """Return a glob that matches all that the pattern does, and whether it matches only that."""
    match = _PLAIN_START.fullmatch(pattern)
    assert match
    start, rest = match.groups()
    if "|" in rest:
        return "*", False
    text = re.sub(r"(?<!\\)\.$", "?", start).replace("\\", "")
    is_whole = rest == "$" or text.endswith("/")
    return text if is_whole else f"{text}*", rest in ("", "$", ".*", ".*$")


def either(lists: Sequence[Sequence[str]]) -> list[str]:
    """Return sources that match whatever any of the lists matches.

    One list's exclusion is dropped if it might hide a file that another list includes.
    """
    exclusions = []
    for exclusion in _excluded(chain(*lists)):
        others = chain(*(sources for sources in lists if exclusion not in sources))
        if not any(_may_overlap(exclusion[1:], source) for source in _included(others)):
            exclusions.append(exclusion)
    return list(dict.fromkeys([*_included(chain(*lists)), *exclusions]))


def _may_overlap(one: str, other: str) -> bool:
    first, second = (re.split(r"[*?[]", pattern)[0] for pattern in (one, other))
    return first.startswith(second) or second.startswith(first)


def as_if_changed(sources: Sequence[str]) -> dict[str, list[str]]:
    """Return sources as Buildkite's own `if_changed`, for a raw step."""
    globs: dict[str, list[str]] = {}
    for source in sources:
        path = source.removeprefix("!")
        patterns = [f"{path}**"] if path.endswith("/") else [path, f"{path}/**"]
        globs.setdefault("include" if path == source else "exclude", []).extend(patterns)
    return globs
