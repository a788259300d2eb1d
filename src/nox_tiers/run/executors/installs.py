"""Makes each test environment of a run ready, and keeps other runs from deleting it."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

from nox_tiers.errors import MachineFault, UserError
from nox_tiers.host.environments.failures import failed_step
from nox_tiers.host.environments.installed import distributions_in
from nox_tiers.host.environments.interpreter import Python
from nox_tiers.host.environments.pythons import python_for
from nox_tiers.host.processes.orders import Spawn, describe_exit
from nox_tiers.plan.run_plan import Plan
from nox_tiers.project.specs import EnvironmentSpec, SuiteSpec
from nox_tiers.results.result import Fault
from nox_tiers.run.commands import Launch
from nox_tiers.run.events import Gone, InstallEnded, Said
from nox_tiers.run.executors.background import in_thread
from nox_tiers.run.executors.children import Children
from nox_tiers.run.progress import Say
from nox_tiers.wording import listing

if TYPE_CHECKING:
    from nox_tiers.host.environments.package_tools import InstallCommand
    from nox_tiers.host.environments.store import Store


class Installs:
    """Finds the Python of each environment that this run uses, building it if need be."""

    def __init__(self, plan: Plan, children: Children, report: Callable[[Say], None]) -> None:
        self._plan, self._children, self._report = plan, children, report
        self._root = plan.project.root
        self._stores: list[Store] = []
        self._steps = count()
        self._pythons: dict[str, Python] = {}  # The keys are the environments' names.
        # These are the packages of each environment in which one suite could affect another.
        self._packages_at_start: dict[EnvironmentSpec, dict[str, str]] = {}

    def python_of(self, spec: EnvironmentSpec) -> Python:
        """Return an environment's Python. If it needs an install, that must have succeeded."""
        return self._pythons[spec.name] if self._plan.must_prepare(spec) else Python(sys.executable)

    async def install(self, spec: EnvironmentSpec) -> InstallEnded:
        is_built = self._plan.must_build(spec)
        try:
            python = await in_thread(partial(python_for, spec, self._root, is_built=is_built))
            self._pythons[spec.name] = await self._build(spec, python) if is_built else python
        except (UserError, MachineFault) as error:
            place = self._plan.project.place_of("Environment", spec.name)
            return InstallEnded(spec.name, type(error)(f"{place}: {error}"))
        return InstallEnded(spec.name)

    async def _build(self, spec: EnvironmentSpec, python: Python) -> Python:
        from nox_tiers.host.environments.installer import Installer, refuse_shared_modules
        from nox_tiers.host.environments.store import Store

        suites = self._suites_in(spec)
        has_scripts = any(suite.setup or suite.commands for suite in suites)
        store = Store(self._root, spec.name, has_scripts=has_scripts)
        self._stores.append(store)
        installer = Installer(
            spec,
            self._root,
            python,
            store,
            partial(self._run, spec, store),
            lambda text: self._report(Say(text)),
            rebuilds=self._plan.project.rebuilds_environments,
        )
        try:
            ready = self._pythons[spec.name] = await installer.make_ready()
            await in_thread(partial(refuse_shared_modules, dict(self._pythons)))
            scripts = [(suite.setup, suite.commands, suite.env, suite.cwd) for suite in suites]
            if has_scripts and any(other != scripts[0] for other in scripts):
                self._packages_at_start[spec] = await in_thread(partial(self._packages_in, spec))
            return ready
        except OSError as error:
            raise MachineFault(
                f"it cannot be installed: {error}. Check the free space and the permissions there, "
                f"in {store.home} and in the temporary folder."
            ) from error

    async def _run(self, spec: EnvironmentSpec, store: Store, step: InstallCommand) -> None:
        """Run one step of an install, whose keeper shares the lock. Raise if the step fails."""
        ended: asyncio.Queue[Said | Gone] = asyncio.Queue()
        spawn = Spawn(dict(step.env), str(self._root), argv=tuple(step.argv), unset=step.unset)
        launch = Launch(f"install{next(self._steps)}", str(step.log), spawn, spec, {})
        self._children.launch(launch, Python(sys.executable), ended.put_nowait, store.locks[:1])
        gone = await ended.get()
        assert isinstance(gone, Gone)
        if gone.exited.status != 0:
            raise failed_step(
                f"installing it {describe_exit(gone.exited)}", gone.output, step.remedy
            )

    def _suites_in(self, spec: EnvironmentSpec) -> list[SuiteSpec]:
        return [job.suite for job in self._plan.available_jobs if job.environment == spec]

    def _packages_in(self, spec: EnvironmentSpec) -> dict[str, str]:
        # An editable project is left out, since another run of this checkout may build it again.
        return {
            package.name: "" if package.is_editable else package.fingerprint
            for package in distributions_in(self._pythons[spec.name].prefix)
        }

    def changed_by_scripts(self) -> Iterator[Fault]:
        """Yield a fault for each environment that one suite's script has changed under others.

        Their tests may have passed only for that, and would fail if they ran alone.
        """
        for spec, before in self._packages_at_start.items():
            if changed := {name for name, _ in before.items() ^ self._packages_in(spec).items()}:
                suites = tuple(dict.fromkeys(suite.name for suite in self._suites_in(spec)))
                yield Fault(
                    f"packages ({listing(sorted(changed), most=3)}) were installed or removed in "
                    f"the environment {spec.name}, while several suites used it "
                    f"({listing(suites, most=5)}); declare them in the Environment, or give the "
                    "suite that calls pip an Environment of its own",
                    suites=suites,
                )

    def close(self) -> None:
        for store in self._stores:
            store.close()
