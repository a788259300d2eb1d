"""A history store in a folder, and what is made of it. test_history.py has real runs, and S3."""

import gzip
import json
import os
import threading
import time
from dataclasses import replace
from unittest import mock

import pytest
from support.fake_agent_tools import call, load
from support.made_results import made_result
from support.projects import Project

from nox_tiers.cli.running.folders import write_reports
from nox_tiers.errors import UserError
from nox_tiers.results.comparing import compare, heading
from nox_tiers.results.conditions import Installed
from nox_tiers.results.history import local
from nox_tiers.results.history.access import write_run
from nox_tiers.results.history.files import name_at
from nox_tiers.results.history.store import HistoryStore
from nox_tiers.results.history.summaries import is_whole, summary_of
from nox_tiers.results.history.trends import trends_of
from nox_tiers.results.page.document import report_html
from nox_tiers.results.result import Selected

DAY, NOW = 86400, time.time()


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    made.declare("""
        l2 = Tier("l2", budget="10m")
        h100 = Hardware("h100", accelerator="H100", queue="gpu", cost="$3600/h")
        engine = Suite("engine", parts=[Command("true")], owners=["@engine"])
        history = History("store", keep="30 days")
    """)
    return made


@pytest.fixture
def told():
    return []


@pytest.fixture
def store(project, told):
    return HistoryStore.of(load(project.root), {}, told.append)


def build(number, *, seconds=420, code=None, failing=(), file="a", **more):
    result = made_result(1, failing=failing)
    [run], [row], [tier] = result.runs, result.tests, result.tiers
    facts = {"id": f"run-{number}", "commit": f"c{number}", "code": code or str(number)}
    info = replace(run.info, began=NOW + number, **facts, **more)
    return replace(
        result,
        runs=(replace(run, info=info, seconds=seconds),),
        tests=(replace(row, id=f"{file}.py::test", run=info.id, message="a test's output"),),
        tiers=(replace(tier, seconds=seconds),),
    )


def write_result(store, *results):
    for result in results:
        store.write_result(result, whole=True, in_ci=True)


def known_files(store):
    return set(store.latest_snapshot().timings.hardware["h100"].files)


@pytest.mark.parametrize("shelf", ["results", "snapshots"])
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (gzip.compress(b'{"format": 1, "timings": {')[:-9], "damaged"),
        (b"cos\nsystem\n(S'touch ran'\ntR.", "damaged"),
        (gzip.compress(b'{"format": 1, "timings": 3}'), "damaged"),
        (gzip.compress(b'{"format": 99}'), "later release"),
    ],
    ids=["cut short", "a pickle", "another shape", "newer"],
)
def test_a_bad_file_costs_a_warning_and_nothing_else(project, store, told, shelf, data, words):
    write_result(store, build(0, file="a"))
    bad = project.root / "store" / shelf / name_at(time.time())
    bad.parent.mkdir(parents=True, exist_ok=True)
    bad.write_bytes(data)
    write_result(store, build(1, file="b"))
    assert known_files(store) == {"a.py", "b.py"}
    assert words in told[0]
    assert bad.read_bytes() == data


def test_what_a_killed_writer_left_is_ignored_or_learned_by_the_next(project, store, told):
    write_result(store, build(0, file="a"), build(1, file="b"))
    latest = max((project.root / "store/snapshots").rglob("*.gz"))
    latest.rename(f"{latest}.part").write_bytes(b"\x1f")
    assert known_files(store) == {"a.py"}
    write_result(store, build(2, file="c"))
    assert (known_files(store), told) == ({"a.py", "b.py", "c.py"}, [])


def test_old_days_go_and_nothing_else_does_and_no_output_is_kept(project, store):
    old = project.write(f"store/results/{name_at(time.time() - 32 * DAY)}", "")
    others = project.write("store/results/notes.txt", "")
    write_result(store, build(0))
    assert (old.exists(), others.exists()) == (False, True)
    stored = [gzip.decompress(file.read_bytes()) for file in project.root.rglob("*.gz")]
    assert len(stored) == 3
    assert all(json.loads(each)["format"] == 1 and b"test's output" not in each for each in stored)


def test_a_name_from_the_future_does_not_stay_the_latest(project, store, told):
    project.write(f"store/snapshots/{name_at(time.time() + DAY)}", "")
    write_result(store, build(0))
    assert (known_files(store), told) == ({"a.py"}, [])


def trends(project):
    return json.loads(call(project, "report", "--history", "--json").stdout)


