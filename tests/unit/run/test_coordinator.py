"""Whole runs, played from lists of events."""

from dataclasses import replace

import pytest
from support.coordinating import (
    DEVICE,
    LEAVES,
    ONE_SUITE,
    OUT_OF_MEMORY,
    PASSED,
    RAM,
    A,
    B,
    Run,
    only,
    plan_of,
)

from nox_tiers.host.processes.orders import End, Exited
from nox_tiers.host.processes.resources import Resources
from nox_tiers.models.specs import FetchProgress, ModelSpec
from nox_tiers.plan.manifest import Demand, Manifest, Reruns
from nox_tiers.plan.manifest import Test as Collected
from nox_tiers.plan.scheduling.state import Others
from nox_tiers.plan.timings.format import FileTimings, HardwareTimings, Timings
from nox_tiers.project.specs import (
    AS_FOUND,
    NOX_PYTHON,
    CommandSpec,
    EnvironmentSpec,
    HardwareSpec,
    SuiteSpec,
)
from nox_tiers.results.result import Note
from nox_tiers.results.verdict import exit_status
from nox_tiers.run import commands as c
from nox_tiers.run import events as e
from nox_tiers.run import messages as m
from nox_tiers.units import GIB


def test_one_test_from_collection_to_its_row():
    run = Run(plan_of())
    commands = run.collects(A)
    assert only(c.Lease, commands) == [c.Lease("gw0", {0: DEVICE}, False)]
    [launch] = only(c.Launch, commands)
    assert (launch.controller, launch.spawn.env["CUDA_VISIBLE_DEVICES"]) == ("p1", "0")
    [send] = only(c.Send, run.says("gw0", m.Ready()))
    assert send.message == m.RunTasks((m.Task(A, "tests/test_a.py"),), None, True, True)
    assert only(c.Send, run.says("gw0", *PASSED, m.ChunkDone(()))) == [c.Send("gw0", m.Finish(0))]
    assert only(c.Release, run.says("gw0", *LEAVES)) == [c.Release("gw0", vacant=True)]
    assert run.outcomes() == [("passed", 1)]
    assert run.result().status == "passed"


@pytest.mark.parametrize(
    ("reruns", "again", "first"),
    [
        (Reruns(), [], ("crashed", 1)),
        (Reruns(1), PASSED, ("flaky", 2)),
        (Reruns(1, only=("Timeout",)), [], ("crashed", 1)),
    ],
    ids=["no reruns", "a rerun", "another pattern"],
)
def test_a_crash_costs_one_attempt_and_a_new_worker_runs_the_rest(reruns, again, first):
    run = Run(plan_of())
    run.collects(A, B, reruns=reruns)
    run.says("gw0", m.Ready(), m.Started(0), Exited(-11))
    run.says("gw1", m.Ready(), *again, *PASSED, m.ChunkDone(()), *LEAVES)
    assert run.outcomes() == [first, ("passed", 1)]


@pytest.mark.parametrize(("error", "is_rerun"), [("ConnectionError: gone", True), ("Other", False)])
def test_only_rerun_is_matched_against_the_exception_and_not_the_traceback(error, is_rerun):
    run = Run(plan_of())
    run.collects(A, reruns=Reruns(1, only=("ConnectionError",)))
    failure = m.Finished(
        "failed", "except ConnectionError:", error=error, trouble="needs_new_process"
    )
    commands = run.says("gw0", m.Ready(), m.Started(0), failure, *LEAVES)
    assert bool(only(c.Launch, commands)) == is_rerun


