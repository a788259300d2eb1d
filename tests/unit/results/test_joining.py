"""The one rule for joining results, as `report` and --resume apply it."""

from pathlib import Path

import pytest

from nox_tiers.errors import UserError
from nox_tiers.plan.job import JobKey
from nox_tiers.results.folders import read_folder
from nox_tiers.results.history.last_failed import read_failed, remember_failed
from nox_tiers.results.joining import merge
from nox_tiers.results.journal import Journal
from nox_tiers.results.result import (
    Ended,
    Fault,
    JobInfo,
    Result,
    Row,
    RunInfo,
    Selected,
    Span,
    TierInfo,
)
from nox_tiers.results.resuming import to_resume
from nox_tiers.results.verdict import judge_events
from nox_tiers.secrets.hiding import Secrets
from nox_tiers.storage import parse_json, to_json

PART = ("l2", "s", "cpu", 0)
A, B = "t.py::a", "t.py::b"


def info(began, *, budget=None, **fields):
    tiers, jobs = (TierInfo("l2", budget, "fail"),), (JobInfo(*PART[:3], {0: "tests"}),)
    return RunInfo(f"run-{began}", began, "", tiers, jobs, **{"code": "one"} | fields)


def events(run, outcomes, split=""):
    rows = [
        Row(t, *PART, o, int("::" in t and o != "not_run"), run=run.id) for t, o in outcomes.items()
    ]
    files = tuple({test.partition("::")[0] for test in outcomes if "::" in test})
    return [Selected(*PART, tuple(outcomes), split, imported=files), *rows]


def result(began, outcomes, *more, split="", **fields):
    run = info(began, **fields)
    return judge_events([run, *events(run, outcomes, split), *more, Ended(1)])


def merged(first, outcomes, **fields):
    return merge([result(2, outcomes, **fields), first])


def resumed(first, outcomes, *, split="", change=None, **fields):
    run = info(2, **fields)
    stored = parse_json(to_json(first).encode(), "out", Result, newest=1, remedy="")
    carried = to_resume(stored, run, Path(), "out", change)
    return judge_events([run, *carried, *events(run, outcomes, split), Ended(1)])


either_way = pytest.mark.parametrize("join", [merged, resumed])
NARROWED = {"paths": (A,)}


@either_way
@pytest.mark.parametrize(
    ("before", "now", "fields", "status"),
    [
        ({A: "failed", B: "passed"}, {A: "passed", B: "passed"}, {}, "passed"),
        ({A: "failed", B: "passed"}, {A: "passed"}, NARROWED, "failed"),
        ({A: "failed", B: "passed"}, {A: "passed"}, {"selects_by_usage": True}, "failed"),
        ({A: "not_run", B: "passed"}, {A: "passed"}, NARROWED, "passed"),
        ({A: "not_run", B: "not_run"}, {A: "passed"}, NARROWED, "error"),
        ({A: "passed", B: "failed"}, {A: "passed"}, {}, "failed"),
        ({A: "passed", B: "failed"}, {A: "passed", B: "skipped"}, {}, "failed"),
        ({A: "passed", B: "crashed"}, {A: "passed", B: "unavailable"}, {}, "failed"),
        ({A: "passed"}, {A: "failed"}, {}, "failed"),
        ({"t.py": "error"}, {A: "passed", B: "passed"}, {}, "passed"),
        ({"t.py": "error"}, {A: "passed"}, NARROWED, "failed"),
        ({"t.py": "error"}, {A: "passed"}, {"filters": ("-k a",)}, "failed"),
        ({"u.py": "error"}, {A: "passed"}, {}, "failed"),
        ({"tests": "not_run"}, {A: "passed"}, {}, "passed"),
        ({"tests": "not_run"}, {A: "passed"}, NARROWED, "error"),
    ],
)
def test_red_stays_red_until_its_cause_has_run_again(join, before, now, fields, status):
    assert join(result(1, before), now, **fields).status == status


