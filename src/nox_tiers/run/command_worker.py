"""Runs a `Command` as if it were one test."""

from __future__ import annotations

import re

from nox_tiers.host.processes.orders import Exited, describe_exit, shell
from nox_tiers.results.outcomes import Outcome
from nox_tiers.run import variables
from nox_tiers.run.commands import Launch
from nox_tiers.run.messages import Finished, Trouble
from nox_tiers.run.neighbours import ADDRESS_IN_USE, last_words
from nox_tiers.run.retries import Attempt
from nox_tiers.run.worker import WorkerProcess

# These launchers take port 29500 unless an option gives another, and no variable changes that. Some
# of their modes notice that the port is taken. In others, the ranks join whichever job has it.
_LAUNCHER = re.compile(
    r"\baccelerate(?:\s+|-|\.commands\.)launch\b"
    # The word may also name a package or a folder, but then no script or option follows as a rule.
    r"""|(?:(?<![\w./=-])|/bin/)deepspeed\s+(?:[-$"'\\]|\S+\.py\b)"""
)
_PORT_OPTION = re.compile(r"--(?:main[-_]process|master)[-_]port\b")
# These lines of a command's output quote source code, which may name errors that did not occur.
_QUOTED_SOURCE = re.compile(
    r"""
    \++[ ]                   # bash, under `set -x`
    | >[ ]{3}                # the failing line, in pytest's traceback
    | (?:.*?[]:)|][ ])?      # a launcher or a logger may put a prefix before the next two:
      (?: [ ]{2}File[ ]"     # a frame of Python's traceback
        | [ ]{4}(?![ ]*\|)   # a line of source, but not the margin of an exception group
      )
    """,
    re.VERBOSE,
)


def takes_default_port(command: str) -> bool:
    """Return whether a shell command starts a launcher without telling it which port to take."""
    return len(_LAUNCHER.findall(command)) > len(_PORT_OPTION.findall(command))


def error_of(cause: str, output: str) -> str:
    """Return the text of a command's failure against which `only_rerun` is matched."""
    lines = (line for line in output.splitlines() if not _QUOTED_SOURCE.match(line))
    return "\n".join([cause, *lines])


class CommandWorker(WorkerProcess):
    """Follows the shell that makes one attempt of a command."""

    is_script = True

    def advance(self) -> None:
        if self.dispatch.stopped:
            self.retire()
        elif self.launched_at is None and self.has_lease and not self.awaits_gap:
            self._start_when_port_is_free()

    @property
    def takes_default_port(self) -> bool:
        assert self.dispatch.part.command
        return takes_default_port(self.dispatch.part.command.run)

    def _start_when_port_is_free(self) -> None:
        """Start the command, unless its launcher would take the port of one that is running."""
        processes = self._shared.processes
        others = (other for other in processes if isinstance(other, CommandWorker))
        if self.takes_default_port and any(other.takes_default_port for other in others):
            self._out.note(
                "commands that start accelerate launch or deepspeed took turns, since each takes "
                "port 29500; to run them side by side, add --main_process_port $MASTER_PORT to "
                "accelerate launch, and --master_port $MASTER_PORT to deepspeed"
            )
        else:
            processes.start(self)

    def _launch(self) -> None:
        job, part = self.dispatch.job, self.dispatch.part
        assert part.command
        cwd = self._shared.plan.project.root / part.cwd
        env = self.dispatch.collection.env
        spawn = shell(part.command.run, variables.of_script(env) | self._variables(), cwd)
        spawn = spawn._replace(unset=tuple(env.unset))
        label = job.label(part)
        launch = Launch(self.name, self._log, spawn, job.environment, env.values, script=label)
        self._out.put(launch._replace(layout=self.dispatch.collection.layout_on(self._devices)))
        self._show_activity("run", label)
        self.allow(part.command.timeout or job.tier.test_timeout)

    def _judge_exit(self, exited: Exited) -> None:
        command, [routed] = self.dispatch.part.command, self.chunk_tests
        assert command
        self._note_leftovers(routed.test.id, exited.leftovers)
        outcome: Outcome = "failed"
        cause = f"The command {describe_exit(exited)}."
        if self.timed_out:
            outcome, cause = "timed_out", f"Timeout: the command timed out at {self.timed_out}."
        elif exited.status is None or exited.status < 0:
            outcome, cause = "crashed", f"Crashed: the command {describe_exit(exited)}."
        message = f"{cause}\n$ {command.run.strip()}\n{self.output}".strip()
        if exited.status == 0 and not self.timed_out:
            outcome, message = "passed", ""
        start = self.launched_at or 0.0
        row = self._row(routed, start, Finished(outcome, message, seconds=self._out.now - start))
        is_address_taken = ADDRESS_IN_USE.search(last_words(self.output))
        trouble: Trouble | None = "address_in_use" if is_address_taken else None
        error = error_of(cause, self.output)
        self.dispatch.attempt_ended(Attempt(routed, row, trouble, error, reported=False))
