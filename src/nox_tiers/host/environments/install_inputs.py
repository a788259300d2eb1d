"""What pip is told to install, and which local files and projects that names.

This is the only reader of `Environment(install=...)` and of the requirements files that it names.
`local_projects.py` finds out what the build of a local project reads.
"""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import isdir, isfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

from nox_tiers.host.environments import own_wheel, pyproject
from nox_tiers.host.environments.requirements_files import (
    LIST_OPTIONS,
    line_of,
    lines_of,
    options_in,
    words_of,
)
from nox_tiers.host.environments.uv_lock import UvLock
from nox_tiers.project.specs import EnvironmentSpec

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_USUAL_LISTS = ("*requirements*.txt", "requirements/**/*.txt")
_LIST_VARIABLES = ("PIP_REQUIREMENT", "PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT")
# This matches `name[extra] @ file:///place#egg=name ; marker` and `./place[extra]`.
_REQUIREMENT = re.compile(r"(?P<name>[\w.\-\[\], ]+@\s*(?=file:))?(?P<place>[^\[#;]*)(?P<rest>.*)")
_SUBDIRECTORY = re.compile(r"[#&]subdirectory=([^&;\s]+)")


@dataclass
class Inputs:
    """Everything that an environment is built from."""

    # The local files that say what to install, in order.
    files: dict[Path, None] = field(default_factory=dict)
    # The folders of local projects, each with whether it is installed as editable.
    projects: dict[Path, bool] = field(default_factory=dict)
    extras: list[str] = field(default_factory=list)  # those that are asked of the local projects
    words: list[str] = field(default_factory=list)  # all arguments, also those within files
    used_whole: list[Path] = field(default_factory=list)  # files that pip installs, like wheels
    offered: list[Path] = field(default_factory=list)  # the archives of --find-links folders
    remote_lists: list[str] = field(default_factory=list)  # the URLs of requirements files
    # Paths and globs at which a file would be among `files` if it existed. Whoever asks whether a
    # change affects the environment needs these too, because the change may be a deletion.
    looked_for: list[Path] = field(default_factory=list)
    lock: UvLock | None = None


def pip_arguments(spec: EnvironmentSpec, root: Path, *, pinned: bool = True) -> list[str]:
    """Return the arguments of `pip install`, which with a lock are only what is added to it.

    Without `pinned`, the constraints are left out.
    """
    pins = ["-c", spec.constraints] if pinned and spec.constraints else []
    words = []
    for item in spec.install:  # An item such as "-e ." or "-r file" is two arguments.
        words += item.split(None, 1) if re.match(r"-[\w-]+\s", item) else [item]
    if (spec.groups or spec.extras) and not spec.lock:
        reader = _Reader(root)
        reader.read(words, root)
        is_editable = reader.inputs.projects.get(root, True)  # `install` decides, if it names it.
        words += pyproject.arguments_for(spec, root, editable=is_editable)
    return [*pins, *words, *own_wheel.requirements()]


def find_inputs(spec: EnvironmentSpec, root: Path) -> Inputs:
    """Return what an environment is built from. This reads a few files and starts no process."""
    reader = _Reader(root)
    reader.read(pip_arguments(spec, root), root)
    if spec.lock:
        _add_lock(reader.inputs, UvLock(spec, root))
    elif spec.groups or spec.extras:
        reader.inputs.files[root / "pyproject.toml"] = None
    for variable in _LIST_VARIABLES:
        for file in os.environ.get(variable, "").split():
            reader.read(["--constraint", file], root)
    for project in list(reader.inputs.projects):
        likely = _likely_inputs_of(project, root)
        reader.inputs.files |= likely.files
        reader.inputs.looked_for += likely.looked_for
    return reader.inputs


def _add_lock(inputs: Inputs, lock: UvLock) -> None:
    whole = [lock.file, lock.file.with_name("uv.toml"), *lock.archives]
    inputs.lock = lock
    inputs.used_whole += whole
    inputs.files |= dict.fromkeys([*whole, *(folder / "pyproject.toml" for folder in lock.folders)])
    inputs.projects |= dict.fromkeys(lock.editable.values(), True)
    inputs.projects |= dict.fromkeys(lock.not_editable.values(), False)


def arguments_with_copies(
    spec: EnvironmentSpec, root: Path, copies: Mapping[Path, Path | None], scratch: Path
) -> list[str]:
    """Return pip's arguments, with each project that is not editable replaced by its copy.

    A project whose copy is None is left out, even if it is editable. If a requirements file names
    such a project, a changed version of the file is written to `scratch`.
    """
    return _Reader(root, copies, scratch).read(pip_arguments(spec, root), root)


