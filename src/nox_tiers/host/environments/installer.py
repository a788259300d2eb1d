"""Chooses a build of one environment, and brings it up to date or makes a new one."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from nox_tiers.ci.host_folders import ENVIRONMENTS
from nox_tiers.errors import MachineFault, UserError
from nox_tiers.host.environments import freshness, install_inputs, own_wheel, pyproject, pythons
from nox_tiers.host.environments.failures import shows_machine_trouble
from nox_tiers.host.environments.install_inputs import Inputs
from nox_tiers.host.environments.installed import (
    Distribution,
    distributions_in,
    fingerprints_in,
    needs_of_projects,
)
from nox_tiers.host.environments.interpreter import Python, keep_uv_on_path
from nox_tiers.host.environments.local_projects import BuildReads, ProjectBuilds
from nox_tiers.host.environments.package_tools import Pip, RunStep, Uv
from nox_tiers.host.environments.store import STAMP, Store, turn_at
from nox_tiers.host.processes.opened_files import content_of
from nox_tiers.project.specs import STATE_FOLDER, EnvironmentSpec
from nox_tiers.results.conditions import digest_of
from nox_tiers.run.executors.background import in_thread
from nox_tiers.terminal_text import is_in_ci

_FORMAT = 2
# A dry run misses a replaced archive, a yanked release, and all that a refusing index has. So in
# CI, a build with a package that is not pinned is used for this many seconds at most.
_GREATEST_AGE = 86400
_SYSTEM_PACKAGES = ("/var/lib/dpkg/status", "/var/lib/rpm/rpmdb.sqlite", "/var/lib/rpm/Packages")
_built_by_this_call: set[Path] = set()  # All sessions of one call of nox share one rebuild.


@dataclass
class _Stamp:
    """A file in a finished environment that says what it contains."""

    format: int
    own: str  # a digest of nox-tiers itself
    distributions: dict[str, str]  # a digest of each one's version and files
    needs: dict[str, list[str]]  # the requirements of each local project
    reads: list[BuildReads] | None  # None while the projects are being installed again
    built: float = 0.0  # the Unix time at which its packages were chosen
    seeds: tuple[str, ...] = ()  # These packages came with virtualenv, and not from the index.

    def has_needs_of(self, inputs: Inputs) -> bool:
        """Return False if a project left no metadata here, as under an old pip's `develop`."""
        return bool(inputs.lock) or len(self.needs) >= len(inputs.projects)

    def write(self, folder: Path) -> None:
        (folder / STAMP).write_text(json.dumps(asdict(self)))


@dataclass
class _Candidate:
    """An existing build, and what would have to be done to it."""

    folder: Path
    stamp: _Stamp
    packages: list[Distribution]
    has_old_projects: bool
    has_old_nox_tiers: bool
    added: list[str]  # A script or a person has installed these packages since.

    @property
    def is_up_to_date(self) -> bool:
        return not (self.has_old_projects or self.has_old_nox_tiers or self.added)