def test_a_jump_is_found_at_its_commit_and_noise_is_none(project, store):
    times = [420, 410, 500, 425, 415, 430, 540, 555, 535, 610, 545]
    write_result(store, *(build(at, seconds=seconds) for at, seconds in enumerate(times)))
    [tier] = trends(project)["tiers"]
    assert [point["seconds"] for point in tier["points"]] == times
    assert [(jump["previous_commit"], jump["commit"]) for jump in tier["jumps"]] == [("c5", "c6")]
    text = call(project, "report", "--history").stdout
    assert "over budget in 1 of 11" in text
    assert "jumped from 7m05s to 9m05s" in text


def test_flaky_is_failing_and_passing_on_one_code_and_costs_its_job(project, store):
    name = "<b>'x'"
    write_result(store, build(0, code="x", failing=[0], file=name), build(1, code="x", file=name))
    write_result(store, build(2, failing=[0], file="fixed"), build(3, file="fixed"))
    write_result(store, build(0, code="x", failing=[0], file=name))  # its verdict ran again
    found = trends(project)
    [flaky] = found["flaky"]
    assert (flaky["failures"], flaky["minutes"], flaky["owners"]) == (1, 7, ["@engine"])
    assert eval(flaky["quarantine"], {"Quarantine": lambda test, **_: test}) == f"{name}.py::test"
    for kind, named in (("by_suite", "engine"), ("by_queue", "gpu")):
        [cost] = found[kind]
        assert cost["name"] == named
        assert (cost["money"], cost["device_hours"]) == pytest.approx((4 * 420, 16 * 420 / 3600))
    page = (project.root / ".nox-tiers/history.html").read_text()
    assert (page.count("<circle"), "<b>" in page) == (4, False)


@pytest.mark.parametrize(
    "damage",
    [{"number": 1e300}, {"number": NOW * 1000}, {"number": 1, "seconds": float("nan")}],
    ids=["far off", "milliseconds", "not a number"],
)
def test_an_impossible_time_costs_a_warning(project, store, damage):
    write_result(store, build(0, file="a"), build(**damage, file="b"))
    shown = call(project, "report", "--history")
    assert "1 run since" in shown.stdout
    assert "damaged" in shown.stderr
    assert known_files(store) == {"a.py"}


def test_a_folder_under_a_snapshots_name_is_passed_over(project, store, told):
    write_result(store, build(0))
    (project.root / "store/snapshots" / name_at(time.time())).mkdir(parents=True)
    assert known_files(store) == {"a.py"}
    assert "damaged" in told[0]


def test_no_argument_is_stored_and_runs_are_still_told_apart_by_them(project, store):
    one = {"pytest_args": ("--key=sesame",), "addopts": "--key sesame", "filters": ("-k sesame",)}
    write_result(store, build(0, code="x", failing=[0], **one))
    write_result(store, build(1, code="x", pytest_args=("--key=other",)))
    assert not any(b"sesame" in gzip.decompress(f.read_bytes()) for f in project.root.rglob("*.gz"))
    assert trends(project)["flaky"] == []
    write_result(store, build(2, code="x", **one))
    assert len(trends(project)["flaky"]) == 1


def ran_with(result, installed=Installed("3.12", "packages"), declared="one", **info):  # noqa: B008
    [run] = result.runs
    [job] = run.info.jobs
    info = replace(run.info, jobs=(replace(job, declarations={0: declared}),), **info)
    selected = Selected(*job.key, 0, (), installed=installed)
    return replace(result, runs=(replace(run, info=info, digests=(selected,)),))


@pytest.mark.parametrize(
    ("other", "is_flaky"),
    [
        ({}, True),
        ({"pytest_args": ("-x", "--tb=short"), "addopts": "-v"}, True),
        ({"addopts": "-Werror"}, False),
        ({"installed": Installed("3.12", "upgraded")}, False),
        ({"installed": Installed("3.13", "packages")}, False),
        ({"installed": None}, False),  # as in a result of an earlier release
        ({"declared": "another"}, False),
    ],
)
def test_only_a_pass_under_the_same_conditions_makes_a_failure_flaky(
    project, store, other, is_flaky
):
    failed, passed = build(0, code="x", failing=[0]), build(1, code="x")
    write_result(store, ran_with(failed), ran_with(passed, **other))
    assert len(trends_of(load(project.root), store.summaries(9), store.results).flaky) == is_flaky


