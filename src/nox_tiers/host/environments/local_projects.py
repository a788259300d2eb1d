"""Building the local projects of an environment, and telling when they must be built again.

A build may read any file, so we watch which it opens. A project that is not editable is built from
a clean copy, since build tools reuse what an earlier build left, deleted modules included.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from nox_tiers.host.processes.opened_files import OPENED, content_of, files_under, watching
from nox_tiers.project.fingerprint import every_file
from nox_tiers.project.git import git, top_of
from nox_tiers.results.conditions import digest_of

# What earlier builds and runs leave in a project. A clean copy has none of it.
_LEFTOVER = re.compile(
    r"(^|/)(__pycache__|\.pytest_cache|[^/]+\.egg-info|build/(lib|bdist|temp|scripts)([.-][^/]*)?)/"
)
_COMPILED_MODULE = re.compile(r"\.(cpython-[^.]+|abi3)\.so$")
_BUILD_SCRIPTS = (".py", ".toml", ".cfg", ".sh", ".cmake", "CMakeLists.txt", "Makefile")
# Build tools read these variables even if no file of the project mentions them.
_COMPILER_VARIABLES = (
    "CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CMAKE_ARGS CUDA_HOME TORCH_CUDA_ARCH_LIST"
)


@dataclass
class BuildReads:
    """What the build of one project read. It is stored, so it contains no variable's value."""

    top: str  # the folder that the names in `files` are relative to, as seen from the project
    editable_at: str | None  # the project's folder, if the environment imports from there
    names: str  # a digest of the project's file names, since a build may also list files
    files: dict[str, str]  # the content of each file that it opened, from `content_of`
    variables: list[str]  # the environment variables that its scripts mention
    values: str  # a digest of those variables' values
    commit: str | None  # the commit, if the build asked git, as it may for its version

    def are_unchanged(self, project: Path) -> bool:
        """Return whether a new build would read just the same, and so is not needed.

        `project` may be in another checkout than the one that was built.
        """
        project = project.resolve()
        top = Path(os.path.normpath(project / self.top))
        return (
            self.editable_at in (None, str(project))
            and self.values == _digest_of_values(self.variables)
            and all(content_of(top / name) == state for name, state in self.files.items())
            and self.names == _digest_of_names(project, top, _files_of(top))
            and (self.commit is None or self.commit == _commit_of(top))
        )

    def replaced_module(self) -> str | None:
        """Return a module that this build compiled into the checkout, if it has changed since."""
        if not self.editable_at:
            return None
        top = Path(self.editable_at, self.top)
        modules = (name for name in self.files if _COMPILED_MODULE.search(name))
        return next((name for name in modules if content_of(top / name) != self.files[name]), None)


@dataclass
class _Build:
    """One project's build, while it runs."""

    project: Path
    top: Path
    built_in: Path  # the folder that pip builds in: `top`, or its copy
    before: dict[str, str]  # a digest of each file, from before the build
    commit: str
    repository: str  # git's own folder, if there is one
    folders: set[Path] = field(default_factory=set)  # those of `top`, if it is built in place
    opened: set[Path] = field(default_factory=set)
    opened_of_git: set[Path] = field(default_factory=set)


class ProjectBuilds:
    """Copies the local projects for one `pip install`, and watches what their builds read.

    Call `prepare`, then `watch`, then run pip, and then call `finish`.
    """

    def __init__(self, root: Path, projects: Mapping[Path, bool]) -> None:
        self._root, self._projects = root, projects
        self._watches = ExitStack()
        self._builds: list[_Build] = []
        self._temporary = tempfile.TemporaryDirectory(
            prefix="nox-tiers-", ignore_cleanup_errors=True
        )
        self.scratch = Path(self._temporary.name)
        self.copies: dict[Path, Path] = {}

    def prepare(self) -> None:
        """Note the state of each project, and copy those that are not editable."""
        for number, (declared, editable) in enumerate(self._projects.items()):
            project = declared.resolve()
            top, files = _top_and_files(project, self._root.resolve())
            built_in = top
            if not editable:
                built_in = self.scratch / str(number) / top.name
                _copy(top, files, built_in)
                self.copies[declared] = built_in / project.relative_to(top)
            repository = (git(built_in, "rev-parse", "--absolute-git-dir") or "").strip()
            folders = _folders_in(top) if editable else set()
            self._builds.append(
                _Build(project, top, built_in, files, _commit_of(top), repository, folders)
            )

    def watch(self) -> None:
        """Start watching. Call this just before pip, or the files that we read would count too."""
        enter = self._watches.enter_context
        for build in self._builds:
            build.opened = enter(watching(build.built_in, OPENED))
            if build.repository:
                build.opened_of_git = enter(watching(Path(build.repository), OPENED))

    def finish(self) -> list[BuildReads]:
        self._watches.close()
        return [_reads_of(build) for build in self._builds]

    def close(self) -> None:
        self._watches.close()
        self._temporary.cleanup()


