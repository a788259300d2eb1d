"""Takes the coverage floor, and sometimes the reports, from pytest-cov and gives them to nox.

pytest-cov has the data of only one part. cli/running/coverage.py joins the data of all parts.
"""

from __future__ import annotations

import json
import os
from pathlib import Path

import pytest

from nox_tiers.run.messages import COVERAGE_OPTIONS


def leave_coverage_to_nox(config: pytest.Config, *, reports_too: bool) -> None:
    """Write down what pytest-cov was asked for, and keep it from judging the coverage floor.

    Only nox knows whether every test has added its data. With `reports_too`, pytest-cov writes no
    reports either, and nox writes them for all parts together.
    """
    options = getattr(config.pluginmanager.get_plugin("_cov"), "options", None)
    if options is None or options.no_cov or hasattr(config, "workerinput"):
        return
    reports = options.cov_report
    wishes = {
        "reports": reports if isinstance(reports, dict) else dict.fromkeys(reports),
        "floor": options.cov_fail_under,
        "precision": getattr(options, "cov_precision", 0),
        "config": options.cov_config,
        "cwd": str(config.invocation_params.dir),
        "append": config.option.cov_append,
    }
    folder = Path(os.environ["COVERAGE_FILE"]).parent
    folder.mkdir(parents=True, exist_ok=True)
    (folder / COVERAGE_OPTIONS).write_text(json.dumps(wishes))
    options.cov_fail_under = None
    if reports_too:
        options.cov_report = {}
