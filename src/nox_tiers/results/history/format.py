"""The records in a history store. These classes are the format of its files."""

from __future__ import annotations

from dataclasses import dataclass, field

from nox_tiers.plan.timings.format import Timings
from nox_tiers.results.outcomes import Outcome
from nox_tiers.results.result import Result, Savings, SuiteTime, TierTime


@dataclass(frozen=True)
class Stored:
    """A result as it is stored."""

    format: int
    result: Result
    is_whole: bool  # It ran everything, on committed code, so later runs can be compared with it.
    teaches: bool  # Whether to learn timings from it. A job that was later retried gives none.
    in_ci: bool = True


@dataclass
class Snapshot:
    """Everything that a build needs from the earlier ones, in one file."""

    format: int = 1
    timings: Timings = field(default_factory=Timings)
    bases: dict[str, str] = field(default_factory=dict)  # The latest whole result of each tier.
    usage: str = ""  # The name of the latest record of usage.
    absorbed: list[str] = field(default_factory=list)  # The recent results that `timings` covers.
    local_bases: dict[str, str] = field(default_factory=dict)  # Like `bases`, for runs outside CI.
    name: str = ""  # Other jobs read the same snapshot by this name.


@dataclass(frozen=True)
class MachineTime:
    """How long one suite of one run occupied its machine."""

    run: str
    code: str
    suite: str
    hardware: str
    seconds: float  # The run's time is divided among its suites, by how long their processes ran.
    gpus: int


@dataclass(frozen=True)
class Failure:
    """A test that failed, or that passed only on a later attempt."""

    id: str
    outcome: Outcome
    run: str


@dataclass(frozen=True)
class Summary:
    """The small part of a result that trends need. Thousands of these can be read quickly."""

    format: int
    began: float  # In Unix time.
    commit: str
    in_ci: bool
    is_whole: bool  # It ran everything in its tiers, so their times can be compared.
    tiers: tuple[TierTime, ...]
    suites: tuple[SuiteTime, ...]
    machines: tuple[MachineTime, ...]
    failures: tuple[Failure, ...]
    savings: Savings | None = None

    def has_tier(self, name: str) -> bool:
        return any(tier.name == name for tier in self.tiers)
