"""The values that the `pipeline` and `report` tools exchange with a CI service."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from nox_tiers.ci.plan import BuildPlan
from nox_tiers.errors import UserError
from nox_tiers.results.folders import find_folders, read_folder
from nox_tiers.results.result import Result
from nox_tiers.terminal_text import warn
from nox_tiers.usage.record import USAGE_FILE, Usage
from nox_tiers.usage.stored import read_usage

T = TypeVar("T")

# A state is what the service itself says about a step. "aborted" is a timeout, a cancel or an
# expired job, and "excused" is a failure that the step's soft_fail allows.
State = Literal[
    "passed", "failed", "aborted", "excused", "skipped", "running", "waiting", "unknown"
]


class PipelineOptions(argparse.Namespace):
    """The options of `pipeline`. cli/pipeline.py explains all but `prefix` and `folder`."""

    prefix: str  # Every session's name begins with this.
    folder: str  # This is the noxfile's folder within the checkout. It is empty, or ends in "/".
    service: str
    tier: list[str] | None
    changed: str | None
    checkout: Path | None
    nox: str
    fail_fast: bool
    verdict_on: str | None
    json: bool
    stages: int
    upload: bool
    page: int
    start_held: bool

    @property
    def is_later_upload(self) -> bool:
        """Whether this call continues a build that an earlier call has planned."""
        return self.page != 1 or self.start_held


@dataclass(frozen=True)
class Gathered:
    """The plan of a build, and all that its jobs have left for the verdict."""

    plan: BuildPlan
    results: Sequence[Result]
    states: Mapping[str, State] = field(default_factory=dict)  # These are by the steps' keys.
    # These are failures that only the service knows of. They fail a build whose results all pass.
    doubts: Sequence[str] = ()
    usage: Sequence[Usage] = ()  # It is gathered only if the build writes the history.


def gather_from(places: Sequence[Path], plan: BuildPlan) -> Gathered:
    """Read what the plan's jobs have left in these folders.

    If a result cannot be read, its step counts as missing. If a record of usage cannot be read, its
    tests keep their older one.
    """
    folders = find_folders(place for place in places if any(place.glob("*")))
    results = [
        result
        for result in _read_each(read_folder, folders)
        if not result.runs or any(tier.name in plan.tiers for tier in result.tiers)
    ]
    if not plan.writes_history:
        return Gathered(plan, results)
    records = sorted(file for place in places for file in place.rglob(USAGE_FILE))
    return Gathered(plan, results, usage=list(_read_each(read_usage, records)))


def _read_each(read: Callable[[Path], T], paths: Iterable[Path]) -> Iterator[T]:
    for path in paths:
        try:
            yield read(path)
        except UserError as error:
            warn(f"warning: {error}")
