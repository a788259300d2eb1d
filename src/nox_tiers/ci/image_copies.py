"""Checks that the copy of the project in a container image is the code of this build.

A stale image would plan, test or judge other code, and could pass where the checkout fails.
"""

from __future__ import annotations

import filecmp
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from nox_tiers.errors import MachineFault, UserError
from nox_tiers.plan.changes.decisions import matches
from nox_tiers.plan.changes.own_paths import SETTINGS, OwnPaths
from nox_tiers.plan.job import Job
from nox_tiers.project.fingerprint import files_in, is_code
from nox_tiers.project.git import git, top_of
from nox_tiers.project.paths import PathIndex
from nox_tiers.wording import listing

# Compilers and installers write these, so an image may have them although no .gitignore says so.
_BUILD_OUTPUT = re.compile(r"\.(?:so(?:\.\d+)*|pyd|pyc|o|a|dylib|dll|cubin|whl)$|\.dist-info/")


def refuse_stale_copy(root: Path, checkout: Path | None, jobs: Iterable[Job] = ()) -> None:
    """Raise an error if the project in `root` differs from the checkout.

    The error is a MachineFault, since another agent may have the right image. `jobs` are those that
    are about to run. There are none in a step that only plans or judges the build.
    """
    if not checkout:
        return
    if not (checkout / "sessions").is_dir():
        raise UserError(f"--checkout {checkout} has no sessions/; give the noxfile's folder")
    if not checkout.samefile(root) and (stale := sorted(_stale_files(root, checkout, [*jobs]))):
        raise MachineFault(
            f"the project in {root} is not that of this build: it differs in {listing(stale)}; "
            "build the image from this commit, and list in .gitignore any file that the image adds"
        )


def _stale_files(copy: Path, checkout: Path, jobs: Sequence[Job]) -> Iterator[str]:
    """Yield the files that show the copy to be stale. An image may omit files, and add its own."""
    files = PathIndex({*files_in(copy), *files_in(checkout)})
    places, own_paths = {"sessions"}, OwnPaths(checkout)
    for job in jobs:
        places.update(SETTINGS, own_paths.code(job))
    of_the_jobs = {file for place in places for file in files.under(place)}
    ignored_by_tier = [set(matches(ignore, files)) for ignore in {job.tier.ignore for job in jobs}]
    only_in_copy = []
    for file in files.under("."):
        # A test may read any file that its tier does not ignore. A step that runs no jobs has no
        # tiers here, so every file counts as ignored, and only code is compared.
        is_ignored = all(file in ignored for ignored in ignored_by_tier)
        if is_ignored and file not in of_the_jobs and not is_code(file):
            continue
        if not os.path.lexists(checkout / file):
            only_in_copy.append(file)
        elif (copy / file).is_file() and (checkout / file).is_file():
            if not filecmp.cmp(copy / file, checkout / file, shallow=False):
                yield file
        elif file in of_the_jobs and file.endswith(".py") and (copy / _top_folder(file)).is_dir():
            yield file
    if only_in_copy:
        yield from _deleted_among(only_in_copy, checkout)


def _deleted_among(files: Collection[str], checkout: Path) -> Iterable[str]:
    """Return those of the image's extra files that the project once had, or may have had."""
    if git(checkout, "rev-parse", "--is-shallow-repository") == "false\n":
        log = ("log", "--diff-filter=D", "--no-renames", "--name-only", "--relative", "--format=")
        deleted = git(checkout, *log, "-z")
        if deleted is not None:
            return set(files).intersection(deleted.split("\0"))
    # Without the history, a deleted file cannot be told from one that the image added. So only
    # build output, and what the project ignores, is taken for the image's own.
    return _not_ignored([file for file in files if not _BUILD_OUTPUT.search(file)], checkout)


def _not_ignored(files: Iterable[str], checkout: Path) -> Iterator[str]:
    """Yield the files that no .gitignore names. This needs no git, which an image may lack."""
    from pathspec import GitIgnoreSpec

    @cache
    def rules_in(folder: Path) -> GitIgnoreSpec:
        try:
            text = (folder / ".gitignore").read_text("utf-8-sig", "replace")
        except OSError:
            text = ""
        return GitIgnoreSpec.from_lines(text.splitlines())

    checkout = checkout.resolve()
    top = top_of(checkout) or checkout
    for file in files:
        path = checkout / file
        folders = (folder for folder in path.parents if folder.is_relative_to(top))
        if not any(rules_in(folder).match_file(path.relative_to(folder)) for folder in folders):
            yield file


def _top_folder(file: str) -> str:
    return file.partition("/")[0] if "/" in file else "."
