"""`audit` finds what never runs."""

import pytest
from support.advising import edit, facts, write_timings


def named(findings):
    return {(each["kind"], each["subject"]) for each in findings}


def test_every_kind_of_finding_and_the_allowlist(project):
    project.declare(
        """
        l2 = Tier("l2", marks="core", on="pull_request", max_model_size="1GB")
        nightly = Tier("nightly", marks="slow", on="schedule", args=["--deselect", "tests/test_a.py::test_dropped"])
        h100 = Hardware("h100", accelerator="H100", devices=2, memory="80GiB")
        cpu = Hardware("cpu")
        main = Suite("main", paths=["tests"], hardware=["h100"], sources=["lib/a.py", "lib/gone"])
        light = Suite("light", paths=["light"], hardware=["cpu"])
        models = [Model("org/large", size="9GB"), Model("org/gated", gated=True), Model("org/night", size="9GB")]
        old = Quarantine("tests/test_a.py::test_fine", reason="flaky", until="2020-01-01")
        allowed = [Allow("unselected", "manual/", reason="run by hand"), Allow("model", "org/none", reason="old")]
        """  # noqa: E501
    )
    for name in ("lib/a.py", "lib/b.py"):
        project.write(name, "")
    project.write(
        "tests/test_a.py",
        """
        import pytest
        from lib import a, b
        from pytest import mark
        NIGHT = "org/night"
        @mark.core
        @mark.devices(1)
        def test_fine(): dict(model="org/large"), dict(model="org/gated"), dict(model="org/new")
        def test_unmarked(): pass
        @mark.slow
        def test_dropped(): pass
        @mark.core
        @mark.devices(4)
        def test_wide(): pass
        @mark.slow
        @mark.devices(2)
        def test_pair(): dict(model=NIGHT)
        @mark.core
        @mark.model("org/unknown")
        def test_unknown(model): pass
        """,
    )
    skip = "import pytest\npytest.skip({!r}, allow_module_level=True)\ndef test_a(): pass"
    project.write("tests/test_skips.py", skip.format("its output is obsolete"))
    project.write("tests/test_absent.py", skip.format("needs CUDA"))
    project.write("tests/test_raises.py", "raise RuntimeError('no')")
    project.write("tests/test_ignored.py", "def test_a(): pass")
    project.write("tests/conftest.py", "collect_ignore = ['test_ignored.py']")
    project.write(
        "light/test_light.py",
        "import pytest\n@pytest.mark.core\n@pytest.mark.devices(1, cpu=False)\ndef test_a(): pass",
    )
    for name in ("other/test_orphan.py", "manual/test_hand.py"):
        project.write(name, "def test_a(): pass")
    found = facts(project, "audit", status=1)
    assert named(found["findings"]) == {
        ("unselected", "other/test_orphan.py"),
        ("unselected", "tests/test_ignored.py"),
        ("unselected", "tests/test_a.py::test_unmarked"),
        ("unselected", "tests/test_a.py::test_dropped"),
        ("fits_nothing", "tests/test_a.py::test_wide"),
        ("fits_nothing", "light/test_light.py::test_a"),
        ("always_skipped", "tests/test_skips.py"),
        ("broken", "tests/test_raises.py"),
        ("optional_only", "2xH100"),
        ("model", "org/large"),
        ("model", "org/gated"),
        ("model", "org/new"),
        ("model", "tests/test_a.py::test_unknown"),
        ("sources", "lib/gone"),
        ("sources", "lib/b.py"),
        ("quarantine", "tests/test_a.py::test_fine"),
    }
    assert [(each["subject"], each["allowed"]) for each in found["allowed"]] == [
        ("manual/test_hand.py", "run by hand")
    ]
    assert named(found["unused_allows"]) == {("model", "org/none")}


def test_quick_imports_no_test_and_the_entry_it_suggests_works(project):
    project.declare('l2 = Tier("l2")\nmain = Suite("main", paths=["tests"])')
    for name in ("tests/conftest.py", "tests/test_a.py", "other/test_orphan.py"):
        project.write(name, "open('imported', 'w')\ndef test_a(): pass")
    audit = project.tool("audit", "--quick")
    assert audit.returncode == 1
    assert "unselected: other/test_orphan.py" in audit.stdout
    entry = audit.stdout.partition("add to sessions/: ")[2].splitlines()[0]
    project.write("sessions/allowed.py", f"from nox_tiers import Allow\n{entry}")
    audit = project.tool("audit", "--quick")
    assert (audit.returncode, audit.stdout) == (0, "0 findings, and 1 allowed\n")
    assert not (project.root / "imported").exists()


