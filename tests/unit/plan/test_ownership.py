"""Which suites a changed file runs, by the declarations and by what the tests import."""

import subprocess

import pytest
from support.fake_agent_tools import load
from support.projects import Project

from nox_tiers.plan.changes import ownership
from nox_tiers.plan.changes.decisions import Changes
from nox_tiers.plan.resolving import jobs_of
from nox_tiers.plan.steps import decide_jobs
from nox_tiers.project.paths import PathIndex
from nox_tiers.project.specs import TierSpec
from nox_tiers.project.values import ignored
from nox_tiers.usage.importers import Importers

ALL = "a b lint"
DECLARED = """
    l2 = Tier("l2", ignore=["**/*.md", "examples/", "needs/", "!examples/kept.txt", "**/x.json"])
    l3 = Tier("l3", includes=["l2"])
    cpu = Hardware("cpu")
    e = Environment("e", install=["-r needs/test.in"])
    a = Suite("a", paths=["tests/a"], sources=["src/a", "!src/a/notes", "tests/shared.py"])
    b = Suite("b", {b} sources=["src/b"], environment="e")
    lint = Suite("lint", parts=[Command("check src setup.py", name="x")], sources=["lint.toml"])
    late = Suite("late", paths=["tests/late"], sources=["tools"], tiers=["l3"])
    rare = Suite("rare", paths=["tests/a"],
                 hardware=[Target("cpu", optional=True, sources=["csrc"])])
"""


@pytest.fixture
def running(tmp_path, monkeypatch):
    project = Project(tmp_path)

    def suites(changed, files=(), tier="l2", b='paths=["tests/b"],'):
        project.declare(DECLARED.format(b=b))
        tests = dict.fromkeys((f"tests/{name}/test_it.py" for name in ("a", "b", "late")), "")
        needs = {"needs/test.in": "-r base.in\n-r gone.in", "needs/base.in": ""}
        for name, text in {**tests, **needs, **dict(files)}.items():
            project.write(name, text)
        monkeypatch.setattr(
            ownership, "differences_since", lambda *_: Changes(PathIndex([changed]))
        )
        loaded = load(project.root)
        changes = ownership.changes_since(loaded, [], [tier])
        decisions = decide_jobs(loaded, jobs_of(loaded, loaded.tiers[tier]), changes)
        return " ".join(job.suite.name for job, decision in decisions.items() if decision.runs)

    return suites


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ("assets/golden.png", ALL),
        ("LICENSE", ALL),
        ("prompts/system.md", ""),
        ("examples/kept.txt", ALL),
        ("tests/a/expected.md", "a"),
        ("tests/a/cases/k.yaml", ALL),
        ("tests/a/helpers.py", "a"),
        ("src/b/README.md", "b lint"),
        ("src/a/notes/x.txt", "lint"),
        ("tools/x.py", ALL),
        ("tests/late/data.json", ALL),
        ("csrc/x.cu", f"{ALL} rare"),
        ("setup.py", ALL),
        ("src/common.py", ALL),
        ("tests/a/pytest.ini", "a"),
        ("needs/test.in", "b"),
        ("needs/base.in", "b"),
        ("needs/gone.in", "b"),
        ("needs/docs.in", ""),
    ],
)
def test_only_a_declaration_leaves_a_file_out(running, changed, expected):
    assert running(changed) == expected


def test_a_record_of_usage_may_narrow_for_unsettled_data_only_among_tests(running, tmp_path):
    running("README.md")
    loaded = load(tmp_path / "project")
    claims, job = ownership.Ownership(loaded), jobs_of(loaded, loaded.tiers["l2"])[1]
    assert claims.why_not_by_usage(job, ["tests/a/cases/k.yaml"]) == ""
    assert claims.first_affecting(job, ["tests/a/cases/k.yaml"]) == "tests/a/cases/k.yaml"
    assert "no suite claims" in claims.why_not_by_usage(job, ["assets/k.yaml"])


def test_a_tier_does_not_inherit_what_an_included_one_ignores(running):
    assert running("README.md", tier="l3") == f"{ALL} late"


@pytest.mark.parametrize("settings", ["", "testpaths = tests/b"])
def test_ignore_does_not_hide_the_data_of_a_suite_with_no_paths(running, settings):
    files = {"pytest.ini": f"[pytest]\n{settings}"}
    assert running("tests/b/expected.md", files, b="") == "b"


@pytest.mark.parametrize(("line", "expected"), [("pytest -q", "a b"), ("pytest tests/b", "a")])
def test_a_command_has_the_tests_that_its_pytest_would_find(running, line, expected):
    assert running("tests/a/test_it.py", b=f"parts=[Command({line!r})],") == expected


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        (".venv/bin/pytest", {}, "a b"),
        ("sh ci/run.sh", {"ci/run.sh": "pytest tests/b\npytest -x \\\n  tests/a"}, "a b"),
        ("sh ci/run.sh", {"ci/run.sh": "# Call pytest.\npytest -x \\\n  tests/b"}, "a"),
        ("sh ci/run.sh", {"ci/run.sh": "cd tests\npytest a"}, "a b"),
        ("ci/run", {"ci/run": "ci/run || ci/inner", "ci/inner": "pytest tests/a"}, "a b"),
        ("python run.py", {"run.py": "pytest.main(['tests/a'])"}, "a b"),
        ("make test", {"Makefile": "test:\n\tpytest tests/a"}, "a b"),
        ("python tests/b/x.py", {"tests/b/x.py": "import pytest"}, "a"),
        ("pip install -r dev.txt", {"dev.txt": "pytest"}, "a"),
    ],
)
def test_a_command_has_the_tests_that_its_scripts_run(running, line, files, expected):
    assert running("tests/a/test_it.py", files, b=f"parts=[Command({line!r})],") == expected


