"""Workers that the timings call for import beside the controller, and change no outcome."""

import pytest
from support.coordinating import LEAVES, OUT_OF_MEMORY, PASSED, RAM, Run, only, plan_of

from nox_tiers.host.processes.orders import Exited
from nox_tiers.host.processes.resources import Resources
from nox_tiers.plan.estimates import Estimates
from nox_tiers.plan.manifest import Demand, KnownOutcome, Manifest, Traits
from nox_tiers.plan.manifest import Test as Collected
from nox_tiers.plan.scheduling.state import Others
from nox_tiers.plan.timings.format import FileTimings, HardwareTimings, Timings
from nox_tiers.plan.timings.learning import absorb_result
from nox_tiers.project.specs import PytestSpec, SuiteSpec
from nox_tiers.results.result import Fault, Note
from nox_tiers.run import commands as c
from nox_tiers.run import events as e
from nox_tiers.run import messages as m
from nox_tiers.units import GIB
from nox_tiers.usage.choice import Choice

FILES = ["tests/test_a.py", "tests/test_b.py"]
NO_TRAITS = Traits()
WORKERS = ["gw0", "gw1"]
CONFIGURED = m.Configured({"RUN": "7"}, uncaptured=False)
FOUND = m.Found(frozenset(f"{file}::test_it" for file in FILES), frozenset())


def timed_run(devices=1, seconds=60, request=None, gpus=2, choices=None, counts=(), **settings):
    """Return a run on two cards, whose two files have timings."""
    files = {file: FileTimings(tests={"test_it": seconds}, devices=devices) for file in FILES}
    group = HardwareTimings({"s": 5}, files, {"s": 5}, counting_devices=list(counts))
    timings = Timings(hardware={"local": group})
    suite = SuiteSpec("s", parts=(PytestSpec(("tests",)),), **settings)
    run = Run(plan_of([suite], gpus=gpus, learned=timings, request=request, choices=choices or {}))
    run.play(e.Tick(RAM))
    return run


def collected(devices=1, env=CONFIGURED.env, traits=NO_TRAITS, **fields):
    tests = tuple(
        Collected(f"{file}::test_it", file, Demand(devices), traits=traits) for file in FILES
    )
    return m.Collected(Manifest(tests, env=env), hosts=True, seen=m.Seen(), **fields)


def launched(commands):
    return [launch.process for launch in only(c.Launch, commands)]


def sent(kind, commands):
    return [send.process for send in only(c.Send, commands) if isinstance(send.message, kind)]


def with_workers_waiting():
    run = timed_run()
    run.says("p1", CONFIGURED)
    for worker in WORKERS:
        run.says(worker, m.Collecting(FILES[0], 0), FOUND)
    return run


def runs_its_test(run, worker):
    run.says(worker, m.Ready(), *PASSED, m.ChunkDone(()))


def test_workers_start_with_a_lease_and_then_run_the_tests():
    run = timed_run()
    commands = run.says("p1", CONFIGURED)
    assert [dict(lease.memory) for lease in only(c.Lease, commands)] == [
        {0: 80 * GIB},
        {1: 80 * GIB},
    ]
    assert [launch.spawn.env["RUN"] for launch in only(c.Launch, commands)] == ["7", "7"]
    # The controller collects only once every worker has loaded its conftests.
    commands += run.says("gw0", m.Collecting(FILES[0], 0), FOUND) + run.waits(1)
    assert not sent(m.Proceed, commands)
    assert sent(m.Proceed, run.says("gw1", m.Collecting(FILES[0], 0)) + run.waits(1)) == ["p1"]
    assert not sent(m.Work, run.says("p1", collected()))

    commands = run.says("gw1", FOUND)
    assert sorted(sent(m.Work, commands)) == WORKERS
    assert not launched(commands)
    for worker in WORKERS:
        runs_its_test(run, worker)
    for worker in WORKERS:
        run.says(worker, *LEAVES)
    assert run.outcomes() == [("passed", 1)] * 2


@pytest.mark.parametrize(
    "how",
    [
        {"devices": 2},
        {"parallel": 1},
        {"exclusive": "host"},
        {"seconds": 0.1},
        {"request": {"pytest_args": ("-k", "test_a")}},
        {"request": {"pytest_args": ("-m", "slow")}},
    ],
    ids=str,
)
def test_no_worker_starts_early_if_it_would_be_the_only_one(how):
    commands = timed_run(**how).says("p1", CONFIGURED)
    assert not only(c.Lease, commands)
    assert sent(m.Proceed, commands) == ["p1"]


@pytest.mark.parametrize(("devices", "workers"), [(1, ["gw0"]), (2, [])])
def test_one_test_gets_an_early_worker_if_its_suite_counts_more_devices(devices, workers):
    run = timed_run(devices, request={"pytest_args": ("-k", "test_a")}, counts=["s"])
    assert launched(run.says("p1", CONFIGURED)) == workers


