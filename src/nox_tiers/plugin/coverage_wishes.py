"""Takes the coverage floor, and sometimes the reports, from pytest-cov and gives them to nox.

pytest-cov has the data of only one part. cli/running/coverage.py joins the data of all parts.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from nox_tiers.run.messages import COVERAGE_OPTIONS


def leave_coverage_to_nox(config: pytest.Config, *, reports_too: bool) -> None:
    """Write down what pytest-cov was asked for, and keep it from judging the coverage floor.

    Only nox knows whether every test has added its data. With `reports_too`, pytest-cov writes no
    reports either, and nox writes them for all parts together.
    """
    plugin = config.pluginmanager.get_plugin("_cov")
    if plugin is None or plugin.options.no_cov or hasattr(config, "workerinput"):
        return
    options, settings = plugin.options, plugin.cov_controller.cov.config
    reports, addopts = options.cov_report, config.getini("addopts")
    cwd = config.invocation_params.dir
    sources = [
        *(settings.source or ()),
        *settings.source_pkgs,
        *getattr(settings, "source_dirs", ()),
    ]
    ini_asks = any(word.partition("=")[0] in ("--cov", "--cov-fail-under") for word in addopts)
    wishes = {
        "reports": reports if isinstance(reports, dict) else dict.fromkeys(reports),
        "floor": options.cov_fail_under,
        "precision": getattr(options, "cov_precision", 0),
        "config": settings.config_file,
        "sources": [_located(source, cwd) for source in sources],
        "branch": settings.branch,
        "asking_ini": str(config.inipath) if ini_asks and config.inipath else None,
        "cwd": str(cwd),
        "append": config.option.cov_append,
    }
    folder = Path(os.environ["COVERAGE_FILE"]).parent
    folder.mkdir(parents=True, exist_ok=True)
    (folder / COVERAGE_OPTIONS).write_text(json.dumps(wishes))
    options.cov_fail_under = None
    if reports_too:
        options.cov_report = {}


def _located(source: str, cwd: Path) -> str:
    """Return the path of a folder or module of the project, or the name of an installed module.

    The same word, such as `.` or `app`, may mean other files in another part.
    """
    if (cwd / source).is_dir():
        return os.path.normpath(cwd / source)
    package, *modules = source.split(".")
    with suppress(ImportError, ValueError):
        if spec := find_spec(package):
            place = next(iter(spec.submodule_search_locations or ()), spec.origin)
            if place and not Path(place).is_relative_to(sys.prefix):
                return str(Path(place, *modules))
    return source
