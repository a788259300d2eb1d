"""Which suites a change runs, against real git repositories."""

import json
import os

import pytest
from support.advising import edit
from support.fake_agent_tools import MERGE, PULL_REQUEST, call, load, running, uploaded

from nox_tiers.plan.changes.ownership import changes_since
from nox_tiers.plan.resolving import jobs_of
from nox_tiers.plan.steps import decide_jobs

ALL = {"a", "b", "c", "script"}


@pytest.fixture
def repo(project):
    project.declare("""
        l2 = Tier("l2", on="pull_request", sources=["docker/"], ignore=["*.md"])
        l3 = Tier("l3", on="merge")
        cpu = Hardware("cpu", queue="cpu")
        a = Suite("a", paths=["tests/a"], sources=["src/a", "!src/a/docs/"])
        b = Suite("b", paths=["tests/b/*/test_*.py"], sources=["src/b/*.py"])
        script = Suite("script", parts=[Command("sh 'ci/check'", name="x")], sources=["src/s"])
        scarce = Suite("scarce", paths=["tests/a"], sources=["src/a"],
                       hardware=[Target("cpu", optional=True, sources=["kernels/"])])
    """)
    project.write(
        "sessions/c.py",
        'from nox_tiers import Suite\nc = Suite("c", paths=["tests/c"], sources=["src/c"])',
    )
    for name in (
        "src/a/docs/x.md",
        "src/a/x.py",
        "src/a/y.py",
        "src/b/x.py",
        "src/c/x.py",
        "src/s/x",
        "kernels/x",
    ):
        project.write(name, f"# {name}\n")
    for name in ("tests/a/test_a.py", "tests/b/deep/test_b.py", "tests/c/test_c.py", "docker/x"):
        project.write(name, "def test_it(): pass\n")
    project.git("init", "-qb", "main")
    commit(project)
    project.git("switch", "-qc", "topic")
    return project


def commit(repo):
    repo.git("add", "-A")
    repo.git("commit", "-qm", "A change")


def touch(repo, name):
    (repo.root / name).parent.mkdir(parents=True, exist_ok=True)
    with (repo.root / name).open("a") as file:
        file.write("\n# changed\n")


def in_build(repo, **variables):
    return {key.split("_")[1] for key in running(uploaded(repo, **variables or PULL_REQUEST))}


def locally(repo, base="main"):
    project = load(repo.root)
    jobs = jobs_of(project, project.tiers["l2"])
    decisions = decide_jobs(project, jobs, changes_since(project, [base], ["l2"]))
    return {job.suite.name for job, decision in decisions.items() if decision.runs}


def clone(repo, *options):
    repo.git("clone", "-q", *options, repo.root.as_uri(), repo.scratch / "clone")
    repo.root = repo.scratch / "clone"


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("README.md", set()),
        ("src/a/x.py", {"a"}),
        ("src/ab/x.py", ALL),
        ("src/a/docs/conf.py", set()),
        ("docs/Figure.PNG", ALL),
        ("src/b/new.py", {"b"}),
        ("src/b/new.txt", ALL),
        ('src/b/é "q" \\ \n*.py', {"b"}),
        (os.fsdecode(b"src/a/\xff"), {"a"}),
        ("tests/a/helper.py", {"a"}),
        ("tests/a/data.json", ALL),
        ("tests/conftest.py", {"a", "b", "c"}),
        ("tests/b/deep/conftest.py", {"b"}),
        ("kernels/x", ALL | {"scarce"}),
        ("docker/x", ALL),
        ("sessions/ci.py", set()),
        ("sessions/helpers.py", ALL),
    ],
    ids=lambda value: ascii(sorted(value) if isinstance(value, set) else value),
)
def test_a_file_runs_the_suites_that_it_affects(repo, file, expected):
    touch(repo, file)
    assert locally(repo) == expected
    commit(repo)
    assert in_build(repo) == expected


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('sources=["src/b/*.py"]', 'sources=["src/b/*.py"], args=["-x"]', {"b"}),
        (
            "script = ",
            'new = Suite("new", paths=["tests/c"], sources=["src/c"])\nscript = ',
            {"new"},
        ),
        ('queue="cpu"', 'queue="cpu", env={"A": "1"}', ALL),
        ("l3 = ", 'import os\nos.environ["SET_BY_SESSIONS"] = "1"\nl3 = ', ALL),
        ("l3 = ", 'q = Quarantine("tests/a", "slow", "2099-01-01")\nl3 = ', ALL),
        ("l3 = ", 'allowed = Allow("sources", "x", "fine")\nl3 = ', set()),
    ],
    ids=["one suite", "a new suite", "its group", "a variable", "a quarantine", "an allowance"],
)
def test_a_declaration_runs_the_suites_whose_meaning_it_changes(repo, old, new, expected):
    edit(repo, "sessions/ci.py", old, new)
    assert in_build(repo) == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [("return LINE", "return 2"), ("LINE = 1", "LINE = 2")],
    ids=["body", "constant"],
)
def test_code_beside_the_declarations_runs_everything(repo, old, new):
    edit(repo, "sessions/c.py", "c = Suite", "LINE = 1\ndef called_later(): return LINE\nc = Suite")
    commit(repo)
    repo.git("branch", "-f", "main")
    edit(repo, "sessions/c.py", old, new)
    assert locally(repo) == ALL


