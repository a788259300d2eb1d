"""The coordinator's side of a pytest controller. The other side is plugin/controller.py.

A controller collects a part's tests. It may then stay, to host the plugins that see the reports of
all the part's workers.
"""

from __future__ import annotations

from collections.abc import Mapping

from nox_tiers.errors import UserError
from nox_tiers.host.processes.orders import End, Exited, describe_exit
from nox_tiers.plan.manifest import KnownOutcome
from nox_tiers.run.commands import Launch
from nox_tiers.run.events import Gone
from nox_tiers.run.messages import (
    Collect,
    Collected,
    Collecting,
    Configured,
    Halted,
    PluginSummary,
    Proceed,
    Refused,
    StalePreload,
)
from nox_tiers.run.outbox import Outbox
from nox_tiers.run.processes import EXIT_SECONDS, Process
from nox_tiers.run.progress import Importing

_PYTEST_GAVE_UP = (3, 4)  # These are pytest's statuses for an internal error and a usage error.


class ControllerProcess(Process):
    """Remembers what one controller has said."""

    role = "controller"

    def __init__(self, out: Outbox, launch: Launch, order: Collect, limit: float | None) -> None:
        """`limit` is the number of seconds that the import of any one file may take."""
        super().__init__(out, launch.process)
        self.order, self.log, self.preload = order, launch.log, launch.preload
        self._command, self._import_limit = launch, limit
        self.has_spoken = False
        self.configured: Configured | None = None
        self.collected: Collected | None = None
        self._has_workers = False
        self.stale: StalePreload | None = None
        self.halted = ""  # A plugin stopped the session for this reason.
        self.refusal = ""  # The process could not start for this reason.
        self.summary: PluginSummary | None = None

    def _launch(self) -> None:
        self._out.put(self._command)
        self._out.put(Importing(self.name, ""))
        self.send(self.order)
        self.allow(self._import_limit)

    def hear(self, message: object) -> None:
        super().hear(message)
        self.has_spoken = True
        match message:
            case Collecting(path) if path and not self.collected:
                self._out.put(Importing(self.name, path))
            case Configured():
                self.configured = message
                self.allow(None)
            case Collected() if not self.stale:
                self._out.put(Importing(self.name, None))
                self.collected, self.is_importing = message, False
                self.allow(None if message.hosts else 3 * EXIT_SECONDS)
            case StalePreload() if not self.stale:
                self.stale = message
                self.end(End("interrupt"))
            case Halted(reason):
                self.halted = reason
            case Refused(reason):
                self.refusal = reason
            case PluginSummary():
                self.summary = message

    def gone(self, event: Gone) -> None:
        super().gone(event)
        self._out.put(Importing(self.name, None))

    def proceed(self) -> None:
        """Let the controller collect, after it has waited for its early workers."""
        if not self.is_ending:
            self.send(Proceed())
            self.allow(self._import_limit)

    def can_become_worker(self, variables: Mapping[str, str], *, is_whole_session: bool) -> bool:
        """Return whether the controller can run the tests itself, with a worker's `variables`.

        It cannot if it has already read one of these variables, and saw another value. If a plugin
        has hooks for the whole session, it also needs `is_whole_session`, which says that no test
        of the part will have a result in another process.
        """
        seen = self.collected.seen if self.collected else None
        if not seen or self._has_workers or self.is_ending:
            return False
        if seen.session_hooks and not is_whole_session:
            return False
        return not self.has_read_otherwise(variables)

    def has_read_otherwise(self, variables: Mapping[str, str]) -> bool:
        """Return whether collection is known to have read another value of one of these."""
        seen = self.collected.seen if self.collected else None
        read = seen.variables & variables.keys() if seen else ()
        return any(self._command.spawn.env.get(name) != variables[name] for name in read)

    def stay_controller(self) -> None:
        """Note that a worker is about to attach, so this process can no longer become one."""
        self._has_workers = True

    def fatal_import(self) -> KnownOutcome:
        """Return the outcome of the file whose import ended the process. Raise if there is none."""
        assert self.exited
        status = self.pytest_status
        has_hung = self.timed_out and status is None
        how = describe_exit(self.exited if status is None else Exited(status))
        if has_hung:
            how = f"took more than {self.timed_out}"
        if self.file is None or status in _PYTEST_GAVE_UP:
            raise UserError(f"pytest {how} before it had collected any test:\n{self.output}")
        message = f"Importing it, pytest {how}.\n{self.output}"
        return KnownOutcome(self.file, "timed_out" if has_hung else "crashed", message)

    @property
    def last_lines(self) -> str:
        return "\n".join(self.output.splitlines()[-40:])
