"""Imports modules in a template before it forks, and resets their state in each fork."""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from types import ModuleType

import psutil

from nox_tiers.host.accelerators.vendors import DRIVER_FILES, MASK_VARIABLES
from nox_tiers.host.inventory import hiding_variables
from nox_tiers.host.processes.orders import Cold
from nox_tiers.plugin import environ, pytest_adapter
from nox_tiers.plugin.draws import DRAWS
from nox_tiers.run.messages import WITHOUT_CWD, StalePreload
from nox_tiers.usage.tracing import recorder

# These plugins start nothing on import, and do not need their assertions rewritten.
_SAFE_PLUGINS = {"xdist", "pytest_rerunfailures", "pytest_shard", "huggingface_hub", "anyio"}
_SAFE_PLUGINS |= {"pytest_cov", "_hypothesis_pytestplugin", "nox_tiers"}
_WORKER_VARIABLES = {*MASK_VARIABLES, "NOX_TIERS_PORT", "MASTER_PORT", "PYTEST_XDIST_WORKER"}
_WORKER_VARIABLES |= {"NOX_TIERS_MEMORY_BYTES", "NOX_TIERS_MEMORY_FRACTION"}
_WORKER_VARIABLES |= {"NOX_TIERS_TIER", "NOX_TIERS_HARDWARE"}

# These are the warnings that each preloaded module gave.
_warned: dict[str, list[warnings.WarningMessage]] = {}


def warm_up(preload: Sequence[str]) -> Cold | None:
    """Import pytest and the `preload` modules. Return the first that forks cannot share, if any."""
    # Python has put the current folder first on sys.path, unless it was told not to.
    if os.environ.pop(WITHOUT_CWD, None) and not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    builtin = pytest_adapter.BUILT_IN_PLUGINS
    for module in ("nox_tiers.plugin.controller", "nox_tiers.plugin.worker", "pdb", *builtin):
        importlib.import_module(module)
    recorder.start()  # This matters if usage is recorded and nox_tiers.pth is not installed.
    DRAWS.take_over()
    for plugin in metadata.entry_points(group="pytest11"):
        if plugin.module.partition(".")[0] in _SAFE_PLUGINS:
            # If the plugin is enabled, pytest will say what is wrong with it.
            with suppress(Exception):
                plugin.load()
    for module in preload:
        if hazard := _preload(module):
            return Cold(module, f"importing {module} {hazard}")
    DRAWS.before_forks()
    pytest_adapter.excuse_from_rewriting(frozenset(sys.modules))
    return None


def _preload(module: str) -> str | None:
    """Import the module, and return why forks cannot share it, or None if they can."""
    with (
        environ.noting_reads(module) as read,
        warnings.catch_warnings(record=True) as _warned[module],
    ):
        warnings.simplefilter("always")
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            return f"raised {type(error).__name__}: {error}"
    if differing := read & (_WORKER_VARIABLES | hiding_variables()):
        return f"reads {min(differing)}, which differs between workers"
    return _fork_hazard()


def forbidden_warning() -> StalePreload | None:
    """Return a preloaded module whose warning the project's filters turn into an error.

    Under plain pytest, importing that module would have failed.
    """
    if not any(_warned.values()):
        return None
    names_by_file = {
        vars(module).get("__file__"): name
        for name, module in sys.modules.items()
        if type(module) is ModuleType
    }
    with warnings.catch_warnings(record=True):
        for preloaded, its_warnings in _warned.items():
            for warning in its_warnings:
                place = warning.filename, warning.lineno, names_by_file.get(warning.filename)
                try:
                    warnings.warn_explicit(warning.message, warning.category, *place)
                except Warning:
                    reason = f"gives a {warning.category.__name__}, which is an error here"
                    return StalePreload(preloaded, reason)
    return None


def _fork_hazard() -> str | None:
    """Return what makes this process unsafe to fork, or None if nothing does.

    Threads are counted after a trial fork, since fork-safe libraries stop theirs for a fork.
    """
    if not (child := os.fork()):
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        os._exit(int(bool(cuda and cuda._is_in_bad_fork())))
    if os.waitpid(child, 0)[1] or has_device_open():
        return "starts CUDA"
    return "starts threads" if psutil.Process().num_threads() > 1 else None


def has_device_open() -> bool:
    """Return whether CUDA or HIP has started, which shows as an open file of the driver.

    NVML opens none of the `DRIVER_FILES`, and is safe to fork.
    """
    with suppress(OSError), os.scandir("/proc/self/fd") as files:
        links = (os.path.realpath(file.path) for file in files)
        return any(link in DRIVER_FILES for link in links)
    return False


def after_fork() -> None:
    """Reset what preloaded modules decided at import, which all forks would otherwise share."""
    tempfile.tempdir = None
    DRAWS.after_fork()
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdecimal() and (torch := sys.modules.get("torch")):
        torch.set_num_threads(int(threads))
