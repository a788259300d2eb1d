"""Digests of a project's files, which show whether its code has changed between two runs."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from nox_tiers.digests import digest, file_digest
from nox_tiers.project.git import git, top_of
from nox_tiers.project.specs import CI_RESULTS, COMMITTED_TIMINGS, Project, PytestSpec

# Every file that git tracks counts as code. An untracked file counts only with one of these
# endings, and checkout.py deals with the other untracked files.
_CODE_ENDINGS = (
    *(".py", ".pyi", ".pyx", ".toml", ".ini", ".cfg", ".yaml", ".yml", ".sh"),
    *(".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip", ".rs"),
)
_ANY_ENDING = ("",)
_SIGNS_OF_TOP_FOLDER = (".git", "pyproject.toml", "setup.py")
_BUILD_FILES = (*_SIGNS_OF_TOP_FOLDER, "CMakeLists.txt")
_GENERATED_FOLDERS = {"__pycache__", "node_modules"}
_NOT_THE_PROJECT = {*sys.stdlib_module_names, "nox_tiers", "__main__"}
_SUBMODULE_MODE = "160000"


def is_code(file: str) -> bool:
    return file.endswith(_CODE_ENDINGS)


def code_files(folder: Path) -> list[str]:
    return list(_file_digests(folder, _CODE_ENDINGS))


def every_file(folder: Path) -> dict[str, str]:
    """Return the digest of each file that git does not ignore, whether it is code or data.

    Untracked files in hidden or generated folders are left out.
    """
    return _file_digests(folder, _ANY_ENDING)


def fingerprint(folder: Path, besides: str = COMMITTED_TIMINGS) -> str:
    """Return one digest of all the code in a folder, apart from the file `besides`."""
    digests = _file_digests(folder, _CODE_ENDINGS)
    digests.pop(besides, None)
    return digest(sorted(digests.items()))


def code_digest(project: Project, top: Path) -> str:
    """Return the digest of the checkout in `top`. New timings do not count as a change of code."""
    return fingerprint(top, os.path.relpath(project.root / COMMITTED_TIMINGS, top))


def top_and_commit(project: Project, root: Path) -> tuple[Path, str]:
    """Return the top folder of the checkout that contains `root`, and its commit.

    Without git, the top folder is a guess and the commit is empty.
    """
    answer = git(root, "rev-parse", "--show-cdup", "--verify", "--quiet", "--short=12", "HEAD")
    # A project in a folder that git ignores is no part of the checkout around it.
    if answer is not None and git(root, "check-ignore", "--quiet", ".") is None:
        up, commit = answer.split("\n")[:2]
    else:
        up, commit = "../" * _levels_above(project), ""
    return Path(os.path.normpath(root / up)), commit


def _levels_above(project: Project) -> int:
    """Guess how many folders above the noxfile the checkout starts.

    It reaches at least to the nearest pyproject.toml or setup.py, and to every declared path.
    """
    paths = [path for tier in project.tiers.values() for path in tier.sources]
    for suite in project.suites.values():
        paths += [suite.cwd or ".", *suite.sources]
        paths += [path for target in suite.hardware for path in target.sources]
        for part in suite.all_parts:
            paths += part.paths if isinstance(part, PytestSpec) else [part.cwd or "."]
    levels = [Path(path).parts.count("..") for path in paths]
    for level, folder in enumerate([project.root, *project.root.parents][:3]):
        if any((folder / name).exists() for name in _SIGNS_OF_TOP_FOLDER):
            levels.append(level)
            break
    return max(levels, default=0)


def imported_files(root: Path) -> frozenset[str]:
    """Return the files that this process has imported, apart from installed packages."""
    files = set()
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name.partition(".")[0] not in _NOT_THE_PROJECT:
            file = vars(module).get("__file__")
            if isinstance(file, str) and file and "-packages/" not in file:
                files.add(os.path.relpath(file, root))
    return frozenset(files)


def modules_beside(root: Path) -> dict[str, str]:
    """Return the digest of each file that this process imported from a folder next to `root`."""
    beside = (path for path in imported_files(root) if re.match(r"\.\./(?!\.\./)", path))
    return {path: blob_hash(root / path) for path in sorted(beside)}


def _file_digests(folder: Path, endings: tuple[str, ...]) -> dict[str, str]:
    """Return the digest of each tracked file, and of each untracked file with such an ending."""
    digests = _digests_from_git(folder, endings)
    if not digests:
        names = (name for name in files_in(folder) if name.endswith(endings))
        digests = {name: blob_hash(folder / name) for name in names}
    return {name: known for name, known in digests.items() if known}  # A deleted file has none.


def _digests_from_git(folder: Path, endings: tuple[str, ...]) -> dict[str, str]:
    """Take the digests from git's index, and read only the files that are changed or untracked."""
    listed = git(folder, "ls-files", "-z", "-t", "-s", "-c", "-m", "-o", "--exclude-standard")
    digests = {}
    for line in filter(None, (listed or "").split("\0")):
        state, rest = line.split(" ", 1)
        if state != "?":
            details, name = rest.split("\t", 1)
            mode, in_index, _ = details.split()
            changed = state == "C" or (mode == _SUBMODULE_MODE and _has_changes(folder / name))
            digests[name] = blob_hash(folder / name) if changed else in_index
        elif is_in_code_digest(folder, rest, endings):
            digests[rest] = blob_hash(folder / rest)
    return digests


def is_in_code_digest(top: Path, untracked: str, endings: tuple[str, ...] = _CODE_ENDINGS) -> bool:
    """Return whether an untracked file counts as code.

    git lists a nested repository as one name that ends in a slash, and that counts too.
    """
    # `parents` would omit the last folder of a name that ends in a slash, so add a dummy file name.
    folders = (top / folder for folder in Path(untracked + "file").parents if folder.name)
    return untracked.endswith((*endings, "/")) and not any(map(_is_generated, folders))


def has_edits(folder: Path) -> bool:
    """Return whether the checkout's code differs from its commit."""
    top = top_of(folder) or folder
    lines = (git(folder, "status", "--porcelain", "-z", "-uall") or "").split("\0")
    return any(line[:2] != "??" or is_in_code_digest(top, line[3:]) for line in lines if line)


def _has_changes(submodule: Path) -> bool:
    return (submodule / ".git").exists() and bool(git(submodule, "status", "--porcelain", "-uno"))


def _is_generated(folder: Path) -> bool:
    name = folder.name
    if name in ("build", "dist"):  # A package of the project may have such a name too.
        is_beside_a_build = any((folder.parent / file).exists() for file in _BUILD_FILES)
        return is_beside_a_build and not (folder / "__init__.py").exists()
    return (
        name.startswith((".", CI_RESULTS))
        or name in _GENERATED_FOLDERS
        or name.endswith(".egg-info")
    )


def files_in(folder: Path) -> Iterator[str]:
    """Yield the files under a folder, skipping hidden and generated folders and environments."""
    for parent, folders, files in os.walk(folder):
        if "pyvenv.cfg" in files or "conda-meta" in folders:
            folders.clear()
        folders[:] = [name for name in folders if not _is_generated(Path(parent, name))]
        yield from (os.path.relpath(Path(parent, name), folder) for name in files)


def blob_hash(file: Path) -> str:
    """Return a file's digest, or an empty string if it cannot be read.

    It is computed as git computes it, so committing a file does not change its digest.
    """
    if file.is_dir():  # This is a submodule or a nested repository.
        return fingerprint(file)
    try:
        return file_digest(file, as_git=True)
    except OSError:
        return ""
