"""Finds the paths that belong to a job whatever its `sources` say.

They are its tests, their conftests and pytest settings, whatever its commands name, and the files
that its environment is built from.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from nox_tiers.errors import UserError
from nox_tiers.host.environments.install_inputs import find_inputs
from nox_tiers.plan.changes.changed_files import files_of
from nox_tiers.plan.job import Job, Part
from nox_tiers.project.paths import (
    PathIndex,
    file_of,
    fixed_part,
    folders_above,
    is_glob,
    matches_python_files,
)
from nox_tiers.project.pytest_settings import SETTINGS_FILES, PytestSettings
from nox_tiers.project.specs import EnvironmentSpec
from nox_tiers.usage.modules import reachable
from nox_tiers.usage.outlining import is_test_file

SETTINGS = ("noxfile.py", *SETTINGS_FILES)
_TEST_FOLDERS = frozenset({"test", "tests", "testing"})
_WORD = re.compile(r"[^\s'\"=;&|<>()]+")
_MODULE = re.compile(r"(?<!\S)-[mp] *(\w[\w.]*)")  # This matches `python -m x` and `pytest -p x`.
_PYTEST = re.compile(r"(?<![\w.-])pytest(?![\w-])")
_SCRIPT_SUFFIXES = ("", ".sh", ".bash", ".py")


class OwnPaths:
    """Finds the paths of jobs in one checkout, which it reads only as needed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.environment_inputs = cache(self._find_environment_inputs)
        self._settings = cache(self._read_settings)
        self.default_tests = cache(self._find_default_tests)

    @cached_property
    def files(self) -> PathIndex:
        return PathIndex(files_of(self._root))

    def tests(self, job: Job) -> list[str]:
        """Return the folders, files and globs in which the job's pytest parts find tests."""
        paths: list[str] = []
        for part in job.parts:
            if not part.command:
                paths += map(file_of, part.paths or self.default_tests(part.cwd))
        return paths

    def code(self, job: Job) -> list[str]:
        """Return the paths of the job's tests and conftests, and of all that it names."""
        tests, named = self.tests(job), list(named_by_scripts(job))
        for part in job.parts:
            if part.command:
                named += self._tests_run_by(part.command.run, part.cwd)
        # A command may call pytest itself, so the conftests above any path that it names count.
        given_to_pytest = [*tests, *(path for path in named if not path.startswith("**/"))]
        for part in job.parts:
            words = self._arguments_and_variables(part)
            named += _modules_in(words)
            named += [path for path in _paths_in(words, part.cwd) if path.endswith(".py")]
            if not (part.command or part.paths or self._settings(part.cwd).testpaths):
                # A test file that lies beside the code may have its data in that folder too.
                files = (path for path in self.default_tests(part.cwd) if path in self.files)
                named += sorted(set(map(posixpath.dirname, files)) - {"", part.cwd})
        paths = [*tests, *named, *sorted(conftests_for(given_to_pytest))]
        return [path for path in paths if not path.startswith("!")]

    def configuration(self, job: Job) -> Iterator[str]:
        """Yield the files that all the job's tests run with: settings, `setup` and named data."""
        yield from sorted(settings_for([*self.tests(job), job.suite.cwd or "."]))
        yield from _paths_in(" ".join(job.suite.setup), job.suite.cwd or ".")
        for part in job.parts:
            paths = _paths_in(self._arguments_and_variables(part), part.cwd)
            yield from (path for path in paths if not path.endswith(".py"))

    def _tests_run_by(self, command: str, cwd: str) -> Iterator[str]:
        """Yield the tests that pytest may run for a command, or for the scripts that it runs."""
        lines = reachable([command], lambda line: self._lines_of_scripts(line, cwd))
        for line in sorted(filter(_PYTEST.search, lines)):
            paths = list(filter(self._has_tests, _paths_in(line, cwd)))
            yield from paths or self.default_tests(cwd)

    def _has_tests(self, path: str) -> bool:
        return any(map(is_for_tests, self.files.under(path)))

    def _lines_of_scripts(self, line: str, cwd: str) -> Iterator[str]:
        """Yield the lines of each script that a command line names. `make` names the Makefile."""
        for path in _paths_in(re.sub(r"\bmake\b", "Makefile", line), cwd):
            suffix = Path(path).suffix
            is_test_code = suffix == ".py" and is_for_tests(path)
            if suffix in _SCRIPT_SUFFIXES and path in self.files and not is_test_code:
                with suppress(OSError, ValueError):  # The file is gone, or is not text.
                    text = (self._root / path).read_text("utf-8").replace("\\\n", " ")
                    yield from re.sub(r"(?m)^\s*#.*", "", text).splitlines()

    def _arguments_and_variables(self, part: Part) -> str:
        arguments = [] if part.command else [*self._settings(part.cwd).addopts, *part.args]
        return " ".join([*arguments, *part.env.values()])

    def _find_default_tests(self, cwd: str) -> list[str]:
        """Return where pytest finds tests if it is started in `cwd` and given no path."""
        settings = self._settings(cwd)
        if settings.testpaths:
            return [posixpath.normpath(f"{cwd}/{path}") for path in settings.testpaths]
        patterns = settings.python_files
        paths = {posixpath.normpath(f"{cwd}/**/{pattern}") for pattern in patterns}
        for file in self.files.under(cwd):
            if matches_python_files(file, patterns):
                folders = [
                    folder
                    for folder in folders_above(file)
                    if posixpath.basename(folder) in _TEST_FOLDERS
                ]
                paths.add(folders[-1] if folders else file)
        return sorted(paths)

    def _read_settings(self, cwd: str) -> PytestSettings:
        """Return the settings that pytest finds in `cwd`, or else in a folder above it."""
        try:
            settings = PytestSettings.of(self._root / cwd)
        except UserError:  # pytest will report the broken file.
            return PytestSettings({})
        if settings.file or posixpath.basename(cwd) in (".", "..", ""):
            return settings
        # pytest uses `testpaths` only if it is started in the folder of its settings.
        above = self._settings(posixpath.dirname(cwd) or ".")
        return PytestSettings({**above.values, "testpaths": ""}, above.file)

    def _find_environment_inputs(self, environment: EnvironmentSpec) -> list[str]:
        """Return the files that an environment is built from, including any that are missing."""
        try:
            inputs = find_inputs(environment, self._root)
        except UserError:  # Any change then runs the job, whose build reports the mistake.
            return ["."]
        return [os.path.relpath(file, self._root) for file in (*inputs.files, *inputs.looked_for)]


