"""Gets a part's manifest from pytest, even if some files crash or hang as they are imported."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from nox_tiers.errors import MachineFault, UserError
from nox_tiers.host.machine import Device
from nox_tiers.host.processes.orders import End, Spawn
from nox_tiers.plan import fit
from nox_tiers.plan.distributed import why_ranks_cannot_start
from nox_tiers.plan.empty_parts import outer_arguments, own_filters
from nox_tiers.plan.job import Job, JobKey, Part, Placement
from nox_tiers.plan.manifest import KnownOutcome, Manifest
from nox_tiers.plan.resolving import command_manifest, has_own_coverage
from nox_tiers.project.paths import slug
from nox_tiers.project.specs import STATE_FOLDER
from nox_tiers.results.conditions import Installed
from nox_tiers.run import variables
from nox_tiers.run.commands import Launch, Layout
from nox_tiers.run.controller import ControllerProcess
from nox_tiers.run.failed_starts import MOST_FATAL_IMPORTS
from nox_tiers.run.gangs.members import layout_of
from nox_tiers.run.messages import (
    WITHOUT_CWD,
    Collect,
    PluginSummary,
    PytestRun,
    StalePreload,
)
from nox_tiers.run.progress import Section
from nox_tiers.run.shared import Shared
from nox_tiers.run.supplies import Supplies
from nox_tiers.run.tasks import Steps
from nox_tiers.seeds import HASH_SEED
from nox_tiers.units import count_of
from nox_tiers.usage.record import COMMON_LOG

T = TypeVar("T")

_LEAST_IMPORT_SECONDS = 30.0  # An engine's imports alone may outlast a short test_timeout.


class _Stopped(Exception):
    """The part was stopped before it had a manifest."""


class PartCollection:
    """Collects one part, and knows how to launch further pytest processes for it."""

    def __init__(
        self,
        shared: Shared,
        supplies: Supplies,
        placement: Placement,
        part: Part,
        on_behalf_of: JobKey | None = None,
    ) -> None:
        """Prepare to collect a part.

        A job may collect another job's part, only to learn which of its own tests that part takes.
        `on_behalf_of` then names the job that collects, and no test of this part is run.
        """
        self._shared, self._supplies, self._on_behalf_of = shared, supplies, on_behalf_of
        self.placement, self.job, self.part = placement, placement.job, part
        self.project = shared.plan.project
        self.run = _pytest_run(shared, self.job, part)
        self.env = variables.PartVariables(self.job, part, shared.settings.shell)
        timeout = self.job.tier.test_timeout
        self.import_limit = None if timeout is None else max(timeout, _LEAST_IMPORT_SECONDS)
        self._preload, self._scripts_run = self.job.environment.preload, 0
        self._processes: list[ControllerProcess] = []
        self._failed_in_workers: Sequence[KnownOutcome] = ()
        self._has_started = self._is_stopped = self.is_done = self.has_started_over = False
        self.installed = Installed()  # This is set before the first controller starts.
        self.manifest: Manifest | None = None
        self.error: UserError | MachineFault | None = None
        self.unavailable = placement.unavailable  # If this is set, an `error` fails nothing.
        self.controller: ControllerProcess | None = None

    def start(self) -> None:
        """Begin to collect, unless the part itself or one that overlaps it has already asked."""
        if not self._has_started:
            self._has_started = True
            self._shared.tasks.start(self._collect())

    @property
    def host_of_early_workers(self) -> ControllerProcess | None:
        """The first controller, from the moment when it says that early workers may start."""
        return next((process for process in self._processes[:1] if process.configured), None)

    @property
    def has_counted_devices(self) -> bool:
        """Whether the imports saw the devices, so that a test with fewer needs a new process."""
        of_one_device = variables.seeing(self._shared.plan.machine, self.placement.pool[:1])
        return bool(self.controller and self.controller.has_read_otherwise(of_one_device))

    def start_over(self, failed_in_workers: Sequence[KnownOutcome]) -> Steps[None]:
        """End the controller, and collect again with no early worker.

        `failed_in_workers` has the imports that failed in the early workers. They fail the run even
        if they work this time.
        """
        self._failed_in_workers = failed_in_workers
        controller = self.give_up_controller()
        assert controller
        self.manifest, self.is_done, self.has_started_over = None, False, True
        controller.end(End("interrupt"))
        yield lambda: controller.exited
        yield from self._collect()

    def failures_not_repeated(self, final: Manifest) -> list[KnownOutcome]:
        """Return the imports that failed in an earlier process, but worked in the last one."""
        failures = {known.id: known for known in self._failed_in_workers}
        for process in self._processes:
            if process.collected:
                failures |= {known.id: known for known in process.collected.manifest.failed_imports}
        repeated = {known.id for known in final.failed_imports}
        return [known for known in failures.values() if known.id not in repeated]

    def stop(self, order: End, timed_out: str | None = None) -> None:
        self._is_stopped = True
        for process in self._processes:
            if not process.collected:
                process.end(order, timed_out=timed_out)

    def hung_imports(self, limit: str | None) -> list[KnownOutcome]:
        """Return a `timed_out` outcome for each import that the suite's timeout cut short.

        `limit` is the text that was given to `stop` as `timed_out`.
        """
        return [
            KnownOutcome(
                process.file or self.job.label(self.part),
                "timed_out",
                f"Timeout: it was being imported at {limit}.\n{process.output}",
            )
            for process in self._processes
            if limit and process.timed_out == limit
        ]

    def launch(
        self, process: str, log: str, role: str, env: Mapping[str, str], devices: Sequence[Device]
    ) -> Launch:
        """Return the command that starts one of this part's controllers or workers."""
        folder, root = self._shared.settings.folder, self._shared.plan.project.root
        coverage = {"COVERAGE_FILE": str(folder / "coverage" / self.run.name / ".coverage")}
        declared, unset = dict(self.env.values), list(self.env.unset)
        if HASH_SEED not in self.env or HASH_SEED in unset:
            # All processes must collect alike, so they start with one hash seed. It is then unset,
            # so that any process which a test starts picks its own, as under pytest.
            declared[HASH_SEED] = self._shared.plan.seeds.hash_seed
            unset.append(HASH_SEED)
        if not self.part.cwd_on_path:
            declared[WITHOUT_CWD] = "1"
        spawn = Spawn(
            {**env, **coverage},
            str(root / self.part.cwd),
            f"nox_tiers.plugin.{role}:main",
            unset=tuple(unset),
            terminal=role == "worker" and self._shared.plan.request.debugging,
        )
        environment = self.job.environment
        if self.run.usage_logs:  # Code that a template preloads is recorded too.
            declared |= variables.of_usage(self.run.usage_logs / COMMON_LOG)
        part = "" if self._on_behalf_of else self.run.name
        launch = Launch(
            process, log, spawn, environment, declared, self._preload, self._scripts_run, part
        )
        return launch._replace(layout=self.layout_on(devices))

    def layout_on(self, devices: Sequence[Device]) -> Layout | None:
        return layout_of(self._shared.plan.machine, self.placement, self.part, devices)

    def give_up_controller(self) -> ControllerProcess | None:
        """Return the controller and forget it, since it is to become a worker or to be ended."""
        controller, self.controller = self.controller, None
        return controller

    def stop_preloading(self, stale: StalePreload) -> None:
        """Let each later process import this module itself."""
        if stale.module in self._preload:
            self._preload = tuple(module for module in self._preload if module != stale.module)
            self._note_cold(f"importing {stale.module} {stale.reason}")

    def _note_cold(self, why: str) -> None:
        self._shared.out.note(f"workers start cold, without preload: {why}")

    def show_summary(self, summary: PluginSummary, log: str) -> None:
        out, job = self._shared.out, self.job.key
        if summary.warnings:
            out.note(
                f"{job}: pytest lists {count_of(len(summary.warnings), 'warning')} in logs/{log}"
            )
        shown = summary.warnings if summary.shows_warnings else ()
        out.put(Section(f"pytest, for {job}", summary.text, shown))

    def _collect(self) -> Steps[None]:
        shared, job = self._shared, self.job
        if self.placement.unavailable and not shared.plan.needs(job.environment):
            self.error = UserError("its environment is not worth building only to list its tests")
        elif shared.plan.probes is None and (
            why := why_ranks_cannot_start(self.placement, self.part)
        ):
            self.error, self.unavailable = UserError(why), why
        else:
            self.error = yield from self._supplies.install(
                job.environment, unless=lambda: self._is_stopped
            )
        if not self.error and not self._is_stopped:
            self.installed = yield from self._supplies.list_installed(
                job.environment, self.env.values, self.part.cwd
            )
            if manifest := (yield from self._find_tests()):
                self.manifest = replace(manifest, installed=self.installed)
        self.is_done = True

    def _find_tests(self) -> Steps[Manifest | None]:
        shared, job, manifest = self._shared, self.job, None
        if self.part.command:
            args = shared.plan.request.pytest_args
            return command_manifest(job, self.part, args, shared.settings.addopts)
        self._scripts_run = shared.processes.scripts_run
        shared.timeline.begin(self, "collect", job.label(self.part), self._on_behalf_of or job.key)
        try:
            manifest = yield from self._ask_pytest()
        except UserError as error:
            self.error = error
            self.stop(End("interrupt"))
        except _Stopped:
            pass
        yield lambda: all(process.exited or process.collected for process in self._processes)
        shared.timeline.end(self)
        return manifest

    def _ask_pytest(self) -> Steps[Manifest]:
        plan, isolated = self._shared.plan, bool(self.job.suite.isolate)
        only_collects = (
            plan.request.collect_only or self._on_behalf_of or self.placement.unavailable
        )
        # Ranks are plain pytests, as under torchrun, and report to no controller.
        has_xdist = not (only_collects or plan.request.serial or self.part.is_distributed)
        workers = len(self.placement.pool) if has_xdist else 0
        only_files = frozenset[str]() if isolated else None
        is_resumed = bool(plan.carried_installed)
        order = Collect(self.run, workers, only_files, plan.probes, is_resumed=is_resumed)
        manifest = yield from self._without_fatal_files(order)
        # A controller that is given pytest-benchmark's options takes no workers. If it found no
        # benchmark, the part can have workers after all, so collect again with a new controller.
        if workers and not self.controller and not manifest.one_process:
            manifest = yield from self._without_fatal_files(replace(order, may_benchmark=False))
        if not isolated:
            return manifest
        # Under `isolate`, that manifest only lists the files, and each is now collected alone.
        orders = [Collect(self.run, 0, frozenset([file]), plan.probes) for file in manifest.files]
        files = []
        for process in [self._start(order) for order in orders]:
            answer = yield from self._answer_of(process)
            if isinstance(answer, KnownOutcome):
                answer = Manifest(known_outcomes=(answer,))
            files.append(answer)
        return _joined(manifest, files)

    def _without_fatal_files(self, order: Collect) -> Steps[Manifest]:
        """Return the manifest. If a file's import ends the process, start again without it."""
        crashes: list[KnownOutcome] = []
        while isinstance(answer := (yield from self._answer_of(self._start(order))), KnownOutcome):
            crashes.append(answer)
            if len(crashes) == MOST_FATAL_IMPORTS:
                raise UserError(
                    f"{len(crashes)} files ended the process, such as {answer.id}: {answer.message}"
                )
            order = replace(order, crashed=frozenset(crash.id for crash in crashes))
        return replace(answer, known_outcomes=(*answer.known_outcomes, *crashes))

    def _start(self, order: Collect) -> ControllerProcess:
        if self._is_stopped:
            raise _Stopped
        shared, job = self._shared, self.job
        order = replace(order, waits_for_workers=self._may_start_workers_early(order))
        visible = fit.most_for_one_test(job.hardware, self.placement.pool)
        # These are the devices of a gang's members. If this host stands in for several nodes, each
        # node collects with the same devices, unless there are enough for every rank to have its
        # own.
        of_nodes = visible[: self.part.ranks] * self.placement.nodes_here(self.part.nodes)
        if self.part.ranks and len(self.placement.pool) >= len(of_nodes):
            of_nodes = self.placement.pool[: len(of_nodes)]  # NCCL refuses two ranks on one card.
        env = variables.of_job(job) | variables.seeing(shared.plan.machine, visible)
        log = self.run.name + ("" if order.workers else "-collect")
        if order.only_files:
            log += f"-{slug(*order.only_files)}"
        launch = self.launch(shared.processes.new_name(), f"{log}.log", "controller", env, of_nodes)
        process = ControllerProcess(shared.out, launch, order, self.import_limit)
        self._processes.append(process)
        shared.processes.start_in_turn(process)
        return process

    def _may_start_workers_early(self, order: Collect) -> bool:
        """Return whether workers may start while this controller collects. See early_start.py.

        That is done only in a run with one pytest part. With several, their controllers already
        keep the cores busy, and a worker that is started on a guess could take devices that the
        tests of another part are ready to use.
        """
        plan = self._shared.plan
        has_workers = bool(order.workers) and order.only_files is None
        is_ordinary = not (plan.has_several_pytests or plan.replay or plan.carried)
        if self._processes or not has_workers or not is_ordinary:
            return False
        return plan.estimates(self.job.hardware.name).allows_early_workers(self.job.suite.name)

    def _answer_of(self, process: ControllerProcess) -> Steps[Manifest | KnownOutcome]:
        """Return a controller's manifest, or the outcome of the file whose import ended it.

        A controller that failed only because of `preload` is replaced. That is not counted as a
        failure, since plain pytest preloads nothing and each module is then imported as usual.
        """
        yield lambda: process.collected or process.exited
        if process.collected:
            if process.collected.hosts:
                self.controller = process
            return process.collected.manifest
        assert process.exited
        if self._is_stopped:
            raise _Stopped
        if process.refusal:
            raise UserError(process.refusal)
        if process.stale:
            self.stop_preloading(process.stale)
        elif process.preload and process.exited.status is None and not process.has_spoken:
            self._preload = ()
            self._note_cold(f"importing {' or '.join(process.preload)} ended or hung the process")
        else:
            return process.fatal_import()
        return (yield from self._answer_of(self._start(process.order)))


