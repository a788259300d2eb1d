"""From a pipeline's text to loaded declarations, without a process."""

import codecs
from pathlib import Path

import pytest

from nox_tiers.ci.importing.documents import Entry
from nox_tiers.ci.importing.machines import guess_group
from nox_tiers.ci.importing.triggers import run_all_sources
from nox_tiers.cli.init.command import main
from nox_tiers.plan.changes.decisions import matches
from nox_tiers.project.loading import load_project
from nox_tiers.project.paths import PathIndex

STANDARD = (Path(__file__).parents[2] / "data/pipelines/standard.yml").read_text("utf-8")
BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.dont_write_bytecode", True)

    def run(text, folder="project", files=()):
        (root := tmp_path / folder).mkdir()
        monkeypatch.chdir(root)
        for name, content in dict(files).items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(content)
        Path("p.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return main(["init", "--from-buildkite", "p.yml"]), "".join(capsys.readouterr())

    return run


@pytest.fixture
def load(run):
    def load(text, files=()):
        status, output = run(text, files=files)
        assert status == 0, output
        return load_project(Path.cwd())

    return load


def written():
    return "".join(file.read_text("utf-8") for file in sorted(Path("sessions").glob("*.py")))


def test_encodings_and_line_ends_change_nothing(run):
    crlf = STANDARD.replace("\n", "\r\n")
    forms = [STANDARD, codecs.BOM_UTF8 + crlf.encode(), crlf.encode("utf-16")]
    results = {(run(form, str(at)), written()) for at, form in enumerate(forms)}
    [((status, output), _)] = results
    assert status == 0
    assert "7 steps = 2 suites + 1 Command + 3 raw Steps + 1 wait" in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps:\n  {% for s in steps %}\n", "p.yml:2: this is a template"),
        ("steps:\n- label: a\n  command: {{ line }}\n", "p.yml:3: this is a template"),
        ("steps:\n- command: a\n  label: {{ x }} y\n", "p.yml:3: this is a template"),
        ("steps:\n- command: a\n  label: '{{ x }}'\n", "p.yml:3: this is a template"),
        ("steps:\n- label: a\n\tcommand: b\n", "p.yml:3: not valid YAML"),
        ("steps:\n- label: a\n\tcommand: b\n", "the tab or no-break space in line 3"),
        ("steps:\n- label:\xa0a\n  command: b\n", "the tab or no-break space in line 2"),
        ("steps:\n- label: a\n  label: b\n", 'p.yml:3: "label" is also at line 2'),
        ("steps:\n- commands:\n  - echo a: b\n", "p.yml:3: commands takes texts"),
        ("steps:\n- command: !!python/name:os.system x\n", "p.yml:2: tag:"),
        ("steps:\n- {command: a, parallelism: many}\n", "p.yml:2: parallelism"),
        ("steps:\n- {key: a}\n- {key: a}\n", "p.yml:3: an earlier step has the key"),
        ("steps:\n- {key: a, depends_on: b}\n- {key: b, depends_on: a}\n", "wait for each other"),
        ("steps: &a [*a]\n", "contains itself"),
        ("steps: 3\n", "p.yml:1: steps must be a list"),
        ("", 'no "steps"'),
        (b"steps: [\xff]", "save it as UTF-8"),
        pytest.param("[" * 600, "levels deep", id="deep"),
        pytest.param(BOMB, "limit of 8 MiB", id="aliases"),
        pytest.param("#" * (1 << 21), "limit of 1 MiB", id="large"),
    ],
)
def test_bad_input_is_refused_with_its_place(run, text, message):
    status, output = run(text)
    assert status == 2
    assert message in output
    assert [file.name for file in Path().iterdir()] == ["p.yml"]


