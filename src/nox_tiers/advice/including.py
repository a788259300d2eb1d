"""Advice to include a suite in another, if its machine takes longer to start than it runs.

The step that would be included is called the guest, and the step that would take it in the host.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from math import inf
from pathlib import PurePosixPath

from nox_tiers.advice.advice import Advice
from nox_tiers.advice.survey import Surveyed
from nox_tiers.plan.estimates import Estimates
from nox_tiers.plan.job import JobKey
from nox_tiers.plan.placing import with_prerequisites
from nox_tiers.plan.shards import weight_of
from nox_tiers.plan.steps import JobStep, steps_of
from nox_tiers.project.specs import Project
from nox_tiers.units import show_duration

_NAMING_KEYS = ("label", "key")  # Any other key of a step may change how its tests run.


def advise_including(
    project: Project, parts: Sequence[Surveyed], estimates: Callable[[str], Estimates]
) -> Iterator[Advice]:
    seconds = _job_seconds(parts, estimates)
    shards = {
        step: step.shards(project, estimates)
        for tier in dict.fromkeys(part.job.tier.name for part in parts)
        for step in sorted(steps_of(project, tier), key=lambda step: step.name)
        if all(job.key in seconds for job in step.members)
    }
    steps = _Steps(project, seconds, shards)
    loads = steps.loads
    tiers = list(project.tiers)
    for guest in sorted(loads, key=lambda step: (tiers.index(step.job.tier.name), loads[step])):
        suite, group = guest.job.suite.name, guest.job.hardware
        if not group.startup or loads[guest] >= group.startup:
            continue
        if host := steps.best_host(guest):
            steps.join(guest, host)
            yield Advice(
                "include",
                group.startup * shards[guest] / 60,
                "machine",
                f"In {guest.job.tier.name}, {suite} has {show_duration(loads[guest])} of tests on "
                f"{group.name}, whose machines take {show_duration(group.startup)} to start. "
                f"With it, {host.job.suite.name} would take {show_duration(loads[host])}.",
                f'Add "{suite}" to the includes= of Suite("{host.job.suite.name}").',
            )


def _job_seconds(
    parts: Sequence[Surveyed], estimates: Callable[[str], Estimates]
) -> dict[JobKey, float]:
    """Return each job's time on one of its group's machines, unless its times are guesses."""
    seconds: dict[JobKey, float] = {}
    guessed = set()
    for part in parts:
        key, group = part.job.key, part.job.hardware
        known, demands = estimates(group.name), part.routing.demands
        tests = [routed.test for routed in part.routing.runnable]
        work = sum(known.test(test.id) * weight_of(demands[test.id], group) for test in tests)
        work += sum(map(known.setup, {test.file for test in tests}))
        longest = max((known.test(test.id) for test in tests), default=0.0)
        seconds[key] = seconds.get(key, 0.0) + max(longest, work / (group.devices or 1))
        if tests and not known.are_measured([test.id for test in tests]):
            guessed.add(key)
    return {key: time for key, time in seconds.items() if key not in guessed}


class _Steps:
    """The steps of all tiers, as they would be with the advice given so far."""

    def __init__(
        self, project: Project, job_seconds: Mapping[JobKey, float], shards: Mapping[JobStep, int]
    ) -> None:
        self._shards = shards
        # The load of a step is the seconds that each of its shards takes.
        self.loads = {
            step: sum(job_seconds[job.key] for job in step.members) / count
            for step, count in shards.items()
        }
        # Each suite's steps are keyed by their tier and group, and so are all steps.
        self._by_suite: dict[str, dict[tuple[str, str], JobStep]] = {}
        self._neighbours: dict[tuple[str, str], list[JobStep]] = {}
        for step in shards:
            self._by_suite.setdefault(step.job.suite.name, {})[_tier_and_group(step)] = step
            self._neighbours.setdefault(_tier_and_group(step), []).append(step)
        # These suites have had advice. Includes are never advised in a chain.
        self._guests: set[str] = set()
        self._hosts: set[str] = set()
        self._folders = cache(_folders)
        self._needs = cache(lambda step: with_prerequisites(project, _suites(step)))

    def best_host(self, guest: JobStep) -> JobStep | None:
        """Return a step with room for the guest: the nearest in paths, then the lightest."""
        if guest.job.suite.name in self._guests or guest.job.suite.name in self._hosts:
            return None
        neighbours = self._neighbours[_tier_and_group(guest)]
        return max(
            (host for host in neighbours if self._can_take(host, guest)),
            key=lambda host: (len(self._folders(host) & self._folders(guest)), -self.loads[host]),
            default=None,
        )

    def join(self, guest: JobStep, host: JobStep) -> None:
        self._guests.add(guest.job.suite.name)
        self._hosts.add(host.job.suite.name)
        self.loads.update(self._loads_with(host, guest))

    def _can_take(self, host: JobStep, guest: JobStep) -> bool:
        return (
            host.job.suite.name not in self._guests
            and self._needs(host).isdisjoint(_suites(guest))
            and self._needs(guest).isdisjoint(_suites(host))
            and _conditions(host) == _conditions(guest)
            and all(
                seconds <= (step.job.budget or step.job.tier.budget or inf)
                for step, seconds in self._loads_with(host, guest).items()
            )
        )

    def _loads_with(self, host: JobStep, guest: JobStep) -> Mapping[JobStep, float]:
        """Return the new load of each step of the host's suite, if it included the guest's.

        An include applies in every tier, and on every group, that the two suites share.
        """
        guests = self._by_suite[guest.job.suite.name]
        return {
            step: self.loads[step] + self.loads[other] * self._shards[other] / self._shards[step]
            for place, step in self._by_suite[host.job.suite.name].items()
            if (other := guests.get(place))
        }


def _tier_and_group(step: JobStep) -> tuple[str, str]:
    return step.job.tier.name, step.job.hardware.name


def _suites(step: JobStep) -> list[str]:
    return [job.suite.name for job in (step.job, *step.members)]


def _conditions(step: JobStep) -> object:
    """Return what two steps must have in common for one to run the other's tests."""
    job = step.job
    keys = {key: value for key, value in job.step.items() if key not in _NAMING_KEYS}
    return job.optional, job.environment.name, keys


def _folders(step: JobStep) -> set[PurePosixPath]:
    paths = [*step.job.suite.sources, *(path for part in step.job.parts for path in part.paths)]
    return {folder for path in map(PurePosixPath, paths) for folder in (path, *path.parents)}
