"""What the pipeline says, for each kind of declaration and build."""

import json
import shlex
from dataclasses import replace
from unittest import mock

import pytest
import yaml
from support.fake_agent_tools import MERGE, PULL_REQUEST, call, plan_of, running, uploaded, valid
from support.projects import Project

from nox_tiers.ci.plan import decode, encode
from nox_tiers.errors import UserError

GROUPS = """
cpu = Hardware("cpu", queue="cpu")
h100 = Hardware("h100", accelerator="H100", devices=2, queue="h100", capacity=2)
mi300 = Hardware("mi300", accelerator="MI300X", devices=1, queue="amd", capacity=9)
laptop = Hardware("laptop", accelerator="L4")

def suite(name, *hardware, **more):
    return Suite(name, paths=["tests"], hardware=hardware or ["cpu"], **more)
"""
TIERS = """
l2 = Tier("l2", on="pull_request", label="ready")
l3 = Tier("l3", on="merge", includes=["l2"])
nightly = Tier("nightly", on="schedule")
"""


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    made.write("tests/test_a.py", "raise SystemExit('no test may be imported')")
    return made


def declare(project, *declarations):
    project.declare(f"{TIERS}{GROUPS}\nall = [{', '.join(declarations)}]")


def pipeline(project, *declarations, options=()):
    declare(project, *declarations)
    return valid(uploaded(project, "--tier", "l2", *options))


@pytest.mark.parametrize("excuse", [{"soft_fail": True}, {"if": "build.branch == 'main'"}])
def test_a_suite_keeps_its_own_step_if_that_of_its_includer_need_not_pass(project, excuse):
    def steps(includer, included):
        return running(pipeline(project, includer, f'suite("core", step={included})'))

    with_tests = f'suite("extra", includes=["core"], step={excuse})'
    assert steps(with_tests, {}) == {"l2_extra_cpu", "l2_core_cpu"}
    assert steps(with_tests, excuse) == {"l2_extra_cpu"}
    without_tests = f'Suite("extra", hardware="cpu", includes=["core"], step={excuse})'
    assert steps(without_tests, {}) == {"l2_extra_cpu"}


def test_a_step_for_each_suite_and_group_with_a_queue(project):
    steps = pipeline(
        project,
        'suite("lint")',
        'suite("eagle", "h100", "cpu")',
        'suite("spec", "h100", "mi300", "laptop", includes=["eagle"], after=["lint"])',
        'suite("any", Target(["h100", "mi300"]), timeout="20m")',
    )
    assert running(steps) == {
        *("l2_lint_cpu", "l2_eagle_cpu", "l2_spec_h100", "l2_spec_mi300", "l2_any_mi300")
    }
    step = steps["l2_spec_h100"]
    assert step["label"] == "l2: spec (with eagle) on h100"
    assert step["command"].startswith("nox -s l2 -- --suite spec --hardware h100 ")
    assert (step["agents"], step["concurrency"]) == ({"queue": "h100"}, 2)
    assert step["depends_on"] == ["l2_lint_cpu"]
    assert 20 < steps["l2_any_mi300"]["timeout_in_minutes"] <= 30
    assert set(steps["l2_verdict"]["depends_on"]) == running(steps)
    assert steps["l2_verdict"]["allow_dependency_failure"]


@pytest.mark.parametrize("devices", [1, 8])
def test_no_test_is_silently_left_to_a_size_that_has_no_queue(project, devices):
    group = f'Hardware("desk", accelerator="H100", devices={devices})'
    with pytest.raises(UserError, match="its size desk, which has no queue"):
        pipeline(project, group, 'suite("a", "h100", "desk")')
    steps = pipeline(project, group, 'suite("a", "h100", Target("desk", optional=True))')
    [note] = plan_of(steps).notes
    assert "no step runs the tests that a leaves to desk" in note


