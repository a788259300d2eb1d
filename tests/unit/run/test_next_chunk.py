"""A worker learns during its last test's teardown whether it goes on, and nox keeps its word."""

import pytest
from support.coordinating import LEAVES, PASSED, Run, only, plan_of

from nox_tiers.host.processes.orders import End, Exited
from nox_tiers.plan.manifest import Demand, Reruns
from nox_tiers.plan.scheduling.state import Others
from nox_tiers.run import commands as c
from nox_tiers.run import events as e
from nox_tiers.run import messages as m
from nox_tiers.units import GIB

A, B, C = (f"tests/test_{name}.py::test_it" for name in "abc")


def orders(commands):
    """Return the tests, the following test and the sureness of each order to run tests."""
    sent = only(m.RunTasks, [send.message for send in only(c.Send, commands)])
    return [
        ([task.identity for task in tasks], following and following.identity, is_sure)
        for tasks, following, is_sure, _ in sent
    ]


def in_first_test(*ids, **settings):
    run = Run(plan_of(**settings))
    run.collects(*ids, demand=Demand(1))
    assert orders(run.says("gw0", m.Ready(), m.Started(0))) == [([A], None, False)]
    return run


def test_the_promised_chunk_comes_next_and_the_last_is_known_as_such_at_once():
    run = in_first_test(A, B)
    assert orders(run.says("gw0", m.WhatNext(1))) == [([], B, True)]
    assert orders(run.says("gw0", m.Finished("passed"), m.ChunkDone(()))) == [([B], None, True)]
    run.says("gw0", *PASSED, m.ChunkDone(()), *LEAVES)
    assert run.outcomes() == [("passed", 1)] * 2


def test_a_long_test_keeps_no_chunk_from_a_worker_that_is_free_sooner():
    run = in_first_test(A, B, C, gpus=2)
    assert orders(run.says("gw1", m.Ready(), m.Started(0), m.WhatNext(1)))[-1] == ([], C, True)
    assert orders(run.says("gw0", m.WhatNext(1))) == [([], None, True)]
    commands = run.says("gw0", m.Finished("passed"), m.ChunkDone(()))
    assert only(c.Send, commands) == [c.Send("gw0", m.Finish(0))]


def test_a_question_that_an_order_on_its_way_will_answer_is_ignored():
    assert not orders(in_first_test(A, B).says("gw0", m.WhatNext(0)))


def test_a_worker_gets_no_further_chunk_if_another_run_waits_for_its_device():
    run = in_first_test(A, B)
    run.host = e.HostSeen(Others(wanted={0: 80 * GIB}, present=True))
    run.waits(0.5)
    assert orders(run.says("gw0", m.WhatNext(1))) == [([], None, True)]


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [([Exited(-11)], "crashed"), ([m.Finished("passed"), m.ChunkDone((7,)), *LEAVES], "passed")],
    ids=["a crash", "a leaked process"],
)
def test_a_worker_that_has_to_leave_gives_its_promised_chunk_back(ending, outcome):
    run = in_first_test(A, B)
    run.says("gw0", m.WhatNext(1), *ending)
    assert orders(run.says("gw1", m.Ready(), *PASSED, m.ChunkDone(()), *LEAVES))[0][0] == [B]
    assert run.outcomes() == [(outcome, 1), ("passed", 1)]


def test_the_session_fixtures_have_a_time_limit_of_their_own():
    run = in_first_test(A, B, tier={"test_timeout": 2})
    run.waits(1.5)
    run.says("gw0", m.SessionEnds())
    assert not only(c.Stop, run.waits(1.5))
    assert only(c.Stop, run.waits(1)) == [c.Stop("gw0", End("dump_stacks"))]


@pytest.mark.parametrize("failure", ["", "E   assert 1 == 2"])
def test_a_crash_of_the_session_fixtures_gets_no_rerun_and_hides_no_failure(failure):
    run = Run(plan_of())
    run.collects(A, reruns=Reruns(1))
    run.says("gw0", m.Ready(), m.Started(0), m.SessionEnds(failure), Exited(-11))
    assert run.outcomes() == [("crashed", 1)]
    [row] = run.result().tests
    assert "in the teardown of session fixtures" in row.message
    assert failure in row.message