def _joined(listing: Manifest, files: Sequence[Manifest]) -> Manifest:
    """Return one manifest from those of a part whose files were each collected alone."""
    every = (listing, *files)
    outcomes = (known for manifest in every for known in manifest.known_outcomes)
    return replace(
        listing,
        tests=tuple(test for manifest in files for test in manifest.tests),
        deselected=tuple(test for manifest in files for test in manifest.deselected),
        known_outcomes=tuple(dict.fromkeys(outcomes)),
        probed=_merged(manifest.probed for manifest in files),
        import_seconds=_merged(manifest.import_seconds for manifest in files),
        objection=next((manifest.objection for manifest in every if manifest.objection), ""),
        emptied_from_outside=any(manifest.emptied_from_outside for manifest in every),
        outside=_merged(manifest.outside for manifest in every),
        modules=frozenset().union(*(manifest.modules for manifest in every)),
        reads=frozenset().union(*(manifest.reads for manifest in every)),
    )


def _merged(mappings: Iterable[Mapping[str, T]]) -> dict[str, T]:
    return {key: value for mapping in mappings for key, value in mapping.items()}


def _pytest_run(shared: Shared, job: Job, part: Part) -> PytestRun:
    plan, tier, name = shared.plan, job.tier, slug(*job.key, str(part.index))
    args = ["-o", f"cache_dir={plan.project.root / STATE_FOLDER / 'cache' / name}"]
    if not plan.request.debugging:
        if tier.reruns:
            args.append(f"--reruns={tier.reruns}")
        args += [f"--only-rerun={pattern}" for pattern in tier.only_rerun]
    return PytestRun(
        plan.project.root,
        (*args, *part.args),
        part.paths,
        part.narrowing,
        part.marks,
        part.keywords,
        name,
        plan.request.shard.total,
        shared.settings.scratch,
        several=plan.has_several_pytests,
        in_checkout=shared.settings.in_checkout,
        learns_devices=job.suite.learns_devices,
        joint_coverage=bool(part.ranks)
        or (plan.has_several_pytests and not has_own_coverage(part)),
        number=plan.number_of(job, part),
        seed=plan.seeds.collection,
        own_filters=own_filters(part),
        has_outer_args=bool(outer_arguments(job, plan.request)),
        usage_logs=plan.usage_logs if plan.records(job) and not part.is_distributed else None,
        has_ranks=bool(part.ranks),
    )
