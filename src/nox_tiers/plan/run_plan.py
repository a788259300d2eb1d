"""The plan of a run: everything that is decided before its first process starts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from nox_tiers.host.machine import Machine
from nox_tiers.plan import fit
from nox_tiers.plan.estimates import Estimates, by_group
from nox_tiers.plan.job import Job, JobKey, Part, Placement, Request
from nox_tiers.plan.manifest import Filter
from nox_tiers.plan.replay import Replay
from nox_tiers.plan.timings.format import Timings
from nox_tiers.project.specs import EnvironmentSpec, Project
from nox_tiers.results.conditions import Installed
from nox_tiers.results.result import PartKey, Row, RowKey
from nox_tiers.secrets.hiding import stored_ids
from nox_tiers.seeds import Seeds
from nox_tiers.usage.choice import Choice
from nox_tiers.usage.record import Outline


@dataclass(frozen=True)
class Plan:
    """The jobs of a run, their devices, and what is known of earlier runs."""

    project: Project
    request: Request
    machine: Machine
    placements: Sequence[Placement] = ()
    # Timings come from this checkout's runs, the history store and sessions/timings.json.
    learned: Timings = field(default_factory=Timings)
    from_store: Timings = field(default_factory=Timings)
    committed: Timings = field(default_factory=Timings)
    # Under --resume, these are the earlier run's rows, and what each of its parts had installed.
    carried: Mapping[RowKey, Row] = field(default_factory=dict)
    carried_installed: Mapping[PartKey, Installed | None] = field(default_factory=dict)
    # These rows of `carried` are failures that are copied and not run again. The job is repeated
    # only because a machine was lost, which must not give a failed test a second chance.
    final_failures: frozenset[RowKey] = frozenset()
    seeds: Seeds = field(default_factory=Seeds)
    last_failed: tuple[str, ...] = ()  # --lf has narrowed the jobs to these paths and ids.
    replay: Replay | None = None  # --reproduce has narrowed the jobs to these workers.
    held: tuple[str, ...] = ()  # Each line names something that does not run, and says why.
    held_jobs: tuple[JobKey, ...] = ()  # These jobs do not run, as the change does not affect them.
    # This has what selection by usage decided for each part.
    choices: Mapping[PartKey, Choice] = field(default_factory=dict)
    # The record of usage already has these outlines, so a recording need not make them again.
    outlines: Mapping[str, Outline] = field(default_factory=dict)
    usage_logs: Path | None = None  # The jobs that record usage write their logs to this folder.
    # If this is not None, tests are only collected, and each is checked against these filters.
    probes: tuple[Filter, ...] | None = None
    # These environments are built although no job needs them.
    installs: Sequence[EnvironmentSpec] = ()
    # These models are fetched although no job needs them, each in the environment that it maps to.
    fetches: Mapping[str, EnvironmentSpec] = field(default_factory=dict)

    @cached_property
    def estimates(self) -> Callable[[str], Estimates]:
        """A function that returns the best estimates for a hardware group, given its name."""
        return by_group(self.learned, self.from_store, self.committed)

    @cached_property
    def shard_estimates(self) -> Callable[[str], Estimates]:
        """Like `estimates`, but only from timings that all shards have, so they split alike."""
        if self.request.snapshot:
            return by_group(self.from_store, self.committed)
        return by_group(self.committed)

    @property
    def jobs(self) -> list[Job]:
        return [placement.job for placement in self.placements]

    @cached_property
    def available_jobs(self) -> list[Job]:
        """The jobs that can run here."""
        return [placement.job for placement in self.placements if not placement.unavailable]

    @cached_property
    def has_several_pytests(self) -> bool:
        return sum(not part.command for job in self.available_jobs for part in job.parts) > 1

    @cached_property
    def carried_id(self) -> Callable[[str], str]:
        """A function that spells a test's id as `carried` does, in which secrets are hidden."""
        return stored_ids(key[0] for key in self.carried)

    def number_of(self, job: Job, part: Part) -> int:
        """Return the position of a part among all the parts of the run."""
        return self._numbers.get((*job.key, part.index), 0)

    @cached_property
    def _numbers(self) -> dict[PartKey, int]:
        parts = ((*job.key, part.index) for job in self.jobs for part in job.parts)
        return {part: number for number, part in enumerate(parts)}

    def records(self, job: Job) -> bool:
        """Return whether the job records usage. `Tier(record_usage=)` covers only ordinary runs."""
        request = self.request
        is_experiment = (
            request.reproduce or request.until_fail or request.swaps or request.debugging
        )
        return request.record_usage or (job.tier.record_usage and not is_experiment)

    def must_build(self, environment: EnvironmentSpec) -> bool:
        return not environment.system and not self.request.no_venv

    def must_prepare(self, environment: EnvironmentSpec) -> bool:
        """Return whether the environment must be built, or at least have its Python checked."""
        return self.must_build(environment) or environment.python is not None

    def needs(self, environment: EnvironmentSpec) -> bool:
        """Return whether the environment needs no build, or is used by a job that can run here."""
        if not self.must_build(environment):
            return True
        return any(job.environment == environment for job in self.available_jobs)

    def describe_machine(self) -> str:
        machine = self.machine
        phrases = [fit.describe(devices) for devices in (machine.gpus, machine.cores) if devices]
        if machine.declared:
            phrases.append("declared")
        return ", ".join(phrases)