def test_edited_code_is_no_base_and_a_local_run_displaces_none_of_ci(project, store):
    def base_after_local(number):
        with mock.patch.dict(os.environ, {"PATH": os.environ["PATH"]}, clear=True):
            write_run(load(project.root), build(number), None)
        base = store.base_among(["l2", "l3"])
        return base and base.runs[0].info.id

    project.write(".gitignore", "store\n__pycache__")
    project.git("init", "-qb", "main")
    project.git("add", ".")
    project.git("commit", "-qm", "first")
    edit = project.write("test_new.py", "")
    assert base_after_local(0) is None
    edit.rename(project.root / "output.log")
    assert base_after_local(1) == "run-1"
    project.write(".gitignore", "store\n__pycache__\nmore")
    assert base_after_local(2) == "run-1"
    project.git("commit", "-qam", "second")
    of_ci = build(3)
    write_result(store, replace(of_ci, tiers=(replace(of_ci.tiers[0], name="l3"),)))
    assert base_after_local(4) == "run-3"


@pytest.mark.parametrize(
    ("times", "commits"),
    [
        ([420, 425, 418, 430, 900, 422, *[540] * 8], ["c6"]),
        ([*[420] * 6, 540, 545, 60, *[545] * 7], ["c6"]),
        ([*[420] * 4, *[540] * 4, *[700] * 3], ["c4", "c8"]),
        ([*[420] * 6, 520], []),
        ([*[420] * 6, 900, 900, *[420] * 3], []),
        ([60, *[420] * 6], []),
        ([420, 60, *[420] * 6], []),
        ([420, 540] * 8, []),
    ],
)
def test_a_jump_bears_an_outlier_and_rests_on_no_single_run(project, times, commits):
    runs = (build(at, seconds=seconds) for at, seconds in enumerate(times))
    summaries = {str(at): summary_of(r, whole=True, in_ci=True) for at, r in enumerate(runs)}
    [tier] = trends_of(load(project.root), summaries, lambda _: {}).tiers
    assert [jump.commit for jump in tier.jumps] == commits


def without_import(result):
    return replace(
        result, tests=(replace(result.tests[0], id="a.py", outcome="error", attempts=0),)
    )


def test_a_run_with_a_file_that_did_not_import_is_not_whole():
    assert is_whole(build(0, failing=[0]))
    assert not is_whole(without_import(build(0)))


def test_local_runs_cost_nothing_once_ci_has_any(project, store):
    store.write_result(build(0, seconds=100), whole=True, in_ci=False)
    assert trends(project)["by_queue"][0]["money"] == pytest.approx(100)
    write_result(store, build(1))
    assert trends(project)["by_queue"][0]["money"] == pytest.approx(420)


def test_a_file_that_imports_again_is_fixed_and_has_not_vanished(project):
    found = compare(build(1), without_import(build(0)), "main", project.root)
    assert (found.mended, found.vanished) == (("a.py",), ())
    assert heading(replace(found, seconds_added=-0.01)) == "Against main, the tests take as long"


@pytest.mark.parametrize("other", [["DIR"], ["--against", "x"], ["--tier", "l2"], ["--github"]])
def test_history_refuses_what_it_would_ignore(project, other):
    with pytest.raises(UserError, match=f"does not go with {other[0]}"):
        call(project, "report", "--history", *other)


def test_the_chart_has_each_runs_own_budget(project, store):
    for at, budget in enumerate([300, 300, None, 600]):
        run = build(at)
        write_result(store, replace(run, tiers=(replace(run.tiers[0], budget_seconds=budget),)))
    trends(project)
    page = (project.root / ".nox-tiers/history.html").read_text()
    assert (page.count(">budget 5m<"), page.count(">budget 10m<")) == (1, 1)


def test_the_page_offers_a_search_only_for_a_failure_that_followed_other_tests():
    assert report_html(made_result(9, failing=[0, 8])).count("DIR --find-polluter") == 1


def test_a_polluted_test_gets_a_search_and_no_quarantine(project, store):
    failed = build(0, code="x", failing=[0])
    first = replace(failed.tests[0], id="a.py::first", outcome="passed", start=0.5)
    write_result(store, replace(failed, tests=(first, *failed.tests)), build(1, code="x"))
    found = trends(project)
    assert (found["flaky"], found["polluted"][0]["suspects"]) == ([], ["a.py::first"])
    text = call(project, "report", "--history").stdout
    for shown in (text, (project.root / ".nox-tiers/history.html").read_text()):
        assert ("--find-polluter" in shown, "Quarantine(" in shown) == (True, False)


def test_a_test_that_always_fails_in_one_tier_is_not_flaky(project, store):
    failing = build(1, code="same", failing=[0])
    failing = replace(failing, tests=(replace(failing.tests[0], tier="l3"),))
    write_result(store, failing, build(2, code="same"))
    assert trends_of(load(project.root), store.summaries(9), store.results).flaky == ()


