"""The ways in which a test can end."""

from __future__ import annotations

from typing import Literal

Outcome = Literal[
    "passed",
    "flaky",
    "failed",
    "error",
    "crashed",
    "timed_out",
    "skipped",
    "xfailed",
    "quarantined",
    "unavailable",
    "not_run",
]
FAILING: frozenset[Outcome] = frozenset({"failed", "error", "crashed", "timed_out"})
PASSING: frozenset[Outcome] = frozenset({"passed", "flaky", "xfailed"})
