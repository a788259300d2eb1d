"""Finds the parts of other jobs that may select a part's tests, and so may take them from it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import product, starmap
from typing import NamedTuple

from nox_tiers.plan.job import Job, Part
from nox_tiers.plan.placing import kind_of, size_of
from nox_tiers.plan.resolving import suites_of, with_included
from nox_tiers.project.paths import may_overlap
from nox_tiers.project.specs import Project
from nox_tiers.results.result import PartKey


class OtherPart(NamedTuple):
    """A part of another size of the same suite, or of an included suite."""

    job: Job
    part: Part

    @property
    def key(self) -> PartKey:
        return (*self.job.key, self.part.index)


def other_sizes(job: Job, part: Part, by_suite: Mapping[str, Sequence[Job]]) -> Iterator[OtherPart]:
    """Yield the matching parts of the suite's other sizes. `by_suite` has all the tier's jobs."""
    jobs = by_suite[job.suite.name]
    declared = next(other for other in jobs if other.key == job.key)  # `job` may be narrowed.
    siblings = [other for other in jobs if kind_of(other) == kind_of(job) and other is not declared]
    if all(size_of(sibling) == size_of(job) for sibling in siblings):
        return  # They are mirrors, and each runs every test.
    for sibling in siblings:
        # Two parts of a suite may select one test on purpose. So where two sizes have the same
        # parts, a part is compared only with its counterpart.
        has_same_parts = _parts_of(sibling) == _parts_of(declared)
        for other_part in sibling.parts:
            if has_same_parts:
                is_match = other_part.index == part.index
            else:
                is_match = bool(other_part.command) == bool(part.command)
            if is_match and _is_spread_alike(part, other_part):
                yield OtherPart(sibling, other_part)


def _is_spread_alike(one: Part, other: Part) -> bool:
    """Return whether two parts run a test on as many ranks and nodes. If not, both must run it."""
    return (one.ranks, one.nodes) == (other.ranks, other.nodes)


def _parts_of(job: Job) -> list[object]:
    return [(part.index, part.paths, part.command) for part in job.parts]


def included_parts(
    project: Project, job: Job, part: Part, by_suite: Mapping[str, Sequence[Job]]
) -> Iterator[OtherPart]:
    """Yield the parts of included suites whose paths may overlap this part's.

    Only an included suite's jobs on this job's kind of accelerator are looked at. If it has none,
    its jobs on the first kind that it declares are looked at instead.
    """
    if part.command:
        return
    for name in with_included(job.suite.name, suites_of(project))[1:]:
        jobs = by_suite.get(name, ())
        family = [other for other in jobs if kind_of(other) == kind_of(job)]
        family = family or [other for other in jobs if kind_of(other) == kind_of(jobs[0])]
        for other in family:
            if not _may_stand_in(other, job):
                continue
            for other_part in other.parts:
                pairs = product(part.paths or ["."], other_part.paths or ["."])
                is_alike = not other_part.command and _is_spread_alike(part, other_part)
                if is_alike and any(starmap(may_overlap, pairs)):
                    yield OtherPart(other, other_part)


def _may_stand_in(included: Job, job: Job) -> bool:
    """Return whether an included job may run a test in place of `job`.

    Both must have the same Python. If `job` is a cell of a matrix, they must have the same
    environment. Their variables and arguments are not compared.
    """
    if job.suite.cell_of:
        return included.environment == job.environment
    return included.environment.python == job.environment.python
