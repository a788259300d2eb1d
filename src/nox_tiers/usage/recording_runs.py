"""Carries out --record-usage: makes a record from a run's logs, and keeps it for later runs."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from nox_tiers.cli.running.runner import Execution
from nox_tiers.errors import UserError
from nox_tiers.plan.resolving import split_filters
from nox_tiers.plan.run_plan import Plan
from nox_tiers.project.paths import file_of, slug
from nox_tiers.project.specs import Project
from nox_tiers.results.outcomes import FAILED_ONCE, FAILING
from nox_tiers.results.result import Note, Row, RunInfo
from nox_tiers.run.part import PartRun
from nox_tiers.secrets.hiding import Secrets
from nox_tiers.usage.outlining import RULES
from nox_tiers.usage.record import (
    COMMON_LOG,
    FACTS,
    FAILED,
    FAULT,
    SKIPPED,
    STARTS_PROGRAMS,
    UNSEEN,
    USAGE_FILE,
    Function,
    Outline,
    Recording,
    Statement,
    Usage,
    outline_key,
)
from nox_tiers.usage.recording import Table, add_worker, with_indirect
from nox_tiers.usage.selecting import LOCAL_USAGE
from nox_tiers.usage.settings import SelectionDigests, key_of
from nox_tiers.usage.stored import merge, read_usage, write_usage
from nox_tiers.usage.traces import Logs
from nox_tiers.usage.tracing.log import PACKAGES
from nox_tiers.usage.tree import Tree

Piece = TypeVar("Piece", Statement, Function)

_LOCK_SECONDS = 60


class RecordMaker:
    """Makes the record of one run. Create it before the run, so that it sees the tree unchanged."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._tree, self._folder = Tree(plan.project, plan.request.checkout, plan.outlines), folder
        (folder / PACKAGES).write_bytes(os.fsencode("/".join(self._tree.packages)))
        self.plan = replace(plan, usage_logs=folder)
        self._digests = SelectionDigests(plan.project, plan.request)

    def finish(self, execution: Execution, info: RunInfo, out: Path) -> Usage | None:
        """Write the record and return it. If that fails, the run only gets a note."""
        try:
            usage = self._record(execution, info)
            write_usage(out / USAGE_FILE, usage)
            if not self.plan.request.step:
                _merge_into(self.plan.project.root / LOCAL_USAGE, usage)
        except (OSError, ValueError, LookupError, UserError) as error:
            execution.report(Note(f"no usage is recorded: {error}"))
            return None
        return usage

    def _record(self, execution: Execution, info: RunInfo) -> Usage:
        tree, now = self._tree, Tree(self.plan.project, self.plan.request.checkout).files
        touched = sorted(path for path in now if now[path] != tree.files.get(path))
        written = [path for path in touched if not path.endswith(".py")]
        logs = Logs(tree, {*tree.files, *written})
        parts = [
            run
            for run in execution.parts
            if run.collection.run.usage_logs and run.collection.manifest and not run.part.command
        ]
        secrets = execution.report.secrets
        recordings = [
            replace(self._of_part(run, logs, info, secrets), written=written) for run in parts
        ]
        for path in tree.outlines:
            if path in tree.files and now.get(path) != tree.files[path]:
                raise UserError(f"{path} changed during the run")
        outlines = {
            outline_key(path, tree.files.get(path, "")): outline
            for path, outline in tree.outlines.items()
            if outline
        }
        outlines = _without_secrets(outlines, secrets)
        return Usage(recordings=recordings, trees={tree.digest: tree.files}, outlines=outlines)

    def _of_part(self, run: PartRun, logs: Logs, info: RunInfo, secrets: Secrets) -> Recording:
        job, name, rows = run.job, run.collection.run.name, run.scoreboard.rows
        project, request, manifest = self.plan.project, self.plan.request, run.collection.manifest
        assert manifest
        runnable = (routed.test for routed in run.share.runnable if routed.test.id in rows)
        # The keys are the tests' identities, by which workers know them.
        ran = {test.identity: rows[test.id] for test in runnable if rows[test.id].attempts}
        ran = {test: row for test, row in ran.items() if not row.resumed}
        table = Table(ran)
        for log in self._folder.glob(f"{name}.worker.*.log"):
            add_worker(table, logs.read(log), self._tree)
        # The logs of templates, of `setup` and of the controller count for all tests.
        shared = (COMMON_LOG, f"{slug(*job.key)}.setup.log", f"{name}.controller.*.log")
        collection = logs.all_units(log for pattern in shared for log in self._folder.glob(pattern))
        table.add_to_all(ran, collection)
        _add_facts(table, ran, run, project)
        # A test that did not reach its end has no record, unless it is known to have failed.
        tests = [
            row.id if test in table.marks or row.outcome in FAILED_ONCE else ""
            for test, row in ran.items()
        ]
        tests_by_file: dict[str, list[str]] = {file: [] for file in manifest.imported}
        for test in (*(test.id for test in manifest.tests), *manifest.deselected):
            tests_by_file.get(file_of(test), []).append(secrets.hide_in_id(test))
        broken = [known.id for known in run.share.known_outcomes if known.outcome in FAILING]
        missing = {*(routed.test.id for routed in run.share.routing.runnable), *broken} - {*tests}
        is_narrowed = run.part.narrowing or any(split_filters(request.pytest_args)[1:])
        return Recording(
            info.began,
            job.tier.name,
            *key_of(project, request, job, run.part),
            self._tree.digest,
            list(map(secrets.hide_in_id, tests)),
            [table.marks.get(test) for test in ran],
            *table.packed(),
            whole="" if is_narrowed else self._digests.of(job, run.part, job.tier.name),
            missing=sorted(map(secrets.hide_in_id, missing)),
            test_files=sorted(manifest.imported),
            collection=sorted(collection),
            installed=manifest.installed,
            found=tests_by_file,
            rules=RULES,
        )