def test_a_size_may_have_its_machines_on_the_other_service(project):
    group = 'Hardware("hosted", accelerator="H100", devices=8, runs_on="gpu")'
    [note] = plan_of(pipeline(project, group, 'suite("a", "h100", "hosted")')).notes
    assert "no step runs the tests that a leaves to hosted" in note


def test_a_mirror_needs_no_queue(project):
    group = 'Hardware("desk", accelerator="H100", devices=2)'
    steps = pipeline(project, group, 'suite("a", "h100", "desk", "laptop")')
    assert (running(steps), plan_of(steps).notes) == ({"l2_a_h100"}, ())


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (PULL_REQUEST | {"PULL_REQUEST_LABELS": "docs,Ready"}, {"l2_a_cpu"}),
        (MERGE | {"BRANCH": "topic"}, {"l2_a_cpu"}),
        (MERGE, {"l3_a_cpu"}),
        (MERGE | {"BRANCH": "v1", "TAG": "v1"}, {"l3_a_cpu"}),
        (MERGE | {"SOURCE": "schedule"}, {"nightly_a_cpu", "nightly_a_h100"}),
        (PULL_REQUEST | {"PULL_REQUEST_LABELS": "not-ready"}, set()),
        (MERGE | {"SOURCE": "ui"}, {"l3_a_cpu", "nightly_a_cpu", "nightly_a_h100"}),
    ],
)
def test_the_tier_follows_from_the_build(project, variables, expected):
    declare(project, 'suite("a", "cpu", Target("h100", optional=True))')
    assert running(valid(uploaded(project, **variables))) == expected


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("merge", {"l3_a_cpu"}), (" Schedule", {"nightly_a_cpu"}), ("pull_request", set())],
)
def test_a_variable_overrules_the_service_and_never_makes_a_build_trusted(project, kind, expected):
    declare(project, 'suite("a")', 'History("store")')
    project.env["NOX_TIERS_BUILD"] = kind
    assert running(uploaded(project, **MERGE, SOURCE="ui")) == expected
    assert not plan_of(uploaded(project, "--tier=l3", **PULL_REQUEST)).writes_history
    project.env["NOX_TIERS_BUILD"] = "nightly"
    with pytest.raises(UserError, match="one of pull_request, merge, schedule"):
        uploaded(project, **MERGE)


def test_merges_and_schedules_with_no_tier_run_the_tier_of_pull_requests(project):
    project.declare(f'l2 = Tier("l2", on="pull_request"){GROUPS}a = suite("a")')
    assert running(uploaded(project, **MERGE | {"BRANCH": "gh-readonly-queue/x"})) == {"l2_a_cpu"}
    assert running(uploaded(project, **MERGE, SOURCE="schedule")) == {"l2_a_cpu"}


def test_the_verdict_waits_for_raw_steps_but_never_for_a_person_or_for_itself(project):
    steps = pipeline(
        project,
        'Step({"label": ":lint: Style", "command": "lint"})',
        'Step({"group": "G", "steps": [{"command": "a", "key": "a"}, "wait", {"trigger": "t"}]})',
        'Step({"command": "deploy", "key": "deploy", "depends_on": "l2_verdict"})',
        'Step({"command": "buildkite-agent pipeline upload more.yml", "key": "more"})',
        'Step({"command": "x", "key": "outside", "depends_on": "of-another-upload"})',
        'suite("s")',
    )
    assert steps["l2_verdict"]["depends_on"] == ["style_1_l2", "a", "trigger_5_l2", "l2_s_cpu"]
    updates = [step["depends_on"] for key, step in steps.items() if "update" in key]
    assert updates == [["l2_verdict", "deploy"], ["more", "l2_verdict"], ["outside", "l2_verdict"]]


