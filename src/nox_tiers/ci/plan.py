"""The plan of a build: every step, whether it runs, and why.

`pipeline` makes the plan once. A service only translates it into its own format, and the verdict
compares the results with it and with nothing else. The plan contains names and decisions, and none
of the project's settings.
"""

from __future__ import annotations

import base64
import zlib
from dataclasses import dataclass
from typing import Literal

from nox_tiers.errors import UserError
from nox_tiers.plan.job import JobKey
from nox_tiers.project.paths import slug
from nox_tiers.secrets.hiding import known_secrets
from nox_tiers.storage import parse_json, to_json
from nox_tiers.usage.choice import LeftOutStep

FORMAT = 1
VARIABLE = "NOX_TIERS_EXPECTED"  # This variable carries the plan to the verdict.
# Buildkite's meta-data takes a value of this size, and Linux a variable that is little larger.
_MOST_CHARACTERS = 100_000
_MOST_UNPACKED_BYTES = 64 << 20

Kind = Literal["pull_request", "branch", "merge", "schedule"]


@dataclass(frozen=True, kw_only=True)
class PlannedStep:
    """A step of a build. Unless it is a PlannedJob, it is a raw step that the user wrote."""

    key: str
    after: tuple[str, ...] = ()  # These are the keys of the steps that it waits for.
    # A gate is a step that the verdict must not wait for: a block of the user's, or the verdict
    # itself. These are the keys of the gates that this step comes after, however indirectly.
    gates: tuple[str, ...] = ()
    is_held: bool = False  # The step does not run unless a person asks for it.
    is_judged_later: bool = False  # It starts by itself, but the first verdict cannot wait for it.
    may_be_skipped: bool = False  # It has a condition that the service itself evaluates.
    is_barrier: bool = False  # It is a wait, a block or a group, and does no work.
    uploads_steps: bool = False  # It adds steps to the build, which the plan cannot know.

    @property
    def is_awaited(self) -> bool:
        """Whether the verdict waits for this step, and so expects it to have finished."""
        return not (self.is_held or self.is_judged_later)


@dataclass(frozen=True, kw_only=True)
class PlannedJob(PlannedStep):
    """A step that runs tests: one suite on one hardware group, with the suites that it includes."""

    job: JobKey
    suites: tuple[str, ...]  # The step runs the tests of these suites.
    reason: str  # This says why the step runs, or why it is held.
    shards: int | None = 1  # None means that the verdict accepts any number of shards.
    selects: bool = False  # The step runs only the tests that the change can reach.
    # If selection by usage left out all of the step's tests, this has their number and their time.
    spared: LeftOutStep | None = None
    may_fail: bool = False  # Its soft_fail allows its tests to fail.
    hourly_cost: float | None = None

    @property
    def name(self) -> str:
        """The name that the step's runs record. It stays the same if the user sets another key."""
        return slug(*self.job)

    @property
    def label(self) -> str:
        tier, suite, hardware = self.job
        others = [name for name in self.suites if name != suite]
        if len(others) > 3:
            others = [*others[:3], "..."]
        included = f" (with {', '.join(others)})" if others else ""
        return " ".join(f"{tier}: {suite}{included} on {hardware}".split())

    @property
    def members(self) -> list[JobKey]:
        """The job of each suite whose tests this step runs."""
        return [self.job._replace(suite=suite) for suite in self.suites]


@dataclass(frozen=True)
class BuildPlan:
    """All that was decided about a build. A job is listed after the jobs that it waits for."""

    tiers: tuple[str, ...]
    jobs: tuple[PlannedJob, ...]
    raw: tuple[PlannedStep, ...] = ()
    kind: Kind | None = None
    is_of_default_branch: bool = False
    planned_at: float | None = None  # This is a Unix time.
    seed: int = 0
    # This names the history snapshot that all jobs read. It is empty if the store has no snapshot
    # yet, and None if the project has no history store.
    snapshot: str | None = None
    writes_history: bool = False
    base_commits: tuple[str, ...] = ()  # The merge base comes first, then the commits before it.
    notes: tuple[str, ...] = ()
    format: int = FORMAT

    @property
    def steps(self) -> list[PlannedStep]:
        return [*self.raw, *self.jobs]

    @property
    def verdict_key(self) -> str:
        return slug(*self.tiers, "verdict")


def encode(plan: BuildPlan) -> str:
    """Return the plan as one word, which no shell, YAML reader or interpolation will change."""
    text = to_json(plan)
    refuse_secrets(text)
    packed = base64.b64encode(zlib.compress(text.encode(), 9)).decode()
    if len(packed) > _MOST_CHARACTERS:
        raise UserError(
            f"a plan of {len(plan.steps):,} steps is too large to hand to the verdict; join suites "
            "with includes=, or give each tier its own pipeline with --tier"
        )
    return packed


def decode(packed: str) -> BuildPlan:
    remedy = "give all of the build's steps the same release of nox-tiers, and start a new build"
    try:
        data = zlib.decompressobj().decompress(
            base64.b64decode(packed, validate=True), _MOST_UNPACKED_BYTES
        )
    except (ValueError, zlib.error):
        raise UserError(f"{VARIABLE} contains no plan; {remedy}") from None
    return parse_json(data, VARIABLE, BuildPlan, newest=FORMAT, remedy=remedy)


def refuse_secrets(published: str) -> None:
    """Raise an error if text that is about to be published contains the value of a secret."""
    if name := known_secrets().name_of_one_in(published):
        raise UserError(
            f"the value of {name} would be in the pipeline, for all to read; take it out of "
            f'sessions/, and let the agent supply it or write "$${name}"'
        )
