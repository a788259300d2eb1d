"""The declarations, as users write them. docs/reference.md explains each field."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import date
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from nox_tiers.project.mistakes import Declaration
from nox_tiers.project.specs import FindingKind

Paths = Sequence[str | PathLike[str]]
Variables = Mapping[str, str | int]


@dataclass(frozen=True)
class Tier(Declaration):
    """A selection of tests with a wall-clock budget, such as those of a pull request."""

    name: str
    _: KW_ONLY
    marks: str | None = None
    includes: Sequence[str] = ()
    budget: str | None = None
    over_budget: Literal["warn", "fail"] = "warn"
    on: Literal["pull_request", "merge", "schedule"] | None = None
    label: str | None = None
    max_model_size: str | None = None
    test_timeout: str | None = None
    reruns: int = 0
    only_rerun: Sequence[str] = ()
    env: Variables | None = None
    args: Sequence[str] = ()
    sources: Paths = ()
    ignore: Paths = ()
    unclaimed: Literal["run", "warn"] = "run"
    select: Literal["paths", "usage", "shadow"] = "paths"
    record_usage: bool = False


@dataclass(frozen=True)
class Hardware(Declaration):
    """A kind of machine. With no `accelerator`, it is a CPU group."""

    name: str
    _: KW_ONLY
    accelerator: str | None = None
    devices: int | Literal["all"] | None = None
    memory: str | None = None
    share: bool = True
    reserve: str | None = None
    start_gap: str | None = None
    marks: str | None = None
    env: Variables | None = None
    environment: str | None = None
    queue: str | None = None
    capacity: int | None = None
    startup: str | None = None
    step: Mapping[str, Any] | None = None
    runs_on: Sequence[str] | Mapping[str, str | Sequence[str]] = ()
    image: str | None = None
    nox: str | None = None
    workdir: str | PathLike[str] | None = None
    cost: float | str | None = None
    cluster: str | None = None
    slurm: Sequence[str] = ()


@dataclass(frozen=True)
class Cluster(Declaration):
    """Machines that `--on NAME` runs tests on: a Slurm cluster, or one host behind ssh."""

    name: str
    _: KW_ONLY
    folder: str | PathLike[str]
    ssh: str | None = None
    slurm: Sequence[str] | None = None
    nox: str | None = None


@dataclass(frozen=True)
class Pytest(Declaration):
    """A part of a suite: one pytest run."""

    paths: Paths = ()
    _: KW_ONLY
    marks: str | None = None
    args: Sequence[str] = ()
    env: Variables | None = None
    cwd_on_path: bool = True
    ranks: int | None = None
    nodes: int = 1


@dataclass(frozen=True)
class Command(Declaration):
    """A part of a suite: a shell script that counts as one test."""

    run: str
    _: KW_ONLY
    name: str | None = None
    cwd: str | PathLike[str] | None = None
    env: Variables | None = None
    devices: int | None = None
    nodes: int = 1
    models: Sequence[str] = ()
    tiers: Sequence[str] = ()
    timeout: str | None = None


@dataclass(frozen=True)
class Target(Declaration):
    """An entry of `Suite(hardware=)` that gives the suite its own settings on that hardware.

    If it names several hardware groups, the suite runs on only one: that with most `capacity`,
    preferring those that CI can run on.
    """

    hardware: str | Sequence[str]
    _: KW_ONLY
    optional: bool = False
    tiers: Sequence[str] = ()
    sources: Paths = ()
    paths: Paths = ()
    parts: Sequence[Pytest | Command] = ()
    budget: str | None = None
    timeout: str | None = None
    shards: int | Literal["auto"] | None = None
    env: Variables | None = None
    args: Sequence[str] = ()
    step: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Suite(Declaration):
    """Tests that belong together, and the hardware that they run on."""

    name: str
    _: KW_ONLY
    paths: Paths = ()
    parts: Sequence[Pytest | Command] = ()
    includes: Sequence[str] = ()
    hardware: Sequence[str | Target] = ()
    tiers: Sequence[str] = ()
    sources: Paths = ()
    budget: str | None = None
    marks: str | None = None
    args: Sequence[str] = ()
    env: Variables | None = None
    cwd: str | PathLike[str] | None = None
    devices: int | Literal["auto"] | None = None
    models: Sequence[str] = ()
    environment: str | Sequence[str] | None = None
    setup: Sequence[str] = ()
    after: Sequence[str] = ()
    ordered: bool = False
    timeout: str | None = None
    shards: int | Literal["auto"] | None = None
    shard_by: Literal["time", "hash"] = "time"
    parallel: int | None = None
    split: bool = True
    isolate: Literal["file", "test"] | None = None
    exclusive: bool | Literal["run"] = False
    step: Mapping[str, Any] | None = None
    group: str | None = None
    owners: Sequence[str] = ()


@dataclass(frozen=True)
class Model(Declaration):
    """A model on the hub, in a local folder (`path`), or made by a function (`build`)."""

    id: str
    _: KW_ONLY
    size: str | None = None
    abilities: Collection[str] = ()
    max_len: int | None = None
    revision: str | None = None
    files: Sequence[str] = ()
    gated: bool = False
    memory: str | None = None
    path: str | PathLike[str] | None = None
    build: Callable[[Path], object] | None = None
    build_timeout: str | None = None


@dataclass(frozen=True)
class Environment(Declaration):
    """The Python packages that tests run with."""

    name: str
    _: KW_ONLY
    python: str | PathLike[str] | None = None
    lock: str | PathLike[str] | None = None
    groups: Sequence[str] = ()
    extras: Sequence[str] = ()
    install: Sequence[str] = ()
    constraints: str | PathLike[str] | None = None
    system: bool = False
    preload: Sequence[str] = ()


@dataclass(frozen=True)
class Quarantine(Declaration):
    """Tests that still run, but cannot fail a run, up to and including a date."""

    test: str
    reason: str
    until: str | date
    hardware: Sequence[str] = ()


@dataclass(frozen=True)
class History(Declaration):
    """Where the results of runs are stored: a folder, or a URL such as `s3://bucket/folder`."""

    url: str | PathLike[str]
    keep: str = "90d"


@dataclass(frozen=True)
class Step(Declaration):
    """A raw Buildkite step, such as an image build. It goes into the pipeline as written."""

    step: Mapping[str, Any]
    _: KW_ONLY
    tiers: Sequence[str] = ()


@dataclass(frozen=True)
class Allow(Declaration):
    """Accepts a finding of `nox -s audit`, and records the reason."""

    kind: FindingKind
    subject: str
    reason: str