@pytest.mark.parametrize(
    ("step", "uploads"),
    [
        ({"commands": ["make", "generate | buildkite-agent pipeline  upload"]}, True),
        ({"command": "nox -s pipeline -- --tier l3 --upload"}, True),
        ({"command": "./ci/more.sh"}, True),
        ({"command": "python ci/more.py --all"}, True),
        ({"command": "make && A='1' timeout 5m ci/more.sh"}, True),
        ({"commands": ["make", ". ci/more.sh"]}, True),
        ({"command": "/bin/bash -euo pipefail 'ci/more.sh'"}, True),
        ({"command": "uv run python3 -u ci/more.py"}, True),
        ({"command": "make more  # pipeline upload"}, True),
        ({"command": "python ci/pipeline.py --upload " + "x" * 300}, False),
        ({"command": "shellcheck \\\n  ci/more.sh"}, False),
        ({"command": "python -m ruff check . ci/more.py"}, False),
        ({"commands": ["# sh ci/more.sh", "make"]}, False),
        ({"command": "sh ci/lint.sh"}, False),
    ],
)
def test_a_step_that_uploads_steps_is_known_by_its_command_or_its_script(project, step, uploads):
    project.write("ci/more.sh", "buildkite-agent pipeline \\\n  upload more.yml")
    project.write("ci/more.py", 'run(["buildkite-agent", "pipeline", "upload"])')
    project.write("ci/pipeline.py", "upload(wheel)")
    project.write("ci/lint.sh", "true\n  # This runs before the pipeline upload.\nyamllint .")
    [raw] = plan_of(pipeline(project, f"Step({step})", 'suite("a")')).raw
    assert raw.uploads_steps == uploads


def test_a_plugins_setting_that_names_a_secret_variable_is_no_secret(project):
    project.env["BUILDKITE_PLUGIN_DOCKER_LOGIN_PASSWORD_ENV"] = "REGISTRY_PASSWORD"
    step = {"plugins": [{"docker-login#v3": {"password-env": "REGISTRY_PASSWORD"}}]}
    assert pipeline(project, f'suite("a", step={step})')["l2_a_cpu"]["plugins"] == step["plugins"]


def test_a_plan_is_the_same_after_its_journey_and_a_later_format_is_refused(project):
    plan = plan_of(pipeline(project, 'suite("a", shards=2)', 'suite("b", after=["a"])'))
    assert decode(encode(plan)) == plan
    assert [(job.key, job.shards, job.after) for job in plan.jobs] == [
        ("l2_a_cpu", 2, ()),
        ("l2_b_cpu", 1, ("l2_a_cpu",)),
    ]
    for packed, words in ((encode(replace(plan, format=2)), "later release"), ("{}", "no plan")):
        with pytest.raises(UserError, match=words):
            decode(packed)


def test_what_a_running_suite_comes_after_runs_however_indirectly(project):
    steps = pipeline(
        project,
        'suite("first", Target("h100", optional=True))',
        'suite("local", "laptop", after=["first"])',
        'suite("last", after=["local"])',
    )
    assert running(steps) == {"l2_first_h100", "l2_last_cpu"}
    assert steps["l2_last_cpu"]["depends_on"] == ["l2_first_h100"]


def test_raw_keys_go_in_untouched_and_under_buildkites_rules(project):
    raw = {"key": "image", "command": "echo $$A $HOME", "env": {"A": "1e3", "B": "no"}}
    own = {"key": "mine", "priority": 3, "agents": {"zone": "b"}, "artifact_paths": "*.log"}
    steps = pipeline(
        project,
        f"Step({raw})",
        'Step({"command": "true", "key": "late"}, tiers=["nightly"])',
        f'suite("a", step={own})',
        'suite("b", after=["a"])',
    )
    assert steps["image"] == raw | {"command": "echo $A /expanded"}
    assert "late" not in steps
    assert steps["mine"]["agents"] == {"queue": "cpu", "zone": "b"}
    assert len(steps["mine"]["artifact_paths"]) == 2
    assert steps["l2_b_cpu"]["depends_on"] == ["mine"]


