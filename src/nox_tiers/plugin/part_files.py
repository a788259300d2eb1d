"""Lists a part's test files by their names alone, whatever pytest was told to ignore."""

from __future__ import annotations

import os
from pathlib import Path

import pytest

from nox_tiers.plugin import arguments
from nox_tiers.project.paths import file_of, matches_python_files
from nox_tiers.run.messages import PytestRun


def files_named_like_tests(config: pytest.Config, run: PytestRun) -> tuple[str, ...]:
    """Return the files in the part's paths that match `python_files`, as paths from the noxfile."""
    root, paths = run.root, run.paths
    if not paths:
        root = config.invocation_params.dir
        paths = config.getini("testpaths") if root == config.rootpath else ()
    patterns = config.getini("python_files")
    files = []
    for path in arguments.expanded(root, paths or ["."]):
        start = root / file_of(path)
        if start.is_file():
            files.append(start)
        for folder, subfolders, names in os.walk(start):
            subfolders[:] = [name for name in subfolders if _is_entered(config, Path(folder, name))]
            inside = (Path(folder, name) for name in names)
            files += [file for file in inside if matches_python_files(str(file), patterns)]
    return tuple(os.path.relpath(file, run.root) for file in files)


def _is_entered(config: pytest.Config, folder: Path) -> bool:
    is_virtualenv = os.path.exists(folder / "pyvenv.cfg")  # noqa: PTH110 - This never raises.
    patterns = (pattern for pattern in config.getini("norecursedirs") if pattern.strip("./"))
    return not is_virtualenv and not any(map(folder.match, patterns))
