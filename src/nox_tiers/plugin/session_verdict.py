"""Finds out whether something may fail a session for what its tests did together.

Such a hook may, for example, count the tests that were slow. --resume must then run every test,
since the hook would hear nothing of a pass that is carried forward.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from pathlib import Path

import pytest

from nox_tiers.nox_python import is_of_packages
from nox_tiers.plugin.role_change import session_hooks

_SETS_THE_VERDICT = re.compile(
    rb"\.(?:exitstatus|testsfailed|shouldfail|shouldstop)\s*[|+]?=(?!=)|\b(?:_?exit|fail)\("
)


def who_may_fail_session(config: pytest.Config) -> str:
    """Return the option or the module that may fail the whole session, or "" if there is none."""
    # Only recent versions of pytest have this option.
    limit = getattr(config.option, "max_warnings", "no such option")
    if isinstance(limit, int) or (limit is None and config.getini("max_warnings") is not None):
        return "--max-warnings"
    for hook in session_hooks(config):
        module = str(hook.__module__)
        # nox-tiers judges pytest-cov's floor itself, and knows when data is missing.
        if not module.startswith("pytest_cov.") and _may_set_verdict(hook):
            return f"a hook in {module}"
    return ""


def _may_set_verdict(hook: Callable[..., object]) -> bool:
    """Return True for any hook of the project's own, which may do anything.

    Many plugins are merely installed, so theirs count only if their file has code that does it.
    """
    try:
        file = inspect.getfile(inspect.unwrap(hook))
        return not is_of_packages(file) or bool(_SETS_THE_VERDICT.search(Path(file).read_bytes()))
    except (OSError, TypeError):
        return True