def test_a_raw_block_holds_only_what_is_behind_it(project):
    steps = pipeline(
        project,
        'Step({"block": "Build?", "key": "gate"})',
        'Step({"command": "make", "key": "image"})',
        'suite("free")',
        'suite("behind", step={"depends_on": "image"})',
    )
    assert running(steps) == {"l2_free_cpu"}
    assert steps["l2_verdict"]["depends_on"] == ["l2_free_cpu"]
    assert steps["l2_update-1"]["depends_on"] == ["gate", "image", "l2_behind_cpu", "l2_verdict"]


def test_a_raw_step_does_not_wait_on_a_held_one(project):
    steps = pipeline(
        project,
        'Step({"command": "publish", "key": "publish", "depends_on": "l2_a_h100"})',
        'suite("a", Target("h100", optional=True))',
    )
    assert "run_l2_a_h100" not in steps


def test_helpers_do_not_need_an_image_that_is_not_to_be_had(project):
    project.declare(f"""{TIERS}
gate = Step({{"block": "Build?", "key": "image"}})
cpu = Hardware("cpu", queue="cpu", step={{"depends_on": "image", "image": "built"}})
gpu = Hardware("gpu", accelerator="H100", queue="gpu")
""")
    here = {"AGENT_META_DATA_QUEUE": "small"}
    steps = uploaded(project, "--tier", "l2", **here)
    assert len(running(steps)) == 1
    for step in (steps["l2_verdict"], uploaded(project, **PULL_REQUEST, **here)["l2_label_upload"]):
        assert step["agents"] == {"queue": "small"}
        assert "image" not in step


ASIDE = {"mount-checkout": False, "volumes": ["./:/nox-tiers/checkout"]}
SHARD = ["BUILDKITE_PARALLEL_JOB", "BUILDKITE_RETRY_COUNT"]


@pytest.mark.parametrize(
    ("plugin", "config", "added"),
    [
        ("docker#v5", {"image": "x"}, {"environment": SHARD}),
        ("docker#v5", {"propagate-environment": True}, {}),
        ("docker-compose#v5", {"env": ["A"]}, {"env": ["A", *SHARD], **ASIDE}),
        ("docker-compose#v5", {"env": {"A": True}}, {"env": ["A=true", *SHARD], **ASIDE}),
        ("docker-compose#v5", {"mount-checkout": True}, {"environment": SHARD}),
        ("kubernetes", {"podSpec": {"containers": [{"image": "x"}]}}, {}),
    ],
)
def test_a_container_learns_its_shard_and_has_a_way_out_for_results(project, plugin, config, added):
    step = {"plugins": [{plugin: config}]}
    steps = pipeline(project, f'suite("a", shards=3, step={step})')
    assert steps["l2_a_cpu"]["parallelism"] == 3
    assert steps["l2_a_cpu"]["plugins"] == [{plugin: config | added}]


def in_image(project, step, *more, accelerator="H100"):
    group = f'Hardware("it", accelerator={accelerator!r}, queue="it", image="e:1", step={step})'
    return pipeline(project, group, 'suite("a", "it")', *more, options=["--verdict-on", "it"])


def test_an_image_becomes_a_docker_plugin_with_devices_for_the_tests_alone(project):
    login = {"ecr#v2": {"login": True}}
    steps = in_image(project, {"plugins": [login]}, 'Environment("default")')
    always = {"image": "e:1", "always-pull": True, "propagate-environment": True}
    for_tests = {
        "gpus": "all",
        "ipc": "host",
        "environment": ["HF_TOKEN", "CUDA_VISIBLE_DEVICES"],
        "volumes": [
            "/tmp/nox-tiers-leases:/nox-tiers/leases",
            "/var/tmp/nox-tiers-environments:/nox-tiers/environments",
        ],
    }
    assert steps["l2_a_it"]["plugins"] == [login, {"docker#v5.13.0": always | for_tests}]
    for_verdict = always | {"mount-buildkite-agent": True}
    assert steps["l2_verdict"]["plugins"] == [login, {"docker#v5.13.0": for_verdict}]


