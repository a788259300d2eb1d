"""The records that a run leaves. These classes are the format of result.json and events.jsonl.

Stored files must keep opening, so a field keeps its name, and a new field needs a default.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nox_tiers.plan.timings.format import DeviceUse
from nox_tiers.results.conditions import Installed
from nox_tiers.results.outcomes import FAILING, Outcome
from nox_tiers.seeds import Seeds

FORMAT = 1

Status = Literal["passed", "failed", "over_budget", "interrupted", "error"]

# Only stored results have "spare", which was a worker that started before its device was free.
Activity = Literal["collect", "spare", "start", "run", "install", "setup", "fetch", "lease"]
# Only these activities count against a budget.
ON_THE_CLOCK: frozenset[Activity] = frozenset({"collect", "start", "run"})

# These options of pytest's leave tests out, as -k and -m do.
_DESELECTING = frozenset({"--deselect", "--ignore", "--ignore-glob"})

PartKey = tuple[str, str, str, int]  # The tier, the suite, the hardware group and the part's index.
RowKey = tuple[str, str, str, str, int]  # A test's id, followed by its PartKey.


@dataclass(frozen=True, slots=True)
class EarlierAttempt:
    """An attempt that a later one replaced. Reruns within one process count as one attempt."""

    outcome: Outcome
    start: float
    seconds: float
    worker: str
    devices: tuple[str, ...] = ()
    memory: int = 0  # This means the same as `Row.memory`.


class ShardOfSplit(NamedTuple):
    """One shard of one way to split a part's tests."""

    shard_id: int
    num_shards: int
    split: str  # This is the part's `Selected.digest`.


@dataclass(frozen=True, slots=True)
class Row:
    """How one test ended. A command, or a file that did not import, also has one row."""

    id: str
    tier: str
    suite: str
    hardware: str
    part: int
    outcome: Outcome
    attempts: int = 0
    seconds: float = 0.0
    devices: tuple[str, ...] = ()
    message: str = ""
    start: float | None = None  # In seconds since the run began.
    worker: str | None = None
    fixture_seconds: float = 0.0  # The share of `seconds` that set up module and class fixtures.
    session_seconds: float = 0.0  # The share that set up session and package fixtures.
    models: tuple[str, ...] = ()
    swapped: bool = False  # --swap-model replaced one of its models.
    resumed: bool = False  # The row was carried forward from an earlier run.
    run: str = ""  # The id of the run that produced the row.
    memory: int = 0  # The bytes that it claimed on each device, or 0 for the whole device.
    peak_memory: int | None = None  # The most that it used on any one device, if that was measured.
    all_devices: bool = False  # It got all devices, because with fewer it skipped or differed.
    properties: tuple[tuple[str, str], ...] = ()  # These come from pytest's record_property.
    learned: bool = False  # Its claim was learned from earlier runs, and not declared.
    device_use: DeviceUse | None = None  # What devices="auto" has measured of it so far.
    neighbours: bool = False  # It failed while other workers were running on the same host.
    owners: tuple[str, ...] = ()  # Only a test that failed has its owners recorded.
    earlier: tuple[EarlierAttempt, ...] = ()  # The oldest is first. `seconds` leaves them out.
    failed_in: ShardOfSplit | None = None  # Set if it failed in a shard, so a retry is recognised.
    # Shared fixtures were still set up after it, and their teardown might yet fail. This stays set
    # on a worker's last row only if that teardown never ended, as when the run was killed.
    awaits_teardown: bool = False

    @property
    def key(self) -> RowKey:
        return self.id, self.tier, self.suite, self.hardware, self.part

    @property
    def part_key(self) -> PartKey:
        return self.tier, self.suite, self.hardware, self.part

    @property
    def job_key(self) -> tuple[str, str, str]:
        return self.tier, self.suite, self.hardware

    @property
    def shared_seconds(self) -> float:
        """The time in which it set up fixtures that other tests use too."""
        return self.fixture_seconds + self.session_seconds

    @property
    def own_seconds(self) -> float:
        return self.seconds - self.shared_seconds

    @property
    def is_of_whole_part(self) -> bool:
        """Whether the row stands for a suite's setup or a whole part, and so names no path."""
        return self.id in (f"{self.suite}::setup", f"{self.suite}::part {self.part}")


