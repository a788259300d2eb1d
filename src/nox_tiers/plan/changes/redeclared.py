"""Finds the suites that a change to sessions/ affects: those that now resolve to other jobs.

The old and the new sessions/ are both loaded, in a process of their own, and the jobs are compared.
That works whatever loops and helper functions the declarations use.
"""

from __future__ import annotations

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from nox_tiers.plan.job_declaration import whole_declaration_of
from nox_tiers.plan.resolving import every_job_of, suites_of, with_included
from nox_tiers.project.fingerprint import blob_hash
from nox_tiers.project.git import git
from nox_tiers.project.loading import load_other_version
from nox_tiers.project.specs import COMMITTED_TIMINGS, Project

_TIMEOUT_SECONDS = 120
_ANSWER_FILE = "suites.json"
_NOT_MODELS = ("Allow", "Environment", "Hardware", "History", "Quarantine", "Step", "Suite", "Tier")


def redeclared(project: Project, root: Path, base: str, files: Sequence[str]) -> dict[str, str]:
    """Return a reason for each suite that these changed files in sessions/ affect."""
    files = [file for file in files if file != COMMITTED_TIMINGS]
    if not files:
        return {}
    with tempfile.TemporaryDirectory(prefix="nox-tiers-") as scratch:
        try:
            _write_old_sessions(root, base, files, Path(scratch))
            command = [sys.executable, "-B", "-m", __name__, scratch]
            subprocess.run(
                command, cwd=project.root, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS
            )
        except (OSError, subprocess.SubprocessError):
            doubt = f"{files[0]} changed, and the base's sessions/ cannot be loaded to compare"
            return dict.fromkeys(project.suites, doubt)
        suites = json.loads(Path(scratch, _ANSWER_FILE).read_text())
        for file in files:
            old, new = _statements(Path(scratch, file)), _statements(root / file)
            if not (old and new):
                continue
            # A command may call code in sessions/, such as a nox session. So everything runs if a
            # function or class has changed, or if the code has changed and no declaration has.
            if _definitions(old) != _definitions(new) or (old != new and not suites):
                return dict.fromkeys(project.suites, f"{file} changed in more than declarations")
    return dict.fromkeys(suites, "its declaration changed, or one that it depends on")


def _statements(file: Path) -> list[str]:
    """Return a module's top-level statements, without comments and layout."""
    if file.suffix != ".py" or not file.is_file():
        return []
    return list(map(ast.dump, ast.parse(file.read_bytes()).body))


def _definitions(statements: Sequence[str]) -> set[str]:
    """Return the statements that define a function or a class."""
    return {statement for statement in statements if re.match(r"\w*Def\(", statement)}


def _write_old_sessions(root: Path, base: str, files: Sequence[str], folder: Path) -> None:
    """Copy sessions/ into `folder`, with the changed files as they were at the base commit."""
    compiled = shutil.ignore_patterns("__pycache__")
    shutil.copytree(root / "sessions", folder / "sessions", ignore=compiled)
    for file in files:
        (folder / file).unlink(missing_ok=True)
        if (text := git(root, "cat-file", "blob", f"{base}:./{file}")) is not None:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(os.fsencode(text))


def _describe_suites(folder: Path) -> dict[str, list[str]]:
    """Load the sessions/ in `folder`, and return for each suite all that decides what it does."""
    from unittest import mock

    with mock.patch.dict(os.environ):  # Tests inherit the variables that sessions/ sets.
        project = load_other_version(Path.cwd(), folder)
        variables = dict(os.environ)
    has_recipes = any(model.build for model in project.models.values())
    recipes = _all_that_a_recipe_may_use(folder) if has_recipes else {}
    steps = [(step.step, step.tiers) for step in project.steps]
    for_every_suite = repr((variables, recipes, project.quarantines, steps))
    suites = suites_of(project)
    descriptions = {name: [for_every_suite] for name in suites}
    for tier in project.tiers.values():
        for job in every_job_of(project, tier):
            declaration = whole_declaration_of(project, job)
            for name in with_included(job.suite.name, suites):
                descriptions[name].append(declaration)
    # No suite depends on an Allow. This entry shows that an edit to one changed a declaration.
    descriptions[""] = [repr(project.allows)]
    return {name: sorted(texts) for name, texts in descriptions.items()}


def _all_that_a_recipe_may_use(folder: Path) -> dict[str, object]:
    """Return the code and data in sessions/, without the declarations of suites and the like."""
    contents: dict[str, object] = {}
    for file in sorted((folder / "sessions").rglob("*")):
        name = file.relative_to(folder).as_posix()
        if file.suffix == ".py":
            statements = ast.parse(file.read_bytes()).body
            if code := [ast.dump(node) for node in statements if not _only_declares(node)]:
                contents[name] = code
        elif file.is_file() and "__pycache__" not in file.parts and name != COMMITTED_TIMINGS:
            contents[name] = blob_hash(file)
    return contents


def _only_declares(statement: ast.stmt) -> bool:
    """Return whether a statement is like `unit = Suite(...)` or `from nox_tiers import Suite`."""
    match statement:
        case ast.Assign(value=ast.Call(func=ast.Name(id=kind))):
            return kind in _NOT_MODELS
        case ast.ImportFrom(module="nox_tiers"):
            return True
    return False


def _write_differing_suites(old_folder: Path) -> None:
    old, new = _describe_suites(old_folder), _describe_suites(Path.cwd())
    differing = [name for name in {**old, **new} if new.get(name) != old.get(name)]
    (old_folder / _ANSWER_FILE).write_text(json.dumps(differing))


if __name__ == "__main__":
    _write_differing_suites(Path(sys.argv[1]))
