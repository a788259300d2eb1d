"""A worker that dies before its first test is a failure, unless our own doing explains it."""

from dataclasses import replace
from datetime import date

import pytest
from support.coordinating import (
    DEVICE,
    LEAVES,
    ONE_SUITE,
    OUT_OF_MEMORY,
    PASSED,
    A,
    B,
    Run,
    only,
    plan_of,
)

from nox_tiers.host.processes.orders import Exited
from nox_tiers.plan.manifest import Demand, Reruns
from nox_tiers.project.specs import QuarantineSpec
from nox_tiers.run import commands as c
from nox_tiers.run import events as e
from nox_tiers.run import messages as m

OTHER = "tests/test_other.py::test"
DONE = m.ChunkDone(())
NOT_COLLECTED = [m.Started(0), m.Finished("error", "no such test", ran=False)]


def crash_in(file):
    return [m.Collecting(file, 0), Exited(-11)]


def with_one_of_two_devices():
    return Run(plan_of([replace(ONE_SUITE[0], devices=1, parallel=1)], gpus=2))


def work_in(commands):
    [work] = only(m.Work, [send.message for send in only(c.Send, commands)])
    return work


@pytest.mark.parametrize("file", ["tests/test_a.py", "tests", "tests/test_unselected.py", None])
@pytest.mark.parametrize(
    ("reruns", "outcome"),
    [(Reruns(), "crashed"), (Reruns(1), "flaky"), (Reruns(1, only=("Timeout",)), "crashed")],
    ids=["no reruns", "a rerun", "another pattern"],
)
@pytest.mark.parametrize("has_fewer_devices", [False, True])
def test_one_crash_is_blamed_on_one_test_and_the_rest_run(file, reruns, outcome, has_fewer_devices):
    run = with_one_of_two_devices() if has_fewer_devices else Run(plan_of())
    run.collects(A, B, reruns=reruns)
    run.says("gw0", *crash_in(file))
    run.says("gw1", m.Ready(), *PASSED, *PASSED, DONE, *LEAVES)
    assert run.outcomes() == [(outcome, 2), ("passed", 1)]
    assert "SIGSEGV" in run.result().tests[0].message
    assert (run.result().status == "passed") == (outcome == "flaky")


@pytest.mark.parametrize(("reruns", "outcome"), [(0, "crashed"), (1, "flaky")])
def test_a_crash_is_blamed_on_its_file_even_if_another_worker_has_run_that(reruns, outcome):
    run = Run(plan_of(gpus=2))
    run.collects(A, OTHER, demand=Demand(1), reruns=Reruns(reruns))
    run.says("gw0", m.Ready(), *PASSED)
    run.says("gw1", *crash_in("tests/test_a.py"))
    run.says("gw2", m.Ready(), *PASSED)
    for worker in ("gw0", "gw2"):
        run.says(worker, DONE, *LEAVES)
    assert run.outcomes() == [(outcome, 2), ("passed", 1)]


def test_the_quarantine_of_one_test_does_not_excuse_its_file():
    quarantine = QuarantineSpec(A, until=date(2031, 1, 1), reason="known")
    run = Run(plan_of(declared={"quarantines": (quarantine,)}))
    run.collects(A, B)
    run.says("gw0", *crash_in("tests/test_a.py"))
    run.says("gw1", m.Ready(), *PASSED, *PASSED, DONE, *LEAVES)
    assert run.outcomes() == [("passed", 1), ("crashed", 2)]


def test_a_file_that_keeps_crashing_is_no_longer_imported_and_all_its_tests_are_crashed():
    run = Run(plan_of())
    run.collects(A, B)
    assert not work_in(run.says("gw0", *crash_in("tests/test_a.py"))).crashed
    assert work_in(run.says("gw1", *crash_in("tests/test_a.py"))).crashed == {"tests/test_a.py"}
    run.says("gw2", m.Ready(), *NOT_COLLECTED, *NOT_COLLECTED, DONE, *LEAVES)
    assert run.outcomes() == [("crashed", 2), ("crashed", 0)]


def test_a_hook_that_always_crashes_with_fewer_devices_sends_unmarked_tests_to_all():
    run = with_one_of_two_devices()
    run.collects(A)
    run.says("gw0", Exited(-11))
    [lease] = only(c.Lease, run.says("gw1", Exited(-11)))
    assert lease.memory.keys() == {0, 1}
    run.says("gw2", m.Ready(), *PASSED, DONE, *LEAVES)
    assert run.outcomes() == [("passed", 1)]


def test_an_import_that_always_crashes_with_fewer_devices_is_excused():
    run = with_one_of_two_devices()
    run.collects(A)
    for worker in ("gw0", "gw1"):
        run.says(worker, *crash_in("tests/test_needs_two.py"))
    run.says("gw2", m.Ready(), *PASSED, DONE, *LEAVES)
    assert run.outcomes() == [("passed", 1)]


def test_fewer_devices_are_no_excuse_once_a_worker_with_as_few_has_imported_the_file():
    run = Run(plan_of(gpus=2))
    run.collects(A, OTHER, demand=Demand(1))
    for worker in ("gw0", "gw2"):
        run.says(worker, *crash_in("tests/test_other.py"))
    for worker in ("gw1", "gw3"):
        run.says(worker, m.Ready(), *PASSED)
    for worker in ("gw1", "gw3"):
        run.says(worker, DONE, *LEAVES)
    assert run.outcomes() == [("passed", 1), ("crashed", 3)]


def test_one_hang_with_fewer_devices_is_a_timeout():
    run = Run(plan_of(gpus=2, tier={"test_timeout": 30}))
    run.collects(A, demand=Demand(1))
    run.says("gw0", m.Collecting("tests/test_a.py", 0))
    assert only(c.Stop, run.waits(31))
    run.says("gw0", Exited(-6))
    run.says("gw1", m.Ready(), *PASSED, DONE, *LEAVES)
    assert run.outcomes() == [("timed_out", 2)]


@pytest.mark.parametrize(("memory", "outcome"), [(DEVICE // 4, "flaky"), (None, "crashed")])
def test_running_out_of_memory_is_tried_again_only_if_the_device_was_shared(memory, outcome):
    run = Run(plan_of())
    run.collects(A, demand=Demand(1, memory))
    [lease] = only(c.Lease, run.play(e.Gone("gw0", Exited(-6), OUT_OF_MEMORY)))
    assert lease.memory == {0: DEVICE}
    run.says("gw1", m.Ready(), *PASSED, DONE, *LEAVES)
    assert run.outcomes() == [(outcome, 2)]


def test_workers_that_always_die_just_after_collecting_are_not_started_for_ever():
    run = Run(plan_of())
    run.collects(A, B)
    for worker in ("gw0", "gw1"):
        run.says(worker, m.Ready(), Exited(-11))
    assert run.outcomes() == [("crashed", 2), ("crashed", 0)]


def test_quitting_a_debugger_that_an_import_opened_ends_the_run_and_is_no_crash():
    run = Run(plan_of(request={"serial": True, "debugging": True}))
    run.collects(A)
    commands = run.says("gw0", m.Collecting("tests/test_b.py", 0), m.Done(2, 1), Exited(0))
    assert not only(c.Launch, commands)
    assert run.outcomes() == [("not_run", 0)]
