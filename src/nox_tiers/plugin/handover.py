"""Loaded with -p: registers the plugins of the role that this process was started for.

xdist builds a worker's configuration itself, so they cannot be passed to it. PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import pytest

waiting: list[object] = []


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # Each part gets its own, and the setting must be known even with -p no:cacheprovider.
    parser.addini("cache_dir", "Cache directory path", default=".pytest_cache")
    while waiting:  # emptied, so that a pytest run inside a test gets none
        pluginmanager.register(waiting.pop())
