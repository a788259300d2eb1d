"""Starting a template's process. This imports little, so that a run can do it very early."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from nox_tiers.host.processes.link import link_pair


class Recipe(NamedTuple):
    """Everything that a template is started with."""

    python: str
    env: frozenset[tuple[str, str]]
    cwd: Path
    # The name of the function that preloads modules in the template, and then those modules.
    warm_up: tuple[str, ...] = ()


class StartedTemplate(NamedTuple):
    """A template's process, and our end of the link to it."""

    process: subprocess.Popen[bytes]
    link: int
    output: IO[bytes]  # it is shown only if the template dies


_ahead: dict[Recipe, StartedTemplate] = {}


def unblock_signals() -> None:
    """Unblock all signals and stop ignoring SIGCHLD.

    Whoever started nox may have changed either, and every child would inherit that.
    """
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def start(recipe: Recipe) -> StartedTemplate:
    """Start a template, or return the one that `ahead_of_need` has started for this recipe."""
    if recipe in _ahead:
        return _ahead.pop(recipe)
    ours, theirs = link_pair()
    output = tempfile.TemporaryFile()  # noqa: SIM115
    process = subprocess.Popen(
        [recipe.python, "-m", "nox_tiers.host.processes.template", str(theirs), *recipe.warm_up],
        cwd=recipe.cwd,
        env=dict(sorted(recipe.env)),
        stdout=output,
        stderr=output,
        pass_fds=[theirs],
        start_new_session=True,
    )
    os.close(theirs)
    return StartedTemplate(process, ours, output)


def stop(started: StartedTemplate) -> None:
    started.process.kill()  # it has nothing to save, and may be deep in an import
    started.process.wait()


@contextmanager
def ahead_of_need(recipe: Recipe) -> Iterator[None]:
    """Start a template now, so that its imports are under way when `start` asks for it.

    If nothing has asked for it by the end of the block, it is stopped.
    """
    _ahead[recipe] = start(recipe)
    try:
        yield
    finally:
        if unused := _ahead.pop(recipe, None):
            stop(unused)
            os.close(unused.link)