def test_a_checkout_without_git_to_ask_writes_nothing(project):
    project.git("init", "-qb", "topic")
    with mock.patch.dict(os.environ, {"PATH": ""}, clear=True):
        write_run(load(project.root), build(1), None)
    assert not (project.root / "store").exists()


def test_a_store_that_hangs_in_the_middle_of_a_report_does_not_keep_it_from_exiting(project, store):
    write_result(store, build(1))
    script = (
        "import sys, threading, nox.__main__\n"
        "from nox_tiers.results.history.files import StoreFiles\n"
        "StoreFiles.read_packed = lambda *_: threading.Event().wait()\n"
        "sys.argv[1:] = ['-s', 'report', '--', '--history']\n"
        "nox.__main__.main()"
    )
    done = project.python("-c", script, env={"NOX_TIERS_HISTORY_TIMEOUT": "1s"})
    assert (done.returncode, "gave no answer" in done.stderr) == (0, True), done.output


def with_row(result, test, outcome, attempts=0):
    row = replace(result.tests[0], id=test, outcome=outcome, attempts=attempts)
    return replace(result, tests=(*result.tests, row))


def failing_after(project, *results):
    summaries = {
        str(index): summary_of(result, whole=is_whole(result), in_ci=True)
        for index, result in enumerate(results)
    }
    trends = trends_of(
        load(project.root), summaries, lambda names: {name: results[int(name)] for name in names}
    )
    return [(test.id, test.commit, test.last_passed) for test in trends.failing]


def test_a_failure_that_kept_other_tests_from_running_is_listed_until_it_passes(project):
    red = [with_row(build(number, failing=[0]), "b.py::test", "not_run") for number in (1, 2)]
    assert failing_after(project, build(0), *red) == [("a.py::test", "c2", "c0")]
    narrowed = build(3, paths=("a.py",))
    assert [test for test, *_ in failing_after(project, build(0), *red, narrowed)] == ["a.py::test"]
    fixed = with_row(build(3), "b.py::test", "not_run")
    assert failing_after(project, build(0), *red, fixed) == []


@pytest.mark.parametrize("test", ["tests/a.py", "tests", "engine::setup", "engine::part 0"])
def test_a_failure_of_a_whole_file_or_suite_last_passed_when_its_tests_did(project, test):
    def broken(number):
        result = build(number)
        return replace(result, tests=with_row(result, test, "error").tests[1:])

    green = build(0, file="tests/a")
    assert failing_after(project, green, broken(1), broken(2)) == [(test, "c2", "c0")]
    fixed = with_row(build(3, file="tests/a"), "b.py::test", "not_run")
    assert failing_after(project, green, broken(1), fixed) == []


def test_a_failed_attempt_of_a_job_that_was_retried_is_not_listed_as_failing(project):
    first_job, attempt, retry = build(0, file="b"), build(1, failing=[0]), build(2)
    final = replace(retry, runs=(*first_job.runs, *retry.runs))
    assert failing_after(project, with_row(attempt, "c.py::test", "not_run"), final) == []


def test_two_runs_are_compared_and_only_the_default_branch_writes(project):
    before = with_row(build(0, failing=[0]), "b.py::test", "passed", 1)
    after = with_row(build(1), "b.py::test", "passed", 1)
    after = replace(after, tests=tuple(replace(row, seconds=2.0) for row in after.tests))
    project.git("init", "-qb", "main")
    with mock.patch.dict(os.environ, {"PATH": os.environ["PATH"]}, clear=True):
        write_run(load(project.root), before, None)
        written = sorted(project.root.glob("store/**/*.gz"))
        project.git("switch", "-qc", "topic")
        write_run(load(project.root), after, None)
    assert sorted(project.root.glob("store/**/*.gz")) == written != []
    folders = [project.scratch / "before", project.scratch / "after"]
    for result, folder in zip([before, after], folders, strict=True):
        local.keep(project.root, result)
        write_reports(result, folder)
    report = call(project, "report", "--json", folders[1], "--against", folders[0])
    comparison = json.loads(report.stdout)["comparison"]
    assert comparison["mended"] == ["a.py::test"]
    assert [test["id"] for test in comparison["slower"]] == ["b.py::test"]
    assert trends(project)["runs"] == 2


def test_fifty_writers_in_a_folder_lose_nothing(store, told):
    store.patience, together = 60, threading.Barrier(50)

    def write(number):
        together.wait()
        replace(store).write_result(made_result(1, shard=number), whole=False, in_ci=True)

    threads = [threading.Thread(target=write, args=[number]) for number in range(50)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(known_files(store)), told) == (50, [])