def test_a_recipes_argument_runs_everything_even_beside_another_edit(repo):
    declared = (
        "from functools import partial\nfrom nox_tiers import Model\n"
        "WIDTH = 1\nmade = Model('made', build=partial(print, WIDTH))"
    )
    repo.write("sessions/models.py", declared)
    commit(repo)
    repo.git("branch", "-f", "main")
    edit(repo, "sessions/ci.py", 'sources=["src/b/*.py"]', 'sources=["src/b/*.py"], args=["-x"]')
    assert in_build(repo) == {"b"}
    edit(repo, "sessions/models.py", "WIDTH = 1", "WIDTH = 2")
    assert in_build(repo) == ALL


def test_a_suite_that_has_no_step_settles_nothing_in_a_build(repo):
    repo.write(
        "sessions/late.py",
        """
        from nox_tiers import Hardware, Suite
        laptop = Hardware("laptop")
        late = Suite("late", paths=["tests/c"], hardware=["laptop"], sources=["tools"])
        """,
    )
    touch(repo, "tools/x.py")
    commit(repo)
    repo.git("branch", "-f", "main")
    touch(repo, "tools/x.py")
    commit(repo)
    assert (locally(repo), in_build(repo)) == ({"late"}, ALL)


def test_everything_runs_where_the_base_s_declarations_do_not_load(repo):
    repo.write("sessions/c.py", "raise SystemExit(0)")
    commit(repo)
    repo.git("branch", "-f", "main")
    repo.git("checkout", "HEAD^", "sessions/c.py")
    assert locally(repo) == ALL


def test_what_no_suite_claims_is_named_by_the_build_and_by_audit(repo):
    touch(repo, "src/common.py")
    commit(repo)
    said = call(repo, "pipeline", **PULL_REQUEST).stderr
    assert "no suite claims src/common.py, so every" in said
    assert 'give Tier("l2") ignore=["*.md", "src/common.py"]' in said
    audit = call(repo, "audit", "--quick")
    assert (audit.returncode, "src/common.py" in audit.stdout) == (0, True)

    edit(repo, "sessions/ci.py", 'sources=["docker/"]', 'sources=["docker/"], unclaimed="warn"')
    commit(repo)
    repo.git("branch", "-f", "main")
    touch(repo, "src/common.py")
    assert in_build(repo) == set()
    assert "src/common.py, so no suite runs" in call(repo, "pipeline", **PULL_REQUEST).stderr
    findings = json.loads(call(repo, "audit", "--quick", "--json").stdout)["findings"]
    assert [(each["kind"], each["subject"]) for each in findings] == [
        ("unclaimed", "kernels/x"),
        ("unclaimed", "src/common.py"),
    ]


def test_a_rename_counts_at_both_ends_and_a_deletion_counts(repo):
    repo.git("mv", "src/a/x.py", "src/b/moved.py")
    assert locally(repo) == {"a", "b"}
    commit(repo)
    assert in_build(repo) == {"a", "b"}
    repo.git("branch", "-f", "main")
    (repo.root / "src/a/y.py").unlink()
    assert locally(repo) == {"a"}
    commit(repo)
    assert in_build(repo) == {"a"}


def test_what_the_base_has_gained_is_not_this_branchs_change(repo):
    touch(repo, "src/a/x.py")
    commit(repo)
    repo.git("switch", "-q", "main")
    touch(repo, "src/b/x.py")
    commit(repo)
    repo.git("switch", "-q", "topic")
    assert in_build(repo) == {"a"}
    repo.git("merge", "-q", "--no-edit", "main")
    assert in_build(repo) == {"a"}