def test_another_tools_yaml_in_a_folder_is_passed_over(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.chdir(tmp_path)
    Path("p.yml").write_text("- command: pytest\n", "utf-16")
    Path("task.yml").write_text("score: !function utils.score\n")
    assert main(["init", "--from-buildkite", "."]) == 0
    assert "task.yml:1: this has no steps" in capsys.readouterr().out
    assert len(load_project(tmp_path).suites) == 1


def test_text_stays_text(load):
    text = "\"\"\"'''\\\nraise SystemExit # \r\u2028é"
    quoted = '"' + text.encode("unicode_escape").decode().replace('"', '\\"') + '"'
    project = load(
        f"- group: {quoted}\n  steps:\n"
        f"  - {{label: {quoted}, key: import, env: {{A: {quoted}}}, command: pytest}}\n"
    )
    suite = project.suites["import"]
    assert (suite.step["label"], suite.env["A"]) == (text, text)


def test_no_value_comes_from_the_environment(load, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "very-private")
    project = load(
        "- {key: a, command: pytest, env: {T: $HUB_TOKEN, PRICE: $$5, ON: yes, V: 3.10}}\n"
        "- {key: b, command: pytest --token $HUB_TOKEN}\n"
        "- {key: c, command: pytest --token $$HUB_TOKEN}\n"
    )
    assert "very-private" not in written()
    assert project.suites["a"].env == {"PRICE": "$5", "ON": "yes", "V": "3.10"}
    assert project.suites["a"].step["env"] == {"T": "$HUB_TOKEN"}
    assert project.steps[0].step["commands"] == ["pytest --token $HUB_TOKEN"]
    assert project.suites["c"].parts[0].run == "pytest --token $HUB_TOKEN"


@pytest.mark.parametrize(
    "step",
    [
        "{trigger: other}",
        "{label: tests, command: ./deploy.sh}",
        "{command: docker run image pytest}",
        "{command: make docs}",
        "{command: 'pytest {{matrix}}', matrix: [a, b]}",
        "{command: pytest, parallelism: 2}",
        "{command: pytest --shard-id=$$BUILDKITE_PARALLEL_JOB --num-shards=3, parallelism: 2}",
    ],
)
def test_what_stays_a_raw_step_says_why(load, step):
    project = load(f"- {step}\n")
    assert (len(project.steps), len(project.suites)) == (1, 0)
    assert "# A raw Step: " in written()


@pytest.mark.parametrize(
    "step",
    [
        "{label: Publish test results, command: python report.py}",
        "{key: deploy-examples, command: python examples/all.py}",
        "{commands: [pytest, timeout 5m bash -c 'twine upload dist/*']}",
        "{commands: [pytest, uv run python -m twine upload dist/*]}",
        "{commands: [pytest, timeout 5m ./release]}",
        "{commands: [pytest, poetry publish]}",
        "{commands: [pytest, git -C docs push origin]}",
        "{commands: [pytest, gh release create v1]}",
        "{commands: [pytest, 'curl -X POST https://example.invalid/hook']}",
        "{commands: [pytest, 'if ! buildkite-agent annotate; then exit 1; fi']}",
        """{command: 'echo "test #1"; docker push image'}""",
        "{command: bash ci/test.sh}",
        "{command: cd ci && ./test.sh}",
    ],
)
def test_a_step_that_publishes_is_never_a_test(load, step):
    project = load(f"- {step}\n", {"ci/test.sh": "pytest\ndocker build \\\n  --push .\n"})
    assert (len(project.steps), len(project.suites)) == (1, 0)


@pytest.mark.parametrize(
    "step",
    [
        "{label: Release tests, command: pytest tests/test_upload.py -k deploy}",
        "{commands: [pip install twine, echo docker push, RELEASE=1 pytest]}",
        "{commands: ['curl -X POST localhost:8000/reset', pytest]}",
    ],
)
def test_talk_of_publishing_leaves_a_test_a_test(load, step):
    project = load(f"- {step}\n")
    assert (len(project.steps), len(project.suites)) == (0, 1)


def test_a_raw_step_behind_a_block_stays_where_the_pipeline_sees_it(load):
    project = load("- {group: G, steps: [{block: Go}, {trigger: t}, {key: a, command: pytest}]}\n")
    assert ["group" in each.step for each in project.steps] == [False, False]
    assert project.suites["a"].group == "G"


def test_only_buildkites_keys_stay_in_a_step(load):
    project = load(
        "- {key: a, command: pytest, agents: {os: x}, source_file_dependencies: [src], hue: 3}\n"
        "- {trigger: t, source_file_dependencies: [src/]}\n",
        {"src/a.py": ""},
    )
    assert (project.suites["a"].sources, set(project.suites["a"].step)) == (
        ("src",),
        {"key", "agents"},
    )
    assert "hue: 3 is not carried over" in written()
    assert project.steps[0].step == {"trigger": "t", "if_changed": {"include": ["src/**"]}}


def test_a_launcher_gets_a_group_and_its_variables_but_not_the_verdict(load):
    project = load(
        "- {key: a, command: uv run pytest, env: {UV_PYTHON: '3.12'}, agents: {queue: h100}}\n"
        "- {command: make wheel, agents: {queue: small}}\n"
    )
    found = [(group.queue, group.nox) for group in project.hardware.values()]
    assert found == [("small", None), ("h100", "uv run python -m nox")]
    assert project.suites["a"].step["env"] == {"UV_PYTHON": "3.12"}


def test_shards_are_found_within_wrappers(load):
    flags = "--shard-id=$$BUILDKITE_PARALLEL_JOB --num-shards=2"
    project = load(
        f"- {{key: a, parallelism: 2, command: uv run pytest {flags}}}\n"
        f"- {{key: b, parallelism: 2, command: bash -c 'pytest {flags} -q'}}\n"
    )
    assert [suite.shards for suite in project.suites.values()] == [2, 2]


def test_names_never_clash(load):
    steps = "".join(
        f"- {{label: '{n}', command: pytest}}\n" for n in ("l2", "plan", "a", "A", "試")
    )
    project = load(f"{steps}- {{label: default, command: pytest}}\n")
    assert list(project.suites) == ["l2-2", "plan-2", "a", "a-2", "suite", "default-2"]


def test_waits_and_groups_become_dependencies(load):
    project = load(
        "- {group: G, key: g, steps: [{label: a, command: pytest}, wait, {key: b, trigger: t}]}\n"
        "- {wait: ~, continue_on_failure: true}\n"
        "- {key: c, command: pytest}\n"
        "- {key: d, command: pytest, depends_on: g}\n"
        "- {key: e, command: pytest, depends_on: ~}\n"
    )
    suites = project.suites
    assert suites["a"].group == "G"
    assert project.steps[0].step == {
        "group": "G",
        "steps": [{"key": "b", "trigger": "t", "depends_on": ["a"]}],
    }
    assert suites["c"].step["depends_on"] == [{"step": k, "allow_failure": True} for k in "ab"]
    assert (suites["d"].after, suites["d"].step["depends_on"]) == (("a",), ["b"])
    assert suites["e"].step["depends_on"] == []


@pytest.mark.parametrize("between", ["- wait\n", "- {wait: ~, continue_on_failure: true}\n"])
def test_a_wait_among_many_steps_stays_linear_and_keeps_its_order(load, between):
    steps = [f"- {{key: s{n}, command: pytest}}\n" for n in range(200)]
    project = load("".join([*steps[:100], between, *steps[100:]]))
    [join] = (each.step for each in project.steps)
    assert join["depends_on"] == [f"s{n}" for n in range(100)]
    assert join.get("allow_dependency_failure", False) == ("continue" in between)
    assert project.suites["s199"].step["depends_on"] == [join["key"]]
    assert len(written()) < 400 * len(steps)


@pytest.mark.parametrize(
    "text",
    [
        "{first}- {{block: Go, key: go, depends_on: s0}}\n{second}",
        "- group: G\n  key: g\n  steps:\n{first}- group: H\n  depends_on: g\n  steps:\n{second}",
    ],
)
def test_a_block_or_a_group_among_many_steps_stays_linear_too(load, text):
    margin = "  " if "group" in text else ""
    steps = [f"{margin}- {{key: s{n}, command: pytest}}\n" for n in range(60)]
    project = load(text.format(first="".join(steps[:30]), second="".join(steps[30:])))
    join = project.steps[-1].step
    assert set(join["depends_on"]) - {"go"} == {f"s{n}" for n in range(30)}
    assert ("go" in join["depends_on"]) == ("block" in text)
    assert project.suites["s59"].step["depends_on"] == [join["key"]]


@pytest.mark.parametrize(
    "more",
    ["agents: {queue: default}", "env: {A: 1}", "- block", "- trigger: t", "- plugins: [a]"],
)
def test_a_plain_pipeline_that_borrows_a_key_of_vllms_is_read_as_plain(load, more):
    project = load(f"steps:\n- {{key: a, command: pytest, source_file_dependencies: [a/]}}\n{more}")
    assert project.suites["a"].cwd is None
    assert [group.queue for group in project.hardware.values()] == ["default"]
    assert len(project.steps) == more.startswith("-")
    assert "not carried over" not in written()


def test_what_many_steps_have_to_check_is_said_once(load):
    load(
        "steps:\n" + "".join(f"- {{key: s{n}, device: d{n}, command: pytest}}\n" for n in range(9))
    )
    text = " ".join(written().replace("#", "").split())
    assert [text.count(words) for words in ("generator held it", "chose the queue")] == [1, 1]


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("docker/Dockerfile", ["docker/Dockerfile", "docker/Dockerfile.cpu"], ["docker/x"]),
        ("docker/Dockerfile.", ["docker/Dockerfile.cpu"], ["docker/Dockerfile"]),
        (r"^setup\.py$", ["setup.py"], ["setup.pyi"]),
        ("csrc/.*", ["csrc/a/b.cu"], ["csrcs/a"]),
        ("needs/(cuda|rocm).txt", ["needs/cuda.txt"], []),
        ("docs?/", ["doc/a", "docs/a"], ["src/a"]),
    ],
)
def test_a_pattern_that_runs_everything_matches_no_less_than_it_did(pattern, matching, others):
    config = Entry(Path("ci_config.yaml"), 1)
    config["run_all_patterns"] = [pattern]
    sources = [source.rstrip("/") for source in run_all_sources(config, [])]  # as they are read
    found = matches(sources, PathIndex([*matching, *others]))
    assert set(found) == set(matching)


