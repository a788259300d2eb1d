"""The manifest of a part: the tests that pytest collected, and what else it learned on the way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nox_tiers.models.specs import ModelRequest
from nox_tiers.project.paths import file_of
from nox_tiers.results.conditions import Installed
from nox_tiers.results.outcomes import FAILING, Outcome

MOST_TESTS = 2_000_000  # One part may have this many tests.

# Under devices="auto", a test is "measuring" while it has all devices to itself, and "learned" once
# it is packed by an earlier measurement. Any other test has "".
Auto = Literal["", "measuring", "learned"]


class Demand(NamedTuple):
    """What a `devices` mark asks for."""

    devices: int
    memory: int | None = None  # The test needs this much on each device. None means all of it.
    cpu: bool = True  # CPU cores may stand in for the devices.
    nodes: int = 1  # The test needs `devices` on each of this many hosts.


class Reruns(NamedTuple):
    """pytest-rerunfailures' settings for one test."""

    times: int = 0
    only: tuple[str, ...] = ()
    never: tuple[str, ...] = ()


class Traits(NamedTuple):
    """The facts about a test that may change with the number of devices that collection sees."""

    skip: str | None = None  # If pytest's or unittest's marks skip the test, this is the reason.
    # An xfail is "strict" if a pass, or an unexpected error, fails the test.
    xfail: Literal["lenient", "strict"] | None = None
    parameters: int = 0  # This is a digest of the parameters that are plain data.
    skips_late: bool = False  # The skip comes after the fixtures are set up, as in unittest.


class Test(NamedTuple):
    """One collected test."""

    id: str
    file: str
    demand: Demand | None = None  # This is None if the test has no `devices` mark.
    models: tuple[ModelRequest, ...] = ()
    test_group: str | None = None  # The tests of one test group must share a process.
    traits: Traits = Traits()  # These are as seen with all the hardware group's devices visible.
    reruns: Reruns = Reruns()
    hashed_shard: int = 0  # Under shard_by="hash", the shard is this modulo the number of shards.
    mistake: str | None = None  # If one of its marks is invalid, this says what is wrong.
    numbered_id: str | None = None  # This is its `identity`, if that differs from its id.
    code: int = 0  # Under devices="auto", this is a digest of the test's function.

    @property
    def identity(self) -> str:
        """A name for the test that is the same in every process of its part.

        It differs from `id` only where several tests have the same id. `identity` numbers them
        before any is deselected, so the number does not depend on what a process selects.
        """
        return self.numbered_id or self.id

    @property
    def skipped(self) -> bool:
        return self.traits.skip is not None

    @property
    def is_excused(self) -> bool:
        """Whether a mark skips the test, or expects it to fail."""
        return self.skipped or self.traits.xfail is not None


def join_ties(ties: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Return the name of a test group for each test that has a tie.

    A tie names a reason why some tests must share a process. Ties that have a test in common become
    one group, which is named after the first of them in the alphabet.
    """
    joined_to: dict[str, str] = {}

    def group_of(tie: str) -> str:
        while tie in joined_to:
            tie = joined_to[tie]
        return tie

    ties = {test: of_test for test, of_test in ties.items() if of_test}
    for of_test in ties.values():
        first, *others = sorted(set(map(group_of, of_test)))
        joined_to |= dict.fromkeys(others, first)
    return {test: group_of(of_test[0]) for test, of_test in ties.items()}


class KnownOutcome(NamedTuple):
    """An outcome that is known without running anything, such as a module's failed import."""

    id: str
    outcome: Outcome
    message: str


class Filter(NamedTuple):
    """One -m or -k option, with its expression."""

    option: str
    expression: str


class Probed(NamedTuple):
    """What `plan` and `audit` need in order to explain one test's selection."""

    fails: frozenset[Filter]  # These filters would deselect the test.
    parameters: tuple[str, ...]  # Each is written as name=value.
    always_skipped: bool
    pytest_id: str  # This starts at pytest's rootdir, whereas our ids start at the noxfile.


@dataclass(frozen=True)
class Manifest:
    """What collecting one part found."""

    tests: tuple[Test, ...] = ()
    known_outcomes: tuple[KnownOutcome, ...] = ()
    deselected: tuple[str, ...] = ()  # These tests were collected, and then deselected.
    files: tuple[str, ...] = ()  # Under `isolate`, these files were listed but not imported.
    env: Mapping[str, str] = field(default_factory=dict)  # Conftests set these for their workers.
    probed: Mapping[str, Probed] = field(default_factory=dict)
    import_seconds: Mapping[str, float] = field(default_factory=dict)  # The keys are test files.
    start_seconds: float = 0.0  # Collecting took this long in all, and each worker will repeat it.
    maxfail: int = 0
    verbosity: int = 0  # This is pytest's, which is negative under -q.
    uncaptured: bool = False  # pytest does not capture output, as under -s.
    objection: str = ""  # If pytest fails the session whatever its tests do, this says why.
    # Under --resume, this names an option or a hook that may judge the part's tests as a whole.
    may_fail_session: str = ""
    # Of the environment variables that name the job, collection read these.
    reads: frozenset[str] = frozenset()
    # These are digests of the modules outside the noxfile's folder, if no git checkout covers them.
    outside: Mapping[str, str] = field(default_factory=dict)
    modules: frozenset[str] = frozenset()  # These project files were imported without an error.
    # These are the environment's packages at the time when collection began.
    installed: Installed = Installed()  # noqa: RUF009
    # No test is selected, although the suite's own -k and -m select some.
    emptied_from_outside: bool = False
    # If no test is selected, these are all the part's files that are named like test files. They
    # include the files that pytest was told to pass over.
    test_files: tuple[str, ...] = ()
    one_process: bool = False  # One process must run all tests, as a plugin does not work in xdist.

    @property
    def failed_imports(self) -> list[KnownOutcome]:
        return [known for known in self.known_outcomes if known.outcome in FAILING]

    @property
    def imported(self) -> tuple[str, ...]:
        """The files that were imported without a skip or an error, so their tests are known."""
        broken = {file_of(known.id) for known in self.known_outcomes}
        return tuple(file for file in self.import_seconds if file not in broken)