def test_an_agents_stale_base_is_fetched(repo):
    earlier = repo.git("rev-parse", "main").strip()
    touch(repo, "kernels/x")
    commit(repo)
    repo.git("branch", "-f", "main")
    touch(repo, "src/a/x.py")
    commit(repo)
    clone(repo)
    repo.git("update-ref", "refs/remotes/origin/main", earlier)
    repo.env["PATH"] = os.defpath
    assert in_build(repo, **PULL_REQUEST, JOB_ID="1") == {"a"}


def test_a_merge_runs_all_that_is_mandatory_and_the_scarce_by_its_sources(repo):
    for file, expected in (("README.md", ALL), ("kernels/x", ALL | {"scarce"})):
        repo.git("switch", "-q", "topic")
        for name in (file, "CHANGES.md"):
            touch(repo, name)
            commit(repo)
        repo.git("switch", "-q", "main")
        repo.git("merge", "-q", "--no-ff", "--no-edit", "topic")
        assert in_build(repo, **MERGE) == expected


def test_when_git_cannot_tell_everything_runs(repo):
    touch(repo, "README.md")
    commit(repo)
    assert locally(repo, "no-such-branch") == locally(repo, "--all") == ALL | {"scarce"}
    clone(repo, "--depth=1")
    assert in_build(repo) == in_build(repo, **MERGE) == ALL | {"scarce"}
    (repo.root / ".git").rename(repo.scratch / "git")
    assert locally(repo) == ALL | {"scarce"}


def test_a_noxfile_in_a_subfolder_sees_its_own_paths(repo):
    names = [name for name in repo.root.iterdir() if name.name != ".git"]
    (repo.root / "app").mkdir()
    for name in names:
        name.rename(repo.root / "app" / name.name)
    commit(repo)
    repo.git("branch", "-f", "main")
    touch(repo, "app/src/b/x.py")
    repo.root /= "app"
    assert locally(repo) == in_build(repo) == {"b"}
    edit(repo, "sessions/c.py", "sources=", "parallel=1, sources=")
    assert locally(repo) == in_build(repo) == {"b", "c"}
    if os.geteuid() == 0:  # as in a container, git refuses another user's checkout
        for path in (repo.root.parent, *repo.root.parent.rglob("*")):
            os.chown(path, 4321, 4321)
        assert in_build(repo) == {"b", "c"}
        assert " -f app/noxfile.py " in uploaded(repo, **PULL_REQUEST)["l2_b_cpu"]["command"]
    touch(repo, "../src/a/x.py")
    assert locally(repo) == ALL


@pytest.mark.parametrize(
    ("declaration", "here", "steps"),
    [
        ('includes=["a", "b"], sources=["src/d"]', {"a", "b"}, {"d"}),
        ('includes=["a", "b"]', set(), set()),
        ('paths=["tests/c"], after=["scarce", "b"]', {"d", "scarce", "b"}, {"d", "scarce", "b"}),
    ],
    ids=["gathering with sources", "gathering without", "prerequisites"],
)
def test_a_suite_brings_along_what_it_includes_or_comes_after(repo, declaration, here, steps):
    repo.write("sessions/d.py", f'from nox_tiers import Suite\nd = Suite("d", {declaration})')
    edit(repo, "sessions/ci.py", 'sources=["docker/"]', 'sources=["docker/"], unclaimed="warn"')
    touch(repo, "src/d/x.py")
    commit(repo)
    repo.git("branch", "-f", "main")
    touch(repo, "src/d/x.py")
    assert (locally(repo), in_build(repo)) == (here, steps)


def test_changed_runs_what_is_affected_and_says_why(repo):
    idle = repo.run("l2", "--changed")
    assert (idle.returncode, idle.rows, len(idle.result["held"])) == (0, [], 5)
    touch(repo, "src/a/x.py")
    run = repo.run("l2", "--changed", "main")
    assert (run.returncode, [row["suite"] for row in run.rows]) == (0, ["a"])
    assert "src/a/x.py changed" in run.stderr
    assert "none of its sources changed" in run.stderr


def test_a_pin_counts_however_its_requirements_file_is_named_nested_or_saved(repo):
    environment = 'gpu = Environment("gpu", install=["-r needs/all.txt"])\na = Suite("a", '
    edit(repo, "sessions/ci.py", 'a = Suite("a", ', environment + 'environment="gpu", ')
    edit(repo, "sessions/ci.py", 'ignore=["*.md"]', 'ignore=["needs/"]')
    repo.write("needs/all.txt", "").write_text("-r pins.txt\r\n", "utf-16")
    repo.write("needs/pins.txt", "six==1.16.0")
    commit(repo)
    repo.git("branch", "-f", "main")
    repo.write("needs/pins.txt", "six==1.17.0")
    assert locally(repo) == {"a"}