def test_each_document_has_its_own_defaults_and_keys(load):
    steps = "steps: [{key: a, command: pytest}, {key: b, command: pytest, depends_on: a}]\n"
    project = load(f"env: {{A: 1}}\nnotify: [{{slack: '#ci'}}]\n{steps}---\n{steps}")
    found = {name: (suite.after, dict(suite.env)) for name, suite in project.suites.items()}
    assert found["b"] == (("a",), {"A": "1"})
    assert found["b-2"] == (("a-2",), {})
    assert 'notify: [{"slack": "#ci"}] is not carried over' in written()


@pytest.mark.parametrize(
    ("queue", "more", "expected"),
    [
        ("cpu_large", {}, (None, None, False)),
        ("ml-builders", {}, ("auto", None, True)),
        ("linux", {"commands": ["pytest -m 'not gpu'"]}, ("auto", None, True)),
        ("pool", {"agents": {"queue": "ml-builders", "cpu": "64"}}, ("auto", None, True)),
        ("gpu", {}, ("nvidia", None, True)),
        ("gpu-g5-4xlarge", {}, ("nvidia", None, True)),
        ("gpu_4_queue", {}, ("nvidia", 4, True)),
        ("8xH100", {}, ("H100", 8, False)),
        ("l40s-x2", {}, ("L40S", 2, False)),
        ("amd_mi325_8", {}, ("amd", 8, False)),
        ("tpu-v6", {}, ("tpu", 1, False)),
        ("gaudi", {}, ("auto", None, True)),
        ("${GPU_QUEUE:-cpu}", {}, (None, None, False)),
        ("pool", {"plugins": [{"kubernetes": {"amd.com/gpu": 2}}]}, ("amd", 2, False)),
        ("pool", {"plugins": [{"docker": {"gpus": "all"}}]}, ("nvidia", None, True)),
    ],
)
def test_a_guess_at_hardware_admits_its_doubts(queue, more, expected):
    group = guess_group({"agents": {"queue": queue}, **more})
    assert (group.accelerator, group.devices, bool(group.notes)) == expected
