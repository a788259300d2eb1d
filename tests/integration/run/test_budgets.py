"""What counts against a budget, and what going over it does."""

import time

import pytest
from support.projects import wait_until
from support.witness import Witness, assert_passed, assert_refused


@pytest.fixture
def witness(project):
    return Witness(project)


def test_collection_counts_against_a_strict_budget_which_lets_the_run_finish(project, witness):
    project.declare('l2 = Tier("l2", budget="0.5s", over_budget="fail")')
    witness.write("tests/test_a.py", test_a="", test_b="")
    project.write("tests/test_slow_import.py", "import time\ntime.sleep(1)")
    run = project.run()
    assert_refused(run, "budget")
    assert run.result["status"] == "over_budget"
    assert run.result["tiers"][0]["seconds"] >= 1
    assert witness.take_names() == ["test_a", "test_b"]


def test_going_over_warns_by_default_and_waiting_for_a_lease_does_not_count(project, witness):
    project.devices("1xH100:80GiB")
    project.declare('l2 = Tier("l2", budget="0.1s")')
    hold = "signal('held'); wait_for(lambda: os.path.exists('go'))"
    witness.write("tests/test_a.py", test_holder=("", hold), test_waiter="")
    first = project.start("l2", "-k", "holder")
    wait_until(lambda: list(witness.folder.glob("held.*")))
    second = project.start("l2", "-k", "waiter")
    wait_until(lambda: "waiting" in second.output.lower())
    time.sleep(1)
    project.write("go", "")
    over_budget = first.wait()
    assert_passed(over_budget)
    assert over_budget.result["status"] == "passed"
    assert "but over budget" in over_budget.stdout
    result = second.wait().result
    [tier] = result["tiers"]
    assert tier["waits"]["lease"] >= 0.9
    assert tier["seconds"] <= result["runs"][0]["seconds"] - 0.9
