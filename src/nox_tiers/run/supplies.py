"""Installs environments and fetches models, each only once however many tests wait for it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from nox_tiers.errors import MachineFault, UserError
from nox_tiers.host.accelerators.vendors import mask_for
from nox_tiers.host.processes.orders import End, Spawn, describe_exit
from nox_tiers.models.specs import FetchProgress
from nox_tiers.project.paths import slug
from nox_tiers.project.specs import EnvironmentSpec
from nox_tiers.results import conditions
from nox_tiers.run.commands import Install, Launch, ListInstalled
from nox_tiers.run.events import InstalledSeen, InstallEnded
from nox_tiers.run.messages import Fetch, Fetched
from nox_tiers.run.processes import EXIT_SECONDS, Process
from nox_tiers.run.progress import Say
from nox_tiers.run.shared import Shared
from nox_tiers.run.tasks import Condition, Steps
from nox_tiers.units import show_duration, show_size

_DOWNLOADS_AT_ONCE = 4
# Variables whose names begin like this say where the hub and its cache are.
_HUB_PREFIXES = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_OFFLINE", "XDG_", "HOME")
_PROGRESS_SECONDS = 10.0  # A download prints a line about its progress this often.


class Download(Process):
    """Follows the process that fetches or builds one model."""

    def __init__(
        self, shared: Shared, model: str, environment: EnvironmentSpec, env: Mapping[str, str]
    ) -> None:
        super().__init__(shared.out, shared.processes.new_name())
        self._model, self._root = shared.plan.project.models[model], shared.plan.project.root
        self._environment = environment.name if shared.plan.must_build(environment) else ""
        no_devices = mask_for(shared.plan.machine, [])
        spawn = Spawn(no_devices, str(self._root), "nox_tiers.models.fetcher:main")
        self._command = Launch(self.name, f"model-{slug(model)}.log", spawn, environment, env)
        self._activity, self._said_at = "", 0.0
        self._notices: list[str] = []
        self._answer: Fetched | None = None

    def _launch(self) -> None:
        self._out.put(self._command)
        self.send(Fetch(self._root, self._model.id, self._environment))

    def hear(self, message: object) -> None:
        if isinstance(message, Fetched):
            self._answer = message
            self.allow(EXIT_SECONDS)
            if self._activity and message.path:
                self._out.put(Say(f"{self._model.id}: ready"))
        elif isinstance(message, FetchProgress) and message.notice:
            self._notices.append(message.notice)
            self._out.note(message.notice)
        elif isinstance(message, FetchProgress):
            self._show(message)

    def _show(self, progress: FetchProgress) -> None:
        text = f"{self._model.id}: {progress.activity}"
        if progress.total:
            text += f" {show_size(progress.done)} of {show_size(progress.total)}"
        self._out.waiting_for(self._model.id, text)
        changed = progress.activity != self._activity
        if changed:  # Only a build is timed here. A download ends by itself if it stalls.
            self.allow(self._model.build_timeout if progress.activity == "building" else None)
        if changed or self._out.now - self._said_at > _PROGRESS_SECONDS:
            self._activity, self._said_at = progress.activity, self._out.now
            self._out.put(Say(text))

    def result(self) -> Fetched:
        """Return where the model is, or why it is not there. The process must have ended."""
        return (self._answer or self._failure())._replace(notices=tuple(self._notices))

    def _failure(self) -> Fetched:
        assert self.exited
        if self.timed_out:
            limit = show_duration(self._model.build_timeout)
            problem = f"its build took more than {limit}; fix the recipe, or raise build_timeout="
        else:
            problem = f"the process that fetches it {describe_exit(self.exited)}; try again"
        killed = not self.timed_out and self.exited.status in (None, -9, -15)
        return Fetched(None, f"model {self._model.id}: {problem}\n{self.output}".strip(), killed)


class Supplies:
    """Starts the installs and downloads of a run, and lets tasks wait for them."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._listings: list[conditions.Installed | None] = []
        self._installs: dict[str, InstallEnded | None] = {}
        self._downloads: dict[Hashable, Download] = {}
        self._downloading, self.is_stopped = 0, False

    def install(
        self, environment: EnvironmentSpec, *, unless: Condition
    ) -> Steps[UserError | MachineFault | None]:
        """Wait until an environment is ready, or `unless` is true. Return any error."""
        name = environment.name
        if not self._shared.plan.must_prepare(environment) or unless():
            return None
        if name not in self._installs:
            self._installs[name] = None
            self._shared.timeline.begin(("install", name), "install", name)
            self._shared.out.put(Install(environment))
        yield lambda: self._installs[name] or unless()
        return installed.error if (installed := self._installs[name]) else None

    def list_installed(
        self, environment: EnvironmentSpec, env: Mapping[str, str], cwd: str
    ) -> Steps[conditions.Installed]:
        """Return an environment's packages. They are never cached, as a script may add some."""
        number = len(self._listings)
        self._listings.append(None)
        self._shared.out.put(ListInstalled(number, environment, env.get("PYTHONPATH"), cwd))
        yield lambda: self._listings[number]
        listing = self._listings[number]
        assert listing
        return listing

    def installed_seen(self, event: InstalledSeen) -> None:
        self._listings[event.number] = event.installed

    def install_ended(self, event: InstallEnded) -> None:
        self._installs[event.environment] = event
        self._shared.timeline.end(("install", event.environment))

    def fetch(
        self, models: Mapping[str, EnvironmentSpec], env: Mapping[str, str]
    ) -> Steps[dict[str, Fetched]]:
        """Fetch each model in the environment that it maps to, which must be installed already."""
        downloads = {model: self._download(model, models[model], env) for model in models}
        yield lambda: all(download.exited for download in downloads.values())
        return {model: download.result() for model, download in downloads.items()}

    def _download(
        self, model: str, environment: EnvironmentSpec, env: Mapping[str, str]
    ) -> Download:
        """Return the download of a model, and start it unless an equal one exists."""
        key: Hashable
        if self._shared.plan.project.models[model].build:  # Its recipe may read any variable.
            key = (model, environment.name, frozenset(env.items()))
        else:
            hub_names = (name for name in env if name.startswith(_HUB_PREFIXES))
            key = (model, frozenset((name, env[name]) for name in hub_names))
        if key not in self._downloads:
            self._downloads[key] = Download(self._shared, model, environment, env)
            self._shared.tasks.start(self._run_in_turn(model, self._downloads[key]))
        return self._downloads[key]

    def _run_in_turn(self, model: str, download: Download) -> Steps[None]:
        shared = self._shared
        yield lambda: self._downloading < _DOWNLOADS_AT_ONCE or self.is_stopped
        if self.is_stopped:
            download.end(End("interrupt"))
            return
        self._downloading += 1
        shared.timeline.begin(download, "fetch", model)
        shared.processes.start(download)
        yield lambda: download.exited
        self._downloading -= 1
        shared.timeline.end(download)
        shared.out.waiting_for(model, None)

    def stop(self) -> None:
        """Begin no further download."""
        self.is_stopped = True