@pytest.mark.parametrize(("failed_files", "workers"), [([], []), (FILES, WORKERS)])
def test_the_guess_leaves_out_what_usage_will(failed_files, workers):
    failed = {f"{file}::test_that_failed" for file in failed_files}
    choice = Choice(left_out={f"{file}::test_it" for file in FILES}, failed=failed)
    run = timed_run(choices={("l2", "s", "local", 0): choice})
    assert launched(run.says("p1", CONFIGURED)) == workers


def test_a_guess_neither_waits_nor_queues_for_the_devices_of_another_run():
    run = timed_run()
    run.host = e.HostSeen(Others({0: 80 * GIB, 1: 80 * GIB}, present=True))
    commands = run.says("p1", CONFIGURED)
    assert not only(c.Lease | c.QueueFor, commands)
    assert sent(m.Proceed, commands) == ["p1"]


def test_workers_that_were_guessed_wrongly_end_their_sessions_and_make_way():
    run = with_workers_waiting()
    commands = run.says("p1", collected(devices=2))
    assert sent(m.Finish, commands) == WORKERS
    assert not only(c.Stop, commands)
    run.says("gw0", m.Ready(), m.TornDown(""), m.Done(1, 0), Exited(0))  # A hook objects.
    assert launched(run.says("gw1", m.Ready(), *LEAVES)) == ["gw2"]
    runs_its_test(run, "gw2")
    run.says("gw2", *PASSED, m.ChunkDone(()), *LEAVES)
    assert run.outcomes() == [("passed", 1)] * 2
    assert run.result().status == "passed"


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (m.Collected(Manifest(), hosts=True), "test_a.py::test_it was skipped or missing"),
        (collected(traits=Traits(skip="no data")), "skipped or missing in the controller"),
        (collected(env={"RUN": "7", "LATE": "1"}), "a conftest set LATE only in the controller"),
        (collected(has_new_xdist_hooks=True), "has hooks that set up workers"),
    ],
    ids=["missed test", "skipped test", "variable", "hook"],
)
def test_in_any_doubt_the_part_is_collected_again_alone(answer, reason):
    run = with_workers_waiting()
    assert [stop.process for stop in only(c.Stop, run.says("p1", answer))] == WORKERS
    assert reason in run.recorded(Note)[0].message
    for worker in WORKERS:
        run.says(worker, Exited(-2))
    [order] = [send.message for send in only(c.Send, run.says("p1", Exited(-2)))]
    assert not order.waits_for_workers
    assert launched(run.says("p2", collected())) == ["gw2", "gw3"]

    timings = Timings(hardware={"local": HardwareTimings({"s": 5}, {}, {"s": 5})})
    assert Estimates(timings, hardware="local").allows_early_workers("s")
    absorb_result(timings, run.result())
    assert not Estimates(timings, hardware="local").allows_early_workers("s")


@pytest.mark.parametrize(("gpus", "starts_over"), [(2, False), (0, True)])
def test_only_fewer_devices_excuse_a_test_that_a_worker_skips(gpus, starts_over):
    run = timed_run(gpus=gpus)
    run.says("p1", CONFIGURED)
    for worker in WORKERS:
        run.says(worker, m.Collecting(FILES[0], 0), m.Found(frozenset(), frozenset()))
    assert bool(only(c.Stop, run.says("p1", collected()))) == starts_over


BROKEN = KnownOutcome(FILES[0], "error", "the first import failed")
FOUND_BROKEN = m.Found(frozenset({f"{FILES[1]}::test_it"}), frozenset(), (BROKEN,))
COLLECTED_BROKEN = m.Collected(
    Manifest(collected().manifest.tests[1:], (BROKEN,), env=CONFIGURED.env), hosts=True
)


@pytest.mark.parametrize(
    ("gpus", "found", "first", "second", "faults"),
    [
        (2, [FOUND, FOUND], COLLECTED_BROKEN, collected(), 1),
        (2, [FOUND_BROKEN, FOUND], collected(), collected(), 1),
        (0, [FOUND_BROKEN, FOUND_BROKEN], collected(), collected(), 1),
        (2, [FOUND, FOUND], COLLECTED_BROKEN, COLLECTED_BROKEN, 0),
        (0, [FOUND_BROKEN, FOUND], collected(has_new_xdist_hooks=True), collected(), 0),
    ],
    ids=["controller", "one worker", "all devices", "has a row", "lacked a hook"],
)
def test_collecting_again_drops_no_failed_import(gpus, found, first, second, faults):
    run = timed_run(gpus=gpus)
    run.says("p1", CONFIGURED)
    for worker, message in zip(WORKERS, found, strict=True):
        run.says(worker, m.Collecting(FILES[0], 0), message)
    run.says("p1", first)
    for process in (*WORKERS, "p1"):
        run.says(process, Exited(-2))
    assert launched(run.says("p2", second))
    assert [BROKEN.message in fault.message for fault in run.recorded(Fault)] == [True] * faults