def _reads_of(build: _Build) -> BuildReads:
    names = {file.relative_to(build.built_in).as_posix() for file in build.opened}
    if build.built_in != build.top:
        names &= build.before.keys()  # any other file was made by the build itself
    else:
        # An editable project may need the folders that its build made. A fresh checkout lacks them.
        made = _folders_in(build.top) - build.folders
        names |= {
            path.relative_to(build.top).as_posix() for path in made if path.parent not in made
        }
    after = _files_of(build.top)
    files = {}
    variables = set(_COMPILER_VARIABLES.split())
    for name in sorted(names):
        was_edited_meanwhile = name in build.before and build.before[name] != after.get(name)
        files[name] = "changed" if was_edited_meanwhile else content_of(build.top / name)
        if name.endswith(_BUILD_SCRIPTS):
            with suppress(OSError):
                text = (build.top / name).read_text(errors="replace")
                variables.update(re.findall(r"\b[A-Z][A-Z0-9_]+\b", text))
    return BuildReads(
        os.path.relpath(build.top, build.project),
        str(build.project) if build.built_in == build.top else None,
        _digest_of_names(build.project, build.top, build.before),
        files,
        sorted(variables),
        _digest_of_values(variables),
        build.commit if build.opened_of_git else None,
    )


def _folders_in(top: Path) -> set[Path]:
    """Return the folders under `top` that have a file, at any depth."""
    with_files = {file.parent for file in files_under(top)}
    above = {parent for folder in with_files for parent in folder.parents}
    return {folder for folder in with_files | above if folder.is_relative_to(top)}


def _top_and_files(project: Path, root: Path) -> tuple[Path, dict[str, str]]:
    """Return the folder that a project's build may read from, and the files in it.

    That is the whole checkout, because a build may read ../README.md or ../requirements.txt.
    """
    top = top_of(project) or (root if project.is_relative_to(root) else project)
    files = _files_of(top)
    if any((top / name).is_relative_to(project) for name in files):
        return top, files
    return project, _files_of(project)  # git ignores the project's folder


def _files_of(top: Path) -> dict[str, str]:
    """Return a digest of each file that a fresh clone would have, if everything were committed."""
    files: dict[str, str] = {}
    tracked = set((git(top, "ls-files", "-z") or "").split("\0"))
    for name, digest in every_file(top).items():
        path = top / name
        if path.is_dir() and not path.is_symlink():  # a nested repository
            inner = _files_of(path)
            files |= {f"{name.rstrip('/')}/{file}": inner[file] for file in inner}
        elif name in tracked or not _LEFTOVER.search(name):
            files[name] = digest
    return files


def _copy(top: Path, names: Iterable[str], copy: Path) -> None:
    """Copy these files from `top` to a new folder. Links within `top` lead into the copy."""
    copy.mkdir(parents=True)
    # The copy gets its own repository, so that a build that uses git cannot change the user's.
    if (top / ".git").exists():
        git(top, "clone", "--quiet", "--shared", "--no-checkout", ".", str(copy))
        if (copy / ".git").exists():
            git(copy, "read-tree", "HEAD")
    for name in names:
        file, target = top / name, copy / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if file.is_symlink():
            real = file.resolve()
            inside = copy / real.relative_to(top) if real.is_relative_to(top) else None
            target.symlink_to(os.path.relpath(inside, target.parent) if inside else real)
        elif file.is_file():
            shutil.copy2(file, target)


def _digest_of_names(project: Path, top: Path, files: Iterable[str]) -> str:
    folder = project.relative_to(top).as_posix()
    return digest_of(
        sorted(name for name in files if folder == "." or name.startswith(f"{folder}/"))
    )


def _commit_of(top: Path) -> str:
    return git(top, "describe", "--tags", "--always", "--long") or ""


def _digest_of_values(variables: Iterable[str]) -> str:
    return digest_of([(name, os.environ.get(name)) for name in sorted(variables)])