@dataclass(frozen=True, slots=True)
class HostUse:
    """How much CPU and RAM a worker and its descendants used during a span."""

    cpu_seconds: float
    crowded_seconds: float  # The time that they spent waiting for a free core.
    ram: int  # The peak, in bytes.


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of time in which the run did, or waited for, one thing."""

    activity: Activity
    start: float
    end: float
    label: str = ""
    tier: str | None = None  # None means that the work served the whole run.
    suite: str | None = None
    hardware: str | None = None
    worker: str | None = None
    devices: tuple[str, ...] = ()
    host_use: HostUse | None = None


@dataclass(frozen=True)
class Fault:
    """Something that fails the run, but is not the outcome of any test."""

    message: str
    retry: bool = False  # The machine or the model hub is to blame, so a retry may help.
    part: PartKey | None = None  # If this is set, --resume carries no pass of that part forward.
    step: str = ""  # The step of a build that the fault is about, if no run names that step.
    shard: int = 0  # The shard of that step.
    suites: tuple[str, ...] = ()  # --resume carries no pass of these suites forward.


@dataclass(frozen=True)
class Note:
    """Something that the user should know, and that does not fail the run."""

    message: str


@dataclass(frozen=True)
class JobInfo:
    """A job that a run set out to do."""

    tier: str
    suite: str
    hardware: str
    parts: dict[int, str]  # The label of each part, by its index.
    budget_seconds: float | None = None
    prerequisites: tuple[int, ...] = ()  # These parts run only because other parts need them.
    declarations: dict[int, str] = field(default_factory=dict)  # A digest for each part.
    cluster: str = ""  # `--on` this cluster can run the job.

    @property
    def key(self) -> tuple[str, str, str]:
        return self.tier, self.suite, self.hardware


@dataclass(frozen=True)
class TierInfo:
    """A tier's budget, as it was declared at the time of a run."""

    name: str
    budget_seconds: float | None = None
    over_budget: Literal["warn", "fail"] = "warn"


@dataclass(frozen=True)
class RunInfo:
    """What a run set out to do. This is the first line of its journal."""

    id: str
    began: float  # In Unix time.
    machine: str
    tiers: tuple[TierInfo, ...]
    jobs: tuple[JobInfo, ...]
    devices: tuple[str, ...] = ()
    device_memory: tuple[int, ...] = ()
    gpus: int = 0  # How many of `devices` are GPUs. The rest are CPU cores.
    step: str = ""  # The key of the generated CI step, if the run is one.
    shard_id: int = 0
    num_shards: int = 1
    named_hardware: bool = False  # The user chose a hardware group, so a rerun must name it too.
    is_of_tier: bool = True  # The nox session was a tier's, and not a suite's or a group's.
    is_piece_of_tier: bool = False  # A tier's session was given --suite or --hardware.
    paths: tuple[str, ...] = ()  # The paths that narrowed the run. Under --lf, what had failed.
    filters: tuple[str, ...] = ()  # The -k and -m options, as they were given.
    pytest_args: tuple[str, ...] = ()  # All other arguments for pytest.
    prefix: str = ""  # What the project puts before the names of its sessions.
    code: str = ""  # A digest of the project's files.
    commit: str = ""
    addopts: str = ""  # PYTEST_ADDOPTS, with PYTHONWARNINGS written as -W options.
    held: tuple[str, ...] = ()  # One sentence for each thing that was not run, on purpose.
    held_jobs: tuple[tuple[str, str, str], ...] = ()  # The jobs that --changed did not run.
    swaps: dict[str, str] = field(default_factory=dict)  # The models that --swap-model replaced.
    # Under --reproduce, `paths` lists the replayed tests, and this has the paths that narrowed what
    # the original run imported.
    replayed_from: tuple[str, ...] | None = None
    selects_by_usage: bool = False  # Selection by usage may have left out some of its jobs' tests.
    resumes: bool = False  # Under --resume, a run selects at least what the earlier run did.
    data: dict[str, str] | None = None  # Digests of the files that git neither tracks nor ignores.
    seeds: Seeds = Seeds()  # noqa: RUF009
    cluster: str = ""  # The run is one job of a call with `--on` this cluster.
    format: int = FORMAT

    @property
    def shard(self) -> tuple[int, int]:
        return self.shard_id, self.num_shards

    @property
    def job_keys(self) -> set[tuple[str, str, str]]:
        return {job.key for job in self.jobs}

    @property
    def is_narrowed_by_user(self) -> bool:
        return bool(self.paths or self.filters)

    @property
    def has_whole_jobs(self) -> bool:
        """Whether its command line left no test out, so that it may stand for a declared job."""
        options = (word.partition("=")[0] for word in self.pytest_args)
        return not self.is_narrowed_by_user and _DESELECTING.isdisjoint(options)

    @property
    def is_narrowed(self) -> bool:
        """Whether a test may have run without the tests that come before it in a plain run."""
        # A build's step and a resumed run keep to a selection that was made before they began.
        selects_anew = self.selects_by_usage and not (self.step or self.resumes)
        return self.is_narrowed_by_user or selects_anew