def test_a_changed_image_runs_the_jobs_of_its_group(project):
    group = 'Hardware("it", queue="it", image="e:{}")'
    suites = 'suite("a", "it", sources=["a/"])', 'suite("b", sources=["b/"])'
    declare(project, group.format(1), *suites)
    project.git("init", "-qb", "main")
    project.git("add", "-A")
    project.git("commit", "-qm", "First")
    steps = pipeline(project, group.format(2), *suites, options=["--changed", "main"])
    assert running(steps) == {"l2_a_it"}


def test_an_image_joins_the_user_s_own_container(project):
    own = {"docker#v5": {"always-pull": False, "devices": ["/dev/fuse"]}}
    [plugin] = in_image(project, {"plugins": [own]}, accelerator="MI300X")["l2_a_it"]["plugins"]
    config = plugin["docker#v5"]
    assert (config["image"], config["always-pull"]) == ("e:1", False)
    assert config["devices"] == ["/dev/fuse", "/dev/kfd", "/dev/dri"]
    assert config["additional-groups"] == ["video"]
    pod = [{"kubernetes": {"podSpec": {"containers": [{"image": "e:1"}]}}}]
    assert in_image(project, {"plugins": pod})["l2_a_it"]["plugins"] == pod
    assert "plugins" not in in_image(project, {"image": "e:1"})["l2_a_it"]


@pytest.mark.parametrize(
    "step",
    [
        {"image": "other"},
        {"plugins": [{"docker#v5": {"image": "other"}}]},
        {"plugins": [{"docker-compose#v5": {"run": "app"}}]},
        {"plugins": [{"kubernetes": {"podSpec": {"containers": [{"image": "other"}]}}}]},
    ],
)
def test_no_job_runs_in_another_container_than_its_image(project, step):
    with pytest.raises(UserError, match="starts another container"):
        in_image(project, step)


@pytest.mark.parametrize(
    ("nox", "start"),
    [
        ("uv run nox", "exec uv run nox -s"),
        (". env/bin/activate && A=1 nox", ". env/bin/activate && A=1 exec nox -s"),
        ("P=$(cd bin && pwd):x nox", "P=$(cd bin && pwd):x exec nox -s"),
        (". ./ci.sh && a_function", ". ./ci.sh && a_function -s"),
        ("exec wrap 'a && b' nox", "exec wrap 'a && b' nox -s"),
    ],
)
def test_in_a_container_nox_replaces_the_shell(project, nox, start):
    step = {"plugins": [{"docker#v5": {"image": "x"}}]}
    steps = pipeline(project, f'suite("a", step={step})', 'suite("b")', options=["--nox", nox])
    assert steps["l2_a_cpu"]["command"].startswith(start)
    assert steps["l2_b_cpu"]["command"].startswith(nox)


def test_steps_stand_under_their_group_and_held_ones_under_their_own(project):
    declare(
        project,
        'suite("a", "cpu", Target("h100", optional=True), group="Engine $X")',
        'suite("b")',
        'suite("c", group="Engine $X")',
    )
    written = json.loads(call(project, "pipeline", "--tier", "l2", "--json").stdout)["steps"]
    valid(dict(enumerate(written)))
    assert {s["group"]: [each["key"] for each in s["steps"]] for s in written if "group" in s} == {
        "Engine $$X": ["l2_a_cpu", "l2_c_cpu"],
        "Engine $$X (held)": ["run_l2_a_h100", "l2_a_h100"],
    }
    assert running(uploaded(project, "--tier", "l2")) == {"l2_a_cpu", "l2_b_cpu", "l2_c_cpu"}


