"""Asks git which files have changed. Where git cannot tell, every job runs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from nox_tiers.plan.changes.decisions import Changes
from nox_tiers.project.fingerprint import files_in
from nox_tiers.project.git import git
from nox_tiers.project.paths import PathIndex
from nox_tiers.project.specs import CI_RESULTS

USUAL_BASES = ("origin/HEAD", "origin/main", "origin/master", "main", "master")
_LEFT_BY_RUNS = frozenset({"__pycache__", CI_RESULTS})  # Files in these folders are no change.


def commit_of(root: Path, names: Sequence[str]) -> str | None:
    """Return the commit of the first of these refs that git knows."""
    for name in names:
        revision = f"{name}^{{commit}}"
        if commit := git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", revision):
            return commit.strip()
    return None


def files_of(root: Path) -> list[str]:
    """Return the checkout's files that git does not ignore, with paths that start at `root`."""
    listed = git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", ":/")
    if not listed or git(root, "check-ignore", "--quiet", ".") is not None:
        return list(files_in(root))
    return [file for file in listed.split("\0") if file and not _is_left_by_a_run(file)]


def _is_left_by_a_run(file: str) -> bool:
    return not _LEFT_BY_RUNS.isdisjoint(file.split("/"))


def differences_since(root: Path, bases: Sequence[str]) -> Changes:
    """Return what has changed since this branch left the first of `bases` that exists.

    Uncommitted and untracked files count too.
    """
    root = root.resolve()
    if (top := git(root, "rev-parse", "--show-toplevel")) is None:
        return Changes(doubt="git cannot tell what changed: it is missing, or finds no checkout")
    if not (base := commit_of(root, bases)):
        return Changes(doubt=f"git cannot tell what changed: it knows no {' or '.join(bases)}")
    if not (fork := git(root, "merge-base", base, "HEAD")):
        return Changes(
            doubt="git cannot tell what changed: the history is too shallow, or unrelated"
        )
    checkout = Path(top.removesuffix("\n"))
    merge_base = fork.strip()
    # With --no-renames, a moved file counts both where it was and where it is.
    options = ("--name-only", "--no-renames", "--ignore-submodules=none", "-z")
    tracked = git(checkout, "diff", *options, merge_base, "--")
    untracked = git(checkout, "ls-files", "--others", "--exclude-standard", "-z")
    if tracked is None or untracked is None:
        return Changes(doubt="git cannot tell what changed: its diff failed")
    names = filter(None, (tracked + untracked).split("\0"))
    files = [os.path.relpath(checkout / name, root) for name in names]
    index = PathIndex(file for file in files if not _is_left_by_a_run(file))
    return Changes(index, merge_base=merge_base)
