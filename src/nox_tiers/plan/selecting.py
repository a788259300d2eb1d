"""Works out which of a part's collected tests this run must account for: the run's share.

A real run and `nox -s plan` both use this module, so they agree. `audit` uses only the `Router`.
A new rule that picks single tests belongs in `share_of`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nox_tiers.digests import digest
from nox_tiers.plan.all_devices import seen_at_collection, widen_known_tests
from nox_tiers.plan.distributed import with_distributed_demands
from nox_tiers.plan.estimates import Estimates, by_group
from nox_tiers.plan.job import Job, Part, Placement
from nox_tiers.plan.learned_demands import setting_as_declared, setting_here, with_learned_claims
from nox_tiers.plan.manifest import KnownOutcome, Manifest
from nox_tiers.plan.overlaps import OtherPart, included_parts, other_sizes
from nox_tiers.plan.replay import as_recorded
from nox_tiers.plan.resolving import jobs_of
from nox_tiers.plan.routing import RoutedTest, Routing, route
from nox_tiers.plan.run_plan import Plan
from nox_tiers.plan.shards import assign_shards
from nox_tiers.project.specs import Project
from nox_tiers.results.result import ByUsage
from nox_tiers.usage.choice import Choice, reasons_to_run, summed_up


@dataclass
class Share:
    """The tests of one part for which this run must report an outcome."""

    runnable: Sequence[RoutedTest] = ()
    known_outcomes: Sequence[KnownOutcome] = ()
    in_all_shards: Sequence[str] = ()  # These are the ids before usage and shards took any away.
    digest: str = ""  # Shards that split the tests in the same way have the same digest.
    # This many of the part's tests are left to another shard, or to another size that is not in
    # this run.
    elsewhere: int = 0
    routing: Routing = field(default_factory=Routing)  # This is from before the split into shards.
    reasons: Mapping[str, str] = field(default_factory=dict)  # This says why usage runs each test.
    by_usage: ByUsage | None = None

    @property
    def ids(self) -> list[str]:
        ids = [routed.test.id for routed in self.runnable]
        return ids + [known.id for known in self.known_outcomes]


class Router:
    """Routes a part's tests, taking into account the other jobs of its tier that select them too.

    A job on another hardware group counts even if it is not in this run, since it may have a step
    of its own. An included suite on the same group counts only if it is in this run.
    """

    def __init__(
        self,
        project: Project,
        pytest_args: Sequence[str],
        estimates: Callable[[str], Estimates] | None = None,
    ) -> None:
        self._project, self._pytest_args = project, pytest_args
        self._estimates = estimates or by_group()
        self._jobs: dict[str, dict[str, list[Job]]] = {}

    @classmethod
    def of(cls, plan: Plan) -> Router:
        is_shard = plan.request.shard.total > 1  # All shards must route alike.
        estimates = plan.shard_estimates if is_shard else plan.estimates
        return cls(plan.project, plan.request.pytest_args, estimates)

    def jobs_by_suite(self, tier: str) -> dict[str, list[Job]]:
        if tier not in self._jobs:
            by_suite = self._jobs[tier] = {}
            for job in jobs_of(self._project, self._project.tiers[tier], self._pytest_args):
                by_suite.setdefault(job.suite.name, []).append(job)
        return self._jobs[tier]

    def overlapping(self, job: Job, part: Part) -> list[OtherPart]:
        """Return all the parts of other jobs that may take tests from this one."""
        jobs = self.jobs_by_suite(job.tier.name)
        return [*other_sizes(job, part, jobs), *included_parts(self._project, job, part, jobs)]

    def on_other_groups(self, job: Job, part: Part) -> list[OtherPart]:
        """Return the overlapping parts whose manifests `route` will ask for."""
        others = self.overlapping(job, part)
        return [other for other in others if other.job.hardware.name != job.hardware.name]

    def included(self, job: Job, part: Part) -> list[OtherPart]:
        """Return the overlapping parts on the same group, which must be routed before this one."""
        others = self.overlapping(job, part)
        return [other for other in others if other.job.hardware.name == job.hardware.name]

    def route(
        self,
        placement: Placement,
        part: Part,
        manifest: Manifest,
        manifest_of: Callable[[OtherPart], Manifest],
        included: Sequence[tuple[Job, Routing]] = (),
    ) -> Routing:
        """Route a part's tests. `included` has the routings of its included parts in this run."""
        sizes, included_elsewhere = [], []
        for other in self.on_other_groups(placement.job, part):
            if other.job.suite.name == placement.job.suite.name:
                sizes.append((other.job, with_distributed_demands(*other, manifest_of(other))))
            else:
                included_elsewhere.append((other.job, manifest_of(other)))
        return route(
            placement,
            with_distributed_demands(placement.job, part, manifest),
            self._project.models,
            sizes=sizes,
            included=included,
            included_elsewhere=included_elsewhere,
            only_skips=lambda job, test_id: self._estimates(job.hardware.name).only_skips(test_id),
        )