@pytest.mark.parametrize("name", ["A", "h100", "scarce ones", "l2_a_h100"])
def test_a_label_starts_a_held_step(project, name):
    declare(
        project,
        'suite("a", Target("h100", optional=True), group="Scarce ones")',
        'suite("b", Target("mi300", optional=True))',
    )
    labels = {"PULL_REQUEST_LABELS": f"ready,run:{name}"}
    assert running(uploaded(project, **PULL_REQUEST, **labels)) == {"l2_a_h100"}


def test_a_job_that_its_stack_or_container_lost_is_tried_again(project):
    rules = pipeline(project, 'suite("a")')["l2_a_cpu"]["retry"]["automatic"]
    assert {"stack_error", "process_run_error"} <= {rule.get("signal_reason") for rule in rules}


def test_any_name_survives_the_upload_and_makes_a_key_of_its_own(project):
    names = ["$HOME", "$$", "${x?}", "a\\$b", "a\\\\$b", "a\\", "it's", '"q"', "a\nb", "a b", "a/b"]
    names += ["A", "a", "1e3", "日本", "x" * 200, "x" * 201, "a,b", "$(id)"]
    steps = pipeline(project, *(f"suite({name!r})" for name in names))
    commands = [shlex.split(steps[key]["command"]) for key in running(steps)]
    assert sorted(words[words.index("--suite") + 1] for words in commands) == sorted(names)


def test_a_large_pipeline_is_uploaded_in_pages_that_add_up(project):
    declare(
        project,
        'suite("lint")',
        '*[suite(f"s{n}", "mi300", Target("h100", optional=True), after=["lint"], shards=2)'
        " for n in range(220)]",
    )
    steps, arguments, pages = [], ["--tier", "l2"], 0
    at = 0
    while arguments:
        page = list(uploaded(project, *arguments).values())
        assert sum(step.get("parallelism", 1) for step in page) <= 500
        steps[at:at] = page
        known = {step["key"] for step in steps}
        assert len(known) == len(steps)
        assert all(known.issuperset(step.get("depends_on", ())) for step in page)
        arguments, pages = None, pages + 1
        for step in (step for step in page if "--page" in step.get("command", "")):
            arguments, at = shlex.split(step["command"])[5:], steps.index(step) + 1
            project.env |= step["env"]
    assert pages == 3  # 440 steps of two shards, 220 blocks and 220 later verdicts
    assert sum(key.startswith("l2_s") for key in known) == 440
    [verdict] = [step for step in steps if step["key"] == "l2_verdict"]
    assert set(verdict["depends_on"]) == {"l2_lint_cpu", *(f"l2_s{n}_mi300" for n in range(220))}


@pytest.mark.parametrize(
    ("declarations", "words"),
    [
        ('suite("a", shards=600)', "fewer shards"),
        ('*[suite(f"s{n}", shards=400) for n in range(11)]', "4,000"),
        ('suite("a", "cpu", "h100", step={"key": "same"})', "2 times"),
        ('suite("a", step={"key": "a/b"})', "not allowed"),
        ('suite("a", "laptop")', "no job on a queue"),
    ],
)
def test_what_buildkite_would_refuse_is_refused_with_a_remedy(project, declarations, words):
    with pytest.raises(UserError, match=words):
        pipeline(project, declarations)


def test_a_secret_is_not_printed(project):
    project.env["HF_TOKEN"] = "not-a-real-token"
    with pytest.raises(UserError, match="HF_TOKEN"):
        pipeline(project, 'suite("a", step={"env": {"T": "not-a-real-token"}})')


def test_json_is_the_same_pipeline(project):
    pipeline(project, 'suite("a")')
    arguments = ["pipeline", "--tier", "l2"]
    with mock.patch("time.time", return_value=1.0):  # the plan holds the time at which it was made
        as_json, as_yaml = call(project, *arguments, "--json"), call(project, *arguments)
    assert json.loads(as_json.stdout) == yaml.safe_load(as_yaml.stdout)
