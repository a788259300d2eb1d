"""Running a plan: starting the event loop, with a journal to record it and a view to show it."""

from __future__ import annotations

import os
import signal
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from nox_tiers.host.environments.interpreter import inherited
from nox_tiers.host.slack import release_timeout
from nox_tiers.plan.job_declaration import declaration_of
from nox_tiers.plan.resolving import split_filters
from nox_tiers.plan.run_plan import Plan
from nox_tiers.project.checkout import Checkout
from nox_tiers.results.joining_plugin_reports import join_pieces
from nox_tiers.results.journal import Journal
from nox_tiers.results.result import (
    Ended,
    Fault,
    JobInfo,
    Note,
    Result,
    Row,
    RunInfo,
    Surroundings,
    TierInfo,
)
from nox_tiers.results.terminal.progress import Board, Lines, Silent
from nox_tiers.results.terminal.reporter import Reporter
from nox_tiers.results.verdict import judge_events
from nox_tiers.run.executors.loop import SIGNALS, Loop
from nox_tiers.run.part import PartRun
from nox_tiers.run.shared import RunSettings
from nox_tiers.secrets.hiding import Secrets, known_secrets
from nox_tiers.seeds import HASH_SEED


@dataclass(frozen=True)
class Execution:
    """A run whose processes have ended. Faults can still be reported until `result` is called."""

    loop: Loop
    report: Reporter
    signal: int | None  # This is the signal that interrupted the run, if any did.

    @property
    def parts(self) -> Sequence[PartRun]:
        return self.loop.coordinator.parts

    def result(self, written: tuple[str, ...] = ()) -> Result:
        """End the journal and judge the run. `written` lists the files that its tests changed."""
        self.report.journal.write(Ended(self.loop.now(), self.signal is not None, written))
        return judge_events(self.report.journal.events)

    def exit_status(self, otherwise: int) -> int:
        """Return the exit status for the signal that interrupted the run, or else `otherwise`."""
        return 128 + self.signal if self.signal else otherwise


def secrets_of(plan: Plan) -> Secrets:
    """Add the secrets in the plan's variables and arguments to the known ones, and return all."""
    secrets = known_secrets()
    for placement in plan.placements:
        for part in placement.job.parts:
            secrets.learn_variables(part.env)
            secrets.learn_arguments(part.args)
    return secrets


@contextmanager
def restoring_signals(caught: Callable[[], int | None]) -> Iterator[None]:
    """Put the usual signal handlers back after the block.

    `caught` returns the signal that arrived in the block, if one did. nox is then about to exit
    with that signal's status, so further signals are ignored instead.
    """
    usual = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_IGN if caught() else handler)


@contextmanager
def execute(
    plan: Plan,
    info: RunInfo,
    folder: Path,
    make_view: Callable[[Board], Lines],
    *,
    first_events: Sequence[Row | Fault | Surroundings] = (),
    cancelled: Callable[[bool], str | None] | None = None,
) -> Iterator[Execution]:
    """Run a plan to its end, and yield it with the journal still open.

    The journal starts with `first_events`, such as the rows that --resume carries forward.
    `cancelled` is told now and then whether a test has failed, and may return a reason to stop.
    Signals have no effect inside the `with` block, so they cannot interrupt the writing of reports.
    """
    secrets = secrets_of(plan)
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    with Journal(folder, secrets) as journal, ExitStack() as after_the_block:
        # The job's other nodes need the scratch folder too, and they can see the run's folder.
        place = folder if plan.machine.hosts else None
        with tempfile.TemporaryDirectory(
            prefix="nox-tiers-", dir=place, ignore_cleanup_errors=True
        ) as scratch:
            settings = _settings(info, folder, Path(scratch))
            for event in (info, *first_events):
                journal.write(event)
            budgets = {tier.name: tier.budget_seconds for tier in info.tiers}
            view = make_view(Board(info.devices, budgets))
            report = Reporter(journal, view, secrets)
            loop = Loop(plan, settings, secrets, report)
            after_the_block.enter_context(restoring_signals(lambda: loop.signal))
            try:
                loop.run(cancelled and (lambda: cancelled(report.has_failure)))
            finally:
                view.close()
            for note in join_pieces(Path(scratch)):
                report(Note(note))
        yield Execution(loop, report, loop.signal)


