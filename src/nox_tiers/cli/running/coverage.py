"""Joining the coverage data of a run's parts, each of which wrote its own data file."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nox_tiers.cli.running.runner import Execution
from nox_tiers.plan.resolving import has_own_coverage, jobs_of
from nox_tiers.project.paths import covers
from nox_tiers.results.coverage_floors import judge_floors, scope_of
from nox_tiers.results.result import Covered, Fault, Note
from nox_tiers.results.verdict import judge_events
from nox_tiers.run.messages import COVERAGE_OPTIONS
from nox_tiers.run.part import PartRun
from nox_tiers.run.progress import Section

_DATA = ".coverage"
_OF_RANKS = f"{_DATA}-rank*"
_PLACE_OPTIONS = {"xml": "-o", "json": "-o", "lcov": "-o", "html": "-d"}


class _Measured(NamedTuple):
    """A part that ran with coverage."""

    run: PartRun
    python: str
    data: Path
    options: dict[str, Any]  # The options of its pytest-cov. This is empty if it ran without that.


class _CoverageFailed(Exception):
    """A call of coverage.py ended with an error."""


def join_coverage(execution: Execution, out: Path, root: Path) -> None:
    """Write the project's data file and the reports of all jobs, and judge each coverage floor."""
    measured = list(_measured_parts(execution, out))
    if not measured or execution.signal:
        return
    report = execution.report
    by_scope: dict[str, list[_Measured]] = {}
    for part in measured:
        if part.options.get("floor"):
            scope = scope_of(_owner(part), _conditions(part.options, root))
            by_scope.setdefault(scope, []).append(part)
    # coverage.py cannot put the data of branches and that of mere lines in one file.
    branches = {part.options["branch"] for part in measured if part.options}
    if len(branches) > 1:
        measured = [part for part in measured if part.options.get("branch")]
        report(Note("the coverage of all jobs lacks those that do not measure branches"))
    try:
        report(Section("Coverage of all jobs together", _write_files(measured, root)))
        for scope, parts in by_scope.items():
            report.journal.write(_covered(scope, parts, root))
    except _CoverageFailed as failure:
        report(Fault(str(failure), part=measured[0].run.scoreboard.key))
        return
    if by_scope:
        so_far = judge_events(report.journal.events)
        for finding in dict.fromkeys(judge_floors(so_far.runs[0], so_far.tests)):
            report(finding)


def _owner(part: _Measured) -> str:
    """Return a name for the part if it asks for coverage by itself, or "" if others may too."""
    project, job, declared = part.run.collection.project, part.run.job, part.run.part
    name = f"{job.suite.name} {declared.index}"
    if has_own_coverage(declared):
        return name
    ini = part.options["asking_ini"]
    if not ini or project.root.is_relative_to(Path(ini).parent):
        return ""
    # pytest finds an ini file only in a folder that contains all its paths.
    folder = _from_root(Path(ini).parent, project.root)
    readers = {
        f"{other_job.suite.name} {other.index}"
        for other_job in jobs_of(project, job.tier)
        for other in other_job.parts
        if not other.command and all(covers(folder, path) for path in other.paths or [other.cwd])
    }
    return name if readers == {name} else ""


def _conditions(options: dict[str, Any], root: Path) -> list[object]:
    """Return what parts must agree on to be judged together. It is the same in every checkout."""
    places = sorted(set(options["sources"]))
    if options["config"]:  # The patterns in that file start at the current folder.
        places += [options["config"], options["cwd"]]
    relative = [_from_root(Path(place), root) for place in places]
    return [float(options["floor"]), options["precision"] or 0, options["branch"], relative]


def _from_root(path: Path, root: Path) -> str:
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def _measured_parts(execution: Execution, out: Path) -> Iterator[_Measured]:
    for part in execution.parts:
        folder = out / "coverage" / part.collection.run.name
        file = folder / COVERAGE_OPTIONS
        options = json.loads(file.read_bytes()) if file.exists() else {}
        if options or (folder / _DATA).exists():
            python = execution.loop.installs.python_of(part.job.environment).executable
            yield _Measured(part, python, folder / _DATA, options)


