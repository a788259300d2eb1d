import pytest

from nox_tiers.errors import UserError
from nox_tiers.plan.timings import learning
from nox_tiers.results.result import HostUse, Result, Row, Run, RunInfo, Span


def result(*tests):
    rows = [
        Row(f"t.py::{name}", "l2", "s", hardware, 0, outcome, 1, seconds, fixture_seconds=fixtures)
        for name, hardware, outcome, seconds, fixtures in tests
    ]
    return Result(1, "passed", (), tuple(rows))


@pytest.fixture
def root(tmp_path):
    for name in (".nox-tiers", "sessions"):
        (tmp_path / name).mkdir()
    return tmp_path


def learned(root, hardware="gpu"):
    return learning.read_learned(root).hardware[hardware].files["t.py"]


def test_a_shared_fixture_is_charged_to_the_file_and_not_to_its_first_test(root):
    learning.learn(root, result(("a", "gpu", "passed", 31, 30), ("b", "gpu", "passed", 2, 0)))
    assert (learned(root).setup, learned(root).tests) == (30, {"a": 1, "b": 2})


def test_each_group_has_its_own_times_and_a_failure_is_not_timed(root):
    learning.learn(root, result(("a", "gpu", "passed", 5, 0), ("a", "cpu", "passed", 50, 0)))
    learning.learn(root, result(("a", "gpu", "failed", 0.1, 0), ("a", "cpu", "timed_out", 900, 0)))
    assert (learned(root).tests, learned(root, "cpu").tests) == ({"a": 5}, {"a": 50})


def test_a_narrow_run_moves_its_own_times_and_keeps_the_others(root):
    learning.learn(root, result(("a", "gpu", "passed", 10, 0), ("b", "gpu", "passed", 7, 0)))
    learning.learn(root, result(("a", "gpu", "passed", 20, 0)))
    assert 10 < learned(root).tests["a"] <= 20
    assert learned(root).tests["b"] == 7


def test_a_files_demand_shrinks_only_after_a_run_of_most_of_its_tests(root):
    def demand_after(**devices):
        rows = tuple(
            Row(f"t.py::{name}", "l2", "s", "gpu", 0, "passed", 1, 1, devices=tuple(labels))
            for name, labels in devices.items()
        )
        learning.learn(root, Result(1, "passed", (), rows))
        return learned(root).devices

    assert demand_after(a="0", b="0", c="0123") == 4
    assert demand_after(a="0") == 4
    assert demand_after(a="0", b="0", c="01") == 2


@pytest.mark.parametrize(
    "text",
    ["", "<<<<<<< HEAD", "[]", '{"format": 99}', '{"hardware": {"g": {"starts": {"s": -1}}}}'],
)
def test_damaged_timings_are_named_if_committed_and_learned_again_if_not(root, text):
    (root / "sessions/timings.json").write_text(text)
    with pytest.raises(UserError, match=r"timings\.json"):
        learning.read_committed(root)
    (root / ".nox-tiers/timings.json").write_text(text)
    learning.learn(root, result(("a", "gpu", "passed", 5, 0)))
    assert learned(root).tests == {"a": 5}


def test_a_workers_imports_are_learned_apart_from_its_session_fixtures(root):
    row = Row("t.py::a", "l2", "s", "gpu", 0, "passed", 1, 61, worker="gw0", session_seconds=60)
    span = Span("start", 1, 6, "t.py", "l2", "s", "gpu", "gw0")
    run = Run(RunInfo("id", 0, "", (), ()), 70, interrupted=False, spans=(span,))
    learning.learn(root, Result(1, "passed", (), (row,), runs=(run,)))
    group = learning.read_learned(root).hardware["gpu"]
    assert (group.starts, group.imports) == ({"s": 65}, {"s": 5})


def test_a_file_needs_the_cores_that_it_waited_for_too(root):
    row = Row("t.py::a", "l2", "s", "gpu", 0, "passed", 1, 12, fixture_seconds=4)
    span = Span("run", 0, 12, "t.py", "l2", "s", "gpu", "gw0", host_use=HostUse(3, 9, 1 << 30))
    run = Run(RunInfo("", 0, "", (), ()), 12, interrupted=False, spans=(span,))
    learning.learn(root, Result(1, "passed", (), (row,), runs=(run,)))
    file = learned(root)
    assert (file.tests, file.setup, file.cores, file.ram) == ({"a": 8}, 4, 1, 1 << 30)
