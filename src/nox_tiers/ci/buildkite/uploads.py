"""Checks Buildkite's limits, splits steps into uploads that fit, groups them, and writes YAML."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import yaml

from nox_tiers.ci.buildkite.rendering import literal
from nox_tiers.ci.raw_steps import Step, settings_of_each
from nox_tiers.errors import UserError
from nox_tiers.project.step_keys import key_of

JOBS_AN_UPLOAD, JOBS_A_BUILD = 500, 4000  # These are Buildkite's default limits.


def _jobs_in(step: Mapping[str, Any]) -> int:
    """Return how many jobs a step becomes, with its group members, matrix and parallelism."""
    if members := step.get("steps"):
        return sum(map(_jobs_in, members))
    matrix = step.get("matrix") or [None]
    setup = matrix.get("setup", ()) if isinstance(matrix, Mapping) else matrix
    sizes = map(len, setup.values()) if isinstance(setup, Mapping) else [len(setup)]
    parallelism = step.get("parallelism")
    return prod(sizes) * (parallelism if isinstance(parallelism, int) else 1)


def check_limits(steps: list[Step]) -> None:
    """Raise an error that lists everything for which Buildkite would refuse these steps."""
    keys = Counter(filter(None, map(key_of, settings_of_each(steps))))
    problems = [
        f'the step key "{key}" would occur {times} times; put it on one Target, or leave it out'
        for key, times in keys.items()
        if times > 1
    ]
    problems += [
        f'the step key "{key}" is not allowed; use up to 100 letters, digits and _-:'
        for key in keys
        if not re.fullmatch(r"[\w:.,${}-]{1,100}", key, re.ASCII)
    ]
    problems += [
        f'the step "{key_of(step)}" has more than {JOBS_AN_UPLOAD - 1} jobs; use fewer shards'
        for step in steps
        if _jobs_in(step) >= JOBS_AN_UPLOAD
    ]
    if (jobs := sum(map(_jobs_in, steps))) > JOBS_A_BUILD:
        problems.append(
            f"the build would have {jobs:,} jobs, and Buildkite allows {JOBS_A_BUILD:,}; "
            "join suites with includes="
        )
    if problems:
        raise UserError("\n".join(problems))


def in_pages(steps: Sequence[Step]) -> list[list[Step]]:
    """Split steps into uploads, each with room for one more job that uploads the next."""
    pages: list[list[Step]] = [[]]
    jobs = 0
    for step in steps:
        if (jobs := jobs + _jobs_in(step)) >= JOBS_AN_UPLOAD:
            pages.append([])
            jobs = _jobs_in(step)
        pages[-1].append(step)
    return pages


class Heading(NamedTuple):
    """The title of a group of steps.

    Held steps get groups of their own, so that no block stands in front of a step that runs.
    """

    text: str
    is_held: bool


def in_groups(page: Sequence[Step], headings: Mapping[str, Heading]) -> list[Step]:
    """Return the page with its steps in groups. `headings` are by the steps' keys."""
    groups: dict[Heading, Step] = {}
    written = []
    for step in page:
        if not (heading := headings.get(key_of(step) or "")):
            written.append(step)
            continue
        if heading not in groups:
            group: Step = {"group": literal(heading.text)}
            if heading.is_held:
                group = {"group": f"{group['group']} (held)", "depends_on": []}
            groups[heading] = group | {"steps": []}
            written.append(groups[heading])
        groups[heading]["steps"].append(step)
    return written


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    """Quote text that Buildkite would read as a number though PyYAML does not, such as 1e3."""
    style = '"' if re.match(r"[-+.\d]|[yn]$", text, re.IGNORECASE) else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def to_yaml(steps: Sequence[Step]) -> str:
    return yaml.dump({"steps": list(steps)}, Dumper=_Dumper, sort_keys=False, width=1 << 20)
