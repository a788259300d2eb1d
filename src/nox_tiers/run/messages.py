"""The messages that pass between nox and the processes in a test environment."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from nox_tiers.models.specs import LocalModel, ModelRequest
from nox_tiers.plan.manifest import Auto, Filter, KnownOutcome, Manifest, Traits
from nox_tiers.results.outcomes import FAILING, Outcome

# This variable tells a template to take its working folder off sys.path.
WITHOUT_CWD = "_NOX_TIERS_WITHOUT_CWD"
# This file lies beside a part's coverage data, and says what pytest-cov was asked to report.
COVERAGE_OPTIONS = "wanted.json"
MOST_TEXT = 1_000_000  # No text that a worker sends has more characters than this.


@dataclass(frozen=True)
class PytestRun:
    """How to call pytest. It is the same for every process of a part."""

    root: Path
    args: tuple[str, ...]
    paths: tuple[str, ...]  # The part declares these.
    narrowing: tuple[str, ...]  # The command line narrows the run to these paths or ids.
    marks: tuple[str, ...]
    keywords: tuple[str, ...]
    name: str  # The part's own folders and logs are named after this.
    shards: int
    shared: Path  # The run's processes use this folder to agree on who writes which file.
    several: bool = False  # The run has other pytest parts.
    joint_coverage: bool = False  # Its coverage is reported together with that of other parts.
    in_checkout: bool = True
    learns_devices: bool = False
    number: int = 0  # This is the part's position among those of the run.
    seed: int = 0  # This seeds whatever is drawn at random during collection.
    own_filters: tuple[Filter, ...] = ()  # These come from the suite and the part, not the tier.
    has_outer_args: bool = False  # The tier or the command line gives options that may deselect.
    usage_logs: Path | None = None  # Usage is recorded in this folder, if at all.
    has_ranks: bool = False


# nox sends these to a controller.


@dataclass(frozen=True)
class Collect:
    """The first message to a controller."""

    run: PytestRun
    # This is the most workers that can run at once, each on a whole device. With 0, the controller
    # only collects, and then exits.
    workers: int
    # Under `isolate`, it collects only these files. If the set is empty, it lists the files.
    only_files: frozenset[str] | None = None
    # For `plan` and `audit`, it reports which of these filters would deselect each test, and itself
    # deselects none.
    probes: tuple[Filter, ...] | None = None
    crashed: frozenset[str] = frozenset()  # It must not import these files and folders.
    may_benchmark: bool = True  # This is False once the part is known to have no benchmark.
    # It sends `Configured` before it collects, and takes early workers until `Proceed` comes.
    waits_for_workers: bool = False
    is_resumed: bool = False  # Passes may be carried forward from an earlier run.


class Attach(NamedTuple):
    """Tells a controller of a new worker. The two pipes to that worker come with the message."""

    worker: str


class Finish(NamedTuple):
    """Tells a controller or a worker to end its pytest session."""

    failures: int  # This many of the part's tests failed, after reruns and quarantines.
    # The remaining fields are for a controller's plugins.
    unreported: tuple[KnownOutcome, ...] = ()  # No worker's pytest has reported these outcomes.
    deselected: frozenset[str] = frozenset()  # The tests with these identities do not run here.
    complete: bool = True  # Every other test ran to its end.


# nox sends these to a worker.


class Task(NamedTuple):
    """One test to run."""

    identity: str
    file: str
    test_group: str | None = None
    models: tuple[LocalModel, ...] = ()
    reruns_left: int | None = None  # This is set if attempts in other processes used some up.
    # These variables describe the test's own claim, where one worker runs tests with different
    # claims.
    env: tuple[tuple[str, str], ...] = ()
    is_reported: bool = False  # It has passed before in this run, and plugins have been told.
    is_quarantined: bool = False


class Expected(NamedTuple):
    """A test as the controller collected it."""

    traits: Traits
    marked: bool  # The test has a devices mark.


@dataclass(frozen=True)
class Work:
    """The first message to a worker, or the one that makes a worker of a controller."""

    run: PytestRun
    name: str
    alone: bool  # It is a plain pytest process, with no controller.
    # The part's tests are not known yet, so the fields below are not set. The worker collects,
    # sends `Found`, and waits for a second `Work` that has them.
    is_early: bool = False
    only_files: frozenset[str] | None = None  # Under `isolate`, it imports only these files.
    crashed: frozenset[str] = frozenset()  # It must not import these files and folders.
    deselected: frozenset[str] = frozenset()  # It drops the tests with these identities.
    known_problems: frozenset[str] = frozenset()  # It tells its plugins of these collection errors.
    fewer_devices: bool = False  # It sees fewer devices than the controller did.
    auto: Auto = ""
    seed: str = ""  # This seeds whatever its tests draw at random.
    # A worker with fewer devices or a learned claim compares its tests with these, by identity.
    expected: Mapping[str, Expected] = field(default_factory=dict)
    # These tests have a `devices` mark, and had other parameters in a worker with fewer devices.
    # The key is a test's identity, and the value is a digest of the parameters that the controller
    # saw.
    suspects: Mapping[str, int] = field(default_factory=dict)
    # A controller that becomes a worker sets these variables before it runs any test.
    env: Mapping[str, str] = field(default_factory=dict)


class RunTasks(NamedTuple):
    """The next tests of the worker's chunk."""

    tasks: tuple[Task, ...]
    # This test comes after `tasks`, so pytest keeps its fixtures set up. Unless `is_sure`, that is
    # only a guess, and None means that there is none. A sure None means that no test will follow.
    following: Task | None
    is_sure: bool = False
    ends_chunk: bool = False  # The chunk ends with `tasks`, so `following` begins the next.