def is_for_tests(file: str) -> bool:
    """Return whether a file's name or folder says that it is there only for tests."""
    *folders, name = file.split("/")
    return is_test_file(name) or name == "conftest.py" or not _TEST_FOLDERS.isdisjoint(folders)


def named_by_scripts(job: Job) -> Iterator[str]:
    """Yield every path and module that the job's commands and its `setup` may name."""
    scripts = [(line, job.suite.cwd or ".") for line in job.suite.setup]
    scripts += [(part.command.run, part.cwd) for part in job.parts if part.command]
    for script, cwd in scripts:
        yield from _paths_in(script, cwd)
        yield from _modules_in(script)


def _paths_in(text: str, cwd: str) -> Iterator[str]:
    """Yield each word of a command line as a path from the noxfile, since any word may be one."""
    for word in _WORD.findall(text):
        if word.strip("./*"):
            yield posixpath.normpath(posixpath.join(cwd, file_of(word)))


def _modules_in(line: str) -> Iterator[str]:
    """Yield patterns for the files of the modules that a command line names."""
    for module in _MODULE.findall(line):
        path = module.replace(".", "/")
        yield from (f"**/{path}.py", f"**/{path}/__init__.py", f"**/{path}/__main__.py")


def conftests_for(paths: Collection[str]) -> set[str]:
    """Return each place where a conftest.py would apply to the tests in these paths."""
    conftests = {posixpath.normpath(f"{folder}/conftest.py") for folder in _folders_of(paths)}
    for path in paths:
        if is_glob(posixpath.dirname(path)) or "**" in path:
            conftests.add(posixpath.normpath(f"{fixed_part(path)}/**/conftest.py"))
    return conftests


def settings_for(paths: Iterable[str]) -> set[str]:
    """Return each place where pytest looks for its settings when it is given these paths."""
    places = (f"{folder}/{name}" for folder in _folders_of(paths) for name in SETTINGS_FILES)
    return {*SETTINGS, *map(posixpath.normpath, places)}


def _folders_of(paths: Iterable[str]) -> set[str]:
    places = set(map(fixed_part, paths))
    return {folder for place in places for folder in (place, *folders_above(place), ".")}