@dataclass(frozen=True)
class ByUsage:
    """What selection by usage decided for a part's tests, in all shards together."""

    held: tuple[str, ...]  # The tests that it left out, which have no row unless `is_shadow`.
    seconds: float  # How long those tests usually take.
    reasons: dict[str, int]  # The commonest reasons to run a test, each with its number of tests.
    recorded: float | None  # When the oldest part of the record was made, in Unix time.
    is_shadow: bool  # Every test ran, and this only says what selection would have done.


@dataclass(frozen=True)
class Selected:
    """The tests that a part selected. The verdict expects a row for each of them.

    A journal may have a later entry for the same part, which only adds `ids`.
    """

    tier: str
    suite: str
    hardware: str
    part: int
    ids: tuple[str, ...]
    digest: str = ""  # It covers the tests of all shards, and which shard each one belongs to.
    elsewhere: int = 0  # How many tests can run in another shard, or on another size of hardware.
    gone: tuple[str, ...] = ()  # These tests have timings, but are no longer in their files.
    imported: tuple[str, ...] | None = None  # The test files that were read without an error.
    outside: dict[str, str] = field(default_factory=dict)  # Digests of neighbouring modules.
    by_usage: ByUsage | None = None
    installed: Installed | None = None
    started_over: bool = False  # It was collected again, as early workers may have disturbed it.
    counted_devices: bool = False  # Its imports looked at the devices, and saw several.
    # For each smaller size of the suite, these are the tests that the part expects it to run.
    left_to: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # If the suite has several sizes, these are the part's tests that a mark skips or xfails.
    excused: tuple[str, ...] = ()

    @property
    def held(self) -> tuple[str, ...]:
        """The tests that selection by usage really left out."""
        return self.by_usage.held if self.by_usage and not self.by_usage.is_shadow else ()

    @property
    def key(self) -> PartKey:
        return self.tier, self.suite, self.hardware, self.part


@dataclass(frozen=True)
class Surroundings:
    """The shell and the checkout as a run ended. Only --resume compares them."""

    variables: str  # One digest of all the variables, from which no value can be read.
    files: str  # One digest of all the files. It is empty if there were too many to look at.


@dataclass(frozen=True)
class Ended:
    """The last line of the journal. A run that was killed has none."""

    seconds: float
    interrupted: bool = False
    written: tuple[str, ...] = ()  # The entries of `RunInfo.data` that the run made or changed.


@dataclass(frozen=True)
class Covered:
    """The coverage that one run measured, for judging one --cov-fail-under."""

    scope: str  # Data with the same scope is judged together. See `coverage_floors.scope_of`.
    parts: tuple[PartKey, ...]
    floor: float
    precision: int
    totals: dict[str, int]  # How many statements and branches each file has.
    missing: dict[str, tuple[str, ...]]  # The lines and branches of each file that never ran.


Event = RunInfo | Selected | Row | Span | Fault | Note | Covered | Surroundings | Ended


@dataclass(frozen=True)
class Run:
    """What one nox process contributed to a result, apart from its rows."""

    info: RunInfo
    seconds: float
    interrupted: bool
    digests: tuple[Selected, ...] = ()  # What each part selected. The ids are left to the rows.
    spans: tuple[Span, ...] = ()
    written: tuple[str, ...] = ()
    coverage: tuple[Covered, ...] = ()
    surroundings: Surroundings | None = None
    queued: float = 0.0  # Under --on, the seconds that its job waited in Slurm's queue.
    carried_from: tuple[str, ...] = ()  # The ids of the earlier runs whose rows it carried forward.