@pytest.mark.parametrize(
    ("changed", "files", "expected"),
    [
        ("tests/a/utils.py", {"tests/b/test_it.py": "from tests.b import utils"}, "a"),
        ("tests/a/utils.py", {"tests/b/test_it.py": "from tests.a.utils import f"}, "a b"),
        ("tests/a/utils.py", {"tests/b/test_it.py": "def f():\n  from ..a import utils"}, "a b"),
        ("tests/a/utils.py", {"tests/b/conftest.py": "pytest_plugins = ['a.utils']"}, "a b"),
        ("tests/a/utils.py", {"tests/b/conftest.py": "pytest_plugins = ['b.utils']"}, "a"),
        ("tests/a/utils.py", {"tests/b/conftest.py": "pytest_plugins = find()"}, "a b"),
        ("tests/a/tiny/net/model.py", {"tests/b/test_it.py": "load(A / 'tiny')"}, "a b"),
        ("tests/a/tiny/model.py", {"tests/b/x.py": "glob('tests/a/tiny/**/*.py')"}, "a b"),
        ("tests/a/tiny/model.py", {"tests/b/x.py": "import m", "src/m.py": "X = 'tiny'"}, "a"),
        ("tests/a/test_it.py", {"tests/b/test_it.py": "X = 'a', 'tests'"}, "a"),
        ("examples/demo.py", {"tests/b/test_it.py": "os.listdir('examples')"}, "b"),
        ("tests/a/utils.py", {"tests/b/__init__.py": "import utils"}, "a b"),
        ("tests/a/utils.py", {"pytest.ini": "[pytest]\naddopts = -p tests.a.utils"}, "a b"),
        ("tests/a/utils.py", {"tests/b/test_it.py": "run('python tests/a/utils.py')"}, "a b"),
        ("tests/a/utils.py", {"tests/b/test_it.py": "run('from a import utils')"}, "a b"),
        ("tests/a/utils.py", {"tests/b/test_it.py": "__import__(name)"}, "a b"),
        ("tests/a/utils.py", {"tests/b/test_it.py": "import utils; ("}, "a b"),
        ("tests/a/utils.py", {"tests/b/run.sh": "python -m tests.a.utils"}, "a b"),
        ("tests/a/utils.py", {"tests/b/x.py": "import m", "lib/m.py": "import a.utils"}, "a b"),
        ("tests/a/utils.py", {"tests/b/x.py": "import m", "src/m.py": "__import__(name)"}, "a"),
        ("tests/a/__init__.py", {"tests/b/x.py": "import utils", "tests/a/utils.py": ""}, "a b"),
        ("tests/a/data/x.json", {"tests/b/x.py": "open(HERE / '../a/data/x.json')"}, "a b"),
        ("tests/a/data/x.json", {"tests/b/x.py": "glob('tests/a/data/*')"}, "a b"),
        ("tests/shared.py", {"tests/b/test_it.py": "import shared"}, "a b"),
        ("examples/demo.py", {"tests/b/test_it.py": "from examples import demo"}, "b"),
        ("examples/demo.py", {}, ""),
        ("src/a/x.py", {"tests/b/test_it.py": "import a.x"}, "a lint"),
    ],
)
def test_a_suite_is_affected_by_what_its_tests_lead_to(running, changed, files, expected):
    assert running(changed, files) == expected


def test_a_file_has_changed_under_the_name_of_a_link_too(running, tmp_path):
    assert running("tests/a/x.json") == "a"
    [folder] = tmp_path.glob("*/tests/b")
    (folder / "data").symlink_to("../a")
    subprocess.run(["git", "init", "-q", folder.parents[1]], check=True)
    assert running("tests/a/x.json") == "a b"


def test_a_long_chain_of_imports_is_followed(tmp_path):
    files = [f"m{number}.py" for number in range(1500)]
    for number, file in enumerate(files):
        (tmp_path / file).write_text(f"import m{number + 1}")
    assert Importers(tmp_path, files, bool).leading_to(["m1000.py"]).keys() == set(files[:1001])


def test_a_file_is_searched_in_the_encoding_that_it_declares(tmp_path):
    (tmp_path / "a.py").write_bytes("# coding: latin-1\nopen('café.txt')".encode("latin-1"))
    assert "a.py" in Importers(tmp_path, ["a.py"], bool).leading_to(["café.txt"])


def test_the_ignore_that_is_shown_names_odd_files_exactly_and_many_by_their_folders():
    tier = TierSpec("l2", ignore=("*.md",))
    assert ownership.ignore_for(tier, ["a[1].png"]) == 'ignore=["*.md", "a[[]1].png"]'
    many = ["LICENSE", *(f"docs/{number}.png" for number in range(20))]
    assert ownership.ignore_for(tier, many) == 'ignore=["*.md", "LICENSE", "docs/"]'


def test_an_exception_to_nothing_is_refused():
    with pytest.raises(ValueError, match="put it after the path that contains it"):
        ignored(["!src"])


def test_data_beside_tests_that_python_files_names_by_folder_runs_their_suite(running):
    files = {"pytest.ini": "[pytest]\npython_files = checks/*.py", "src/a/checks/x.py": ""}
    assert running("src/a/checks/cases.json", files, b="") == ALL
    assert running("src/a/other/cases.json", files, b="") == "a lint"