class _Reader:
    """Goes through pip's arguments, and through the requirements files that they name."""

    def __init__(
        self, root: Path, copies: Mapping[Path, Path | None] = {}, scratch: Path | None = None
    ) -> None:
        self.inputs = Inputs()
        self._root, self._copies, self._scratch = root, copies, scratch
        self._projects_replaced = 0
        self._reading: list[Path] = []

    def read(self, words: Sequence[str], folder: Path) -> list[str]:
        """Record what these arguments name, and return the arguments to give pip in their place.

        `folder` is the folder of the requirements file that they come from.
        """
        self.inputs.words += words
        result = []
        for option, value in options_in(words):
            if option in LIST_OPTIONS:
                value = self._read_list(value, folder)
            elif option == "--find-links":
                value = self._read_links(value, folder)
            elif option == "--group":
                self._read_whole_file(self._root / (value.rpartition(":")[0] or "pyproject.toml"))
            elif value.startswith("-"):
                self._read_whole_file(self._root / value.partition("=")[2])
            elif (requirement := self._read_requirement(value, editable=bool(option))) is None:
                continue
            else:
                value = requirement
            result += [option, value] if option else [value]
        return result

    def _read_list(self, place: str, folder: Path) -> str:
        """Read a requirements or constraints file, and return the path to give pip for it."""
        if place.startswith(("http:", "https:")):
            self.inputs.remote_lists.append(place)
            return place
        file = _path(place, folder)
        self.inputs.files[file] = None
        if file in self._reading or not isfile(file):  # noqa: PTH113
            return str(file)  # pip will report a missing file or a cycle
        self._reading.append(file)
        replaced_before = self._projects_replaced
        lines = []
        with suppress(OSError):
            for line in lines_of(file.read_bytes()):
                words = words_of(line)
                replaced = self.read(words, file.parent)
                # An unchanged line stays as it was written, so that no secret is filled into it.
                lines.append(line if replaced == words else line_of(replaced))
        self._reading.pop()
        if self._scratch and self._projects_replaced > replaced_before:
            file = self._scratch / f"{uuid.uuid4().hex[:6]}-{file.name}"
            file.write_bytes(os.fsencode("\n".join(lines)))
        return str(file)

    def _read_links(self, place: str, folder: Path) -> str:
        """Record the archives that --find-links offers, and return the path to give pip."""
        for path in (_path(place, folder), _path(place, self._root)):
            if isdir(path):  # noqa: PTH112
                archives = sorted(file for file in path.glob("*") if file.name.endswith(_ARCHIVES))
                self.inputs.offered += archives
                self.inputs.looked_for += [path / f"*{ending}" for ending in _ARCHIVES]
                self.inputs.files |= dict.fromkeys(archives)
                return str(path)
            if self._read_whole_file(path):  # it is an HTML page of links
                return str(path)
        return place

    def _read_whole_file(self, file: Path) -> bool:
        """Record a file whose whole content matters, such as a wheel. Return whether it exists."""
        if isfile(file):  # noqa: PTH113
            self.inputs.used_whole.append(file)
            self.inputs.files[file] = None
            return True
        if not isdir(file):  # noqa: PTH112
            self.inputs.looked_for.append(file)
        return False

    def _read_requirement(self, text: str, *, editable: bool) -> str | None:
        """Record the archive or project that a requirement names. Return any text for pip."""
        parts = _REQUIREMENT.match(text)
        assert parts
        place, rest = parts["place"].strip(), parts["rest"]
        is_path = "/" in place or place.startswith((".", "file:")) or place.endswith(_ARCHIVES)
        if not (editable or is_path):
            return text
        path = _path(place, self._root)
        if inner := _SUBDIRECTORY.search(rest):
            path, rest = path / inner[1], rest.replace(inner[0], "#").replace("#&", "#")
        if self._read_whole_file(path):
            return text
        self.inputs.looked_for += [path / name for name in _PROJECT_FILES]
        if not any(isfile(path / name) for name in _PROJECT_FILES):  # noqa: PTH113
            return text
        self.inputs.projects[path] = editable or self.inputs.projects.get(path, False)
        if extras := re.match(r"\[(.*?)\]", rest):
            self.inputs.extras += re.findall(r"[\w.-]+", extras[1])
        copy = self._copies.get(path, path)
        if copy == path or (copy and editable):
            return text
        self._projects_replaced += 1
        if copy is None:
            return None
        new_place = copy.as_uri() if place.startswith("file:") else copy
        space = " " if rest.startswith(";") else ""
        return f"{parts['name'] or ''}{new_place}{space}{rest}"


def _path(place: str, folder: Path) -> Path:
    if place.startswith("file:"):
        place = unquote(urlsplit(place).path)
    return Path(os.path.normpath(folder / os.path.expanduser(place)))  # noqa: PTH111


def _likely_inputs_of(project: Path, root: Path) -> Inputs:
    """Guess which files say what a local project requires, without building it.

    They are its project files, any .txt or .in file that those mention, and requirements files
    with the usual names.
    """
    files = [file for name in _PROJECT_FILES if (file := project / name).is_file()]
    mentioned = []
    for file in files:
        with suppress(OSError):
            words = re.findall(r"[\w./-]+", file.read_text(errors="replace"))
            mentioned += [project / word for word in words if word.endswith((".txt", ".in"))]
    usual = [file for pattern in _USUAL_LISTS for file in project.glob(pattern)]
    reader = _Reader(root)
    reader.inputs.files |= dict.fromkeys(files)
    reader.inputs.looked_for += [*mentioned, *(project / pattern for pattern in _USUAL_LISTS)]
    for file in filter(isfile, sorted(usual + mentioned)):
        reader.read(["--requirement", str(file)], project)
    return reader.inputs