@dataclass
class Installer:
    """Makes one environment ready.

    Each set of packages gets a folder of its own, so a change never disturbs a run that is still
    using the older set.
    """

    spec: EnvironmentSpec
    root: Path
    python: Python  # the interpreter that it is made from
    store: Store
    run: RunStep
    say: Callable[[str], None]
    rebuilds: bool = False  # whether nox was given --reuse-venv=never

    async def make_ready(self) -> Python:
        """Return the Python of an up-to-date environment, reusing an existing one if possible."""
        inputs = await in_thread(partial(install_inputs.find_inputs, self.spec, self.root))
        if inputs.lock:
            await in_thread(partial(inputs.lock.check, self.python.executable))
        key = await in_thread(partial(self._key, inputs))
        await in_thread(self.store.remove_unfinished)
        waiting = f"waiting for another run to install the environment {self.spec.name}"
        async with turn_at(self.store.lock_file(key), partial(self.say, waiting)):
            folder = await self._reuse(key, inputs) or await self._create(key, inputs)
            keep_uv_on_path(folder)
        await in_thread(self.store.prune)
        if not inputs.lock and (
            self.spec.groups or self.spec.extras or self.root in inputs.projects
        ):
            pyproject.refuse_releases_of_sources(self.root, distributions_in(folder))
        return Python(str(folder / "bin" / "python"), virtual=True, build=self.python.build)

    @property
    def _is_in_container(self) -> bool:
        """Whether this is a CI job's container, which may hide the variable `CI`."""
        return self.store.home.is_relative_to(ENVIRONMENTS)

    def _key(self, inputs: Inputs) -> str:
        facts = [freshness.packages_digest(self.spec, self.root, inputs, self.python)]
        # In a copy of a build, programs such as bin/pytest would still start the original's Python.
        facts.append(str(self.store.home.resolve()))
        if self._is_in_container:  # What one image compiled may not run with another's libraries.
            facts += [content_of(Path(file)) for file in _SYSTEM_PACKAGES]
        return digest_of(facts)[:12]

    async def _reuse(self, key: str, inputs: Inputs) -> Path | None:
        outdated = []
        for folder in self.store.builds(key):
            candidate = await in_thread(partial(self._examine, folder, inputs))
            if not candidate or await self._is_stale(candidate, inputs):
                (folder / STAMP).unlink()
            elif candidate.is_up_to_date:
                self.store.use(folder)
                return folder
            elif self._may_update(candidate, inputs):
                outdated.append(candidate)
        if outdated:
            if await self._update(outdated[0], inputs):
                return outdated[0].folder
            (outdated[0].folder / STAMP).unlink()
        return None

    def _examine(self, folder: Path, inputs: Inputs) -> _Candidate | None:
        """Compare a build with what is wanted now. Return None if it is of no use any more."""
        if self.rebuilds and folder not in _built_by_this_call:
            return None
        stamp, packages = _stamp_in(folder), distributions_in(folder)
        installed = {package.name: package.fingerprint for package in packages}
        if not stamp or not stamp.distributions.items() <= installed.items():
            return None
        if not self._has_our_python(folder):
            return None
        if freshness.has_a_moved_branch(packages, inputs, self.root):
            return None
        has_old_projects = (
            stamp.reads is None
            or len(stamp.reads) != len(inputs.projects)
            or not all(map(BuildReads.are_unchanged, stamp.reads, inputs.projects))
        )
        added = sorted(installed.keys() - stamp.distributions.keys())
        has_old_nox_tiers = own_wheel.digest() != stamp.own
        return _Candidate(folder, stamp, packages, has_old_projects, has_old_nox_tiers, added)

    async def _is_stale(self, candidate: _Candidate, inputs: Inputs) -> bool:
        """Return whether a fresh install may take other releases. Only a job in CI asks.

        Its tests must not pass on an older release, and all its shards need the same versions.
        """
        if not (is_in_ci() or self._is_in_container):
            return False
        undeclared = {*candidate.added, *candidate.stamp.seeds}
        installed = [package for package in candidate.packages if package.name not in undeclared]
        unpinned = freshness.unpinned_among(installed, inputs)
        is_old = abs(time.time() - candidate.stamp.built) > _GREATEST_AGE
        if is_old and (unpinned or freshness.has_an_unpinned_archive(installed, inputs)):
            self.say(f"the environment {self.spec.name} is not fully pinned, and lasts only a day")
            return True
        if not unpinned:
            return False
        # pip would build each project that is given by its folder, so give it by name instead.
        by_name = dict.fromkeys(inputs.projects) if candidate.stamp.has_needs_of(inputs) else {}
        with TemporaryDirectory(prefix="nox-tiers-") as scratch:
            log = Path(scratch, "log")
            others = install_inputs.arguments_with_copies(self.spec, self.root, by_name, log.parent)
            arguments = [*freshness.projects_as_pins(installed, inputs), *others]
            tool = self._tool(candidate.folder, log, inputs)
            try:
                if await tool.would_upgrade(unpinned, arguments):
                    self.say(f"a package of the environment {self.spec.name} has a new release")
                    return True
            except UserError:  # A new build will report the cause.
                return True
            except MachineFault:
                pass
            if shows_machine_trouble(log.read_text(errors="replace")):
                self.say(f"note: the index did not answer, so {self.spec.name} may be out of date")
        return False

    def _may_update(self, candidate: _Candidate, inputs: Inputs) -> bool:
        """Return whether changing a build would disturb no other run.

        Editable projects may be built again under another run of the same checkout, because that
        run sees each edit to them anyway.
        """
        if not self.store.is_in_use(candidate.folder):
            return True
        if self.store.is_shared or candidate.has_old_nox_tiers or candidate.added:
            return False
        return all(inputs.projects.values())

    def _has_our_python(self, folder: Path) -> bool:
        found = pythons.ask(str(folder / "bin" / "python"))
        return found is not None and found.build == self.python.build

    async def _create(self, key: str, inputs: Inputs) -> Path:
        folder = self.store.new_build(key)
        tool = self._begin("installing", folder, inputs)
        await tool.create(self.python)
        built, seeded = time.time(), fingerprints_in(folder)
        own_digest = await in_thread(own_wheel.digest)
        await tool.install_nox_tiers(is_first=True)  # This is for a project that depends on it.
        reads = await self._install_declared(tool, inputs, only_projects=False)
        await tool.install_nox_tiers()  # A requirement may also have replaced it with a release.
        installed = fingerprints_in(folder)
        if not await in_thread(partial(self._has_our_python, folder)):
            raise UserError(
                f"it was to have {self.python.version}, but was made with another Python; unset "
                "any variable or setting that chooses one, such as VIRTUALENV_PYTHON"
            )
        needs = needs_of_projects(folder)
        if inputs.extras:
            # The extras of a setup.py are known only now that it has been built.
            lines = (line.partition(": ") for project in needs.values() for line in project)
            extras = [name for field, _, name in lines if field == "Provides-Extra"]
            pyproject.check_names(
                "extras" if self.spec.extras else "install", inputs.extras, extras
            )
        seeds = tuple(name for name in seeded if installed.get(name) == seeded[name])
        _Stamp(_FORMAT, own_digest, installed, needs, reads, built, seeds).write(folder)
        _built_by_this_call.add(folder)
        return folder

    async def _update(self, candidate: _Candidate, inputs: Inputs) -> bool:
        """Install what has changed. Return False if a new build is needed after all."""
        folder, stamp = candidate.folder, candidate.stamp
        reads = None if candidate.has_old_projects else stamp.reads
        # `--no-deps` would skip a local project that came in as another one's requirement.
        has_other_projects = len(stamp.needs) > len(inputs.projects)
        if reads is None and (has_other_projects or not stamp.has_needs_of(inputs)):
            return False
        self.store.use(folder)
        tool = self._begin("updating", folder, inputs)
        own_digest = await in_thread(own_wheel.digest)
        # Mark the environment as out of date, in case this run is killed half way.
        replace(stamp, own="", reads=reads).write(folder)
        if candidate.added:
            await tool.uninstall(candidate.added)
        if reads is None:
            reads = await self._install_declared(tool, inputs, only_projects=True)
            # pip could add what a project now needs, but would not remove what it has dropped.
            if needs_of_projects(folder) != stamp.needs:
                return False
        await tool.install_nox_tiers()
        installed = fingerprints_in(folder)
        replace(stamp, own=own_digest, distributions=installed, reads=reads).write(folder)
        return True

    async def _install_declared(
        self, tool: Pip, inputs: Inputs, *, only_projects: bool
    ) -> list[BuildReads]:
        """Install the declared requirements, and return what the local projects' builds read."""
        editable = [path for path, is_editable in inputs.projects.items() if is_editable]
        async with AsyncExitStack() as stack:
            if editable:  # An editable project is built in the checkout.
                waiting = (
                    f"the environment {self.spec.name} waits while another one builds the project"
                )
                lock_file = self.root / STATE_FOLDER / "envs" / "editable.lock"
                await stack.enter_async_context(turn_at(lock_file, partial(self.say, waiting)))
            builds = stack.enter_context(closing(ProjectBuilds(self.root, inputs.projects)))
            await in_thread(builds.prepare)
            arguments = install_inputs.arguments_with_copies(
                self.spec, self.root, builds.copies, builds.scratch
            )
            if inputs.lock:
                # uv takes a project from its cache, unless the command line itself names it.
                added = [path for path in editable if path not in inputs.lock.editable.values()]
                arguments += [f"--editable={path}" for path in added]
            await in_thread(builds.watch)
            await tool.install_declared(arguments, builds.copies, only_projects=only_projects)
            return await in_thread(builds.finish)

    def _begin(self, doing: str, folder: Path, inputs: Inputs) -> Pip:
        (log := folder / "install.log").write_text("")
        self.say(f"{doing} the environment {self.spec.name}; see {log}")
        return self._tool(folder, log, inputs)

    def _tool(self, folder: Path, log: Path, inputs: Inputs) -> Pip:
        if inputs.lock:
            return Uv(folder, log, self.run, inputs.lock, self.say)
        return Pip(folder, log, self.run)


def refuse_shared_modules(environments: Mapping[str, Python]) -> None:
    """Raise if a build has replaced what one of these environments compiled into the checkout."""
    for name, python in environments.items():
        stamp = _stamp_in(python.prefix) if python.virtual else None
        for reads in (stamp and stamp.reads) or ():
            if module := reads.replaced_module():
                raise UserError(
                    f"{module} was compiled into the checkout for the environment {name}, and "
                    "another environment's build has replaced it. Run one of them at a time, or "
                    'give each its own copy of the project, with install=["."] and no lock'
                )


def _stamp_in(folder: Path) -> _Stamp | None:
    try:
        stamp = msgspec.convert(json.loads((folder / STAMP).read_bytes()), _Stamp)
    except (OSError, ValueError, msgspec.ValidationError):
        return None
    return stamp if stamp.format == _FORMAT else None
