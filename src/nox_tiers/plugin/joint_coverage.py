"""Where a run has several parts, coverage reports and the floor are for all of them together."""

from __future__ import annotations

import json
import os
from pathlib import Path

import pytest

from nox_tiers.records.messages import COVERAGE_WISHES


def leave_reports_to_the_run(config: pytest.Config) -> None:
    options = getattr(config.pluginmanager.get_plugin("_cov"), "options", None)
    if options is None or options.no_cov or hasattr(config, "workerinput"):
        return
    reports = options.cov_report
    wishes = {
        "reports": reports if isinstance(reports, dict) else dict.fromkeys(reports),
        "floor": options.cov_fail_under,
        "precision": getattr(options, "cov_precision", 0),
        "config": options.cov_config,
    }
    folder = Path(os.environ["COVERAGE_FILE"]).parent
    folder.mkdir(parents=True, exist_ok=True)
    (folder / COVERAGE_WISHES).write_text(json.dumps(wishes))
    options.cov_report, options.cov_fail_under = {}, None
