"""Rule 5: gathering a part's tests into batches, and saying where a batch may be cut."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate

from nox_tiers.planning import fit
from nox_tiers.planning.estimates import Estimates
from nox_tiers.planning.routing import Admitted, Claim
from nox_tiers.planning.state import Batch, Lane
from nox_tiers.records.job import Placement
from nox_tiers.records.machine import Machine
from nox_tiers.records.project import SuiteSpec

_FILE_SECONDS = 0.03  # importing a file and handing it over
_TEST_SECONDS = 0.002  # what pytest spends around a test


def lane_for(
    owner: object,
    claim: Claim,
    placement: Placement,
    machine: Machine,
    estimates: Estimates | None,
    *,
    serial: bool = False,
    unobtrusive: bool = False,
) -> Lane:
    """A command has no `estimates`, since it starts no worker."""
    job = placement.job
    usable = fit.usable_for(claim.devices, placement.pool) if claim.devices else []
    quotas: list[tuple[Hashable, int]] = []
    if job.suite.parallel:
        quotas.append(((job.tier.name, job.suite.name), job.suite.parallel))
    if not claim.devices:
        quotas.append(("without devices", len(machine.cores)))
    if serial:
        quotas.append(("serial", 1))
    least = claim.memory * fit.NOMINAL_SHARE
    index = {device.uuid: at for at, device in enumerate(machine.devices)}
    return Lane(
        owner,
        pool=tuple(index[device.uuid] for device in usable if device.memory >= least),
        devices=claim.devices,
        memory=claim.memory if claim.shared else 0,
        reserve=job.hardware.reserve if claim.shared else 0,
        start_gap=job.hardware.start_gap if claim.shared else 0.0,
        quotas=tuple(quotas),
        exclusive=job.suite.exclusive,
        reusable=serial or not job.suite.isolate,
        start_seconds=estimates.start(job.suite.name) if estimates else 0.0,
        import_seconds=estimates.imports(job.suite.name) if estimates else 0.0,
        unobtrusive=unobtrusive and not claim.decisive,
    )


def one_claim_for(claims: Sequence[Claim]) -> Claim:
    """What one process needs in order to run them all."""
    on_devices = [claim for claim in claims if claim.devices]
    return Claim(
        max(claim.devices for claim in claims),
        max(claim.memory for claim in claims),
        shared=bool(on_devices) and all(claim.shared for claim in on_devices),
    )


def gather(tests: Sequence[Admitted], *, apart: bool = False) -> dict[Hashable, list[Admitted]]:
    """Tests by file, or one by one if `apart`. A bond over several files is a group of its own."""
    files: dict[str, set[str]] = {}
    for each in tests:
        if each.test.bond:
            files.setdefault(each.test.bond, set()).add(each.test.file)
    groups: dict[Hashable, list[Admitted]] = {}
    for each in tests:
        test = each.test
        if test.bond and (apart or len(files[test.bond]) > 1):
            groups.setdefault(("bond", test.bond), []).append(each)
        else:
            groups.setdefault(test.id if apart else test.file, []).append(each)
    return groups


def make_batches(
    tests: Sequence[Admitted],
    suite: SuiteSpec,
    estimates: Estimates,
    lane_of: Callable[[Claim], Lane],
    *,
    serial: bool = False,
) -> list[Batch]:
    splittable = suite.split and not suite.isolate and not serial
    batches = []
    for group in gather(tests, apart=suite.isolate == "test" and not serial).values():
        by_lane: dict[Lane, list[Admitted]] = {}
        for each in group:
            by_lane.setdefault(lane_of(each.claim), []).append(each)
        batches += [make_batch(*item, estimates, splittable=splittable) for item in by_lane.items()]
    return batches


def make_batch(
    lane: Lane, tests: Sequence[Admitted], estimates: Estimates, *, splittable: bool
) -> Batch:
    ids = [each.test.id for each in tests]
    files = dict.fromkeys(each.test.file for each in tests)
    measured = estimates.are_measured(ids)
    return Batch(
        lane,
        name=tests[0].test.file,
        tests=tests,
        elapsed=[0.0, *accumulate(estimates.test(test_id) + _TEST_SECONDS for test_id in ids)],
        setup=sum(estimates.setup(file) + _FILE_SECONDS for file in files),
        cuts=cuts_in(tests) if splittable and measured else (),
        measured=measured,
    )


def cuts_in(tests: Iterable[Admitted]) -> list[int]:
    """The positions that no bond reaches across."""
    bonds = [each.test.bond for each in tests]
    last = {bond: position for position, bond in enumerate(bonds) if bond}
    cuts, reach = [], 0
    for position, bond in enumerate(bonds):
        if position > reach:
            cuts.append(position)
        reach = max(reach, last[bond] if bond else position)
    return cuts