def test_an_import_that_fails_in_every_worker_with_fewer_devices_is_no_doubt():
    run = timed_run()
    run.says("p1", CONFIGURED)
    for worker in WORKERS:
        run.says(worker, m.Collecting(FILES[0], 0), FOUND_BROKEN)
    assert sorted(sent(m.Work, run.says("p1", collected()))) == WORKERS


def test_collecting_again_drops_no_crash_that_nothing_explains():
    run = timed_run()
    run.says("p1", CONFIGURED)
    run.says("gw0", m.Collecting(FILES[0], 0), FOUND)
    run.says("gw1", m.Collecting(FILES[0], 0), Exited(-11))
    run.says("p1", collected(traits=Traits(skip="no data")))
    for process in ("gw0", "p1"):
        run.says(process, Exited(-2))
    run.says("p2", collected())
    for worker in ("gw2", "gw3"):
        runs_its_test(run, worker)
    assert sorted(row.outcome for row in run.result().tests) == ["crashed", "passed"]


def test_workers_that_died_for_lack_of_a_late_hook_fail_no_test():
    run = timed_run()
    run.says("p1", CONFIGURED)
    for worker in WORKERS:
        run.says(worker, m.Collecting(FILES[0], 0), Exited(3))
    run.says("p1", collected(has_new_xdist_hooks=True), Exited(-2))
    run.says("p2", collected())
    for worker in ("gw2", "gw3"):
        runs_its_test(run, worker)
    assert [row.outcome for row in run.result().tests] == ["passed"] * 2


def test_a_worker_that_waits_is_not_taken_for_one_whose_tests_need_no_core():
    run = with_workers_waiting()
    for said in ([], [collected()]):  # The reading that comes with `Ready` also covers the wait.
        run.waits(1)
        run.says("p1", *said)
        run.play(e.UsageSeen(dict.fromkeys(WORKERS, Resources())))
    assert [run.coordinator._scheduler.worker(name).slot.cores for name in WORKERS] == [1, 1]


def test_a_variable_that_each_process_sets_for_itself_is_no_doubt():
    run = timed_run()
    run.says("p1", CONFIGURED)
    for worker in WORKERS:
        run.says(worker, m.Collecting(FILES[0], 0), FOUND._replace(variables=frozenset({"LATE"})))
    answer = collected(env={"RUN": "7", "LATE": "1", "MASTER_PORT": "29500"})
    assert sorted(sent(m.Work, run.says("p1", answer))) == WORKERS


@pytest.mark.parametrize(
    ("output", "outcome"), [("Segfault", "crashed"), (OUT_OF_MEMORY, "passed")]
)
def test_an_early_death_is_a_failure_unless_memory_ran_out(output, outcome):
    run = timed_run()
    run.says("p1", CONFIGURED)
    run.says("gw0", m.Collecting(FILES[0], 0), FOUND)
    run.says("gw1", m.Collecting(FILES[0], 0))
    run.play(e.Gone("gw1", Exited(-11), output))
    assert launched(run.says("p1", collected())) == ["gw2"]
    for worker in ("gw0", "gw2"):
        runs_its_test(run, worker)
    for worker in ("gw0", "gw2"):
        run.says(worker, *LEAVES)
    assert sorted(run.outcomes()) == sorted(
        [(outcome, 1 if outcome == "passed" else 2), ("passed", 1)]
    )


def test_an_import_that_ends_every_process_is_reported_once():
    run = timed_run()
    run.says("p1", CONFIGURED)
    run.says("gw0", m.Collecting(FILES[0], 0), Exited(-11))
    run.says("gw1", m.Collecting(FILES[0], 0))
    run.waits(1)
    commands = run.says("p1", m.Collecting(FILES[0], 0), Exited(-11))
    assert [stop.process for stop in only(c.Stop, commands)] == ["gw1"]
    run.says("gw1", Exited(-11))
    tests = (Collected(f"{FILES[1]}::test_it", FILES[1], Demand(2)),)
    run.says("p2", m.Collected(Manifest(tests), hosts=True))
    runs_its_test(run, "gw2")
    run.says("gw2", *LEAVES)
    run.says("p2", m.Done(1, 1), Exited(0))
    outcomes = {row.id: row.outcome for row in run.result().tests}
    assert outcomes == {FILES[0]: "crashed", tests[0].id: "passed"}
