"""What the nox process and the processes in a test environment say to each other."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from nox_tiers.records.manifest import Filter, Manifest
from nox_tiers.records.model import LocalModel, ModelRequest
from nox_tiers.records.outcomes import Outcome

COVERAGE_WISHES = "wanted.json"  # beside a part's data: what its pytest-cov was asked for
MOST_TEXT = 1_000_000  # characters of any one text that leaves a worker


@dataclass(frozen=True)
class PytestRun:
    """How to call pytest. It is the same for every process of a part."""

    root: Path
    args: tuple[str, ...]
    paths: tuple[str, ...]  # the part's
    narrowing: tuple[str, ...]  # the command line's
    marks: tuple[str, ...]
    keywords: tuple[str, ...]
    name: str  # for the part's own folders
    shards: int
    joint_coverage: bool = False


# To a controller.


@dataclass(frozen=True)
class Collect:
    run: PytestRun
    workers: int  # the most that it may get; with none, it only collects
    only_file: str | None = None
    list_files: bool = False  # find the files, and import none
    probes: tuple[Filter, ...] | None = None  # to be evaluated for each test, and not applied
    crashed_files: frozenset[str] = frozenset()


class Attach(NamedTuple):
    """Comes with the two pipes to the new worker."""

    worker: str


class Finish(NamedTuple):
    failures: int


# To a worker.


class Task(NamedTuple):
    id: str
    file: str
    models: tuple[LocalModel, ...] = ()
    must_not_skip: bool = False  # its skip marks were false with more devices visible
    reruns_left: int | None = None  # after attempts in other processes
    env: tuple[tuple[str, str], ...] = ()  # where its claim is not its worker's


@dataclass(frozen=True)
class Work:
    run: PytestRun
    name: str
    files: tuple[str, ...]  # to collect first
    alone: bool  # a plain pytest process, with no controller
    spare: bool = False  # other tests still have its devices


class RunTasks(NamedTuple):
    tasks: tuple[Task, ...]
    last: bool  # the chunk ends with these, and so do its module fixtures


class Proceed(NamedTuple):
    """A worker waits after each failure, for this or for Finish."""


class ModelReply(NamedTuple):
    model: LocalModel | None
    problem: str = ""


# To a fetcher.


class Fetch(NamedTuple):
    root: Path
    model: str


# From any pytest process.


class Capturing(NamedTuple):
    """Comes with the files that capture output, which a crash would take with it."""


class Collecting(NamedTuple):
    file: str | None  # None: the last one is done
    log_size: int


class Summary(NamedTuple):
    """Where plugins' closing sections, such as coverage, lie in the log."""

    start: int
    end: int
    warnings: int


class Done(NamedTuple):
    status: int  # pytest's
    tests: int  # that it collected


# From a controller.


class Collected(NamedTuple):
    manifest: Manifest


# From a worker.


class Ready(NamedTuple):
    unobtrusive: bool  # as in a manifest


class Started(NamedTuple):
    log_size: int  # by the time that nox reads this, the test may have written and died


class Finished(NamedTuple):
    id: str
    outcome: Outcome
    message: str = ""
    attempts: int = 1
    seconds: float = 0.0
    fixture_seconds: float = 0.0
    session_seconds: float = 0.0
    trouble: Literal["out_of_memory", "poisoned"] | None = None
    asked_for: tuple[ModelRequest, ...] = ()  # by its file's tests and fixtures so far
    halt: str = ""  # a plugin asks to stop the session
    missing: bool = False  # this worker did not collect it
    by_mark: bool = False  # in a spare: a mark, and not its body, skipped it or let it fail


class ChunkDone(NamedTuple):
    strays: tuple[int, ...]  # live processes that no session fixture owns


class TornDown(NamedTuple):
    error: str


class ModelWanted(NamedTuple):
    request: ModelRequest


class Refused(NamedTuple):
    """No test of this part can run safely."""

    message: str


# From a fetcher, after any FetchProgress.


class Fetched(NamedTuple):
    path: Path | None
    problem: str = ""
    retry: bool = False
