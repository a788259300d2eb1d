"""The files that tell a job on a cluster what to run, and that let --resume go on from a run."""

from __future__ import annotations

from dataclasses import dataclass

from nox_tiers.ci.cluster.snapshot import Copy
from nox_tiers.plan.job import Shard
from nox_tiers.plan.timings.format import Timings
from nox_tiers.results.result import RowKey
from nox_tiers.seeds import Seeds

FORMAT = 1
SHARED, ORDER, EARLIER = "shared.json", "order.json", "earlier.jsonl"
RECORD = "cluster.json"  # This is in the logs/ of the folder that a run with --on leaves.


@dataclass(frozen=True)
class SharedOrder:
    """What all the jobs of a run get."""

    format: int
    cluster: str
    top: str  # This leads from the noxfile's folder to the top of the snapshot.
    files: dict[str, str]
    code: str  # The next three are as in `RunInfo`, since a snapshot has no git to ask.
    commit: str
    data: dict[str, str]
    paths: tuple[str, ...]
    pytest_args: tuple[str, ...]
    serial: bool
    no_venv: bool
    is_of_tier: bool
    is_piece_of_tier: bool
    seeds: Seeds
    timings: Timings


@dataclass(frozen=True)
class OrderedPart:
    """A part that a job runs. `Part` explains the last two fields."""

    suite: str
    index: int
    narrowing: tuple[str, ...]
    prerequisite: bool


@dataclass(frozen=True)
class Order:
    """What one attempt of one job runs. If it has the file EARLIER, it resumes that journal."""

    format: int
    step: str
    shard: Shard
    hardware: str
    parts: tuple[OrderedPart, ...]
    final_failures: tuple[RowKey, ...] = ()  # See `Plan.final_failures`.


@dataclass(frozen=True)
class Record:
    """What --resume needs beside the jobs' journals, so that it splits the tests as before."""

    format: int
    cluster: str
    tree: str  # This is a digest of the snapshot.
    command: str  # This is a digest of the jobs and of what narrows them.
    copy: Copy
    seeds: Seeds
    timings: Timings
    shards: dict[str, int]
