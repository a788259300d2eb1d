"""Finding the owners of a failed test: its suite's `owners`, or else those in CODEOWNERS."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from nox_tiers.project.git import place_in_checkout, top_of
from nox_tiers.project.paths import file_of
from nox_tiers.project.specs import Project
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.result import Result

# GitHub looks in these places, in this order, and uses the first file that it finds.
_PLACES = (".github/CODEOWNERS", "CODEOWNERS", "docs/CODEOWNERS")


def with_owners(result: Result, project: Project, checkout: Path | None) -> Result:
    """Return the result with the owners of each failed test filled in."""
    owners = Owners(project, checkout)
    rows = tuple(
        replace(row, owners=owners.of(row.id, row.suite)) if row.outcome in FAILING else row
        for row in result.tests
    )
    return replace(result, tests=rows)


class Owners:
    """Looks up the owners of tests in one checkout. CODEOWNERS is read only if it is needed."""

    def __init__(self, project: Project, checkout: Path | None = None) -> None:
        self._project, self._root = project, checkout or project.root
        self._of_file = cache(self._look_up)

    def of(self, test_id: str, suite: str) -> tuple[str, ...]:
        declared = self._project.suites.get(suite)
        return (declared.owners if declared else ()) or self._of_file(file_of(test_id))

    def _look_up(self, file: str) -> tuple[str, ...]:
        path = place_in_checkout(self._root) + file
        # The last line that matches wins.
        return next((owners for matches, owners in reversed(self._rules) if matches(path)), ())

    @cached_property
    def _rules(self) -> list[tuple[Callable[[str], bool], tuple[str, ...]]]:
        top = top_of(self._root) or self._root
        file = next((top / place for place in _PLACES if (top / place).is_file()), None)
        if not file:
            return []
        rules = []
        for line in file.read_text("utf-8-sig", "replace").splitlines():
            without_comment = re.sub(r"(?:^|\s)#.*", "", line)
            if words := re.findall(r"(?:\\.|\S)+", without_comment):
                rules.append((_matcher(words[0]), tuple(words[1:])))
        return rules


def _matcher(pattern: str) -> Callable[[str], bool]:
    """Return a test for whether a file's path matches a pattern of CODEOWNERS.

    The rules are those of .gitignore, except that `docs/*` does not reach into subfolders.
    """
    from pathspec import GitIgnoreSpec

    # To keep a last star from matching a folder, both it and the file's name are replaced by a
    # name that no folder can have.
    only_files = pattern.endswith("/*")
    try:
        spec = GitIgnoreSpec.from_lines([pattern[:-1] + "\0" if only_files else pattern])
    except (re.error, ValueError):  # GitHub also skips a line that is not valid.
        return lambda path: False
    if only_files:
        return lambda path: spec.match_file(path[: path.rfind("/") + 1] + "\0")
    return spec.match_file
