"""A project's declarations after they have been checked. The rest of nox-tiers uses only these.

Sizes are in bytes, durations are in seconds, and lists are tuples. docs/reference.md explains each
field under the declaration of the same name.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any, Literal, NamedTuple

from nox_tiers.models.specs import ModelSpec


class Origin(NamedTuple):
    """The file and line where a declaration was written."""

    file: str
    line: int


OLDEST_PYTHON = (3, 10)
STATE_FOLDER = ".nox-tiers"
CI_RESULTS = "nox-tiers-results"  # Generated CI steps write their run folders in here.
COMMITTED_TIMINGS = "sessions/timings.json"

Select = Literal["paths", "usage", "shadow"]


@dataclass(frozen=True)
class TierSpec:
    """A checked Tier."""

    name: str
    marks: str | None = None
    includes: tuple[str, ...] = ()
    budget: float | None = None
    over_budget: Literal["warn", "fail"] = "warn"
    on: Literal["pull_request", "merge", "schedule"] | None = None
    label: str | None = None
    max_model_size: int | None = None
    test_timeout: float | None = None
    reruns: int = 0
    only_rerun: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    args: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    unclaimed: Literal["run", "warn"] = "run"
    select: Select = "paths"
    record_usage: bool = False


@dataclass(frozen=True)
class HardwareSpec:
    """A checked Hardware."""

    name: str
    accelerator: str | None = None
    devices: int | None = None  # With None, a test may have all of the machine's devices.
    memory: int | None = None
    share: bool = True
    reserve: int = 0
    start_gap: float = 0.0
    marks: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    environment: str | None = None
    queue: str | None = None
    capacity: int | None = None
    startup: float | None = None
    step: Mapping[str, Any] = field(default_factory=dict)
    runs_on: tuple[str, ...] = ()  # These are the labels of its GitHub runners.
    runner_group: str | None = None  # This is the "group" of runs_on={...}.
    image: str | None = None
    nox: str | None = None  # This is the shell command that calls nox on these machines.
    workdir: str | None = None
    cost: float | None = None  # This is the price of one machine for an hour.
    cluster: str | None = None
    slurm: tuple[str, ...] = ()
    # This is true for accelerator="auto": tests get the GPUs of whichever machine they run on, or
    # its cores if it has none.
    is_as_found: bool = False

    @property
    def may_have_gpus(self) -> bool:
        return bool(self.accelerator) or self.is_as_found

    @property
    def has_runners(self) -> bool:
        return bool(self.runs_on or self.runner_group)

    @property
    def is_in_ci(self) -> bool:
        return bool(self.queue) or self.has_runners


# This group is used if the project declares no Hardware.
AS_FOUND = HardwareSpec("local", is_as_found=True)


@dataclass(frozen=True)
class ClusterSpec:
    """A checked Cluster."""

    name: str
    folder: str
    ssh: str | None = None  # With None, this machine is the login host.
    slurm: tuple[str, ...] | None = None  # With None, the ssh host itself runs the jobs.
    nox: str | None = None


@dataclass(frozen=True)
class PytestSpec:
    """A checked Pytest."""

    paths: tuple[str, ...] = ()  # With no paths, pytest uses the project's own test paths.
    marks: str | None = None
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    cwd_on_path: bool = True
    ranks: int | None = None
    nodes: int = 1


@dataclass(frozen=True)
class CommandSpec:
    """A checked Command."""

    run: str
    name: str
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    devices: int | None = None
    nodes: int = 1
    models: tuple[str, ...] = ()
    tiers: tuple[str, ...] = ()
    timeout: float | None = None


PartSpec = PytestSpec | CommandSpec


@dataclass(frozen=True)
class TargetSpec:
    """A checked Target."""

    hardware: tuple[str, ...]
    optional: bool = False
    tiers: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    parts: tuple[PartSpec, ...] = ()
    budget: float | None = None
    timeout: float | None = None
    shards: int | Literal["auto"] | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    args: tuple[str, ...] = ()
    step: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SuiteSpec:
    """A checked Suite."""

    name: str
    parts: tuple[PartSpec, ...] = ()
    includes: tuple[str, ...] = ()
    hardware: tuple[TargetSpec, ...] = ()  # With no targets, the suite runs on every group.
    tiers: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    budget: float | None = None
    marks: str | None = None
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    devices: int | None = None
    learns_devices: bool = False  # This is true for devices="auto".
    models: tuple[str, ...] = ()
    environment: str | None = None
    # A suite with a matrix has no parts. It includes its cells, one for each of these environments.
    matrix: tuple[str, ...] = ()
    cell_of: str | None = None  # In a cell, this is the name of the suite with the matrix.
    setup: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    ordered: bool = False
    timeout: float | None = None
    shards: int | Literal["auto"] | None = None
    shard_by: Literal["time", "hash"] = "time"
    parallel: int | None = None
    split: bool = True
    isolate: Literal["file", "test"] | None = None
    exclusive: Literal["host", "run"] | None = None  # This is what the suite has to itself.
    step: Mapping[str, Any] = field(default_factory=dict)
    group: str | None = None  # The suite's CI steps are shown under this heading.
    owners: tuple[str, ...] = ()

    @property
    def all_parts(self) -> tuple[PartSpec, ...]:
        """The suite's own parts, and the parts that its targets run in their place."""
        return (*self.parts, *(part for target in self.hardware for part in target.parts))

    @property
    def commands(self) -> list[CommandSpec]:
        return [part for part in self.all_parts if isinstance(part, CommandSpec)]


