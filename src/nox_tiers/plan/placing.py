"""Picks the jobs that a session and its options ask for, and gives them this machine's devices."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

from nox_tiers.errors import MachineFault, UserError
from nox_tiers.host.accelerators.names import words_of
from nox_tiers.host.machine import Machine
from nox_tiers.plan import fit
from nox_tiers.plan.job import Job, Placement, Request
from nox_tiers.plan.resolving import jobs_of, suites_of, with_included
from nox_tiers.project.specs import Project
from nox_tiers.wording import check_name, listing

_NO_DEVICES = 3  # This distance is greater than any that `fit.closest_devices` returns.


def select_jobs(project: Project, request: Request) -> list[Job]:
    """Return the jobs that the request names, and the jobs that those must run after."""
    _check_names(project, request)
    jobs_in = cache(lambda tier: jobs_of(project, project.tiers[tier], request.pytest_args))
    chosen: dict[Job, None] = {}
    for suite in request.suites or (None,):
        chosen |= dict.fromkeys(_jobs_in_first_tier(project, request, suite, jobs_in))
    if request.hardware is not None:  # This run is one step, and other steps run the prerequisites.
        return list(chosen)
    for tier in dict.fromkeys(job.tier.name for job in chosen):
        suites = [job.suite.name for job in chosen if job.tier.name == tier]
        needed = with_prerequisites(project, suites)
        for job in jobs_in(tier):
            if job.suite.name in needed and job not in chosen:
                parts = tuple(replace(part, prerequisite=True) for part in job.parts)
                chosen[replace(job, parts=parts)] = None
    return list(chosen)


def _check_names(project: Project, request: Request) -> None:
    for option, names, known in (
        ("--tier", [request.tier], project.tiers),
        ("--suite", request.suites, suites_of(project)),
        ("--hardware", [request.hardware], project.hardware or ["local"]),
    ):
        for name in names:
            if name is not None:
                check_name(option, name, known)


def _jobs_in_first_tier(
    project: Project, request: Request, suite: str | None, jobs_in: Callable[[str], list[Job]]
) -> list[Job]:
    """Return the jobs of a suite, or of all suites, in the named tier or the first that has any."""
    members = set(with_included(suite, suites_of(project)) if suite else suites_of(project))

    def members_in(tier: str) -> list[Job]:
        jobs = (job for job in jobs_in(tier) if job.suite.name in members)
        return [job for job in jobs if request.hardware in (None, job.hardware.name)]

    tiers = [request.tier] if request.tier else list(project.tiers)
    for jobs in map(members_in, tiers):
        if any(not suite or suite in (job.suite.name, job.suite.cell_of) for job in jobs):
            return jobs
    # No tier has the suite itself, so take the first that has a suite which it includes.
    for jobs in map(members_in, tiers):
        if jobs:
            return jobs
    asked = " ".join(
        f'{words} "{name}"'
        for words, name in (("of", suite), ("in tier", request.tier), ("on", request.hardware))
        if name
    )
    others = dict.fromkeys(
        f"{job.suite.name} in {tier} on {job.hardware.name}"
        for tier in project.tiers
        for job in jobs_in(tier)
        if job.suite.name in members
    )
    raise UserError(f"there is no job {asked}; these exist: {listing(others) or 'none'}")


def prerequisites(project: Project, suite: str) -> list[str]:
    """Return the suites in a suite's `after=`, and the suites that those include."""
    suites = suites_of(project)
    return [member for name in suites[suite].after for member in with_included(name, suites)]


def with_prerequisites(project: Project, suites: Iterable[str]) -> set[str]:
    """Return these suites, and all that they must run after, at any depth."""
    needed = list(suites)
    for suite in needed:
        needed += [earlier for earlier in prerequisites(project, suite) if earlier not in needed]
    return set(needed)


def family_of(job: Job) -> tuple[str, str, tuple[str, ...]]:
    """Return the job's family: its tier, its suite and its kind of accelerator.

    Each family runs all of the suite's tests. Within a family, jobs whose `size_of` differs share
    the tests out, and jobs of the same size are mirrors, which run the same tests.
    """
    return job.tier.name, job.suite.name, kind_of(job)


def kind_of(job: Job) -> tuple[str, ...]:
    """Return the words of the job's accelerator, so that two spellings of it are equal."""
    return tuple(words_of("auto" if job.hardware.is_as_found else job.hardware.accelerator or ""))


def size_of(job: Job) -> tuple[float, float]:
    """Return the devices and memory of the job's group. An undeclared amount is infinite."""
    return job.hardware.devices or float("inf"), job.hardware.memory or float("inf")


def place(jobs: Sequence[Job], machine: Machine, *, named: bool) -> list[Placement]:
    """Give the jobs their devices on this machine.

    If the user `named` a hardware group, this machine must be a machine of that group. Otherwise
    each suite runs only as the family of groups that is closest to this machine.
    """
    wants_gpus = any(job.hardware.may_have_gpus for job in jobs)
    if wants_gpus and machine.unreadable and not machine.gpus:
        raise MachineFault(
            f"{machine.unreadable}. Without its GPUs, tests would skip that should run. Fix the "
            "driver, or declare the machine, as in NOX_TIERS_DEVICES=2xH100:80GiB or "
            "NOX_TIERS_DEVICES=cpu"
        )
    if named:
        for job in jobs:
            if problem := fit.shortfall(job.hardware, machine):
                if machine.declared:
                    problem += ", as NOX_TIERS_DEVICES declares"
                remedy = "use such a machine, or leave out the group to run what fits here"
                if job.hardware.cluster:
                    remedy = f"add --on {job.hardware.cluster}, {remedy}"
                raise MachineFault("; ".join([problem, *machine.notes, remedy]))
        return [
            Placement(job, fit.matching(job.hardware, machine), hosts=machine.hosts) for job in jobs
        ]
    by_suite: dict[tuple[str, str], dict[object, list[Job]]] = {}
    for job in jobs:
        families = by_suite.setdefault((job.tier.name, job.suite.name), {})
        families.setdefault(family_of(job), []).append(job)
    placements = []
    for families in by_suite.values():
        placements += _place_closest_family(list(families.values()), machine)
    return placements


def _place_closest_family(families: Sequence[Sequence[Job]], machine: Machine) -> list[Placement]:
    def remoteness(family: Sequence[Job]) -> tuple[int, int]:
        distance, pool = fit.closest_devices(family[0].hardware, machine)
        widest = max(job.hardware.devices or 1 for job in family)
        return distance if pool else _NO_DEVICES, -min(widest, len(pool))

    closest = _without_duplicates(min(families, key=remoteness))
    if remoteness(closest)[0] < _NO_DEVICES:
        return [
            Placement(job, fit.closest_devices(job.hardware, machine)[1], hosts=machine.hosts)
            for job in closest
        ]
    kinds = dict.fromkeys(str(family[0].hardware.accelerator) for family in families)
    reason = f"needs {' or '.join(kinds)}, and this machine has {fit.describe(machine.gpus)}"
    return [Placement(job, (), reason) for job in closest]


def _without_duplicates(family: Sequence[Job]) -> list[Job]:
    """Keep only one of any mirrors that would run the same tests in the same way here.

    Such groups may differ only in their CI queues. A mandatory job is kept before an optional one.
    """

    def work_of(job: Job) -> object:
        return size_of(job), job.environment, [vars(part) for part in job.parts]

    kept: list[Job] = []
    for job in sorted(family, key=lambda job: job.optional):
        if all(work_of(job) != work_of(other) for other in kept):
            kept.append(job)
    return [job for job in family if job in kept]
