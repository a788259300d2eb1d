"""Implements --verify: compares the tests that the old pytest lines and the new suites collect.

Only pytest's collection is run: no setup, no command and no launcher.
"""

from __future__ import annotations

import glob
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from nox_tiers.ci.importing import id_lister
from nox_tiers.ci.importing.conversion import Converted, Imported
from nox_tiers.ci.importing.lines import Line
from nox_tiers.ci.importing.machines import AS_FOUND, Group, guess_group
from nox_tiers.ci.importing.shell import within_checkout
from nox_tiers.cli.running.folders import state_folder
from nox_tiers.cli.running.preparing import prepare
from nox_tiers.cli.running.runner import execute_quietly
from nox_tiers.errors import MachineFault, UserError
from nox_tiers.host.accelerators.declared import VARIABLE
from nox_tiers.host.environments.interpreter import inherited
from nox_tiers.host.inventory import find_machine
from nox_tiers.host.machine import Machine
from nox_tiers.plan import fit
from nox_tiers.plan.job import Request
from nox_tiers.project.specs import HardwareSpec, Project
from nox_tiers.results.outcomes import FAILING
from nox_tiers.run import variables
from nox_tiers.terminal_text import indented, one_line, show
from nox_tiers.units import count_of
from nox_tiers.wording import listing

_COLLECTION_SECONDS = 900
_ASSUMED_CARDS = 2  # With two cards, a test that needs more than one is collected too.
_NO_TESTS = 5  # pytest exits with this status if it selects no test.
# This starts pytest as its console script does, without the current folder on the path.
_PYTEST = "import sys; del sys.path[0]; import pytest; sys.exit(pytest.main())"
_SAME, _DIFFERENT, _FAILED, _SKIPPED = "same", "different", "could not collect", "not compared"


def verify(imported: Imported, project: Project) -> int:
    """Show how each step compares, and return the exit status."""
    suites = {name: replace(suite, setup=()) for name, suite in project.suites.items()}
    project = replace(project, suites=suites)
    state_folder(project.root)
    outcomes: Counter[str] = Counter()
    show("\nCollecting the old lines and the new suites, without their setup:")
    for step in imported.steps:
        outcome, details = _compare(step, project)
        outcomes[outcome] += 1
        where = f" on {step.hardware}" if step.script else ""
        heading, _, more = details.partition("\n")
        show(one_line(f"  {step.name}{where}: {outcome} ({heading})"))
        if more:
            show(indented(more, "      "))
    show(", ".join(f"{outcomes[name]} {name}" for name in (_SAME, _DIFFERENT, _FAILED, _SKIPPED)))
    show("This cannot see your queues' real GPUs, so check the guesses in sessions/hardware.py.")
    if outcomes[_FAILED]:
        show("Run --verify again where these tests can be imported, such as in the CI's image.")
    return int(bool(outcomes[_DIFFERENT] or outcomes[_FAILED]))


def _compare(step: Converted, project: Project) -> tuple[str, str]:
    """Return the outcome for one step, and the details to show with it."""
    if not step.script or not step.script.pytest_lines:
        return _SKIPPED, f"a {step.kind}, which keeps its lines as they were"
    if step.name not in project.suites or step.hardware not in project.hardware:
        return _DIFFERENT, "sessions/ has no such suite or group"
    if step.absent:
        return _FAILED, f"this checkout lacks {listing(step.absent, 4)}"
    group = project.hardware[step.hardware]
    machine = _machine_of(step.old.hardware or guess_group(step.old.fields), group)
    if problem := _other_devices(group, machine):
        return _DIFFERENT, problem
    mask = variables.seeing(machine, machine.gpus)
    launcher = step.script.launcher
    workspace = launcher.workspace if launcher and launcher.script else step.old.workspace
    old: Counter[str] = Counter()
    try:
        for line in step.script.pytest_lines:
            with tempfile.TemporaryDirectory(prefix="nox-tiers-") as scratch:
                ids = _old_ids(line, workspace, project.root, Path(scratch), mask)
            if not ids:
                shown = one_line(line.written, 100)
                return (
                    _DIFFERENT,
                    f"`{shown}` selects no test, which fails its step, before and now",
                )
            old.update(ids)
        new = Counter(_new_ids(step, project, machine))
    except (UserError, MachineFault) as error:
        return _FAILED, str(error)
    if old == new:
        return _SAME, count_of(old.total(), "test")
    lines = [f"{count_of(old.total(), 'test')} before, {new.total():,} now"]
    for side, extra in (("only before", old - new), ("only now", new - old)):
        if extra:
            lines.append(f"{side}: {listing(extra, 10)}")
    return _DIFFERENT, "\n".join(lines)


def _machine_of(queue: Group, group: HardwareSpec) -> Machine:
    """Return a machine like the old step's.

    What the pipeline does not say is taken from this machine, or else from the new `group`.
    """
    gpus = find_machine(os.environ).gpus
    if queue.accelerator and not queue.devices and gpus:
        name = gpus[0].name if queue.accelerator == AS_FOUND else queue.accelerator
        return find_machine({VARIABLE: f"{len(gpus)}x{name}:{gpus[0].memory}B"})
    count = queue.devices or group.devices or _ASSUMED_CARDS
    accelerator = group.accelerator or (queue.accelerator if queue.devices else None)
    declared = f"{count}x{accelerator}:{group.memory or 1 << 40}B" if accelerator else "cpu"
    return find_machine({VARIABLE: declared})


def _other_devices(group: HardwareSpec, machine: Machine) -> str | None:
    """Return a complaint if a test now sees fewer cards than the old line, which saw them all."""
    cards = fit.matching(group, machine) if group.may_have_gpus and machine.gpus else ()
    if (seen := len(fit.most_for_one_test(group, cards))) == len(machine.gpus):
        return None
    return f"the old line sees {count_of(len(machine.gpus), 'GPU')}, and a test now sees {seen}"


def _old_ids(
    line: Line, workspace: str | None, root: Path, scratch: Path, mask: Mapping[str, str]
) -> list[str]:
    assert line.pytest
    cwd, file = root / line.cwd, scratch / "ids.json"
    command = [sys.executable, *(["-m", "pytest"] if line.pytest.as_module else ["-c", _PYTEST])]
    command += ["--collect-only", "-p", id_lister.__name__, "-o", f"cache_dir={scratch / 'cache'}"]
    for word in line.pytest.words:
        moved = within_checkout(word.text, workspace)
        text = word.text if moved == word.text else str(root / moved)
        matches = glob.glob(text, root_dir=cwd) if word.is_glob else []  # noqa: PTH207
        command += sorted(matches) or [text]
    ours = {id_lister.FILE: str(file), id_lister.ROOT: str(root)}
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            env={**inherited(), **line.env, **mask, **ours},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_COLLECTION_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"`{line.written}` took over {_COLLECTION_SECONDS} seconds") from None
    if done.returncode == _NO_TESTS:
        return []
    if done.returncode or not file.exists():
        last = os.fsdecode(done.stdout).strip().splitlines()[-8:]
        raise UserError("\n".join([f"the old line: {one_line(line.written, 150)}", *last]))
    return list(json.loads(file.read_text()))


def _new_ids(step: Converted, project: Project, machine: Machine) -> Iterator[str]:
    request = Request(suites=(step.name,), hardware=step.hardware, collect_only=True, no_venv=True)
    execution = execute_quietly(prepare(project, request, machine))
    if broken := next((row for row in execution.result().tests if row.outcome in FAILING), None):
        raise UserError(f"the new suite: {broken.id}\n{broken.message}")
    return (test for part in execution.parts if not part.part.command for test in part.share.ids)
