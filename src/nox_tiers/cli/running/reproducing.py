"""Planning --reproduce: reading an earlier run's folder, and running its workers again."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from nox_tiers.cli.running.preparing import prepare, with_jobs
from nox_tiers.cli.running.runner import describe
from nox_tiers.errors import UserError
from nox_tiers.plan.job import Job, JobKey, Request
from nox_tiers.plan.narrowing import with_what_comes_first
from nox_tiers.plan.replay import Replay, recorded_claim
from nox_tiers.plan.run_plan import Plan
from nox_tiers.project.fingerprint import code_digest, top_and_commit
from nox_tiers.project.matrices import as_cells
from nox_tiers.project.paths import Scope
from nox_tiers.project.specs import Project
from nox_tiers.results.conditions import significant_arguments
from nox_tiers.results.folders import find_folders, read_folder
from nox_tiers.results.joining import merge
from nox_tiers.results.outcomes import FAILED_ONCE, FAILING
from nox_tiers.results.result import Result, Row, RowKey, RunInfo
from nox_tiers.results.workers import with_unrun
from nox_tiers.secrets.hiding import HIDDEN, selectable_path, stored_ids
from nox_tiers.terminal_text import warn
from nox_tiers.units import count_of
from nox_tiers.wording import check_name, closest, listing

_Workers = Sequence[tuple[Row, ...]]  # Each tuple is the tests of one worker, in order.
_FAILS_THE_RUN = FAILING | {"not_run"}


def prepare_replay(project: Project, request: Request, folder: Path) -> Plan:
    """Return a plan that runs the workers recorded in `folder` again, test for test."""
    result = _read(project.root, folder, request.out)
    request = replace(request, suites=as_cells(request.suites, project.suites))
    workers = _of_session(with_unrun(result), request, folder)
    if request.paths:
        workers = _up_to_named(workers, result, request, folder)
    runs = {rows[0].run for rows in workers}
    infos = [run.info for run in result.runs if run.info.id in runs]
    plan = prepare(project, _with_recorded_options(project, request, workers, infos, folder))
    runnable = {job.key for job in plan.available_jobs}
    if not (kept := [rows for rows in workers if _job_of(rows) in runnable]):
        job = _job_of(workers[0])
        reasons = (placed.unavailable for placed in plan.placements if placed.job.key == job)
        reason = next(reasons, "is not a job of this session")
        raise UserError(
            f"{job} cannot be reproduced: it {reason}; "
            "use a machine like that run's, and the same sessions/"
        )
    others = _rows_not_replayed(result, kept, request)
    other_failures = frozenset(row.key for row in others if row.outcome in _FAILS_THE_RUN)
    replay = Replay(tuple(kept), other_failures, _ran_in_controller(kept, result))
    plan = replace(_narrowed(plan, replay, infos), seeds=infos[0].seeds)
    _check_devices(plan, replay)
    for difference in _differences(plan, infos):
        warn(f"warning: {difference}")
    if rest := [row.id for row in others if row.outcome not in _FAILS_THE_RUN]:
        why = "ran in no worker in that run, or in a job that cannot run here"
        line = f"{count_of(len(rest), 'test')} {why}: {listing(rest, most=3)}"
        return replace(plan, held=(*plan.held, line))
    return plan


def _job_of(rows: Sequence[Row]) -> JobKey:
    return JobKey(*rows[0].job_key)


def _read(root: Path, folder: Path, out: Path | None) -> Result:
    folders = find_folders([folder.expanduser()])
    sources = {(path.parent if path.is_file() else path).resolve() for path in folders}
    if out and (root / out.expanduser()).resolve() in sources:
        raise UserError(f"--out {out} would overwrite the run to reproduce; give another folder")
    results = list(map(read_folder, folders))
    return results[0] if len(results) == 1 else merge(results)


def _of_session(workers: _Workers, request: Request, folder: Path) -> _Workers:
    if not workers:
        raise UserError(f"no test ran in a worker in {folder}; run the tier without --reproduce")
    matching = [rows for rows in workers if _is_of_session(rows[0], request)]
    if not matching:
        jobs = listing(dict.fromkeys(f"{_job_of(rows)} in {rows[0].tier}" for rows in workers))
        raise UserError(f"{folder} contains no job of this session, only {jobs}; name that tier")
    return matching


def _up_to_named(workers: _Workers, result: Result, request: Request, folder: Path) -> _Workers:
    """Return the workers that ran a test named on the command line, each cut after its last one."""
    rows = [row for worker in workers for row in worker]
    stored = stored_ids(row.id for row in rows)
    named: dict[Row, None] = {}
    for path in request.paths:
        scope = Scope([stored(path)])
        if not (matching := [row for row in rows if scope.has_test(row.id)]):
            raise UserError(_why_absent(path, rows, result, folder))
        named |= dict.fromkeys(matching)
    if request.find_polluter:
        named = dict.fromkeys(row for row in named if row.outcome in FAILED_ONCE) or named
        if len(named) > 1:
            which = listing((f"{row.id} ({_job_of([row])})" for row in named), most=3)
            raise UserError(
                f"--find-polluter takes one test, and these match: {which}; give one id, with "
                "--suite or --hardware if several jobs ran it"
            )
    shortened = []
    for worker in workers:
        if positions := [index for index, row in enumerate(worker) if row in named]:
            shortened.append(worker[: positions[-1] + 1])
    return shortened


def _why_absent(path: str, rows: Sequence[Row], result: Result, folder: Path) -> str:
    scope = Scope([path])
    if row := next((row for row in result.tests if scope.has_test(row.id)), None):
        if row.resumed:
            return f"{path} was carried into {folder} by --resume; give the earlier run's folder"
        if not row.worker:
            return f"{path} ran in no worker in {folder} ({row.outcome}); leave out --reproduce"
    close = closest(path, (row.id for row in rows), cutoff=0.9)
    remedy = f'did you mean "{close}"?' if close else "give the folder of the job that ran it"
    return f"{path} is not among this session's tests in {folder}; {remedy}"


def _with_recorded_options(
    project: Project, request: Request, workers: _Workers, infos: Sequence[RunInfo], folder: Path
) -> Request:
    """Return the request with the earlier run's tier, swaps and pytest arguments.

    Only arguments that can change an outcome are taken over. They go before this call's own, so
    that this call can override them.
    """
    options = {tuple(significant_arguments(info.pytest_args, info.swaps)) for info in infos}
    tiers = {rows[0].tier for rows in workers}
    if len(options) != 1 or len(tiers) != 1:
        raise UserError(
            f"the runs in {folder} differ in their tier or arguments; give one job's folder, or "
            "name a test"
        )
    info = infos[0]
    for model in (name for swap in info.swaps.items() for name in swap):
        check_name("that run's --swap-model", model, project.models)
    filters = info.filters if all(other.filters == info.filters for other in infos) else ()
    args = _without_hidden(info.pytest_args, request.pytest_args)
    for option in filters:
        # The recorded ids choose the tests, so a -k or -m that contained a secret can be dropped.
        if HIDDEN not in option:
            args += option.split(" ", 1)
    if args:
        warn(f"note: with that run's pytest arguments: {' '.join(args)}")
    return replace(
        request,
        tier=tiers.pop(),
        paths=(),
        pytest_args=(*args, *request.pytest_args),
        swaps={**info.swaps, **request.swaps},
    )


def _ran_in_controller(workers: _Workers, result: Result) -> bool:
    """Return whether the earlier run's controller ran the tests itself, as its only worker.

    In the timeline, such a worker has a "run" span but no "start" span.
    """
    first = workers[0][0]
    spans = (span for run in result.runs if run.info.id == first.run for span in run.spans)
    activities = {span.activity for span in spans if span.worker == first.worker}
    return len(workers) == 1 and "run" in activities and "start" not in activities


def _without_hidden(recorded: Sequence[str], given: Sequence[str]) -> list[str]:
    """Return the recorded pytest arguments, without those that are `given` again.

    An argument whose secret was hidden must be given again, or this raises UserError.
    """
    given_options = _by_option(given)
    given_in_full = {_name_of(words) for words in given_options if HIDDEN not in "".join(words)}
    args = []
    for words in _by_option(recorded):
        if HIDDEN not in "".join(words):
            if words not in given_options:
                args += words
        elif _name_of(words) not in given_in_full:
            raise UserError(
                f"that run had `{' '.join(words)}`, whose secret was not recorded; give that "
                "argument again, with its real value"
            )
    return args


def _by_option(arguments: Sequence[str]) -> list[list[str]]:
    """Return the words of each option that can change an outcome."""
    options: list[list[str]] = []
    for word in significant_arguments(arguments):
        if word.startswith("-") or not options:
            options.append([])
        options[-1].append(word)
    return options


def _name_of(option: Sequence[str]) -> object:
    """Return a key for the setting that an option changes.

    `-o a=1` and `-oa=2` have the same key, and `-o b=1` has another.
    """
    name = re.match(r"(--\S+|-.)? ?([\w.-]+=)?", " ".join(option))
    return name and name.groups()


def _narrowed(plan: Plan, replay: Replay, infos: Sequence[RunInfo]) -> Plan:
    """Narrow the plan to the parts that are replayed, and the commands that those need first.

    Workers collect the same paths as in the earlier run, since an import can break a test too.
    """
    # If one of the runs had no paths, it collected everything, and so must this one.
    by_run = [info.paths if info.replayed_from is None else info.replayed_from for info in infos]
    paths = (selectable_path(path) for paths_of_run in by_run for path in paths_of_run)
    narrowing = tuple(dict.fromkeys(paths)) if all(by_run) else ()

    def replayed(job: Job) -> Job:
        indexes = [part.index for part in job.parts if replay.of((*job.key, part.index))]
        # In an ordered suite, the commands before the last replayed part must run too.
        last = max(indexes, default=0) if job.suite.ordered else 0
        parts = (
            replace(part, narrowing=narrowing, prerequisite=part.index not in indexes)
            for part in job.parts
            if part.index in indexes or (part.command and part.index < last)
        )
        return replace(job, parts=tuple(parts))

    jobs, held = with_what_comes_first(
        plan.project, plan.jobs, [job for job in map(replayed, plan.jobs) if job.parts]
    )
    parts = {(*job.key, part.index) for job in jobs for part in job.parts}
    if lost := next((rows[0] for rows in replay.workers if rows[0].part_key not in parts), None):
        raise UserError(
            f"{lost.suite} no longer has the part that ran {lost.id}; check out that run's code"
        )
    return replace(with_jobs(plan, jobs), replay=replay, held=tuple(held))


def _check_devices(plan: Plan, replay: Replay) -> None:
    placements = {placed.job.key: placed for placed in plan.placements}
    for rows in replay.workers:
        if isinstance(problem := recorded_claim(rows, placements[_job_of(rows)]), str):
            raise UserError(
                f"the worker that ran {rows[-1].id} {problem}; use a machine like that run's, or "
                "name a test of another worker"
            )


def _differences(plan: Plan, infos: Sequence[RunInfo]) -> Iterator[str]:
    """Yield a warning for each way in which this run differs from the earlier one.

    None of them is an error, because trying out a fix is one reason to reproduce a run.
    """
    top, commit = top_and_commit(plan.project, plan.project.root)
    code = code_digest(plan.project, top)
    if other := next((info for info in infos if info.code != code), None):
        is_elsewhere = other.commit and other.commit != commit
        remedy = f"check out {other.commit}" if is_elsewhere else "undo the edits since"
        yield f"that run had other code, so outcomes may differ; to get the same code, {remedy}"
    if other := next((info for info in infos if info.machine != plan.describe_machine()), None):
        yield f"that run was on {other.machine}, and this is on {plan.describe_machine()}"
    now = describe(plan).addopts
    if other := next((info for info in infos if info.addopts not in ("", now)), None):
        yield f"that run had `{other.addopts}` in PYTEST_ADDOPTS or PYTHONWARNINGS; set it too"


def _is_of_session(row: Row, request: Request) -> bool:
    return (
        request.tier in (None, row.tier)
        and request.hardware in (None, row.hardware)
        and (not request.suites or row.suite in request.suites)
    )


def _rows_not_replayed(result: Result, workers: _Workers, request: Request) -> list[Row]:
    """Return the rows that the request asks for, but that none of these workers ran."""
    if request.find_polluter:
        return []
    replayed = {row.key for rows in workers for row in rows}
    scope = Scope(map(stored_ids(row.id for row in result.tests), request.paths))
    rows = (row for row in result.tests if scope.has_test(row.id))
    return [row for row in rows if row.key not in replayed and _is_of_session(row, request)]


def unreproduced(replay: Replay, now: Mapping[RowKey, Row]) -> Iterator[str]:
    """Yield a fault for the earlier failures that this run did not really try again.

    Without it, a run that omitted or skipped a failure would look as if that had been fixed.
    """
    if ids := sorted(key[0] for key in replay.other_failures.difference(now)):
        yield (
            f"{count_of(len(ids), 'failure')} of that run cannot be reproduced here: "
            f"{listing(ids, most=3)}\nIts job cannot run on this machine, or it ran in no worker. "
            "Use a machine like that run's, leave out --reproduce, or name a test or a --suite."
        )
    failed = {row.key for rows in replay.workers for row in rows if row.outcome in FAILED_ONCE}
    # If a worker was killed, its first test with no result may have hung, so that counts as a
    # failure. The tests after it never started, and may skip for good reasons.
    pairs = (pair for rows in replay.workers for pair in pairwise(rows))
    failed |= {row.key for last, row in pairs if last.worker and not row.worker}
    ended = (now[key] for key in sorted(failed | replay.other_failures) if key in now)
    if ids := [row.id for row in ended if row.outcome in ("skipped", "unavailable")]:
        yield (
            f"what did not pass in that run only skips here: {listing(ids, most=3)}\n"
            "Remove the cause of the skip, or use a machine like that run's."
        )