def execute_quietly(plan: Plan) -> Execution:
    """Run a plan with no output and no run folder, just to collect, install or fetch models."""
    with (
        tempfile.TemporaryDirectory(prefix="nox-tiers-") as scratch,
        execute(plan, describe(plan), Path(scratch), Silent) as execution,
    ):
        if execution.signal:
            raise SystemExit(execution.exit_status(0))
        if errors := execution.loop.coordinator.install_errors:
            raise errors[0]
        return execution


def _settings(info: RunInfo, folder: Path, scratch: Path) -> RunSettings:
    patience = release_timeout(os.environ)
    shell = frozenset(name for name, value in inherited().items() if value)
    addopts, in_checkout = tuple(info.addopts.split()), bool(info.commit)
    return RunSettings(
        info.id, date.today(), folder, scratch, patience, shell, addopts, in_checkout
    )


def describe(plan: Plan, checkout: Checkout | None = None) -> RunInfo:
    """Return the first entry of a run's journal, which says what runs and under what conditions."""
    request, secrets = plan.request, secrets_of(plan)
    jobs = plan.jobs
    tiers = {job.tier.name: job.tier for job in jobs}
    used = {device for placement in plan.placements for device in placement.pool}
    devices = [device for device in plan.machine.devices if device in used]
    args, marks, keywords = split_filters(request.pytest_args)
    filters = (*(f"-m {mark}" for mark in marks), *(f"-k {keyword}" for keyword in keywords))
    warnings = [f"-W {rule}" for rule in os.environ.get("PYTHONWARNINGS", "").split(",") if rule]
    paths = plan.replay.ids if plan.replay else plan.last_failed or request.paths
    narrowing = (path for job in jobs for part in job.parts for path in part.narrowing)
    imported = tuple(map(secrets.hide_in_id, dict.fromkeys(narrowing))) if plan.replay else None
    return RunInfo(
        uuid.uuid4().hex,
        time.time(),
        plan.describe_machine(),
        tuple(TierInfo(tier.name, tier.budget, tier.over_budget) for tier in tiers.values()),
        tuple(
            JobInfo(
                *job.key,
                {part.index: secrets.hide_in_id(job.label(part)) for part in job.parts},
                job.budget,
                tuple(part.index for part in job.parts if part.prerequisite),
                {part.index: declaration_of(plan.project, job, part) for part in job.parts},
                job.hardware.cluster or "",
            )
            for job in jobs
        ),
        devices=tuple(device.label for device in devices),
        device_memory=tuple(device.memory for device in devices),
        gpus=sum(device.vendor != "cpu" for device in devices),
        step=request.step or "",
        shard_id=request.shard.id,
        num_shards=request.shard.total,
        named_hardware=request.hardware is not None,
        is_of_tier=request.is_of_tier,
        is_piece_of_tier=request.is_piece_of_tier,
        paths=tuple(map(secrets.hide_in_id, paths)),
        filters=tuple(map(secrets.hide, filters)),
        pytest_args=tuple(map(secrets.hide, args)),
        prefix=request.prefix,
        code=checkout.code if checkout else "",
        commit=checkout.commit if checkout else "",
        data=dict(checkout.data) if checkout else None,
        seeds=plan.seeds._replace(hash_seed=os.environ.get(HASH_SEED) or plan.seeds.hash_seed),
        addopts=secrets.hide(" ".join([*warnings, os.environ.get("PYTEST_ADDOPTS", "")]).strip()),
        held=plan.held,
        held_jobs=plan.held_jobs,
        swaps=dict(request.swaps),
        replayed_from=imported,
        resumes=request.resume is not None,
        cluster=request.on or "",
        selects_by_usage=any(not choice.is_shadow for choice in plan.choices.values()),
    )
