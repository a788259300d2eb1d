"""What a build's verdict expects, whose move its first line says it is, and what it shows."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support.made_results import made_result

from nox_tiers.ci.annotation import annotation, style_of
from nox_tiers.ci.handover import Gathered
from nox_tiers.ci.headline import headline
from nox_tiers.ci.plan import BuildPlan, PlannedJob, PlannedStep
from nox_tiers.ci.verdict import judge_build
from nox_tiers.plan.job import JobKey
from nox_tiers.results.result import Comparison, Fault
from nox_tiers.results.verdict import judge

STEP = "l2_engine_h100"
JOB = PlannedJob(
    key=STEP, job=JobKey("l2", "engine", "h100"), suites=("engine",), reason="", shards=2
)
PLAN = BuildPlan(("l2",), (JOB,))
IMAGE = PlannedStep(key="image")
TEST = "tests/test_1_1_0.py::test_case[1]"  # the one that `failing=[1]` breaks in shard 1
DEAD_GPU = judge([], [], [Fault("a run was refused: no GPU", True, step=STEP, shard=1)], [])


def shard(number, *, total=2, failing=(), **info):
    result = made_result(8 * (number + 1), shard=number, shards=total, failing=failing)
    [run] = result.runs
    info = replace(run.info, step=STEP, **info)
    rows = tuple(replace(row, run=info.id) for row in result.tests)
    return replace(result, runs=(replace(run, info=info),), tests=rows)


def verdict(*results, job=(), plan=(), comparison=None, **states):
    """`states` are the service's, and `job` and `plan` say how those differ from the usual."""
    fields = {"jobs": (replace(JOB, **dict(job)),)} | dict(plan)
    planned = BuildPlan(("l2",), **fields)
    result = replace(judge_build(Gathered(planned, results, states)), comparison=comparison)
    return replace(result, build=replace(result.build, headline=headline(result, planned)))


def test_the_clock_is_the_slowest_jobs_with_the_queue_beside_it():
    result = verdict(shard(0), shard(1), plan={"planned_at": 1e9 - 59})
    [tier] = result.tiers
    assert (result.status, len(result.tests)) == ("passed", 24)
    assert (tier.seconds, tier.waits["queue"]) == (shard(1).tiers[0].seconds, 60)
    assert result.build.headline == "Passed: 24 tests in 1 step."


def test_an_image_build_has_its_own_line_and_each_attempt_has_its_price():
    result = verdict(
        shard(0, id="first", began=1e9 + 0.5),
        shard(0),
        shard(1),
        job={"after": ("image",), "hourly_cost": 3600},
        plan={"raw": (IMAGE,), "planned_at": 1e9 - 29.5},
        image="passed",
    )
    assert (result.tiers[0].waits["queue"], result.build.cost) == (0.5, 3 + 3 + 4)
    for words in ("image took up to 30", "cost 10.00", "from its plan to this verdict"):
        assert words in annotation(result, PLAN)


def test_a_chain_of_raw_steps_shares_its_time():
    raw = (PlannedStep(key="base"), replace(IMAGE, after=("base",)))
    plan = {"raw": raw, "planned_at": 1e9 - 4}
    result = verdict(shard(0), job={"after": ("image",)}, plan=plan, base="passed", image="passed")
    assert "base and image together took up to 4" in annotation(result, PLAN)


@pytest.mark.parametrize(
    "narrowing",
    [
        {"filters": ("-k", "a")},
        {"pytest_args": ("--deselect", TEST)},
        {"pytest_args": ("--ignore=tests/slow",)},
        {"pytest_args": ("--ignore-glob", "*_slow.py")},
    ],
)
def test_a_narrowed_job_is_said_to_be_narrowed(narrowing):
    result = verdict(*(shard(number, **narrowing) for number in (0, 1)))
    assert ("narrowed" in result.reason, "lost" in result.reason) == (True, False)


