"""Launches processes from templates, and passes on their messages and output."""

from __future__ import annotations

import asyncio
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nox_tiers.host.environments.interpreter import Python, recipe_for
from nox_tiers.host.processes.launcher import Child, Template
from nox_tiers.host.processes.orders import End, Exited
from nox_tiers.host.processes.resources import Meter, Resources, total
from nox_tiers.results.result import Note
from nox_tiers.run.commands import Convert, Launch, PartEnded
from nox_tiers.run.events import Gone, Said
from nox_tiers.run.executors.exports import Exports
from nox_tiers.run.executors.gangs import Listener, LiveGang, Reachable
from nox_tiers.run.executors.node_link import Hello, LaunchThere
from nox_tiers.run.executors.nodes import Node
from nox_tiers.run.gangs.members import Member
from nox_tiers.run.messages import Attach, Collecting, Refused, Started
from nox_tiers.run.progress import Output, Report
from nox_tiers.secrets.hiding import Secrets
from nox_tiers.secrets.sharing import SharedSecrets, new_file
from nox_tiers.storage import note_log

_IDLE_TEMPLATES = 2  # This many templates are kept alive with no user, in case one is needed again.


@dataclass
class _Echo:
    """A log whose text is shown as it grows."""

    log: Path
    script: str
    position: int

    def take_new_text(self) -> str:
        with suppress(FileNotFoundError), self.log.open("rb") as file:
            file.seek(self.position)
            gained = file.read()
            self.position += len(gained)
            return gained.decode(errors="replace")
        return ""


