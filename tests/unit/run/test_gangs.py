"""How a gang answers for its members, played from lists of events."""

import random
from pathlib import Path

import pytest

from nox_tiers.host.processes.orders import End, Exited, Spawn, describe_exit
from nox_tiers.plan.manifest import KnownOutcome, Manifest
from nox_tiers.plan.manifest import Test as Collected
from nox_tiers.project.specs import NOX_PYTHON
from nox_tiers.results.outcomes import FAILING, PASSING
from nox_tiers.run import messages as m
from nox_tiers.run.commands import Launch, Layout, Send, Stop
from nox_tiers.run.events import Gone, Said
from nox_tiers.run.gangs.gang import Gang
from nox_tiers.run.gangs.members import members_of
from nox_tiers.run.gangs.merging import merged_manifest, merged_outcome
from nox_tiers.run.gangs.ranks import Ranks

A, B = m.Task("a", "file"), m.Task("b", "file")
PASSED, FAILED = m.Finished("passed"), m.Finished("failed", "E   the cause")


def members(ranks=2, hosts=(), argv=(), nodes=1, **env):
    env = {"COVERAGE_FILE": "data", "OMP_NUM_THREADS": "4", **env}
    spawn = Spawn(env, ".", None if argv else "worker", argv, unset=("PYTHONHASHSEED",))
    masks = tuple({"MASK": str(node)} for node in range(1 if hosts else nodes))
    layout = Layout(ranks, masks, hosts, 1)
    launch = Launch("gw0", "gw0.log", spawn, NOX_PYTHON, {"PYTHONHASHSEED": "7"}, layout=layout)
    return members_of(launch, lambda: 1234, lambda host, gpus: ["srun", host, str(gpus)])


def take(gang, kind):
    """Empty the outbox, and return what was in it of one kind."""
    answers, gang.outbox = gang.outbox, type(gang.outbox)()
    return [answer for answer in answers if isinstance(answer, kind)]


def said(gang):
    return [answer.message for answer in take(gang, Said)]


def wait(gang, seconds):
    for _ in range(round(seconds * 10)):
        gang.tick()


@pytest.fixture
def gang():
    """Two ranks that are in the first of two tests."""
    ranks = Ranks("gw0", members())
    ranks.send(m.RunTasks((A, B), None, is_sure=True, ends_chunk=True))
    assert [order.message for order in take(ranks, Send)] == [m.RunTasks((A,), B, True)] * 2
    for rank in (0, 1):
        ranks.hear(rank, m.Started(0))
    assert said(ranks) == [m.Started(0)]
    return ranks


def end_all(gang):
    for rank in (0, 1):
        gang.gone(rank, Gone("", Exited(-6), f"stack of {rank}"))


def test_no_rank_gets_the_next_test_before_all_have_ended_this_one(gang):
    gang.hear(0, PASSED)
    wait(gang, 100)
    assert not gang.outbox
    gang.hear(1, PASSED)
    assert [order.message for order in take(gang, Send)] == [m.RunTasks((B,), None, True, True)] * 2


def test_ranks_get_a_test_only_once_it_is_sure_what_follows_it():
    ranks = Ranks("gw0", members())
    ranks.send(m.RunTasks((A,), B))
    assert [answer.message for answer in ranks.outbox] == [m.WhatNext(1)]
    ranks.outbox.clear()
    ranks.send(m.RunTasks((), None, is_sure=True, ends_chunk=True))
    assert [order.message for order in take(ranks, Send)] == [
        m.RunTasks((A,), None, True, True)
    ] * 2


def test_a_gang_is_in_its_test_until_every_rank_has_got_to_the_session_fixtures(gang):
    gang.hear(0, m.SessionEnds())
    assert not said(gang)
    gang.hear(1, m.SessionEnds())
    assert said(gang) == [m.SessionEnds()]


def test_finish_waits_for_the_running_test_and_drops_the_next(gang):
    gang.send(m.Finish(0))
    gang.hear(0, PASSED)
    assert not gang.outbox
    gang.hear(1, PASSED)
    assert [order.message for order in take(gang, Send)] == [m.Finish(0)] * 2


def test_after_a_failure_all_ranks_wait_for_the_answer(gang):
    gang.hear(1, FAILED)
    gang.hear(0, PASSED)
    assert not take(gang, Send)
    gang.send(m.Proceed())
    proceed, *tasks = take(gang, Send)
    assert proceed == Send("gw0-rank1", m.Proceed())
    assert len(tasks) == 2
    wait(gang, 100)
    assert not gang.outbox


@pytest.mark.parametrize(
    ("outcomes", "seconds"),
    [(["failed"], 5), (["skipped"], 10), (["xfailed"], 10)],
)
def test_ranks_that_do_not_follow_a_failure_or_a_skip_are_ended_and_the_test_fails(
    gang, outcomes, seconds
):
    for rank, outcome in zip((1, 0), outcomes, strict=False):
        gang.hear(rank, m.EarlyOutcome(outcome, f"words of {rank}"))
    wait(gang, seconds - 0.2)
    assert not gang.outbox
    wait(gang, 0.4)
    assert Stop("gw0-rank0", End("dump_stacks")) in take(gang, Stop)
    end_all(gang)
    finished, ended = said(gang)
    assert (finished.outcome, ended) == ("failed", m.RanksEnded())
    assert "rank 1" in finished.message.partition("\n")[0]


def test_ranks_that_all_skip_may_take_long_to_tear_down(gang):
    for rank in (0, 1):
        gang.hear(rank, m.EarlyOutcome("skipped", ""))
    wait(gang, 100)
    assert not gang.outbox


