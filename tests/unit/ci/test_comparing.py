"""Whose failure a pull request's verdict says it is, for each history of the default branch."""

from dataclasses import replace

import pytest
from support.fake_agent_tools import load
from support.made_results import made_result
from support.projects import Project

from nox_tiers.ci.comparing import compare_with_history
from nox_tiers.ci.handover import Gathered
from nox_tiers.ci.headline import headline
from nox_tiers.ci.plan import BuildPlan, PlannedJob
from nox_tiers.ci.verdict import judge_build
from nox_tiers.plan.job import JobKey
from nox_tiers.results.history.store import HistoryStore

JOB = PlannedJob(key="step", job=JobKey("l2", "engine", "h100"), suites=("engine",), reason="")
PLAN = BuildPlan(("l2",), (JOB,), base_commits=("base", "before"))
YOURS = "Fix your change: X, and not at your merge base."
WAIT = "Wait for a fix, then rebase: X, and at your merge base too."
REBASE = "Rebase: X, and at your merge base too. The default branch has the fix."
UNKNOWN = "Fix: X. Your merge base has no result, so the cause may be on the default branch."
DID_NOT_RUN = "Fix: X. That is new, or did not run at your merge base."


def write_build(store, number, commit, outcome):
    """The second test has this outcome. In any but a green build, another test did not run."""
    result = made_result(3)
    [run], [first, second, third] = result.runs, result.tests
    rows = [first] if outcome == "absent" else [first, replace(second, outcome=outcome)]
    rows.append(third if outcome == "passed" else replace(third, outcome="not_run"))
    info = replace(run.info, id=f"build-{number}", began=1e9 + number, commit=commit)
    result = replace(result, runs=(replace(run, info=info),), tests=tuple(rows))
    store.write_result(result, whole=outcome == "passed", in_ci=True)


@pytest.mark.parametrize(
    ("builds", "line"),
    [
        ("base:passed", YOURS),
        ("before:passed base:failed", WAIT),
        ("before:passed", UNKNOWN),
        ("after:passed", UNKNOWN),
        ("before:passed base:not_run", DID_NOT_RUN),
        ("before:passed base:absent", DID_NOT_RUN),
        ("before:failed", "Wait for a fix: X, and on the default branch too."),
        ("base:failed after:passed", REBASE),
        ("base:failed after:absent", WAIT),
        ("base:failed before:passed", WAIT),
        ("ancient:passed base:failed ancient:passed", WAIT),
        ("base:failed after:passed base:failed", REBASE),
        ("base:failed after:passed last:failed after:passed", WAIT),
    ],
)
def test_only_what_the_history_proves_is_claimed(tmp_path, builds, line):
    project = load(Project(tmp_path).root)
    store = HistoryStore.of(project, {"NOX_TIERS_HISTORY": str(tmp_path / "store")}, pytest.fail)
    for number, build in enumerate(builds.split()):
        write_build(store, number, *build.split(":"))
    result = judge_build(Gathered(PLAN, [made_result(3, failing=[1])]))
    comparison = compare_with_history(store, project, PLAN, result, project.root)
    failure = f"{result.tests[1].id} fails in the step step"
    assert headline(replace(result, comparison=comparison), PLAN) == line.replace("X", failure)


@pytest.mark.parametrize("tier", ["l2", "l3"])
@pytest.mark.parametrize("failure", ["tests", "tests/test_0_0_0.py", "engine::setup"])
def test_a_failure_of_many_tests_last_passed_where_any_of_them_did(tmp_path, failure, tier):
    project = load(Project(tmp_path).root)
    store = HistoryStore.of(project, {"NOX_TIERS_HISTORY": str(tmp_path / "store")}, pytest.fail)
    write_build(store, 0, "base", "passed")
    result = made_result(1, failing=[0])
    result = replace(result, tests=(replace(result.tests[0], id=failure, tier=tier),))
    comparison = compare_with_history(store, project, PLAN, result, project.root)
    assert comparison.last_passed == {failure: "base"}