def test_addopts_and_a_conftest_that_reads_the_tier_select_as_in_a_run(project):
    project.declare('l2 = Tier("l2")\nl3 = Tier("l3", marks="slow")')
    project.write("pytest.ini", '[pytest]\naddopts = -m "not slow and not manual"')
    project.write(
        "tests/conftest.py",
        "import os\ncollect_ignore = ['test_b.py'] * (os.environ['NOX_TIERS_TIER'] == 'l2')",
    )
    slow = "import pytest\n@pytest.mark.slow\ndef test_slow(): pass\n"
    project.write("tests/test_a.py", slow + "@pytest.mark.manual\ndef test_manual(): pass")
    project.write("tests/test_b.py", slow)
    [finding] = facts(project, "audit", status=1)["findings"]
    assert finding["subject"] == "tests/test_a.py::test_manual"
    assert '-m "not slow and not manual" in addopts' in finding["problem"]


@pytest.mark.parametrize(
    ("condition", "is_lost"),
    [("True", True), ("not config.option.markexpr", False), ("not os.path.exists('gpu')", False)],
)
def test_a_test_that_a_conftest_deselects_in_every_job(project, condition, is_lost):
    project.declare('l2 = Tier("l2", marks="not x")\nh = Hardware("h", accelerator="H100")')
    hook = f"""
        import os
        def pytest_collection_modifyitems(config, items):
            if {condition}: del items[1:]
    """
    project.write("tests/conftest.py", hook)
    project.write("tests/test_a.py", "def test_kept(): pass\ndef test_lost(): pass")
    findings = facts(project, "audit", status=int(is_lost))["findings"]
    lost = [found["subject"] for found in findings if "by a conftest" in found["problem"]]
    assert lost == (["tests/test_a.py::test_lost"] if is_lost else [])


def test_suites_that_import_differently_share_no_collection(project):
    project.declare(
        """
        l2 = Tier("l2")
        source = Suite("source", parts=[Pytest(["tests"])])
        wheel = Suite("wheel", parts=[Pytest(["tests"], cwd_on_path=False)])
        """
    )
    project.write("pytest.ini", "[pytest]")
    project.write("engine.py", "")
    project.write("tests/test_a.py", "import engine\ndef test_a(): pass")
    found = facts(project, "audit", status=1)
    assert named(found["findings"]) == {("broken", "tests/test_a.py")}


def test_the_package_s_own_helpers_are_no_lost_tests(project):
    project.declare('l2 = Tier("l2")\nmain = Suite("main", paths=["tests"])')
    project.write("tests/test_a.py", "from pkg.test_checks import test_close\ndef test_a(): pass")
    project.write("src/pkg/test_utils.py", "class TestServer: pass")
    project.write("src/pkg/test_checks.py", "def test_close(a, b): assert a == b")
    project.write("src/pkg/test_ranks.py", "def test_a(): pass\nif __name__ == '__main__': 0")
    project.write("tests/test_b.py", "def test_b(): launch('pkg/test_ranks.py', 'test_beside.py')")
    lost = ["src/pkg/test_beside.py", "src/pkg/tests/test_inside.py"]
    for name in lost:
        project.write(name, "def test_a(): pass")
    found = facts(project, "audit", "--quick", status=1)
    assert named(found["findings"]) == {("unselected", name) for name in lost}
    project.write("pytest.ini", "[pytest]\ntestpaths = tests")
    found = facts(project, "audit", "--quick", status=1)
    assert named(found["findings"]) == {("unselected", lost[1])}


def test_a_first_audit_asks_for_no_model_and_gives_each_cause_once(project):
    project.declare('l2 = Tier("l2", marks="not manual")')
    project.write(
        "tests/test_a.py",
        """
        import pytest
        def test_loads(): from_pretrained("org/own")
        def test_asks(models): models.get("org/asked")
        @pytest.mark.manual
        @pytest.mark.parametrize("case", range(30))
        def test_manual(case): pass
        """,
    )
    project.write("tests/test_b.py", "import pytest\n@pytest.mark.skip('too old')\ndef test_b(): 0")
    said = project.tool("audit").stdout
    assert "org/own" not in said
    assert "model: org/asked" in said  # This test would fail.
    assert "it skips in every job: too old" in said
    assert said.count("no job selects it") == 1
    assert "unselected: and 20 more like these" in said
    assert said.endswith("\n32 findings\n")

    edit(project, "sessions/ci.py", 'Tier("l2"', 'Tier("l2", max_model_size="1GB"')
    assert "model: org/own" in project.tool("audit").stdout


def test_advise_names_a_slow_test_that_has_no_parameters(project):
    project.declare('l2 = Tier("l2", budget="1 min")')
    project.write("tests/test_a.py", "def test_slow(): pass\ndef test_quick(): pass")
    seconds = {"tests/test_a.py::test_slow": 100, "tests/test_a.py::test_quick": 1}
    write_timings(project, "local", seconds)
    [advice] = facts(project, "advise")["advice"]
    assert advice["tests"] == ["tests/test_a.py::test_slow"]
    assert "--deselect=tests/test_a.py::test_slow" in advice["edit"]
    assert advice["minutes"] > 1
