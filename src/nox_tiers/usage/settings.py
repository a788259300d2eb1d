"""Makes digests of the declarations under which a recording is valid."""

from __future__ import annotations

import os

from nox_tiers.plan.job import Job, Part, Request
from nox_tiers.plan.job_declaration import declaration_of
from nox_tiers.plan.resolving import split_filters, tier_marks
from nox_tiers.plan.selecting import Router
from nox_tiers.project.specs import Project
from nox_tiers.results.conditions import Aspect, Conditions, significant_arguments
from nox_tiers.secrets.hiding import known_secrets
from nox_tiers.usage.outlining import digest_of

# The record itself compares code and data, a function or a file at a time.
_COMPARED_IN_DETAIL: tuple[Aspect, ...] = ("code", "data")
# Only the job's own machine knows these. A run compares them once it has collected. A pipeline runs
# on another machine, so it goes by what declares them.
_KNOWN_LATER: tuple[Aspect, ...] = ("python", "packages")


def key_of(project: Project, request: Request, job: Job, part: Part) -> tuple[str, str, str]:
    """Return the suite, the hardware group and a digest of the conditions of a part's recording.

    Under other conditions a test may take another way through the code.
    """
    given = [*os.environ.get("PYTEST_ADDOPTS", "").split(), *split_filters(request.pytest_args)[0]]
    given += [f"-W{action}" for action in os.environ.get("PYTHONWARNINGS", "").split(",") if action]
    arguments = map(known_secrets().hide_whole_values, significant_arguments(given, request.swaps))
    conditions = Conditions(arguments=(*arguments,), declaration=declaration_of(project, job, part))
    digest = conditions.digest(ignoring=(*_COMPARED_IN_DETAIL, *_KNOWN_LATER))
    return job.suite.name, job.hardware.name, digest


class SelectionDigests:
    """Makes a digest of all that is declared and decides which tests a part has."""

    def __init__(self, project: Project, request: Request) -> None:
        self._project, self._request = project, request
        self._router = Router(project, request.pytest_args)

    def of(self, job: Job, part: Part, tier: str) -> str:
        """Return the part's digest as if it had the marks of `tier`, which may include its own."""
        # Other sizes and included suites take tests away from this part.
        others = sorted(self._without_tier(*other) for other in self._router.overlapping(job, part))
        return digest_of(tier_marks(self._project, tier), self._without_tier(job, part), others)

    def _without_tier(self, job: Job, part: Part) -> str:
        # If the tier has marks, they are the first of the part's.
        marks = part.marks[1:] if tier_marks(self._project, job.tier.name) else part.marks
        key = key_of(self._project, self._request, job, part)
        return digest_of(key, job.optional, part.paths, marks, part.keywords)