def test_a_failed_collection_is_named_as_one():
    broken = shard(1, failing=[1])
    rows = tuple(replace(row, id="tests") if row.id == TEST else row for row in broken.tests)
    line = verdict(shard(0), replace(broken, tests=rows)).build.headline
    assert line.startswith("Fix: the collection of tests fails in the step")


@pytest.mark.parametrize(
    "results",
    [[], [shard(0)], [shard(0, total=1)], [shard(at, filters=("-k", "a")) for at in (0, 1)]],
    ids=["nothing", "one shard", "another split", "narrowed"],
)
@pytest.mark.parametrize("states", [{}, {STEP: "passed"}, {STEP: "skipped"}, {STEP: "running"}])
def test_less_than_the_whole_job_is_never_green(results, states):
    assert verdict(*results, **states).status != "passed"


@pytest.mark.parametrize(("failing_at", "outcome"), [(0, "flaky"), (2e9, "failed")])
def test_a_retry_drops_no_failure(failing_at, outcome):
    other = shard(1, failing=[1], began=failing_at, id="other")
    rows = verdict(shard(0), other, shard(1)).tests
    assert [row.outcome for row in rows if row.id == TEST] == [outcome]


def test_an_attempt_that_could_not_start_is_only_a_note():
    result = verdict(DEAD_GPU, shard(0), shard(1))
    assert (result.status, "no GPU" in result.notes[0]) == ("passed", True)


@pytest.mark.parametrize(
    ("results", "state", "status", "held"),
    [
        ([], "waiting", "passed", 1),
        ([shard(0)], "running", "passed", 1),
        ([shard(0, failing=[1])], "running", "failed", 0),
        ([shard(0), shard(1)], "passed", "passed", 0),
        ([], "failed", "error", 0),
    ],
    ids=["blocked", "under way", "failing", "finished", "lost"],
)
def test_a_held_step_counts_once_it_has_an_answer(results, state, status, held):
    result = verdict(*results, job={"is_held": True}, **{STEP: state})
    assert (result.status, len(result.held)) == (status, held)


@pytest.mark.parametrize(
    ("results", "job", "state", "status"),
    [
        ([shard(0, failing=[1]), shard(1)], {"may_fail": True}, "excused", "passed"),
        ([shard(0)], {"may_fail": True}, "excused", "passed"),
        ([], {"may_fail": True}, "failed", "error"),
        ([], {"may_be_skipped": True}, "skipped", "passed"),
        ([], {"may_be_skipped": True}, "failed", "error"),
    ],
)
def test_soft_fail_and_conditions_excuse_only_what_they_do_on_buildkite(
    results, job, state, status
):
    assert verdict(*results, job=job, **{STEP: state}).status == status


WITH_IMAGE = {"job": {"after": ("image",)}, "plan": {"raw": (IMAGE,)}}
BOTH, BROKEN = [shard(0), shard(1)], [shard(0), shard(1, failing=[1])]
FAILS = f"{TEST} fails in the step {STEP} (shard 2/2)"
NEW = Comparison("", newly_failing=(TEST,), is_merge_base=True, last_passed={TEST: "c0ffee"})
OLD = Comparison("", also_failing=(TEST,), is_merge_base=True)


