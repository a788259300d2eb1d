"""The choice that selection by usage makes for a part, and how it applies to collected tests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nox_tiers.plan.estimates import Estimates
from nox_tiers.plan.manifest import Manifest, Test
from nox_tiers.results.conditions import installed_change
from nox_tiers.results.result import ByUsage
from nox_tiers.usage.record import Recording

NO_RECORD = "it has no record"
UNREACHED = "no change reaches the code or files that were used"
MOST_REASONS = 5


class Doubt(NamedTuple):
    """A changed module that may now fail to import, unless collection shows that it still does."""

    path: str
    why: str
    loaders: Callable[[], Iterable[str]]  # This returns the tests whose processes imported it.


@dataclass
class Choice:
    """Says which of a part's recorded tests run, and which are left out.

    A test that is in neither `runs` nor `left_out` has no record, and runs.
    """

    recordings: Sequence[Recording] = ()
    made: float | None = None  # This is the Unix time of the oldest recording.
    everything: str = ""  # If no test may be left out, this says why.
    # This gives the reason for each test that runs.
    runs: dict[str, str] = field(default_factory=dict)
    left_out: set[str] = field(default_factory=set)
    # These tests failed when they were recorded, or when they last ran.
    failed: set[str] = field(default_factory=set)
    skipped: set[str] = field(default_factory=set)  # These tests skipped when they were recorded.
    # If the part must be collected even though no recorded test runs, this says why.
    collects: str = ""
    doubts: list[Doubt] = field(default_factory=list)
    is_shadow: bool = False  # All tests run, and this choice is only reported.

    def add_last_failures(self, tests: Collection[str]) -> None:
        """Run these tests too, since they failed in the last run."""
        self.runs |= dict.fromkeys(tests, "it failed last time")
        self.failed.update(tests)
        self.left_out -= self.runs.keys()


class StepChoice(NamedTuple):
    """Says what selection by usage leaves out of a pipeline's step, over all its parts."""

    why: str  # This says why the step needs a machine, and is empty if it needs none.
    left_out: set[str]
    made: float


class LeftOutStep(NamedTuple):
    """Counts the tests of a step that takes no machine, since no change reaches them."""

    tests: int
    seconds: int  # The tests usually take this long.
    recorded: int  # This is the Unix time of their record.


def reasons_to_run(choice: Choice, tests: Sequence[Test], manifest: Manifest) -> dict[str, str]:
    """Return the reason for each test that must run. The other tests are left out."""
    doubted = {
        test: f"{doubt.why}; collection does not show that {doubt.path} can be imported"
        for doubt in choice.doubts
        if doubt.path not in manifest.modules
        for test in doubt.loaders()
    }
    for recording in choice.recordings:
        if change := installed_change(recording.installed, manifest.installed):
            doubted |= dict.fromkeys(recording.tests, f"its record is out of date: {change}")
    reasons = {}
    for test in tests:
        if why := choice.everything or choice.runs.get(test.id):
            reasons[test.id] = why
        elif test.id not in choice.left_out:
            reasons[test.id] = NO_RECORD
        elif test.id in doubted:
            reasons[test.id] = doubted[test.id]
    # A test may fail only after another of its file, and would pass without it.
    next_failure: dict[str, str] = {}
    for test in reversed(tests):
        if test.id in choice.failed:
            next_failure[test.file] = test.id
        elif test.file in next_failure:
            reasons.setdefault(test.id, f"it comes before {next_failure[test.file]}, which failed")
    # A test that skipped, and is still marked to, does nothing that its group could notice.
    acting = (test for test in tests if not (test.skipped and test.id in choice.skipped))
    groups = {test.test_group: test.id for test in acting if test.test_group and test.id in reasons}
    for test in tests:
        if test.test_group and test.test_group in groups:
            reasons.setdefault(test.id, f"it shares a process with {groups[test.test_group]}")
    return reasons


def summed_up(
    choice: Choice, reasons: Collection[str], left_out: Sequence[Test], estimates: Estimates
) -> ByUsage:
    """Return what a result keeps of a choice: the tests left out, and the commonest reasons."""
    return ByUsage(
        tuple(test.id for test in left_out),
        round(sum(estimates.test(test.id) for test in left_out), 3),
        dict(Counter(reasons).most_common(MOST_REASONS)),
        choice.made,
        choice.is_shadow,
    )
