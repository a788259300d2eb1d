"""Reporting on --swap-model: which tests got the other model, and how they did without it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nox_tiers.advice.model_ids import ModelIds
from nox_tiers.models.specs import ModelSpec
from nox_tiers.project.specs import Project
from nox_tiers.results.history import local
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.result import Fault, Note, Result, Row, Swap
from nox_tiers.units import count_of
from nox_tiers.wording import listing


def swap_findings(
    project: Project, swaps: Mapping[str, str], rows: Sequence[Row]
) -> Iterator[Fault | Note]:
    """Yield a note on the tests that a swap missed or broke, and a fault if it reached none."""
    model_ids = ModelIds(project.root, project.models)
    mentions = list(model_ids.of_tests({row.id: row.id for row in rows if "::" in row.id}))
    for old, new in swaps.items():
        reached = [row for row in rows if row.swapped and new in row.models]
        reached_ids = {row.id for row in reached}
        missed: dict[str, None] = {}
        for test, mention in mentions:
            # If the model's id is a parameter of a test that did get the new model, the test must
            # have passed that id to `models.get`. So the id is not really hard-coded.
            uses_fixture = mention.parameter and test in reached_ids
            if mention.model == old and mention.hard_coded and not uses_fixture:
                missed[test] = None
        remedy = "have them take it from the `model` or `models` fixture"
        if missed:
            yield Note(
                f"the swap cannot reach {count_of(len(missed), 'test')}, where {old} is "
                f"hard-coded; {remedy}: {listing(missed, most=200)}"
            )
        explained = {row.suite for row in rows if row.id in missed}
        unexplained = [row for row in rows if row.suite not in explained]
        if suspects := _tests_that_may_hard_code(project, old, unexplained):
            yield Note(
                f"some tests may hard-code {old}, since their suite or command lists it in "
                f"models=, and the swap cannot reach those; {remedy}: {listing(suspects, most=200)}"
            )
        if not reached:
            yield Fault(
                f"--swap-model {old}={new} reached no test: none here got {old} from a fixture"
            )
        yield from _likely_causes(project.models[old], project.models[new], reached)


def _tests_that_may_hard_code(project: Project, model: str, rows: Sequence[Row]) -> list[str]:
    """Return the tests that got no model from a fixture, although `models=` lists this one.

    Such a test probably loads the model itself, in a way that reading its source cannot show.
    """
    suites = {name for name, suite in project.suites.items() if model in suite.models}
    suites -= {row.suite for row in rows if row.swapped}
    commands = {
        f"{suite.name}::{command.name}"
        for suite in project.suites.values()
        for command in suite.commands
        if model in command.models
    }
    ids = (row.id for row in rows if row.id in commands or (row.suite in suites and not row.models))
    return list(dict.fromkeys(ids))


def _likely_causes(old: ModelSpec, new: ModelSpec, reached: Sequence[Row]) -> Iterator[Note]:
    """If tests failed with the new model, yield a note on what it lacks that the old one has."""
    failed = dict.fromkeys(row.id for row in reached if row.outcome in FAILING)
    gaps = []
    if lacking := old.abilities - new.abilities:
        gaps.append(f"lacks {listing(sorted(lacking))} (needs=)")
    if old.max_len and new.max_len and new.max_len < old.max_len:
        gaps.append(f"has a max_len of {new.max_len}, not {old.max_len} (min_len=)")
    if failed and gaps:
        yield Note(
            f"{count_of(len(failed), 'test')} failed with {new.id}, which {' and '.join(gaps)}; "
            f"say in the `model` mark what each one needs: {listing(failed)}"
        )


def compare_with_unswapped(result: Result, root: Path) -> Result:
    """Add to the result how each swapped test did in its last local run without a swap."""
    swapped = [row for row in result.tests if row.swapped]
    if not swapped:
        return result
    wanted = set(map(_key, swapped))
    before: dict[tuple[str, str, str], Row] = {}
    for earlier in local.latest_first(root):
        for row, _ in local.rows_that_ran([earlier]):
            if _key(row) in wanted:
                before.setdefault(_key(row), row)
        if len(before) == len(wanted):
            break
    swaps = []
    for row in swapped:
        old = before.get(_key(row))
        outcome, seconds = (old.outcome, old.seconds) if old else (None, None)
        swaps.append(Swap(row.id, row.suite, outcome, row.outcome, seconds, row.seconds))
    return replace(result, swaps=tuple(swaps))


def _key(row: Row) -> tuple[str, str, str]:
    return row.id, row.suite, row.hardware