# This suite runs if the project declares no Suite.
ALL_TESTS = SuiteSpec("tests", parts=(PytestSpec(),))


@dataclass(frozen=True)
class EnvironmentSpec:
    """A checked Environment."""

    name: str
    python: str | None = None
    lock: str | None = None
    groups: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    install: tuple[str, ...] = ()
    constraints: str | None = None
    system: bool = False
    preload: tuple[str, ...] = ()


# This environment is used if the project declares no Environment.
NOX_PYTHON = EnvironmentSpec("system", system=True)


@dataclass(frozen=True)
class QuarantineSpec:
    """A checked Quarantine."""

    test: str
    reason: str
    until: date
    hardware: tuple[str, ...] = ()


FindingKind = Literal[
    "unselected",
    "fits_nothing",
    "always_skipped",
    "optional_only",
    "model",
    "sources",
    "unclaimed",
    "quarantine",
    "broken",
]


@dataclass(frozen=True)
class AllowSpec:
    """A checked Allow."""

    kind: FindingKind
    subject: str
    reason: str


@dataclass(frozen=True)
class StepSpec:
    """A checked Step."""

    step: Mapping[str, Any]
    origin: Origin
    tiers: tuple[str, ...] = ()


@dataclass(frozen=True)
class HistorySpec:
    """A checked History."""

    url: str
    keep: float = 90 * 86400.0


@dataclass(frozen=True)
class Project:
    """All that sessions/ declares, in the order written."""

    root: Path
    tiers: Mapping[str, TierSpec]
    hardware: Mapping[str, HardwareSpec] = field(default_factory=dict)
    suites: Mapping[str, SuiteSpec] = field(default_factory=dict)
    models: Mapping[str, ModelSpec] = field(default_factory=dict)
    environments: Mapping[str, EnvironmentSpec] = field(default_factory=dict)
    quarantines: tuple[QuarantineSpec, ...] = ()
    allows: tuple[AllowSpec, ...] = ()
    steps: tuple[StepSpec, ...] = ()
    history: HistorySpec | None = None
    clusters: Mapping[str, ClusterSpec] = field(default_factory=dict)
    # A key is the kind and the name of a declaration, such as ("Tier", "l2").
    origins: Mapping[tuple[str, str], Origin] = field(default_factory=dict)
    # These come from nox's --reuse-venv=never and --error-on-missing-interpreters.
    rebuilds_environments: bool = False
    needs_every_python: bool = False

    def place_of(self, kind: str, name: str) -> str:
        """Return where a declaration is written, and which it is, as the start of a message."""
        if origin := self.origins.get((kind, name)):
            return f'{os.path.relpath(origin.file, self.root)}:{origin.line}: {kind}("{name}")'
        return f'{kind}("{name}")'

    def group_of(self, target: TargetSpec) -> HardwareSpec:
        """Return the one of a target's hardware groups that it runs on.

        Groups that CI can run on come first, and among them the one with most `capacity`. A group
        with no `capacity` counts as unlimited.
        """
        groups = [self.hardware.get(name, AS_FOUND) for name in target.hardware]
        return max(groups, key=lambda group: (group.is_in_ci, group.capacity or float("inf")))