@either_way
@pytest.mark.parametrize(
    ("cause", "budget"),
    [
        (Fault("a worker aborted at exit", part=PART), None),
        (Fault("a shard is missing"), None),
        (Span("run", 0, 100, "", *PART[:3]), 10),
    ],
    ids=["a part's fault", "a run's fault", "over budget"],
)
def test_what_is_no_tests_outcome_needs_all_tests_to_run_again(join, cause, budget):
    first = result(1, {A: "passed", B: "passed"}, cause, budget=budget)
    assert join(first, {A: "passed"}, **NARROWED, budget=budget).status != "passed"
    assert join(first, {A: "passed", B: "passed"}, budget=budget).status == "passed"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"code": "two"}, "the code has changed"),
        ({"pytest_args": ("-W", "error")}, "-W error"),
        ({"pytest_args": ("--ignore=t.py",)}, "--ignore t.py"),
        ({"pytest_args": ("--log-level=INFO",)}, "--log-level INFO"),
        ({"addopts": "-W error"}, "-W error"),
        ({"swaps": {"large": "tiny"}}, "--swap-model large=tiny"),
    ],
)
def test_rows_of_other_code_or_arguments_do_not_join(fields, cause):
    first = result(1, {A: "failed", B: "passed"})
    assert cause in merged(first, {A: "passed"}, **NARROWED, **fields).faults[0].message
    with pytest.raises(UserError, match=cause):
        resumed(first, {A: "passed"}, **fields)


@either_way
def test_a_failure_that_a_later_run_passes_is_flaky(join):
    [row] = join(result(1, {A: "failed"}), {A: "passed"}).tests
    assert (row.outcome, row.attempts) == ("flaky", 2)


@either_way
def test_options_that_change_no_outcome_may_differ(join):
    first = result(1, {A: "failed"}, pytest_args=("-x", "--html", "1.html", "-W", "error"))
    args = ("--tb=short", "-W", "error", "-vv", "--cov-report=xml:2.xml")
    assert join(first, {A: "passed"}, pytest_args=args).status == "passed"


def test_a_parts_fault_is_answered_where_lf_has_run_all_of_that_part():
    first = result(1, {A: "passed"}, Fault("a worker aborted at exit", part=PART))
    assert merged(first, {A: "passed"}, paths=("tests",)).status == "passed"


def test_a_whole_run_on_newer_code_takes_the_place_of_the_older():
    assert (
        merged(result(1, {A: "passed", B: "failed"}), {A: "passed"}, code="two").status == "passed"
    )


@pytest.mark.parametrize("step", ["", "l2_s"])
def test_shards_of_different_commits_are_not_green_and_both_are_named(step):
    shards = [
        result(
            at,
            {test: "passed"},
            shard_id=at,
            num_shards=2,
            code=test,
            commit=f"c0ffee{at}",
            step=step,
        )
        for at, test in enumerate([A, B])
    ]
    assert "c0ffee0, c0ffee1" in merge(shards).reason


def test_one_shard_does_not_answer_for_a_file_that_another_could_not_import():
    first = result(1, {"t.py": "error"}, shard_id=0, num_shards=2)
    assert merged(first, {A: "passed"}, shard_id=1, num_shards=2).status == "failed"


@either_way
@pytest.mark.parametrize("knows_it", [0, 1])
def test_a_test_is_the_same_whether_or_not_a_secret_in_its_id_was_known(join, knows_it):
    ids = ["t.py::a[s3cr3t-value]"] * 2
    ids[knows_it] = Secrets([{"API_KEY": "s3cr3t-value"}]).hide_in_id(ids[0])
    joined = join(result(1, {ids[0]: "failed"}), {ids[1]: "passed"})
    assert (joined.status, [row.id for row in joined.tests]) == ("passed", [ids[knows_it]])


def shards(began, *outcomes, split="apart"):
    return [
        result(began + index, of_shard, shard_id=index, num_shards=len(outcomes), split=split)
        for index, of_shard in enumerate(outcomes)
    ]


@pytest.mark.parametrize(
    "red",
    [
        [result(1, {A: "passed", B: "failed"})],
        shards(1, {A: "passed", B: "failed"}, {}, split="together"),
        shards(1, {}, {A: "passed", B: "failed"}, {}, split="together"),
    ],
    ids=["a whole run", "another number of shards", "another split of as many shards"],
)
def test_shards_that_part_a_test_from_its_polluter_replace_no_failure(red):
    green = shards(10, {A: "passed"}, {B: "passed"}, {})
    for joined in (merge([*red, *green]), merge([merge(red), merge(green)])):
        [row] = [row for row in joined.tests if row.id == B]
        assert (joined.status, row.outcome) == ("failed", "failed")
        assert "split into other shards" in row.message
    whole = result(20, {A: "passed", B: "passed"})
    assert merge([*red, *green, whole]).status == "passed"