@pytest.mark.parametrize(
    ("results", "facts", "line"),
    [
        (BROKEN, {}, f"Fix: {FAILS}."),
        (BROKEN, {"comparison": NEW}, f"Fix your change: {FAILS}, and not at your merge base."),
        (BROKEN, {"comparison": OLD}, f"Wait for a fix, then rebase: {FAILS}, and at your merge"),
        (BROKEN, {"comparison": replace(OLD, mended_since=(TEST,))}, f"Rebase: {FAILS}, and at"),
        (
            BROKEN,
            {"comparison": NEW, "plan": {"is_of_default_branch": True}},
            f"Fix the default branch: {FAILS}. It last passed at commit c0ffee.",
        ),
        (
            BOTH,
            {"plan": {"raw": (IMAGE,)}, "image": "failed"},
            "Fix or retry: the step image failed. Its log",
        ),
        (
            [],
            {**WITH_IMAGE, "image": "failed"},
            f"Fix or retry: the step image failed. So {STEP} never ran.",
        ),
        ([], {**WITH_IMAGE, "image": "aborted"}, "Retry: the step image timed out, expired or was"),
        (BOTH[:1], {STEP: "failed"}, f"Retry: the step {STEP} (shard 2/2) left no result: its"),
        ([BOTH[0], DEAD_GPU], {}, f"Retry: the step {STEP} (shard 2/2) could not start, since a"),
        (BOTH, {STEP: "failed"}, f"Retry: the step {STEP} failed after its tests had passed."),
        (BOTH[:1], {STEP: "running"}, f"Wait: the step {STEP} has not finished. Then retry"),
        ([], {"plan": {"jobs": (), "raw": (IMAGE,)}, "image": "passed"}, "Passed: 1 step, with no"),
        ([], {"job": {"is_held": True}}, "Passed: no step had to run."),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_the_first_line_says_whose_move_it_is(results, facts, line):
    result = verdict(*results, **facts)
    assert result.build.headline.startswith(line)
    assert (result.status == "passed") == line.startswith("Passed")
    assert annotation(result, PLAN).startswith(f"<p><strong>{line}")


@pytest.mark.parametrize(
    ("raw", "style", "words"),
    [
        (replace(IMAGE, uploads_steps=True), "warning", "cannot judge the steps that image upl"),
        (PlannedStep(key="$NAME", may_be_skipped=True), "warning", "cannot judge $NAME, since"),
        (IMAGE, "success", "does not cover any steps that a raw step may have uploaded"),
    ],
)
def test_the_first_line_says_what_it_could_not_judge(raw, style, words):
    result = verdict(*BOTH, plan={"raw": (raw,)}, image="passed")
    assert words in result.build.headline
    assert result.build.headline.startswith("Passed") == (style == "success")
    assert style_of(result, replace(PLAN, raw=(raw,))) == style


def test_lost_steps_are_all_named_and_the_reader_is_sent_to_the_log():
    other = replace(JOB, key="other", job=JobKey("l2", "other", "h100"), suites=("other",))
    line = verdict(plan={"jobs": (JOB, other)}, other="failed", **{STEP: "failed"}).build.headline
    assert "before nox started. Retry other too. Check the log first" in line


def test_a_users_text_stays_text_once_the_service_has_read_the_markdown():
    text = "</pre><b>&amp; `a` | *b* {0} @name\n\n# c\r\r    d\n \n[e](f)\udc80"
    result = verdict(*BOTH, comparison=Comparison(text, new=(text,)))
    row = replace(result.tests[0], id=text, outcome="failed", message=text, owners=(text,))
    result = replace(
        result,
        tests=(replace(row, hardware=text), replace(row, outcome="flaky")),
        suites=(replace(result.suites[0], name=text),),
        faults=(Fault(text),),
        notes=(text,),
        held=(text,),
        build=replace(result.build, headline=text),
    )
    body = annotation(result, PLAN)
    assert {block.type for block in MarkdownIt().parse(body)} == {"html_block"}
    page = ElementTree.fromstring(f"<div>{body}</div>".replace("<br>", "<br/>"))
    spelled = text.replace("\r", r"\r").replace("\udc80", r"\udc80")
    assert [pre.text for pre in page.iter("pre") if pre.text] == [spelled, spelled]
    in_one_line = spelled.replace("\n", r"\n")
    for place in ("p/strong", "details/summary/code", "details/ul/li/code"):
        assert page.findtext(place) == in_one_line
    assert page.findtext("details/summary/code[2]") == text.partition("\n")[0]
    assert page.find(".//b") is None


def test_the_annotation_of_a_disaster_fits():
    result = verdict(made_result(1500, failing=range(1500)))
    rows = tuple(replace(row, message="<é>\n\n" * 1000) for row in result.tests)
    body = annotation(replace(result, tests=rows), PLAN)
    assert len(body.encode()) < 2**20
    assert "more, in this step's artifacts" in body.unescape()
    assert "<é>" not in body
    assert body.count("<details>") == body.count("</details>") > 0
