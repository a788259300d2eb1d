"""Finds the tests that a suite must run after all, since an included suite took and skipped them.

Collection cannot show that a test will call `pytest.skip()`. Under the included suite's variables
or arguments it may do so, and under those of the including suite it may fail.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nox_tiers.plan.job import Job, Part
from nox_tiers.plan.manifest import Manifest, Test
from nox_tiers.plan.routing import RoutedTest
from nox_tiers.plan.selecting import Share
from nox_tiers.results.outcomes import Outcome
from nox_tiers.results.result import Row
from nox_tiers.usage.choice import Choice, reasons_to_run


class IncludedPart(NamedTuple):
    """What a part of an included suite did with its tests."""

    share: Share
    rows: Mapping[str, Row]
    choice: Choice | None  # This is what selection by usage decided for it.


def settings_of(job: Job, part: Part) -> object:
    """Return what may make a test skip in one part, and not in another on the same group."""
    return job.environment, job.suite.setup, part.env, part.args, part.cwd, part.cwd_on_path


def skipped_by_included(
    fallbacks: Sequence[RoutedTest],
    included: Sequence[IncludedPart],
    manifest: Manifest,
    choice: Choice | None,
) -> list[RoutedTest]:
    """Return the fallbacks that the included parts have only skipped, or have only xfailed.

    If usage left a test out of an included part, the record says whether it skips there. It then
    runs only if `choice`, which is the including part's, says that a change reaches it.
    """
    outcomes: dict[str, set[Outcome]] = {}
    skipped_when_recorded = set()
    # If the including part has a record of a test, it has had to run that test before.
    ran_here_before = set(choice.runs if choice else ())
    for share, rows, their_choice in included:
        left_out = set(share.by_usage.held if share.by_usage else ())
        skipping = ran_here_before.union(their_choice.skipped if their_choice else ())
        for test, *_ in (*share.routing.runnable, *share.routing.fallbacks):
            if test.id in rows:
                outcomes.setdefault(test.identity, set()).add(rows[test.id].outcome)
            elif test.id in left_out and test.id in skipping:
                skipped_when_recorded.add(test.identity)
    unrun = [routed.test for routed in fallbacks if routed.test.identity in skipped_when_recorded]
    reached = reasons_to_run(choice, unrun, manifest) if choice else {test.id for test in unrun}

    def must_run(test: Test) -> bool:
        if test.identity not in outcomes:
            return test.id in reached
        # If it has an xfail mark, the included suite was as strict as this one would be.
        excuses = {"skipped"} if test.traits.xfail else {"skipped", "xfailed"}
        return outcomes[test.identity] <= excuses

    # The tests that must share a process with such a test run with it.
    wanted = {test.test_group or test.id for test, *_ in fallbacks if must_run(test)}
    return [routed for routed in fallbacks if (routed.test.test_group or routed.test.id) in wanted]
