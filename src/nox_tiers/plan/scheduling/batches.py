"""Gathers a part's tests into batches, and says which kind of worker each batch needs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from nox_tiers.host.machine import Device, Machine
from nox_tiers.plan import fit
from nox_tiers.plan.estimates import Estimates
from nox_tiers.plan.job import Placement
from nox_tiers.plan.routing import Claim, RoutedTest
from nox_tiers.plan.scheduling.state import Batch, WorkerKind
from nox_tiers.project.specs import SuiteSpec

_FILE_SECONDS = 0.03  # It takes this long to import a file and hand it to a worker.
_TEST_SECONDS = 0.002  # pytest itself spends this long on each test.


def kind_for(
    owner: object,
    claim: Claim,
    placement: Placement,
    machine: Machine,
    estimates: Estimates | None,
    *,
    serial: bool = False,
    collecting_seconds: float = 0.0,
) -> WorkerKind:
    """Return the kind of worker that runs a part's tests with this claim.

    `owner` stands for the part. `estimates` is None for a command, which has no pytest to start.
    """
    if claim.counted:
        kind = partial(
            kind_for,
            owner,
            placement=placement,
            machine=machine,
            estimates=estimates,
            collecting_seconds=collecting_seconds,
        )
        unpacked = kind(Claim(claim.devices))
        packed = kind(Claim(claim.counted, claim.memory, claim.shared))
        return replace(packed, unpacked=unpacked, cliques=unpacked.cliques or packed.cliques)
    job = placement.job
    usable = fit.usable_for(claim.devices, placement.pool) if claim.devices else []
    quotas: list[tuple[Hashable, int]] = []
    if job.suite.parallel:
        quotas.append(((job.tier.name, job.suite.name), job.suite.parallel))
    if not claim.devices:
        quotas.append(("without devices", len(machine.cores)))
    if serial:
        quotas.append(("serial", 1))
    usable = [device for device in usable if device.memory >= claim.memory * fit.NOMINAL_SHARE]
    if claim.shared:
        usable = [device for device in usable if device.shareable]
    index = {device.uuid: position for position, device in enumerate(machine.devices)}
    return WorkerKind(
        owner,
        pool=tuple(index[device.uuid] for device in usable),
        cliques=tuple(tuple(map(index.__getitem__, uuids)) for uuids in _cliques(usable, claim)),
        devices=claim.devices,
        memory=claim.memory if claim.shared else 0,
        reserve=job.hardware.reserve if claim.shared else 0,
        start_gap=job.hardware.start_gap if claim.shared else 0.0,
        quotas=tuple(quotas),
        exclusive=job.suite.exclusive == "host" or claim.alone,
        # With parallel=1, reordering saves no time, and a file may need state that earlier files
        # left.
        keeps_order=job.suite.parallel == 1,
        reusable=serial or not job.suite.isolate,
        start_seconds=estimates.start(job.suite.name, collecting_seconds) if estimates else 0.0,
        import_seconds=estimates.imports(job.suite.name) if estimates else 0.0,
    )


def _cliques(devices: Sequence[Device], claim: Claim) -> list[list[str]]:
    """Return the sets of cards that are all linked to each other, and are enough for the claim."""
    if claim.devices <= 1:
        return []
    cliques: list[list[str]] = []
    for device in devices:
        for clique in cliques:
            if set(clique) <= set(device.linked):
                clique.append(device.uuid)
                break
        else:
            cliques.append([device.uuid])
    return [clique for clique in cliques if len(clique) >= claim.devices]


def one_claim_for(claims: Sequence[Claim]) -> Claim:
    """Return the claim with which one process can run tests that have all of these claims."""
    on_devices = [claim for claim in claims if claim.devices]
    return Claim(
        max(claim.devices for claim in claims),
        max(claim.memory for claim in claims),
        shared=bool(on_devices) and all(claim.shared for claim in on_devices),
    )


def gather(tests: Sequence[RoutedTest], *, apart: bool = False) -> dict[Hashable, list[RoutedTest]]:
    """Group tests by file, or one by one if `apart`. A test group always stays together."""
    files_by_group: dict[str, set[str]] = {}
    for routed in tests:
        if routed.test.test_group:
            files_by_group.setdefault(routed.test.test_group, set()).add(routed.test.file)
    groups: dict[Hashable, list[RoutedTest]] = {}
    for routed in tests:
        test = routed.test
        if test.test_group and (apart or len(files_by_group[test.test_group]) > 1):
            groups.setdefault(("test_group", test.test_group), []).append(routed)
        else:
            groups.setdefault(test.id if apart else test.file, []).append(routed)
    return groups


def by_claim(tests: Sequence[RoutedTest]) -> dict[Claim, list[RoutedTest]]:
    """Group tests by claim. Under --reproduce, each group is the tests of one earlier worker."""
    groups: dict[Claim, list[RoutedTest]] = {}
    for routed in tests:
        groups.setdefault(routed.claim, []).append(routed)
    return groups


def make_batches(
    tests: Sequence[RoutedTest],
    suite: SuiteSpec,
    estimates: Estimates,
    kind_of: Callable[[Claim], WorkerKind],
    *,
    serial: bool = False,
) -> list[Batch]:
    """Return the batches for these tests: usually one for each file.

    Tests are grouped by `gather`. A group whose tests need different kinds of worker gives one
    batch for each kind.
    """
    splittable = suite.split and not suite.isolate and not serial
    batches = []
    for group in gather(tests, apart=suite.isolate == "test" and not serial).values():
        by_kind: dict[WorkerKind, list[RoutedTest]] = {}
        for routed in group:
            by_kind.setdefault(kind_of(routed.claim), []).append(routed)
        batches += [make_batch(*item, estimates, splittable=splittable) for item in by_kind.items()]
    return _raise_cores_of_short_batches(batches)


def _raise_cores_of_short_batches(batches: Sequence[Batch]) -> list[Batch]:
    """Raise the estimate of cores for each short batch that uses fewer than the average.

    A worker finishes such a batch, and goes on to busier ones, before another worker could even
    start. If only the short batch's own cores counted, the policy would start too many workers. So
    the estimate covers the length of a worker's start: first this batch, then average work.
    """
    known = [(batch.elapsed[-1], batch.cores) for batch in batches if batch.cores is not None]
    average = sum(time * cores for time, cores in known) / (sum(time for time, _ in known) or 1)

    def blended(batch: Batch) -> Batch:
        seconds = batch.elapsed[-1]
        horizon = batch.kind.start_seconds if batch.kind.reusable else 0.0
        if batch.cores is None or batch.cores >= average or seconds >= horizon:
            return batch
        cores = (seconds * batch.cores + (horizon - seconds) * average) / horizon
        return replace(batch, cores=cores)

    return list(map(blended, batches))


def make_batch(
    kind: WorkerKind, tests: Sequence[RoutedTest], estimates: Estimates, *, splittable: bool
) -> Batch:
    ids = [routed.test.id for routed in tests]
    files = dict.fromkeys(routed.test.file for routed in tests)
    timings = estimates.of_file(tests[0].test.file)
    return Batch(
        kind,
        name=tests[0].test.file,
        tests=tests,
        elapsed=[0.0, *accumulate(estimates.test(test_id) + _TEST_SECONDS for test_id in ids)],
        setup=sum(estimates.setup(file) + _FILE_SECONDS for file in files),
        cuts=cuts_in(tests) if splittable and not kind.keeps_order else (),
        measured=estimates.are_measured(ids),
        cores=timings.cores,
        ram=timings.ram,
    )


def cuts_in(tests: Iterable[RoutedTest]) -> list[int]:
    """Return the positions at which the tests can be cut without parting a test group."""
    test_groups = [routed.test.test_group for routed in tests]
    last = {test_group: position for position, test_group in enumerate(test_groups) if test_group}
    cuts, reach = [], 0
    for position, test_group in enumerate(test_groups):
        if position > reach:
            cuts.append(position)
        reach = max(reach, last[test_group] if test_group else position)
    return cuts