@either_way
@pytest.mark.parametrize(("split", "outcome"), [("first", "flaky"), ("second", "failed")])
def test_a_shard_is_retried_only_by_the_same_shard_of_the_same_split(join, split, outcome):
    first = result(1, {B: "failed"}, num_shards=2, split="first")
    [row] = join(first, {B: "passed"}, num_shards=2, split=split).tests
    assert row.outcome == outcome


def test_a_shards_retry_does_not_clear_the_failure_of_a_whole_run():
    whole = result(1, {A: "passed", B: "failed"})
    attempts = [
        *shards(10, {A: "passed"}, {B: "failed"}),
        *shards(20, {A: "passed"}, {B: "passed"}),
    ]
    assert merge([whole, *attempts]).status == "failed"
    assert merge(attempts).status == "passed"


@pytest.mark.parametrize(
    "whole",
    [
        result(1, {A: "passed", B: "passed"}, Fault("a worker aborted at exit", part=PART)),
        result(1, {"t.py": "error"}),
    ],
    ids=["a part's fault", "a file that did not import"],
)
def test_shards_clear_nothing_else_that_failed_in_a_whole_run(whole):
    assert merge([whole, *shards(10, {A: "passed"}, {B: "passed"})]).status != "passed"


def test_after_a_change_resume_carries_failures_and_no_pass():
    first = result(1, {A: "passed", B: "failed"})
    carried = to_resume(first, info(2), Path(), "out", "x changed")
    assert [row.outcome for row in carried] == ["not_run", "failed"]
    assert carried[0].message == "no pass is carried forward, since x changed"


def test_lf_does_not_forget_a_failure_because_a_run_ignored_or_skipped_it(tmp_path):
    def failures_after(run, *, was_lf):
        remember_failed(tmp_path, run, was_lf=was_lf)
        return read_failed(tmp_path).of(JobKey(*PART[:3]))

    (tmp_path / ".nox-tiers").mkdir()
    both = [A, "u.py::b"]
    assert failures_after(result(1, dict.fromkeys(both, "failed")), was_lf=False) == both
    ignoring = result(2, {A: "skipped"}, paths=tuple(both), pytest_args=("--ignore=u.py",))
    assert failures_after(ignoring, was_lf=True) == both
    assert failures_after(result(3, {A: "skipped"}), was_lf=False) == []


def test_a_folder_that_is_missing_cut_short_or_garbled_is_never_green(tmp_path):
    with pytest.raises(UserError, match="nowhere"):
        read_folder(tmp_path / "nowhere")
    run = info(1)
    with Journal(tmp_path, Secrets([])) as journal:
        for event in (run, *events(run, {A: "passed", B: "failed"}), Ended(1)):
            journal.write(event)
    whole = to_json(read_folder(tmp_path))
    (tmp_path / "result.json").write_text(whole[:200])
    with pytest.raises(UserError, match="damaged"):
        read_folder(tmp_path)
    (tmp_path / "result.json").unlink()
    file = tmp_path / "events.jsonl"
    *before, failure, end = file.read_text().splitlines(keepends=True)
    file.write_text("".join(before) + failure[:30])
    assert read_folder(tmp_path).status == "interrupted"
    file.write_text("".join([*before, end]))
    assert read_folder(tmp_path).status == "error"


@pytest.mark.parametrize(
    ("at_start", "written", "later", "status"),
    [
        ({}, "out.txt", {"out.txt": "1"}, "passed"),
        ({}, "out/", {"out/": "1"}, "passed"),
        ({"golden.json": "1"}, "golden.json", {"golden.json": "1"}, "passed"),
        ({"golden.json": "1"}, "golden.json", {"golden.json": "2"}, "error"),
        ({"golden.json": "1"}, "golden.json", {}, "error"),
        ({"data/": "1"}, "data/", {"data/": "2"}, "error"),
        ({"data/a/golden.json": "1"}, "data/", {"data/": "2"}, "error"),
    ],
)
def test_shards_may_differ_only_in_files_that_a_run_created(at_start, written, later, status):
    run = info(1, num_shards=2, data=at_start)
    first = judge_events([run, *events(run, {A: "passed"}), Ended(1, written=(written,))])
    assert merged(first, {B: "passed"}, shard_id=1, num_shards=2, data=later).status == status