def _data_files(parts: Sequence[_Measured]) -> list[str]:
    files = (file for part in parts for file in (part.data, *part.data.parent.glob(_OF_RANKS)))
    return [str(file) for file in files if file.exists()]


def _write_files(parts: Sequence[_Measured], root: Path) -> str:
    """Write the joined data file and its reports, and return what coverage.py printed."""
    if not (files := _data_files(parts)):
        return ""
    append = ["--append"] if any(part.options.get("append") for part in parts) else []
    commands = [["combine", "--keep", "--quiet", *append, *files]]
    wishes = (part.options for part in parts if part.run.collection.run.joint_coverage)
    if joint := list(filter(None, wishes)):
        commands += _report_commands(joint, root)
    python, env = parts[0].python, parts[0].run.collection.env.values
    return "".join(_run_coverage(python, command, root, env) for command in commands).strip("\n")


def _report_commands(wishes: Sequence[dict[str, Any]], root: Path) -> Iterator[list[str]]:
    """Yield the commands of coverage.py that write every report that pytest-cov was asked for."""
    first = wishes[0]
    config, cwd = first["config"], Path(first["cwd"])
    if config and cwd != root and Path(config).is_relative_to(cwd):
        config = None  # It is for that folder alone, so let coverage.py find the project's.
    settings = ["--ignore-errors", "--fail-under=0", *_rcfile(config)]
    reports = dict.fromkeys(report for options in wishes for report in options["reports"].items())
    for kind, place in reports:
        if option := _PLACE_OPTIONS.get(kind):
            yield [kind, *settings, option, place] if place else [kind, *settings]
    table = ["--show-missing"] if "term-missing" in first["reports"] else []
    if "skip-covered" in first["reports"].values():
        table.append("--skip-covered")
    yield ["report", *settings, *table, f"--precision={first['precision'] or 0}"]


def _rcfile(config: str | None) -> list[str]:
    return [f"--rcfile={config}"] if config else []


def _covered(scope: str, parts: Sequence[_Measured], root: Path) -> Covered:
    """Return the parts' coverage in a form that is small enough for result.json.

    `report` can then judge a floor without the data files or the sources.
    """
    python, options, files = parts[0].python, parts[0].options, {}
    cwd, rcfile = Path(options["cwd"]), _rcfile(options["config"])
    with tempfile.TemporaryDirectory(prefix="nox-tiers-") as folder:
        env = {**parts[0].run.collection.env.values, "COVERAGE_FILE": f"{folder}/{_DATA}"}
        report = Path(folder, "json")
        try:
            if data := _data_files(parts):
                _run_coverage(python, ["combine", "--keep", "--quiet", *rcfile, *data], cwd, env)
                command = ["json", "--ignore-errors", "--fail-under=0", *rcfile, "-o", str(report)]
                _run_coverage(python, command, cwd, env)
                files = json.loads(report.read_bytes())["files"]
        except _CoverageFailed as failure:
            if "No data to report" not in str(failure):  # An empty shard has none, which is fine.
                raise
    totals, missing = {}, {}
    for path, file in files.items():
        name = _from_root(cwd / path, root)  # Another run may have measured it from another folder.
        totals[name] = file["summary"]["num_statements"] + file["summary"].get("num_branches", 0)
        missing[name] = tuple(map(str, [*file["missing_lines"], *file.get("missing_branches", ())]))
    keys = tuple(part.run.scoreboard.key for part in parts)
    return Covered(scope, keys, options["floor"], options["precision"] or 0, totals, missing)


def _run_coverage(python: str, command: Sequence[str], cwd: Path, env: Mapping[str, str]) -> str:
    done = subprocess.run(
        [python, "-m", "coverage", *command],
        cwd=cwd,
        env=os.environ | dict(env),
        capture_output=True,
        text=True,
        errors="replace",
    )
    output = done.stdout + done.stderr
    if done.returncode:
        last_line = output.strip().rpartition("\n")[2]
        raise _CoverageFailed(f"coverage {command[0]}: {last_line}")
    return output