class Proceed(NamedTuple):
    """Tells a process to go on, after `Configured` or a `Finished` that awaits an answer."""


class ModelReply(NamedTuple):
    """The answer to ModelWanted."""

    model: LocalModel | None
    problem: str = ""


# nox sends this to the process that fetches a model.


class Fetch(NamedTuple):
    """Asks for a model to be downloaded or built."""

    root: Path
    model: str
    environment: str = ""  # This is the environment's name, if nox-tiers installed it.


# Both controllers and workers send these.


class Capturing(NamedTuple):
    """Hands nox the files in which pytest captures output, so that a crash cannot lose them."""


class Collecting(NamedTuple):
    """The process is about to import a test file, or the conftest of a folder."""

    file: str | None  # None means that the last import is done.
    log_size: int  # The process's log has this size now, so the import's output starts here.


class StalePreload(NamedTuple):
    """A preloaded module would have been imported differently under this project's settings."""

    module: str
    reason: str


class PluginSummary(NamedTuple):
    """What pytest's plugins printed at the end of the session."""

    text: str
    warnings: tuple[str, ...]
    shows_warnings: bool


class Halted(NamedTuple):
    """A plugin has set `session.shouldfail` or `shouldstop` in a controller.

    A worker says this in `Finished.halt` instead.
    """

    reason: str


class SessionOver(NamedTuple):
    """pytest has decided its exit status, and has only its `pytest_unconfigure` hooks left."""

    status: int


class Done(NamedTuple):
    """pytest has returned."""

    status: int  # This is pytest's exit status.
    tests: int  # It collected this many.


# A controller sends these.


class Configured(NamedTuple):
    """The controller has loaded its first conftests, and is about to collect."""

    env: Mapping[str, str]  # Conftests have set these variables for their workers.
    uncaptured: bool  # pytest does not capture output, as under -s.


class Seen(NamedTuple):
    """What a controller has seen as it collected, and so cannot change if it becomes a worker."""

    # It has read the environment variables with these names.
    variables: frozenset[str] = frozenset()
    session_hooks: bool = False  # A conftest or a plugin may look at the session as a whole.


class Collected(NamedTuple):
    """The answer to Collect."""

    manifest: Manifest
    hosts: bool  # The controller stays alive, and takes workers.
    seen: Seen | None = None  # This is None if the controller cannot become a worker.
    has_new_xdist_hooks: bool = False  # Hooks that set up workers have come since `Configured`.


# A worker sends these.