def share_of(
    plan: Plan, placement: Placement, part: Part, manifest: Manifest, routing: Routing
) -> Share:
    """Narrow a part's routed tests by --reproduce, usage and shards, and settle their claims."""
    job = placement.job
    if plan.replay and not part.command:
        recorded = as_recorded(plan.replay, (*job.key, part.index), placement, routing)
        share = Share(*recorded, routing=routing)
        share.in_all_shards = share.ids
        return share
    outcomes = routing.known_outcomes
    if placement.unavailable:  # A module that cannot be imported without the hardware is no error.
        outcomes = [
            KnownOutcome(known.id, "unavailable", placement.unavailable) for known in outcomes
        ]
    in_other_sizes = routing.in_other_sizes if plan.request.hardware else 0
    share = Share(routing.runnable, outcomes, elsewhere=in_other_sizes, routing=routing)
    share.in_all_shards = share.ids
    if choice := plan.choices.get((*job.key, part.index)):
        share = _narrow_by_usage(share, choice, manifest, plan.estimates(job.hardware.name))
    if plan.request.shard.total > 1:
        share = _narrow_to_shard(plan, placement, part, manifest, share)
    if not part.command:
        estimates = plan.estimates(job.hardware.name)
        share.runnable = widen_known_tests(share.runnable, placement, estimates)
        has_workers = not plan.request.serial and not manifest.one_process
        if (
            job.suite.learns_devices
            and has_workers
            and not part.is_distributed
            and seen_at_collection(placement)
        ):
            setting = setting_here(plan.project, placement, part)
            share.runnable = with_learned_claims(share.runnable, placement, estimates, setting)
    return share


def _narrow_by_usage(
    share: Share, choice: Choice, manifest: Manifest, estimates: Estimates
) -> Share:
    tests = [routed.test for routed in share.runnable]
    reasons = reasons_to_run(choice, tests, manifest)
    left_out = [test for test in tests if test.id not in reasons]
    runnable = [
        routed for routed in share.runnable if choice.is_shadow or routed.test.id in reasons
    ]
    by_usage = summed_up(choice, reasons.values(), left_out, estimates)
    return replace(share, runnable=runnable, reasons=reasons, by_usage=by_usage)


def _narrow_to_shard(
    plan: Plan, placement: Placement, part: Part, manifest: Manifest, share: Share
) -> Share:
    job, shard, routing = placement.job, plan.request.shard, share.routing
    # The parts of an ordered suite share an offset, so that they all go to one shard.
    offset = plan.placements.index(placement) + (0 if job.suite.ordered else part.index)
    estimates = plan.shard_estimates(job.hardware.name)
    left_out = set(share.by_usage.held if share.by_usage and not share.by_usage.is_shadow else ())
    tests = [test for test in manifest.tests if test.id not in left_out]
    setting = setting_as_declared(plan.project, job, part)
    shard_of = assign_shards(job, tests, routing.demands, estimates, shard.total, offset, setting)
    # One shard reports a module that skips itself. But every shard reports a module that fails to
    # import, since it may fail on one machine only.
    for known in routing.known_outcomes:
        if known.outcome == "skipped":
            shard_of.setdefault(known.id, offset % shard.total)
    others = {test_id for test_id, number in shard_of.items() if number != shard.id}
    given_away = [routed.test for routed in share.runnable if routed.test.id in others]
    return replace(
        share,
        runnable=[routed for routed in share.runnable if routed.test.id not in others],
        known_outcomes=[known for known in share.known_outcomes if known.id not in others],
        digest=digest(sorted(shard_of.items()))[:16],
        elsewhere=share.elsewhere + sum(not test.skipped for test in given_away),
    )