def test_a_test_that_runs_out_of_shared_memory_is_tried_alone():
    run = Run(plan_of())
    run.collects(A, demand=Demand(1, DEVICE // 4))
    full = m.Finished("failed", trouble="out_of_memory", spoils_worker=True)
    commands = run.says("gw0", m.Ready(), m.Started(0), full, *LEAVES)
    assert [lease.memory for lease in only(c.Lease, commands)] == [{0: DEVICE}]
    run.says("gw1", m.Ready(), *PASSED, m.ChunkDone(()), *LEAVES)
    assert run.outcomes() == [("flaky", 2)]


def test_a_skip_with_fewer_devices_is_tried_last_with_all_and_only_that_attempt_counts():
    suite = SuiteSpec("s", parts=plan_of().project.suites["s"].parts, devices=1)
    run = Run(plan_of([suite], gpus=2))
    run.collects(A, B)
    skip = m.Finished("skipped", trouble="unconfirmed")
    assert not only(c.Lease, run.says("gw0", m.Ready(), m.Started(0), skip, *PASSED))
    [lease] = only(c.Lease, run.says("gw0", m.ChunkDone(()), *LEAVES))
    assert lease.memory.keys() == {0, 1}
    run.says("gw1", m.Ready(), m.Started(0), m.Finished("failed"), m.ChunkDone(()), *LEAVES)
    assert run.outcomes(1) == [("failed", 1), ("passed", 1)]


def test_a_test_is_ended_at_its_timeout_even_while_another_process_has_the_ledger():
    run = Run(plan_of(tier={"test_timeout": 2}))
    run.collects(A)
    run.says("gw0", m.Ready(), m.Started(0))
    run.host = None
    assert not only(c.Stop, run.waits(1.8))
    assert only(c.Stop, run.waits(0.4)) == [c.Stop("gw0", End("dump_stacks"))]
    run.says("gw0", Exited(-6))
    assert run.outcomes(1) == [("timed_out", 1)]


def test_time_in_which_nox_was_suspended_times_nothing_out():
    run = Run(plan_of(tier={"test_timeout": 2}))
    run.collects(A)
    run.says("gw0", m.Ready(), m.Started(0))
    run.now += 1000
    assert not only(c.Stop, run.play(e.Tick(RAM)))
    run.says("gw0", m.Finished("passed"), m.ChunkDone(()), *LEAVES)
    assert run.outcomes() == [("passed", 1)]


def test_a_signal_ends_the_run_in_time_even_if_no_process_answers():
    run = Run(plan_of())
    run.collects(A, B)
    run.says("gw0", m.Ready(), *PASSED, m.Started(0))
    assert {stop.process for stop in only(c.Stop, run.play(e.Signalled("SIGTERM")))} == {
        "p1",
        "gw0",
    }
    assert c.Release("gw0", vacant=False) in run.waits(5.2)
    assert run.outcomes() == [("passed", 1), ("not_run", 0)]


def test_a_run_that_is_cancelled_in_its_last_teardown_is_not_green():
    run = Run(plan_of())
    run.collects(A)
    run.says("gw0", m.Ready(), *PASSED, m.ChunkDone(()))
    run.play(e.Cancelled("another step had a failure"))
    run.says("gw0", Exited(-2))
    assert (run.outcomes(), run.result().status) == ([("passed", 1)], "error")


def test_under_x_a_worker_is_told_to_finish_instead_of_going_on():
    run = Run(plan_of())
    run.collects(A, B, maxfail=1)
    run.says("gw0", m.Ready(), m.Started(0))
    assert only(c.Send, run.says("gw0", m.Finished("failed"))) == [c.Send("gw0", m.Finish(1))]
    run.says("gw0", *LEAVES)
    assert run.outcomes(1) == [("failed", 1), ("not_run", 0)]


@pytest.mark.parametrize(
    ("args", "ran"), [(["-x"], 1), (["-svx"], 1), (["--maxfail", "2"], 2), (["-k", "not-x"], 3)]
)
def test_commands_heed_maxfail(args, ran):
    suite = SuiteSpec("s", parts=tuple(CommandSpec("false", name) for name in "abc"))
    run = Run(plan_of([suite], request={"pytest_args": tuple(args)}))
    run.play(e.Tick(RAM))
    for number in range(ran):
        run.says(f"gw{number}", Exited(1))
    assert run.coordinator.is_done
    assert sorted(row.outcome for row in run.result().tests) == ["failed"] * ran + ["not_run"] * (
        3 - ran
    )


def test_it_queues_behind_another_run_and_starts_once_that_has_gone():
    run = Run(plan_of())
    run.host = e.HostSeen(
        Others({0: DEVICE}, present=True), [e.OtherRun("l3", frozenset({0}), False)]
    )
    commands = run.collects(A)
    assert (only(c.Lease, commands), only(c.QueueFor, commands)) == ([], [c.QueueFor({0: DEVICE})])
    run.host = e.HostSeen()
    commands = run.waits(0.2)
    assert (len(only(c.Lease, commands)), only(c.QueueFor, commands)) == (1, [c.QueueFor(None)])


def test_nothing_is_started_on_what_was_seen_before_the_last_test_ended():
    run = Run(plan_of())
    run.collects(A, "tests/test_b.py::test")
    run.says("gw0", m.Ready(), m.Started(0))
    run.host = None
    run.waits(0.3)
    run.says("gw0", m.Finished("passed"), m.ChunkDone(()))
    assert not only(c.Send, run.play(e.HostSeen()))
    assert only(c.Send, run.play(e.HostSeen()))


def test_a_ledger_that_cannot_be_written_is_worth_a_retry_elsewhere():
    run = Run(plan_of())
    run.host = e.HostFailed("the disk is full")
    run.collects(A)
    assert run.outcomes() == [("not_run", 0)]
    assert exit_status(run.result()) == 75


def test_a_process_that_holds_many_tests_gets_longer_to_exit():
    run = Run(plan_of())
    run.collects(A)
    run.says("gw0", m.Ready(), *PASSED, m.ChunkDone(()), m.TornDown(""), m.Done(0, 20_000))
    assert not only(c.Stop, run.waits(19))
    assert only(c.Stop, run.waits(2))


def timed(cores, ram=0, seconds=6.0, start=1.0):
    files = {
        f"tests/test_{n}.py": FileTimings(tests={"test": seconds}, cores=cores, ram=ram)
        for n in range(8)
    }
    return Timings(hardware={AS_FOUND.name: HardwareTimings({"s": start}, files)})


EIGHT_FILES = [f"tests/test_{n}.py::test" for n in range(8)]


def test_a_burst_of_starts_stops_when_the_ram_runs_short():
    run = Run(plan_of(gpus=8, learned=timed(cores=0.1)))
    commands = run.collects(*EIGHT_FILES, demand=Demand(1))
    assert len(only(c.Launch, commands)) == 4  # There is one for each core.
    run.play(e.Tick(free_ram=0))
    assert not only(c.Launch, run.says("gw0", m.Ready()))
    assert len(only(c.Launch, run.waits(2 * e.TICK_SECONDS))) == 1


@pytest.mark.parametrize(
    ("known", "workers"),
    [
        ({"cores": 0.1}, 8),
        ({"cores": 1.0}, 4),
        ({"cores": 0.1, "ram": RAM // 4}, 3),
        ({"cores": 0.1, "ram": 2 * RAM, "seconds": 0.5}, 1),
        ({"cores": 0.1, "seconds": 0.1, "start": 10}, 4),
    ],
)
def test_workers_start_only_with_a_core_and_ram_and_where_their_imports_pay(known, workers):
    run = Run(plan_of(gpus=8, learned=timed(**known)))
    leases = only(c.Lease, run.collects(*EIGHT_FILES, demand=Demand(1)))
    leases += only(c.Lease, run.waits(known.get("start", 1.0)))
    for lease in leases[:4]:  # Each worker that is ready makes way for another to import.
        leases += only(c.Lease, run.says(lease.process, m.Ready()))
    assert len(leases) == workers


@pytest.mark.parametrize(("busy", "more"), [(1.0, 0), (0.0, 4)])
def test_with_no_timings_more_workers_start_once_the_first_are_seen_to_leave_cores(busy, more):
    run = Run(plan_of(gpus=8))
    first = [lease.process for lease in only(c.Lease, run.collects(*EIGHT_FILES, demand=Demand(1)))]
    assert len(first) == 4
    for name in first:
        run.says(name, m.Ready(), m.Started(0))
    assert not only(c.Lease, run.waits(5))
    run.play(e.UsageSeen(dict.fromkeys(first, Resources(cpu_seconds=5 * busy))))
    assert len(only(c.Lease, run.waits(0.2))) == more


@pytest.mark.parametrize(
    ("seconds", "setup", "is_shared"), [(9, 1, True), (0, 1, False), (9, 900, False)]
)
def test_with_no_timings_a_file_is_shared_out_by_the_pace_seen(seconds, setup, is_shared):
    run = Run(plan_of(gpus=2))
    run.collects(*(f"{A}[{n}]" for n in range(20)), demand=Demand(1))
    commands = run.says("gw0", m.Ready(), m.Started(0)) + run.waits(3)
    assert not only(c.Lease, commands)
    run.says("gw0", m.Finished("passed", seconds=3 + setup, fixture_seconds=setup), m.Started(0))
    run.says("gw0", m.Finished("passed", seconds=seconds), m.Started(0))
    assert bool(only(c.Lease, run.waits(0.2))) == is_shared


def test_under_a_start_gap_files_start_in_the_plans_order_however_slow_their_imports():
    group = HardwareSpec("gpu", "H100", 1, start_gap=5)
    run = Run(plan_of(declared={"hardware": {"gpu": group}}))
    run.collects(A, B, "tests/test_short.py::test", demand=Demand(1, DEVICE // 4))
    assert not only(c.AwaitGap, run.says("gw1", m.Ready()))
    commands = run.says("gw0", m.Ready())
    assert [gap.process for gap in only(c.AwaitGap, commands)] == ["gw0", "gw1"]
    assert not only(c.Send, commands)
    [send] = only(c.Send, run.play(e.GapOver("gw0")))
    assert [task.identity for task in send.message.tasks] == [A]


def test_a_template_that_dies_of_its_preload_gives_way_to_cold_starts():
    default = EnvironmentSpec("default", system=True, preload=("engine",))
    run = Run(plan_of(declared={"environments": {"default": default}}))
    launches = only(c.Launch, run.play(e.Tick(RAM), e.Gone("p1", Exited(None))))
    assert [launch.preload for launch in launches] == [("engine",), ()]
    assert "engine" in run.recorded(Note)[0].message


def test_a_build_is_ended_at_its_limit_but_a_wait_for_another_builder_is_not():
    models = {"tiny": ModelSpec("tiny", build=print, build_timeout=3)}
    plan = plan_of(declared={"models": models}, fetches={"tiny": NOX_PYTHON})
    run = Run(replace(plan, placements=()))
    run.play(e.Tick(RAM))
    run.says("p1", FetchProgress("waiting for another process"))
    assert not only(c.Stop, run.waits(10))
    run.says("p1", FetchProgress("building"))
    assert only(c.Stop, run.waits(3.2))
    run.says("p1", Exited(-6))
    fetched = run.coordinator.fetched["tiny"]
    assert ("build_timeout" in fetched.problem, fetched.retry) == (True, False)


@pytest.mark.parametrize(("gpus", "outcome"), [(1, ("failed", 1)), (2, ("flaky", 2))])
def test_an_address_in_use_is_tried_again_alone_only_if_there_were_neighbours(gpus, outcome):
    run = Run(plan_of(gpus=gpus))
    run.collects(A, "tests/test_b.py::test_b", demand=Demand(1))
    taken = m.Finished("failed", "Address already in use", trouble="address_in_use")
    run.says("gw0", m.Ready(), m.Started(0), taken)
    if gpus == 1:
        run.says("gw0", m.ChunkDone(()), *PASSED, m.ChunkDone(()), *LEAVES)
    else:
        assert not only(c.Lease, run.says("gw0", *LEAVES))
        [lease] = only(c.Lease, run.says("gw1", m.Ready(), *PASSED, m.ChunkDone(()), *LEAVES))
        assert lease.exclusive
        run.says("gw2", m.Ready(), *PASSED, m.ChunkDone(()), *LEAVES)
    assert run.outcomes() == [outcome, ("passed", 1)]


def test_a_skip_in_a_later_attempt_leaves_the_failure_standing():
    run = Run(plan_of())
    run.collects(A, reruns=Reruns(1))
    run.says("gw0", m.Ready(), m.Started(0), Exited(-11))
    run.says("gw1", m.Ready(), m.Started(0), m.Finished("skipped"), m.ChunkDone(()), *LEAVES)
    assert run.outcomes() == [("crashed", 2)]


@pytest.mark.parametrize(
    ("group", "suite", "second_memory", "workers"),
    [
        ({}, {}, 30 * GIB, 2),
        ({"share": False}, {}, 30 * GIB, 1),
        ({"reserve": 30 * GIB}, {}, 30 * GIB, 1),
        ({}, {"parallel": 1}, 30 * GIB, 1),
        ({}, {}, None, 1),
    ],
    ids=["they may share", "share", "reserve", "parallel", "no memory given"],
)
def test_tests_take_turns_where_they_may_not_share(group, suite, second_memory, workers):
    hardware = {"gpu": HardwareSpec("gpu", "H100", 1, **group)}
    run = Run(plan_of([replace(ONE_SUITE[0], **suite)], declared={"hardware": hardware}))
    tests = (
        Collected(A, "tests/test_a.py", Demand(1, 30 * GIB)),
        Collected("tests/test_b.py::test", "tests/test_b.py", Demand(1, second_memory)),
    )
    run.play(e.Tick(RAM))
    commands = run.says("p1", m.Collected(Manifest(tests), hosts=True))
    commands += run.says("gw0", m.Ready(), m.Started(0)) + run.waits(5)
    assert len(only(c.Lease, commands)) == workers


def test_cpu_workers_never_have_more_threads_than_there_are_cores():
    run = Run(plan_of(gpus=0))
    launches = only(c.Launch, run.collects(*EIGHT_FILES) + run.waits(5))
    assert [launch.spawn.env["OMP_NUM_THREADS"] for launch in launches] == ["1"] * 4


def test_a_setup_whose_exports_are_unknown_fails_and_no_test_runs():
    run = Run(plan_of([replace(ONE_SUITE[0], setup=("source leaves.sh",))]))
    commands = run.play(e.Tick(RAM), e.Gone("p1", Exited(0), exported=None))
    assert (len(only(c.Launch, commands)), run.coordinator.is_done) == (1, True)
    [error] = [row for row in run.result().tests if row.outcome == "error"]
    assert "env=" in error.message


def test_a_crash_for_lack_of_memory_on_a_whole_device_still_gets_its_reruns():
    run = Run(plan_of())
    run.collects(A, reruns=Reruns(1))
    run.says("gw0", m.Ready(), m.Started(0))
    run.play(e.Gone("gw0", Exited(-6), OUT_OF_MEMORY))
    run.says("gw1", m.Ready(), *PASSED, m.ChunkDone(()), *LEAVES)
    assert run.outcomes() == [("flaky", 2)]
