"""The commands that the coordinator gives to executors. Their answers are in events.py."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from nox_tiers.host.processes.orders import End, Spawn
from nox_tiers.plan.scheduling.state import State
from nox_tiers.project.specs import EnvironmentSpec
from nox_tiers.run.progress import Report


class Install(NamedTuple):
    """Build an environment, or reuse it if it is up to date. `InstallEnded` answers."""

    environment: EnvironmentSpec


class ListInstalled(NamedTuple):
    """List the packages in an environment. `InstalledSeen` answers, with the same number."""

    number: int
    environment: EnvironmentSpec
    search_path: str | None  # This is PYTHONPATH, if the job sets it.
    cwd: str


class Layout(NamedTuple):
    """Where the members of a gang run. run/gangs/ explains gangs."""

    ranks: int | None  # Each node has this many.
    # These are the mask variables of each node that this host stands in for.
    masks: tuple[Mapping[str, str], ...]
    hosts: tuple[str, ...]  # These are the nodes' names, or nothing if this host stands in for all.
    gpus: int  # Each node has this many.

    @property
    def nodes(self) -> int:
        return len(self.hosts or self.masks)


class Launch(NamedTuple):
    """Start a process, which shares any lease that was taken under its name.

    Each of its messages comes back as `Said`, and its end as `Gone`.
    """

    process: str
    log: str  # This is a file name in the run's folder of logs.
    spawn: Spawn
    environment: EnvironmentSpec
    env: Mapping[str, str]  # Python must have these declared variables from its start.
    preload: tuple[str, ...] | None = None  # This is None for any process but pytest.
    # This many setup scripts and commands had ended when the part began to collect. Any of them may
    # have installed a package, so a template with another count is not reused.
    scripts_run: int = 0
    part: str = ""  # The process's template is kept until this part has ended.
    # For a worker, this names the controller that gets its xdist reports.
    controller: str | None = None
    echo: bool = False  # Its output is shown as it comes.
    script: str = ""  # This is the id of the command or setup, under which its output is shown.
    exports: bool = False  # It is a shell, and `Gone` is to say which variables it changed.
    layout: Layout | None = None  # If this is set, a gang of processes acts as this one.


class Convert(NamedTuple):
    """Make a live controller a worker, with the name, log and lease of that worker.

    From then on, its `Said` and `Gone` come under the new name.
    """

    controller: str
    process: str
    log: str
    echo: bool


class PartEnded(NamedTuple):
    """Let go of a part's template, since it will launch no more processes. Nothing answers."""

    part: str


class Send(NamedTuple):
    """Send a message to a process. Nothing answers."""

    process: str
    message: object


class Stop(NamedTuple):
    """End a process. `Gone` answers, unless it has come already."""

    process: str
    order: End


class LookAtHost(NamedTuple):
    """Lock and read the host's ledger, and ask the driver. `HostSeen` or `HostFailed` answers."""

    controllers: int  # Each live controller may be using a little device memory.


class Lease(NamedTuple):
    """Lease devices for a worker. `Leased` or `HostFailed` answers.

    Like `QueueFor` and `AwaitGap`, this needs the ledger's lock, so it may only answer `HostSeen`.
    """

    process: str
    memory: Mapping[int, int]  # These are bytes, by device.
    exclusive: bool
    measured: bool = False  # The worker's memory is to be sampled often.


class QueueFor(NamedTuple):
    """Join the line of runs that wait for devices, stay in it, or leave it."""

    memory: Mapping[int, int] | None  # None means that the run no longer waits.
    exclusive: bool = False
    served: bool = False  # The run has had what it waited for, and goes to the back.


class AwaitGap(NamedTuple):
    """Answer with `GapOver` once no run has started a file on these devices for this long."""

    process: str
    devices: tuple[int, ...]
    seconds: float


class Release(NamedTuple):
    """Give back the lease of a worker. Nothing answers."""

    process: str
    # True means that the worker's processes are known to have ended. If it is False, their keeper
    # may still be alive, and the lease then lasts until the keeper ends.
    vacant: bool


class Search(NamedTuple):
    """Search for a better order of the queued chunks. `Searched` answers.

    The state is a copy, since the search runs in another thread.
    """

    state: State


HostCommand = LookAtHost | Lease | QueueFor | AwaitGap | Release
ProcessCommand = Launch | Convert | PartEnded | Send | Stop
Command = Install | ListInstalled | ProcessCommand | Search | HostCommand | Report