class Found(NamedTuple):
    """What an early worker has collected."""

    to_run: frozenset[str]  # These are the identities of the selected tests that no mark skips.
    variables: frozenset[str]  # Its conftests and imports have set these.
    failed_imports: tuple[KnownOutcome, ...] = ()


class Ready(NamedTuple):
    """The worker has collected, and waits for tests."""


class Started(NamedTuple):
    """The worker begins an attempt of its next test."""

    # The test's output starts at this offset in the worker's log. The worker measures it, since the
    # log may have grown by the time that nox reads this message.
    log_size: int


# These are the reasons for which a test may need another attempt. run/retries.py decides.
Trouble = Literal[
    "out_of_memory",
    "address_in_use",
    "needs_new_process",  # The process has a broken GPU context.
    "unconfirmed",  # The test skipped or differed, perhaps because of this worker's devices.
    "other_parameters",  # The test has a devices mark, and has other parameters in this worker.
]


class TorchMemory(NamedTuple):
    """The bytes that torch has reserved on one device."""

    peak: int
    now: int


class Finished(NamedTuple):
    """How the test that was last started has ended in this worker."""

    outcome: Outcome
    message: str = ""
    attempts: int = 1
    seconds: float = 0.0
    fixture_seconds: float = 0.0
    session_seconds: float = 0.0
    error: str = ""  # These exceptions failed it. `only_rerun` is matched against this text.
    trouble: Trouble | None = None
    spoils_worker: bool = False  # No further test should run in this process.
    asked_for: tuple[ModelRequest, ...] = ()  # Its file has asked for these models so far.
    properties: tuple[tuple[str, str], ...] = ()  # These come from pytest's record_property.
    halt: str = ""  # A plugin asks to stop the session for this reason.
    ran: bool = True  # This is False if the worker did not collect it as the controller did.
    torch_memory: tuple[TorchMemory, ...] = ()
    is_measured: bool = False  # nox must ask the driver about memory before the next test.
    awaits_teardown: bool = False  # See `Row.awaits_teardown`.

    @property
    def is_unconfirmed(self) -> bool:
        return self.trouble in ("unconfirmed", "other_parameters")

    @property
    def awaits_answer(self) -> bool:
        """Whether the worker now waits for `Proceed` or `Finish`."""
        failed = self.outcome in FAILING and not self.is_unconfirmed
        return failed or self.spoils_worker or self.is_measured or bool(self.halt)


class WhatNext(NamedTuple):
    """The worker must know for sure which test follows those that it has, and waits to be told."""

    orders_seen: int  # It has read this many `RunTasks`. If nox has sent more, those will answer.


class SessionEnds(NamedTuple):
    """The worker's last test is about to tear down the session fixtures."""

    failure: str = ""  # The test has already failed like this, which a crash must not hide.


class ChunkDone(NamedTuple):
    """The chunk's last test has ended, and the fixtures that the next does not need are down."""

    leaks: tuple[int, ...]  # These are the pids of live processes that no session fixture owns.


class TornDown(NamedTuple):
    """The worker has torn fixtures down outside any test."""

    error: str  # If this is empty, all of its fixtures have been torn down, and none has failed.
    last: bool = True  # These were the session's fixtures, so no test follows.


class ModelWanted(NamedTuple):
    """A test has called `models.get`."""

    request: ModelRequest


class Refused(NamedTuple):
    """No test of this part can run safely, for the reason in the message."""

    message: str


# These concern ranks.


class EarlyOutcome(NamedTuple):
    """How a test has gone on one rank before its teardown, or how an import has gone wrong."""

    outcome: Outcome
    message: str = ""
    file: str = ""  # For an import, this is its file or folder.
    error: str = ""  # This is as in `Finished`.


class SlowTeardown(NamedTuple):
    """The running test has failed in this way, and its ranks are still tearing down fixtures."""

    message: str


class RanksEnded(NamedTuple):
    """The ranks were ended because of the failure that has just been reported."""


# The process that fetches a model sends this, after any FetchProgress.


class Fetched(NamedTuple):
    """Where the model is, or why it could not be fetched."""

    path: Path | None
    problem: str = ""
    retry: bool = False
    notices: tuple[str, ...] = ()