class Children:
    """Keeps the templates, and a link to every live process."""

    def __init__(
        self, root: Path, logs: Path, secrets: Secrets, report: Callable[[Report], None]
    ) -> None:
        self._root, self._logs, self._report = root, logs, report
        self._shared = SharedSecrets(new_file(), secrets)
        # The file is closed only when this object is freed. A process that is slow to end may send
        # a message after `close`, and the file is read for each message.
        weakref.finalize(self, os.close, self._shared.file)
        self._templates: dict[Hashable, Template] = {}  # The one used longest ago comes first.
        # The template that each live process, and each unfinished part, keeps in use, by its name.
        self._users: dict[str, Template] = {}
        self._echoed: dict[str, _Echo] = {}
        self.live: dict[str, Child] = {}
        # This maps the name that a process was launched with to its present name and log. Both
        # change when a controller becomes a worker.
        self._known_as: dict[str, tuple[str, Path]] = {}
        self._meter = Meter()
        self._workers: dict[str, Child] = {}
        self._gangs: dict[str, LiveGang] = {}
        self._gang_of: dict[str, str] = {}  # This has the name of each member's gang.
        self._nodes: dict[str, Node] = {}

    def launch(
        self, launch: Launch, python: Python, listener: Listener, leases: Sequence[int] = ()
    ) -> None:
        """Start a process, and pass each of its messages and then its end to the listener."""
        name, log = launch.process, self._logs / launch.log
        if launch.preload is not None and not Path(launch.spawn.cwd).is_dir():
            problem = f"its cwd, {launch.spawn.cwd}, does not exist; create it, or correct cwd="
            listener(Said(name, Refused(problem)))
            listener(Gone(name, Exited(1)))
            return
        if launch.layout:
            self._launch_gang(launch, python, listener, leases)
            return
        if log.parent == self._logs:
            note_log(log)
        self._shared.share(launch.env)
        self._shared.share(launch.spawn.env)
        spawn = launch.spawn._replace(log=str(log), secrets=self._shared.secrets)
        exports = Exports() if launch.exports else None
        spawn = exports.added_to(spawn) if exports else spawn
        env = python.variables(launch.env)
        if spawn.argv:  # A template of any Python can start another program.
            template = self._template(sys.executable, {}, self._root, None, 0)
            spawn = spawn._replace(env=python.for_uv() | env | spawn.env)
        else:
            cwd = Path(spawn.cwd)
            template = self._template(
                python.executable, env, cwd, launch.preload, launch.scripts_run
            )

        def heard(message: object) -> None:
            self._shared.catch_up()
            name, log = self._known_as[launch.process]
            if isinstance(message, Exited):
                self._echo()
                self._echoed.pop(name, None)
                child.save_captures(log, self._shared)
                exported = exports.take() if exports else {}
                listener(Gone(name, message, child.last_output(message), exported))
                return
            if isinstance(message, Started | Collecting):
                child.mark_output(message.log_size)
            listener(Said(name, message))

        self._known_as[name] = name, log
        log.touch()
        if launch.echo or launch.script:
            self._echoed[name] = _Echo(log, launch.script, log.stat().st_size)
        files = self._attach(name, launch.controller) if launch.controller else ()
        first_lease = leases[0] if leases else None
        child = template.spawn(
            spawn, heard, lease=first_lease, files=files, secrets_file=self._shared.file
        )
        for lease in leases[1:]:
            child.hold(lease)
        self.live[name] = child
        if leases:
            self._workers[name] = child
        self._users |= dict.fromkeys(filter(None, [name, launch.part]), template)
        child.released.add_done_callback(lambda _: self._forget(self._known_as[name][0]))

    def _launch_gang(
        self, launch: Launch, python: Python, listener: Listener, leases: Sequence[int]
    ) -> None:
        def launch_member(member: Member, heard: Listener) -> Reachable | None:
            if not member.host:
                self._gang_of[member.launch.process] = launch.process
                self.launch(member.launch, python, heard, leases)
                return self.live.get(member.launch.process)
            assert launch.layout
            if member.host not in self._nodes:
                hello = Hello(self._root, self._logs, self._shared.secrets)
                self._nodes[member.host] = Node(member.host, hello)
            order = LaunchThere(member.launch, python, launch.layout.gpus)
            return self._nodes[member.host].launch(order, heard)

        gang = self._gangs[launch.process] = LiveGang(launch, listener)
        gang.released.add_done_callback(lambda _: self._gangs.pop(launch.process))
        gang.start(launch_member)

    def send(self, name: str, message: object) -> None:
        if process := self._gangs.get(name) or self.live.get(name):
            process.send(message)

    def stop(self, name: str, order: End) -> None:
        if process := self._gangs.get(name) or self.live.get(name):
            process.end(order)

    def hold(self, name: str, lease: int) -> None:
        """Share a further lease with the keeper of a process, or with those of a gang."""
        for own_name, child in self.live.items():
            if name in (own_name, self._gang_of.get(own_name)):
                child.hold(lease)

    def convert(self, command: Convert, listener: Listener, leases: Sequence[int]) -> None:
        name, log = command.process, self._logs / command.log
        child = self.live.get(command.controller)
        if child is None or child.released.done():
            listener(Gone(name, Exited(None)))
            return
        self._known_as[command.controller] = name, log
        self.live[name] = self._workers[name] = self.live.pop(command.controller)
        self._users[name] = self._users.pop(command.controller)
        for lease in leases:
            child.hold(lease)
        note_log(log)
        child.rename_log(log)
        if command.echo:
            self._echoed[name] = _Echo(log, "", 0)

    def _attach(self, worker: str, controller: str) -> list[int]:
        """Connect a worker to its controller with two pipes, and return the worker's ends."""
        worker_reads, controller_writes = os.pipe()
        controller_reads, worker_writes = os.pipe()
        if controller in self.live:
            self.live[controller].send(Attach(worker), [controller_reads, controller_writes])
        else:
            os.close(controller_reads)
            os.close(controller_writes)
        return [worker_reads, worker_writes]

    def _template(
        self,
        python: str,
        env: dict[str, str],
        cwd: Path,
        preload: Sequence[str] | None,
        scripts: int,
    ) -> Template:
        key = (python, frozenset(env.items()), cwd, preload, scripts)
        if key in self._templates:
            template = self._templates.pop(key)
        else:
            template = Template(recipe_for(python, env, cwd, preload), self._note_cold)
        self._templates[key] = template
        return template

    def _note_cold(self, why: str) -> None:
        self._report(Note(f"workers start cold, without preload: {why}"))

    def usage(self, only: str | None = None) -> dict[str, Resources]:
        """Return the CPU time and RAM of each worker by its name, or of `only` that one."""
        keepers = {
            name: worker.kept
            for name, worker in self._workers.items()
            if worker.kept and only in (None, self._gang_of.get(name, name))
        }
        if not keepers:
            return {}
        by_worker: dict[str, list[Resources]] = {}
        for name, used in zip(keepers, self._meter.read(keepers.values()), strict=True):
            by_worker.setdefault(self._gang_of.get(name, name), []).append(used)
        return {name: total(members) for name, members in by_worker.items()}

    def part_ended(self, part: str) -> None:
        """Let go of the part's template, or of the template of each of its ranks."""
        for user in [user for user in self._users if user.partition(" ")[0] == part]:
            self._forget(user)
        for node in self._nodes.values():
            node.link.send(PartEnded(part))

    def _forget(self, user: str) -> None:
        """Forget a process or a part that has ended, and close templates that are now spare."""
        if (worker := self._workers.pop(user, None)) and worker.kept:
            self._meter.forget(worker.kept.pid)
        self.live.pop(user, None)
        self._gang_of.pop(user, None)
        self._users.pop(user, None)
        in_use = self._users.values()
        idle = [key for key, template in self._templates.items() if template not in in_use]
        for key in idle[:-_IDLE_TEMPLATES]:
            self._templates.pop(key).close()

    def tick(self) -> None:
        for gang in list(self._gangs.values()):
            gang.tick()
        self._echo()

    def _echo(self) -> None:
        """Show the new text in each log that is being followed."""
        for echo in self._echoed.values():
            if text := echo.take_new_text():
                self._report(Output(text, echo.script))

    async def close(self, seconds: float) -> None:
        """End whatever is still alive, and wait this long at most for it to go."""
        for child in self.live.values():
            child.end(End("interrupt"))
        if self.live:
            await asyncio.wait([child.released for child in self.live.values()], timeout=seconds)
        for template in self._templates.values():
            template.close()
        for node in self._nodes.values():
            node.close()
