"""Turning each matrix, which is a suite with a list of environments, into ordinary suites.

There is one suite, called a cell, for each environment. The matrix itself then only includes them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from nox_tiers.project.mistakes import Mistakes
from nox_tiers.project.specs import Project, SuiteSpec
from nox_tiers.project.step_keys import key_of


def with_cells(project: Project, mistakes: Mistakes) -> Project:
    """Return the project with the suite `NAME-ENVIRONMENT` for each cell of each matrix."""
    suites: dict[str, SuiteSpec] = {}
    origins = dict(project.origins)
    for suite in project.suites.values():
        if not suite.matrix:
            suites[suite.name] = suite
            continue
        origin = origins["Suite", suite.name]
        problems = list(_problems_of(suite))
        cells = [_cell(suite, environment, project.suites) for environment in suite.matrix]
        includes = (*(cell.name for cell in cells), *suite.includes)
        suites[suite.name] = SuiteSpec(suite.name, includes=includes, matrix=suite.matrix)
        for cell in cells:
            for kind in ("Tier", "Hardware", "Suite"):
                if rival := origins.get((kind, cell.name)):
                    problems.append(
                        f'this makes the suite "{cell.name}", a duplicate of the {kind} at '
                        f"{mistakes.place(rival)}; rename one"
                    )
            suites[cell.name] = cell
            origins.setdefault(("Suite", cell.name), origin)
        for problem in problems:
            mistakes.at(origin, f'Suite("{suite.name}").environment: {problem}')
    quarantines = tuple(
        replace(quarantine, test=test)
        for quarantine in project.quarantines
        for test in ids_in_cells(quarantine.test, suites)
    )
    allows = tuple(
        replace(allow, subject=subject)
        for allow in project.allows
        for subject in ids_in_cells(allow.subject, suites)
    )
    return replace(project, suites=suites, origins=origins, quarantines=quarantines, allows=allows)


def _problems_of(suite: SuiteSpec) -> Iterator[str]:
    if not suite.all_parts:
        yield (
            "no test would run in these, since each included suite keeps its own environment; "
            "give the list to those suites"
        )
    if any(map(key_of, (suite.step, *(target.step for target in suite.hardware)))):
        yield (
            "each environment gets a step of its own, so they cannot share the key in step=; "
            "remove the key, and wait for this suite with after="
        )


def _cell(suite: SuiteSpec, environment: str, declared: Mapping[str, SuiteSpec]) -> SuiteSpec:
    """Return the suite's cell for one environment.

    If the suite includes a matrix with that environment, the cell includes only that matrix's cell.
    """
    includes = tuple(
        f"{name}-{environment}"
        if name in declared and environment in declared[name].matrix
        else name
        for name in suite.includes
    )
    return replace(
        suite,
        name=f"{suite.name}-{environment}",
        includes=includes,
        environment=environment,
        matrix=(),
        cell_of=suite.name,
    )


def as_cells(names: Iterable[str], suites: Mapping[str, SuiteSpec]) -> tuple[str, ...]:
    """Return these names of suites, with that of each matrix replaced by those of its cells."""
    result: list[str] = []
    for name in names:
        matrix = suites[name].matrix if name in suites else ()
        result += [f"{name}-{environment}" for environment in matrix] or [name]
    return tuple(result)


def ids_in_cells(test: str, suites: Mapping[str, SuiteSpec]) -> list[str]:
    """Return a command's id, `SUITE::NAME`, as each cell spells it. Any other id stays as it is."""
    name, separator, command = test.partition("::")
    return [f"{cell}::{command}" for cell in as_cells([name], suites)] if separator else [test]
