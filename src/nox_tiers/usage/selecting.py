"""Applies the record of usage to the parts of a run, and to the steps of a pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from operator import attrgetter

from nox_tiers.errors import MachineFault, UserError
from nox_tiers.plan.changes.decisions import Changes
from nox_tiers.plan.changes.ownership import Ownership
from nox_tiers.plan.job import Job, Part, Request
from nox_tiers.plan.narrowing import may_be_true
from nox_tiers.plan.resolving import tier_marks, with_included
from nox_tiers.project.specs import STATE_FOLDER, Project, Select, TierSpec
from nox_tiers.results.history.access import store_of
from nox_tiers.results.history.last_failed import LastFailed, read_failed
from nox_tiers.results.result import PartKey
from nox_tiers.terminal_text import warn
from nox_tiers.usage.choice import Choice, StepChoice
from nox_tiers.usage.choosing import choose_from
from nox_tiers.usage.differences import difference_of
from nox_tiers.usage.outlining import RULES
from nox_tiers.usage.record import USAGE_FILE, Recording, Usage
from nox_tiers.usage.settings import SelectionDigests, key_of
from nox_tiers.usage.stored import merge, read_usage
from nox_tiers.usage.tree import Tree

LOCAL_USAGE = f"{STATE_FOLDER}/{USAGE_FILE}"
_OTHER_RULES = (
    "its record was made by another release of nox-tiers, which recorded other things; "
    "record it again, with --record-usage"
)


def select_of(project: Project, request: Request, tier: TierSpec) -> Select:
    """Return how this run selects the tier's tests.

    If the project selects by usage, a run of everything is a shadow: it reports what selecting
    would have done.
    """
    if request.select:
        return request.select
    if request.reproduce or request.last_failed:
        return "paths"
    if tier.select == "usage" and request.changed is not None:
        return "usage"
    is_check = tier.record_usage or tier.on in ("merge", "schedule")
    watched = project.tiers.values() if is_check else [tier]
    return "shadow" if any(other.select != "paths" for other in watched) else "paths"


class Selector:
    """Makes the choices of one run or pipeline. It reads the record and the tree when needed."""

    def __init__(
        self, project: Project, request: Request, stored: str, changes: Changes | None = None
    ) -> None:
        """`stored` names the record in the history store. `changes` are those since the base."""
        self._changes = changes or Changes()
        has_machines = attrgetter("is_in_ci") if request.step else None
        self._ownership = Ownership(project, request.checkout, has_machines)
        self._project, self._request, self._stored = project, request, stored
        self._digest = cache(SelectionDigests(project, request).of)
        self._difference = cache(lambda tree, key: difference_of(self.usage, self.tree, tree, key))
        self._problem = ""  # If `usage` could not read a record, this says so.

    @cached_property
    def tree(self) -> Tree:
        return Tree(self._project, self._request.checkout)

    @cached_property
    def usage(self) -> Usage:
        """The history store's record, merged with the checkout's own."""
        store, records = store_of(self._project), []
        if store and self._stored:
            records.append(store.usage(self._stored) or Usage())
            self._problem = "" if records[0].recordings else "the history's record cannot be read"
        # The jobs of a build must agree, so they use only the store's.
        if not store or self._request.snapshot is None:
            try:
                records.append(read_usage(self._project.root / LOCAL_USAGE))
            except UserError as error:
                warn(f"warning: {error}")
                self._problem = f"{LOCAL_USAGE} cannot be read"
        records = [record for record in records if record.recordings]
        return records[0] if len(records) == 1 else merge(records)

    @cached_property
    def _failed(self) -> LastFailed:
        """The last failures in this checkout. Shards and steps use none, since they must agree."""
        if self._request.shard.total > 1 or self._request.step:
            return LastFailed()
        try:
            return read_failed(self._project.root)
        except UserError:
            return LastFailed()

    def choice(self, job: Job, part: Part) -> Choice:
        if why := self._changes.whole.get(job.key):
            return Choice(everything=why)
        if part.is_distributed:
            return Choice(everything="usage is not recorded on ranks or on several nodes")
        key = key_of(self._project, self._request, job, part)
        recordings = [recording for recording in self.usage.recordings if recording.key == key]
        if not recordings:
            return Choice(everything=self._why_unrecorded(key))
        if all(recording.rules != RULES for recording in recordings):
            return Choice(everything=_OTHER_RULES)
        choice = Choice(recordings, made=min(recording.made for recording in recordings))
        try:
            for recording in recordings:
                if why := self._why_all_run(job, recording):
                    choice.runs |= dict.fromkeys(filter(None, recording.tests), why)
                    choice.collects = choice.collects or why
                else:
                    choose_from(recording, self._difference(recording.tree, key), choice)
        except ValueError as error:
            return Choice(everything=f"the record is damaged ({error}); see --record-usage")
        choice.add_last_failures(self._failed.of(job.key))
        return choice

    def _why_unrecorded(self, key: tuple[str, str, str]) -> str:
        if not self.usage.recordings:
            return self._problem or "no usage is recorded yet; see --record-usage"
        if any(recording.key[:2] == key[:2] for recording in self.usage.recordings):
            return "no usage is recorded for it with this tier's env, args, models and environment"
        return "no usage is recorded for it"

    def _why_all_run(self, job: Job, recording: Recording) -> str:
        """Return why the recording cannot say which of its tests the changes reach, or ""."""
        if recording.rules != RULES:
            return _OTHER_RULES
        difference = self._difference(recording.tree, recording.key)
        if why := self._ownership.why_not_by_usage(job, difference.changed):
            return why
        untraced = dict(difference.untraced)
        # An earlier step may generate code, and so run files that no test loads.
        if job.suite.setup or job.suite.after or any(part.command for part in job.parts):
            untraced |= dict.fromkeys(difference.unloaded, "changed, and a build step may run it")
        if file := self._ownership.first_affecting(job, list(untraced)):
            return f"{file} {untraced[file]}"
        return ""

    def choices(self, jobs: Sequence[Job]) -> dict[PartKey, Choice]:
        """Return a choice for each pytest part that selects by usage, or is a shadow."""
        choices = {}
        for job in jobs:
            select = select_of(self._project, self._request, job.tier)
            for part in job.parts:
                if select == "paths" or part.command:
                    continue
                choice = replace(self.choice(job, part), is_shadow=select == "shadow")
                choices[(*job.key, part.index)] = choice
                if self._problem and select == "usage" and self._request.shard.total > 1:
                    raise MachineFault(
                        f"{self._problem}, and all shards must select by the same record; try again"
                    )
        return choices

    def of_step(self, members: Sequence[Job]) -> StepChoice:
        """Return the choice for a pipeline's step that runs these jobs."""
        reasons, left_out, made = [], set[str](), list[float]()
        for job in members:
            for part in job.parts:
                if part.command:
                    reasons.append(f"{job.label(part)} is a command, which has no record")
                    continue
                choice = self.choice(job, part)
                tests = _recorded_in_tier(choice, tier_marks(self._project, job.tier.name))
                reasons.append(self._why_needs_machine(job, part, choice, tests))
                left_out |= choice.left_out.intersection(tests)
                if choice.made:
                    made.append(choice.made)
        return StepChoice(next(filter(None, reasons), ""), left_out, min(made, default=0.0))

    def _why_needs_machine(self, job: Job, part: Part, choice: Choice, tests: Sequence[str]) -> str:
        """Return why a pipeline, which imports no test, must give the part a machine, or ""."""
        if choice.everything:
            return choice.everything
        for test in tests:
            if test in choice.runs:
                return f"{test} runs, since {choice.runs[test]}"
        if choice.collects:
            return choice.collects
        # Only a run that selected all that this one would can show that no test is unknown.
        tiers = self._project.tiers
        for recording in reversed(choice.recordings):
            tier = recording.tier
            has_this_tier = tier in tiers and job.tier.name in with_included(tier, tiers)
            if has_this_tier and recording.whole == self._digest(job, part, tier):
                return f"{recording.missing[0]} has no record" if recording.missing else ""
        return (
            f"no whole run of {job.tier.name}, or of a tier that includes it, is recorded with "
            "these marks, paths and sizes"
        )


def _recorded_in_tier(choice: Choice, expression: str | None) -> list[str]:
    """Return the recorded tests that a tier with this -m expression may select."""

    @cache
    def is_in_tier(marks: str | None) -> bool:
        return marks is None or not expression or may_be_true(expression, marks.split())

    return [
        test
        for recording in choice.recordings
        for test, marks in zip(recording.tests, recording.marks, strict=True)
        if test and is_in_tier(marks)
    ]
