"""Checking that the declarations agree with each other and with the project's files."""

from __future__ import annotations

import glob
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from nox_tiers.project import declarations
from nox_tiers.project.mistakes import Declaration, Mistakes
from nox_tiers.project.paths import file_of
from nox_tiers.project.reading import Fields
from nox_tiers.project.specs import CommandSpec, Project, SuiteSpec, TargetSpec
from nox_tiers.wording import closest, suggest

Read = Sequence[tuple[Declaration, Fields]]

_WITHIN_A_SUITE = (declarations.Pytest, declarations.Command, declarations.Target)


def check_names(project: Project, read: Read, mistakes: Mistakes) -> None:
    """Report each reference to a tier, suite, group, model or environment that is not declared."""
    references: dict[str, tuple[str, Collection[str]]] = {
        "includes": ("suite", project.suites),
        "after": ("suite", project.suites),
        "tiers": ("tier", project.tiers),
        "hardware": ("hardware group", project.hardware),
        "models": ("model", project.models),
        "environment": ("environment", project.environments),
        "cluster": ("cluster", project.clusters),
    }
    for declaration, fields in read:
        for field, (kind, known) in references.items():
            if field == "includes" and isinstance(declaration, declarations.Tier):
                kind, known = references["tiers"]
            for name in _names_in(declaration, field, fields):
                if name not in known:
                    cause = f'there is no {kind} "{name}"; {suggest(name, known)}'
                    mistakes.add(declaration, field, cause)


def _names_in(declaration: Declaration, field: str, fields: Fields) -> Iterable[str]:
    value = fields.get(field, ())
    if isinstance(declaration, declarations.Suite) and field == "hardware":
        # A Target reports its own mistakes, at its own line.
        written = declaration.hardware
        bare = written if isinstance(written, list | tuple | set) else [written]
        return [name.strip() for name in bare if isinstance(name, str)]
    return [value] if isinstance(value, str) else value


def check_cycles(project: Project, mistakes: Mistakes) -> None:
    suites = project.suites.values()
    graphs: list[tuple[str, str, dict[str, Iterable[str]]]] = [
        ("Tier", "includes", {tier.name: tier.includes for tier in project.tiers.values()}),
        ("Suite", "includes", {suite.name: suite.includes for suite in suites}),
        ("Suite", "after", {suite.name: _waits_for(suite, project.suites) for suite in suites}),
    ]
    for kind, field, graph in graphs:
        while cycle := _find_cycle(graph):
            mistakes.at(
                project.origins[kind, cycle[0]],
                f'{kind}("{cycle[0]}").{field}: a cycle, {" -> ".join(cycle)}; remove one link',
            )
            del graph[cycle[0]]


def _waits_for(suite: SuiteSpec, suites: Mapping[str, SuiteSpec]) -> list[str]:
    """Return the suites in a suite's `after`, and all the suites that those include."""
    names = list(suite.after)
    for name in names:  # The list grows while it is read.
        if name in suites:
            names += [included for included in suites[name].includes if included not in names]
    return names


def _find_cycle(graph: Mapping[str, Iterable[str]]) -> list[str]:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def check_suites(project: Project, mistakes: Mistakes) -> None:
    """Report a suite that would run twice on one group, or that has two commands of one name."""
    for suite in project.suites.values():
        origin = project.origins["Suite", suite.name]
        jobs: set[tuple[str, str]] = set()
        for target in suite.hardware:
            group = _chosen_group(project, target)
            for tier in target.tiers or suite.tiers or project.tiers:
                if (group, tier) in jobs:
                    cause = f'"{group}" is there twice; keep one, or give each Target its own tiers'
                    mistakes.at(origin, f'Suite("{suite.name}").hardware: {cause}')
                jobs.add((group, tier))
        for parts in (suite.parts, *(target.parts for target in suite.hardware)):
            names = Counter(part.name for part in parts if isinstance(part, CommandSpec))
            for name in (name for name, times in names.items() if times > 1):
                cause = f'two commands are called "{name}"; give each its own name='
                mistakes.at(origin, f'Suite("{suite.name}").parts: {cause}')


def check_clusters(project: Project, mistakes: Mistakes) -> None:
    """Report a group that has options for Slurm, but no cluster that uses Slurm."""
    for group in project.hardware.values():
        cluster = project.clusters.get(group.cluster or "")
        if group.slurm and not group.cluster:
            cause = "it has no cluster; add cluster="
        elif group.slurm and cluster and cluster.slurm is None:
            cause = f'the cluster "{cluster.name}" does not use Slurm; add slurm=[] to that Cluster'
        else:
            continue
        mistakes.at(
            project.origins["Hardware", group.name], f'Hardware("{group.name}").slurm: {cause}'
        )


def _chosen_group(project: Project, target: TargetSpec) -> str:
    known = all(name in project.hardware for name in target.hardware)
    return project.group_of(target).name if known else target.hardware[0]


def check_paths(root: Path, read: Read, mistakes: Mistakes, *, locking: bool) -> None:
    """Report each declared path that matches no file."""
    writers = {"lock": "uv lock"} if locking else {"constraints": "nox -s lock", "lock": "uv lock"}
    for declaration, fields in _without_suites_that_have_setup(read):
        paths = [("paths", file_of(path)) for path in fields.get("paths", ())]
        if "cwd" in fields:
            paths.append(("cwd", fields["cwd"]))
        # A model's absolute path may exist only on the hosts that run its tests.
        if "path" in fields and not fields["path"].startswith(("/", "~")):
            paths.append(("path", fields["path"]))
        for field, path in paths:
            if not exists(root, path):
                mistakes.add(declaration, field, f'"{path}" matches nothing; {nearest(root, path)}')
        for field, tool in writers.items():
            if (file := fields.get(field)) and not (root / file).is_file():
                cause = f'there is no file "{file}"; correct the path, or write it with `{tool}`'
                mistakes.add(declaration, field, cause)


def _without_suites_that_have_setup(read: Read) -> Read:
    """Leave out each suite whose `setup` may create its paths, with its parts and targets."""
    kept: list[tuple[Declaration, Fields]] = []
    is_left_out = False
    # A suite's parts and targets were read just before the suite itself.
    for declaration, fields in reversed(read):
        if not isinstance(declaration, _WITHIN_A_SUITE):
            is_left_out = bool(fields.get("setup"))
        if not is_left_out:
            kept.append((declaration, fields))
    return kept[::-1]


def exists(root: Path, path: str) -> bool:
    """Return whether a folder, file or glob matches anything under `root`."""
    return (root / path).exists() or any(glob.iglob(path, root_dir=root, recursive=True))  # noqa: PTH207


def nearest(root: Path, path: str) -> str:
    """Return the remedy for a path that matches nothing: a similar path, if there is one."""
    existing = Path()
    parts = Path(path).parts
    for index, part in enumerate(parts):
        folder = root / existing
        if not (folder / part).exists():
            names = [entry.name for entry in folder.iterdir()] if folder.is_dir() else []
            if close := closest(part, (name for name in names if name[0] not in "._")):
                return f'did you mean "{existing.joinpath(close, *parts[index + 1 :])}"?'
            break
        existing /= part
    return "paths start at the folder of the noxfile"
