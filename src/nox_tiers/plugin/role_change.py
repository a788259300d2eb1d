"""Works out whether a controller may become its part's worker, which saves a round of imports.

The controller has by then imported everything, with all devices and with no lease. It may go on to
run the tests only if nothing in it can have seen a difference from a worker or from plain pytest.
This module finds out what has been seen. run/controller.py compares that with the actual lease.
"""

from __future__ import annotations

import resource
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import SupportsIndex

import pytest

from nox_tiers.host.accelerators.vendors import MASKS, MASKS_READ_UNSEEN
from nox_tiers.plugin import warm_up
from nox_tiers.plugin.process import PytestProcess
from nox_tiers.run.messages import Seen

# Code can find out that it runs in an xdist controller by reading these options. `__dict__` stands
# for reading all options at once.
_ROLE_OPTIONS = ("dist", "numprocesses", "__dict__")
# Through these hooks, a plugin can judge or report a session as a whole, or clean up after it.
_SESSION_HOOKS = (
    "pytest_collection_finish",
    "pytest_runtestloop",
    "pytest_runtest_logreport",
    "pytest_sessionfinish",
    "pytest_terminal_summary",
    "pytest_unconfigure",
)
# These packages work alike in either role, and however the tests are spread over sessions.
_INDIFFERENT = {"_pytest", "pluggy", "xdist", "pytest_rerunfailures", "_hypothesis_pytestplugin"}
_INDIFFERENT |= {"anyio", "pytest_benchmark"}


class RoleWatch:
    """Notices whether a conftest or a plugin asks if this process is an xdist controller.

    Such code may then leave undone what tests need, as it expects none to run here.
    """

    def __init__(self) -> None:
        self.was_asked = False

    @contextmanager
    def watching(self, config: pytest.Config) -> Iterator[None]:
        watch, plain = self, type(config.option)

        class Watched(plain):  # type: ignore[valid-type,misc]
            def __getattribute__(self, name: str) -> object:
                if name in _ROLE_OPTIONS and _asking_package(sys._getframe(1)) != "nox_tiers":
                    watch.was_asked = True
                return super().__getattribute__(name)

            def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
                watch.was_asked = True
                return plain, (), vars(self)  # pickle cannot find this class.

        config.option.__class__ = Watched
        try:
            yield
        finally:
            config.option.__class__ = plain


def _asking_package(caller: FrameType) -> str | None:
    """Return the nearest package on the stack that is not indifferent to the role."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(caller))
    packages = (str(module).partition(".")[0] for module in modules)
    return next((package for package in packages if package not in _INDIFFERENT), None)


def seen_by(process: PytestProcess, config: pytest.Config) -> Seen | None:
    """Return what collection has seen, or None if this process cannot become a worker.

    It may become one only under a lease that changes none of the variables that it has seen.
    """
    # Reports and coverage need a controller, which outlives a crash. A record of usage must tell
    # what collection used from what tests use.
    has_coverage = getattr(config.option, "cov_source", None)
    if process.outputs.has_report_file or has_coverage or process.usage:
        return None
    # A process that an import has started keeps the old variables, and so does a copy of them.
    variables = process.variables_read.names
    if variables is None or process.leaks.has_started_any():
        return None
    # We cannot see a driver read its mask, since it does so in C. So assume that the masks were
    # read if a device is open, or if an import has run a program, such as nvidia-smi.
    has_run_program = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss > 0
    has_read_masks = has_run_program or warm_up.has_device_open()
    variables = variables.union(MASKS if has_read_masks else MASKS_READ_UNSEEN)
    return Seen(variables, bool(session_hooks(config)))


def session_hooks(config: pytest.Config) -> list[Callable[..., object]]:
    """Return the hooks with which conftests and unknown plugins may look at a whole session."""
    known = {"nox_tiers", *_INDIFFERENT}
    return [
        hook.function
        for name in _SESSION_HOOKS
        for hook in getattr(config.hook, name).get_hookimpls()
        if str(hook.function.__module__).partition(".")[0] not in known
    ]