def _add_facts(table: Table, ran: Mapping[str, Row], run: PartRun, project: Project) -> None:
    """Add what the tests' rows and the job's declaration say, and no log does."""
    suite = run.job.suite
    if suite.setup:
        table.add_to_all(ran, with_indirect([(FACTS, STARTS_PROGRAMS)]))
    if run.scoreboard.has_fault:  # Any of the tests may have caused it.
        table.add_to_all(ran, [(FACTS, FAULT)])
    built = {model.id for model in project.models.values() if model.build}
    for test, row in ran.items():
        if not built.isdisjoint([*row.models, *suite.models]):
            table.add(test, [(FACTS, UNSEEN + "it uses a model that a recipe builds")])
        if row.outcome in FAILED_ONCE:
            table.add(test, [(FACTS, FAILED)])
        if row.outcome == "skipped":
            table.add(test, [(FACTS, SKIPPED)])


@contextmanager
def recording(plan: Plan) -> Iterator[RecordMaker | None]:
    """Yield a RecordMaker with a temporary folder for logs, or None if no job records usage."""
    if not any(map(plan.records, plan.jobs)):
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="nox-tiers-", ignore_cleanup_errors=True) as folder:
        yield RecordMaker(plan, Path(folder))


def _merge_into(path: Path, usage: Usage) -> None:
    """Add to the record in this file. One that cannot be read is renamed, and never lost."""
    with FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
        try:
            earlier = read_usage(path)
        except UserError:
            path.replace(path.with_suffix(".unreadable"))
            earlier = Usage()
        write_usage(path, merge([earlier, usage]))


def _without_secrets(outlines: Mapping[str, Outline], secrets: Secrets) -> dict[str, Outline]:
    """Remove the words that contain a secret, as one that comes from a string in the code may."""
    pieces = [piece for outline in outlines.values() for piece in outline.pieces()]
    words = sorted({word for piece in pieces for word in piece.words})
    secret = set(words).difference(secrets.hide("\n".join(words)).split("\n"))
    if not secret:
        return dict(outlines)

    def cleaned(piece: Piece) -> Piece:
        if isinstance(piece, Function):
            piece = replace(piece, signature_words=tuple(sorted({*piece.signature_words} - secret)))
        return replace(piece, words=tuple(word for word in piece.words if word not in secret))

    return {
        key: replace(
            outline,
            statements=tuple(map(cleaned, outline.statements)),
            functions={name: cleaned(function) for name, function in outline.functions.items()},
        )
        for key, outline in outlines.items()
    }