@pytest.mark.parametrize("last_words", [[], [m.Done(0, 2)]])
def test_a_rank_that_leaves_with_0_ends_the_others(gang, last_words):
    for message in last_words:
        gang.hear(1, message)
    gang.gone(1, Gone("", Exited(0)))
    assert take(gang, Stop) == [Stop("gw0-rank0", End("interrupt"))]
    gang.hear(0, PASSED)
    gang.gone(0, Gone("", Exited(0)))
    *messages, gone = gang.outbox
    assert [answer.message for answer in messages] == last_words
    assert gone.exited == Exited(0, where="rank 1")


@pytest.mark.parametrize(
    "outcomes", [("failed", "failed"), ("failed", "passed"), ("xfailed", "passed")]
)
def test_teardowns_get_a_minute_and_a_failure_is_shown_meanwhile(gang, outcomes):
    for rank, outcome in enumerate(outcomes):
        gang.hear(rank, m.EarlyOutcome(outcome, "the cause"))
    wait(gang, 6)
    assert ["the cause" in shown.message for shown in said(gang)] == [True] * ("failed" in outcomes)
    wait(gang, 53)
    assert not gang.outbox
    wait(gang, 2)
    assert take(gang, Stop)


@pytest.mark.parametrize("outcome", ["error", "skipped"])
def test_an_import_that_goes_wrong_on_one_rank_is_not_waited_for(outcome):
    gang = Ranks("p1", members())
    for rank in (1, 0):  # All ranks skip the first file, though one gets there much later.
        gang.hear(rank, m.Collecting("test_0.py", 0))
        gang.hear(rank, m.EarlyOutcome("skipped", "", "test_0.py"))
        wait(gang, 100)
    for rank in (0, 1):
        gang.hear(rank, m.Collecting("test_a.py", 0))
    gang.hear(1, m.EarlyOutcome(outcome, "the cause", "test_a.py"))
    gang.hear(1, m.Collecting("test_b.py", 0))
    assert not take(gang, Stop)
    wait(gang, 10.2)
    end_all(gang)
    *_, file, gone = gang.outbox
    assert file.message.file == "test_a.py"
    assert describe_exit(gone.exited) == "failed or skipped on rank 1 alone, and was ended"
    assert gone.output.endswith("the cause")


def test_each_rank_gets_its_own_model(gang):
    gang.hear(1, m.ModelWanted("one"))
    gang.hear(0, m.ModelWanted("other"))
    assert said(gang) == [m.ModelWanted("one")]
    gang.send(m.ModelReply("one"))
    assert [*gang.outbox] == [
        Send("gw0-rank1", m.ModelReply("one")),
        Said("gw0", m.ModelWanted("other")),
    ]


def test_ranks_get_their_own_names_and_seeds():
    gang = Ranks("gw0", members())
    run = m.PytestRun(Path(), (), (), (), (), (), "part", 1, Path())
    gang.send(m.Work(run, "gw0", alone=True, seed="s"))
    works = [order.message for order in take(gang, Send)]
    assert all(
        len({*values}) == 2
        for values in zip(*((w.name, w.seed, w.run.seed) for w in works), strict=True)
    )


def test_a_test_passes_only_if_no_rank_fails_or_skips_alone():
    chance = random.Random(0)
    for _ in range(500):
        outcomes = chance.choices(
            ["passed", "failed", "error", "skipped", "xfailed", "not_run"], k=3
        )
        merged = merged_outcome({str(rank): m.Finished(each) for rank, each in enumerate(outcomes)})
        if FAILING & {*outcomes} or 0 < outcomes.count("skipped") < 3:
            assert merged.outcome in FAILING
        assert (merged.outcome in PASSING) == ({*outcomes} <= PASSING)


def test_what_only_some_ranks_collect_or_import_is_an_error():
    both, extra = Collected("a::both", "a"), Collected("b::extra", "b")
    skip, error = KnownOutcome("b", "skipped", ""), KnownOutcome("c", "error", "ImportError")
    merged = merged_manifest(
        {"rank 0": Manifest((both,), (skip,)), "rank 1": Manifest((both, extra), (error,))}
    )
    assert merged.tests == (both,)
    outcomes = {known.id: known.outcome for known in merged.known_outcomes}
    assert outcomes == dict.fromkeys(["b", "b::extra", "c"], "error")


@pytest.mark.parametrize("ends", [(0, 0), (0, 3), (3, 0), (0, None)])
def test_a_command_ends_as_its_first_failing_node(ends):
    gang = Gang("gw0", members(None, argv=("bash",), nodes=2))
    for node, status in enumerate(ends):
        assert not take(gang, Gone)
        gang.gone(node, Gone("", Exited(status)))
    [gone] = take(gang, Gone)
    assert gone.exited.status == next((status for status in ends if status != 0), 0)


def test_members_are_told_their_places():
    ranks = members(2, hosts=("n1", "n2"), NOX_TIERS_PORT="100")
    assert [rank.host for rank in ranks] == ["", "", "n2", "n2"]
    last = ranks[3].launch.env | ranks[3].launch.spawn.env
    wanted = {"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "NODE_RANK": "1", "NNODES": "2"}
    wanted |= {"MASTER_ADDR": "n1", "MASTER_PORT": "115", "OMP_NUM_THREADS": "2"}
    assert last.items() >= wanted.items()
    assert len({rank.launch.env["PYTHONHASHSEED"] for rank in ranks}) == 4
    first, watcher = members(None, hosts=("n1", "n2"))
    assert first.launch.spawn.env["NOX_TIERS_ON_NODE_1"] == "srun n2 1 env NODE_RANK=1"
    assert watcher.only_watches
