"""--swap-model: which tests a swap reached, and how they fared before."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nox_tiers.advice.code_reading import hard_coded
from nox_tiers.records.paths import file_of
from nox_tiers.records.project import Project
from nox_tiers.records.result import Fault, Note, Result, Row, Swap
from nox_tiers.records.wording import listing
from nox_tiers.results import history


def swap_findings(
    project: Project, swaps: Mapping[str, str], rows: Sequence[Row]
) -> Iterator[Fault | Note]:
    by_file: dict[str, list[str]] = {}
    for row in rows:
        by_file.setdefault(file_of(row.id), []).append(row.id)
    written = [each for file in by_file for each in hard_coded(project.root, file, swaps)]
    for old, new in swaps.items():
        reached = {row.id for row in rows if row.swapped and new in row.models}
        declaring = {name for name, suite in project.suites.items() if old in suite.models}
        fixed = dict.fromkeys(
            t for w in written if w.model == old for t in w.concerns(by_file[w.file])
        )
        # A suite that lists the model has tests that load it, perhaps through a helper.
        unseen = declaring - {row.suite for row in rows if row.id in fixed or row.id in reached}
        fixed |= dict.fromkeys(row.id for row in rows if row.suite in unseen and not row.models)
        if fixed:
            yield Note(
                f"the swap cannot reach these, which hard-code {old}; have them take it from the "
                f"`model` or `models` fixture: {listing(fixed, most=200)}"
            )
        if not reached:
            yield Fault(
                f"--swap-model {old}={new} reached no test: none here got {old} from a fixture"
            )


def compare_with_unswapped(result: Result, root: Path) -> Result:
    swapped = [row for row in result.tests if row.swapped]
    lacking = {(row.id, row.suite) for row in swapped}
    before: dict[tuple[str, str], Row] = {}
    for earlier in history.latest_first(root):
        for row in earlier.tests:
            if (row.id, row.suite) in lacking and row.attempts and not row.swapped:
                before.setdefault((row.id, row.suite), row)
        if len(before) == len(lacking):
            break
    swaps = []
    for row in swapped:
        old = before.get((row.id, row.suite))
        outcome, seconds = (old.outcome, old.seconds) if old else (None, None)
        swaps.append(Swap(row.id, row.suite, outcome, row.outcome, seconds, row.seconds))
    return replace(result, swaps=tuple(swaps))
