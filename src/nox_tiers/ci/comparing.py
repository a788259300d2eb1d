"""Compares a build with the history, to say whose failure it is and when the test last passed.

A stored result counts even if some of its tests did not run, as is usual in a red build. It is then
evidence only about the tests that did run.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from nox_tiers.ci.plan import BuildPlan
from nox_tiers.plan.resolving import with_included
from nox_tiers.project.specs import Project
from nox_tiers.results.comparing import compare, key_across_tiers
from nox_tiers.results.history.format import Summary
from nox_tiers.results.history.store import HistoryStore
from nox_tiers.results.history.summaries import last_passes, passing_in
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.result import Comparison, Result, Row
from nox_tiers.wording import listing

_MOST_SUMMARIES = 300  # The search for a merge base or a last pass goes back this many results.


@dataclass(frozen=True)
class _Base:
    """A stored result that a build is compared with."""

    result: Result
    is_whole: bool

    @property
    def commit(self) -> str:
        return next((run.info.commit for run in self.result.runs if run.info.commit), "")

    def compared_with(self, result: Result, where: str, checkout: Path) -> Comparison:
        name = f"{listing(tier.name for tier in self.result.tiers)} {where}"
        if self.commit:
            name += f" ({self.commit})"
        if self.is_whole:
            return compare(result, self.result, name, checkout)
        # The stored build did not run everything, so a test that it lacks need not be new.
        known = {key_across_tiers(row) for row in self.result.tests if row.outcome != "not_run"}
        rows = tuple(
            row for row in result.tests if row.outcome in FAILING or key_across_tiers(row) in known
        )
        comparison = compare(replace(result, tests=rows), self.result, name, checkout)
        return replace(comparison, new=(), vanished=())

    def passed_among(self, rows: Sequence[Row]) -> list[str]:
        """Return the ids of those rows that passed here, in whichever tier."""
        tiers = dict.fromkeys(row.tier for row in self.result.tests)
        in_each_tier = [replace(row, tier=tier) for row in rows for tier in tiers]
        return [row.id for row in passing_in(self.result, in_each_tier)]

    def fixed_among(self, rows: Sequence[Row]) -> set[str]:
        """Return the ids of those rows that passed here, or that were removed."""
        failed = {row.id for row in self.result.tests if row.outcome in FAILING}
        candidates = {row.id for row in rows} if self.is_whole else set(self.passed_among(rows))
        return candidates - failed


def compare_with_history(
    store: HistoryStore, project: Project, plan: BuildPlan, result: Result, checkout: Path
) -> Comparison | None:
    """Return how the build differs from the history, or None if that has nothing to compare."""
    stored = store.summaries(_MOST_SUMMARIES)
    summaries = {name: summary for name, summary in stored.items() if summary.in_ci}
    failing = result.failed_rows
    if plan.is_of_default_branch:
        # A verdict that is run again must not find its own build.
        began = plan.planned_at or time.time()
        earlier = {name: summary for name, summary in summaries.items() if summary.began < began}
        if not (base := _find_base(store, [earlier], plan.tiers)):
            return None
        comparison = base.compared_with(result, "as it last ran", checkout)
        return replace(comparison, last_passed=last_passes(failing, earlier, store.results))

    tiers = _closest_tiers_first(project, plan)
    by_commit = _by_commit(summaries)
    base = _find_base(store, (by_commit.get(commit, {}) for commit in plan.base_commits), tiers)
    if not base:
        base = _find_base(store, reversed(by_commit.values()), tiers)
        if not base and (whole := store.base_among(tiers)):
            base = _Base(whole, is_whole=True)
        return base.compared_with(result, "on the default branch", checkout) if base else None

    is_merge_base = base.commit[:12] == plan.base_commits[0]
    where = "at your merge base" if is_merge_base else "shortly before your merge base"
    comparison = base.compared_with(result, where, checkout)
    # Only a commit after the merge base can have a fix that a rebase would bring.
    commits = list(by_commit)
    later = commits[commits.index(base.commit[:12]) + 1 :]
    candidates = [by_commit[commit] for commit in later if commit not in plan.base_commits]
    newest = _find_base(store, reversed(candidates), [tier.name for tier in base.result.tiers])
    fixed = newest.fixed_among(failing) if newest else set()
    return replace(
        comparison,
        is_merge_base=is_merge_base,
        mended_since=tuple(test for test in comparison.also_failing if test in fixed),
        last_passed=dict.fromkeys(base.passed_among(failing), base.commit),
    )


def _closest_tiers_first(project: Project, plan: BuildPlan) -> list[str]:
    """Return the build's tiers, then the tiers that include them, then all others."""
    wider = [
        tier for tier in project.tiers if {*with_included(tier, project.tiers)} & {*plan.tiers}
    ]
    return [*plan.tiers, *wider, *project.tiers]


def _by_commit(summaries: Mapping[str, Summary]) -> dict[str, dict[str, Summary]]:
    """Return the summaries of each commit, oldest commit first.

    A commit is dated by its first build, so that rebuilding an old one does not make it the newest.
    """
    by_commit: dict[str, dict[str, Summary]] = {}
    for name in sorted(summaries, key=lambda name: summaries[name].began):
        by_commit.setdefault(summaries[name].commit[:12], {})[name] = summaries[name]
    return by_commit


def _find_base(
    store: HistoryStore, choices: Iterable[Mapping[str, Summary]], tiers: Sequence[str]
) -> _Base | None:
    """Return the result to compare with, or None if there is none.

    Each choice is a set of summaries, such as those of one commit. The choices are tried in order,
    and for each of them the tiers. Of several results of one tier, the last written is taken.
    """
    for summaries, wanted in product(choices, tiers):
        names = [name for name, summary in summaries.items() if summary.has_tier(wanted)]
        # Names sort by time, and a verdict writes its result after the attempts that it replaced.
        if names and (result := store.results([max(names)]).get(max(names))):
            return _Base(result, summaries[max(names)].is_whole)
    return None
