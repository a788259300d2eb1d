"""Joining the coverage data of a run's parts, each of which had its own file."""

from __future__ import annotations

import subprocess
from pathlib import Path


def combine_coverage(python: str, out: Path, root: Path) -> str:
    """Writes the project's usual data file. Returns the report, if there were several parts."""
    files = sorted(map(str, out.glob("coverage/*/.coverage")))
    steps = [["combine", "--keep", "--quiet", *files]] if files else []
    steps += [["report", "--fail-under=0"]] if len(files) > 1 else []
    output = ""
    for step in steps:
        done = subprocess.run(
            [python, "-m", "coverage", *step],
            cwd=root,
            capture_output=True,
            text=True,
            errors="replace",
        )
        output += done.stdout + done.stderr
    return output.strip("\n")