@dataclass(frozen=True)
class TierTime:
    """A tier's wall-clock against its budget."""

    name: str
    seconds: float
    budget_seconds: float | None = None
    waits: dict[str, float] = field(default_factory=dict)  # Time that the budget does not count.
    device_seconds: float = 0.0  # The time of all GPUs in its machines, whether busy or idle.


@dataclass(frozen=True)
class SuiteTime:
    """A job's wall-clock against its budget."""

    name: str
    tier: str
    hardware: str
    seconds: float
    budget_seconds: float | None = None


@dataclass(frozen=True)
class Swap:
    """How a test did with a swapped model, and how it did in its last run without one."""

    id: str
    suite: str
    outcome_before: Outcome | None
    outcome: Outcome
    seconds_before: float | None
    seconds: float


@dataclass(frozen=True)
class Slower:
    """How long a test took in two runs, not counting shared fixtures."""

    id: str
    before: float
    now: float


@dataclass(frozen=True)
class Comparison:
    """The tests that differ from an earlier result, which is called the base."""

    base: str  # Words that tell the reader which result that is.
    newly_failing: tuple[str, ...] = ()
    also_failing: tuple[str, ...] = ()
    mended: tuple[str, ...] = ()  # These failed in the base, and are now fixed.
    vanished: tuple[str, ...] = ()
    now_skipped: tuple[str, ...] = ()
    new: tuple[str, ...] = ()
    slower: tuple[Slower, ...] = ()
    seconds_added: float = 0.0  # The sum over all tests.
    is_merge_base: bool = False  # The base is a result of the merge base itself.
    mended_since: tuple[str, ...] = ()  # Those of `also_failing` that the default branch has fixed.
    last_passed: dict[str, str] = field(default_factory=dict)  # A commit for each failing test.


@dataclass(frozen=True)
class Savings:
    """What selection by usage saved, or under select="shadow", what it would have saved."""

    is_shadow: bool
    held: int  # How many tests were left out.
    tests: int  # How many there are, left out or not.
    seconds: float  # The time of the tests that were left out.
    of_seconds: float  # The time of all tests.
    record_age: float | None  # In seconds.
    reasons: dict[str, int]  # The commonest reasons to run a test, each with its number of tests.
    missed: tuple[str, ...]  # These tests failed, and selection would have left them out.


Ending = Literal[
    "passed",
    "failed",
    "lost",  # The step left no result, or its machine could not run it.
    "never ran",  # A step that it waits for did not pass.
    "not finished",
    "held",
    "skipped",
    "excused",  # The step failed, and its soft_fail allows that.
]


@dataclass(frozen=True)
class StepEnd:
    """What became of one step of a build."""

    key: str
    ending: Ending
    detail: str = ""  # The rest of a sentence that begins with the step's key.
    shards: tuple[int, ...] = ()  # The shards that ended in this way, if the step has several.
    cause: str = ""  # If the step never ran, this is the key of the step that is to blame.
    seconds: float | None = None  # The most that a raw step took, with its time in the queue.


@dataclass(frozen=True)
class BuildEnd:
    """What a verdict says of the build as a whole."""

    headline: str
    steps: tuple[StepEnd, ...]
    seconds: float | None = None  # The time from the build's plan to its verdict.
    machine_seconds: float = 0.0  # The sum over all attempts of its jobs.
    cost: float | None = None  # Only jobs whose hardware group has a `cost` count.


@dataclass(frozen=True)
class Result:
    """The verdict on one or more runs, with everything that it is based on."""

    format: int
    status: Status
    tiers: tuple[TierTime, ...]
    tests: tuple[Row, ...]
    reason: str = ""  # Why it did not pass.
    suites: tuple[SuiteTime, ...] = ()
    faults: tuple[Fault, ...] = ()
    notes: tuple[str, ...] = ()
    held: tuple[str, ...] = ()  # The jobs that were not run on purpose, each with the reason.
    swaps: tuple[Swap, ...] = ()
    runs: tuple[Run, ...] = ()
    comparison: Comparison | None = None
    savings: Savings | None = None
    build: BuildEnd | None = None

    @property
    def failed_rows(self) -> list[Row]:
        return [row for row in self.tests if row.outcome in FAILING]

    @property
    def last_start(self) -> float:
        """When the latest of its runs began, in Unix time."""
        return max((run.info.began for run in self.runs), default=0.0)
