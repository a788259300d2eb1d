"""Which group a test goes to, and what this machine makes of the groups."""

import pytest
from support.witness import Witness, assert_passed, assert_refused

SIZES = """
l2 = Tier("l2")
one = Hardware("x1", accelerator="H100", devices=1, memory="20GiB", marks="not picky")
two = Hardware("x2", accelerator="H100", devices=2, memory="80GiB")
four = Hardware("x4", accelerator="H100", devices=4, memory="80GiB")
spare = Hardware("spare", accelerator="H100", devices=1, memory="10GiB")
unit = Suite("unit", paths=["tests"], hardware=[
    Target("x4", optional=True), "x2", "x1", Target("spare", optional=True)])
"""
MIRRORS = """
l2 = Tier("l2")
groups = [Hardware("cpu"), Hardware("l4", accelerator="L4", devices=1, memory="24GiB"),
          Hardware("h100", accelerator="H100", devices=2, memory="80GiB"),
          Hardware("amd", accelerator="MI300X", devices=1)]
unit = Suite("unit", paths=["tests"], hardware=["cpu", "l4", "h100", "amd"])
"""


@pytest.fixture
def witness(project):
    return Witness(project)


def test_a_test_goes_to_the_smallest_mandatory_size_that_fits_and_selects_it(project, witness):
    project.declare(SIZES)
    project.devices("4xH100:80GiB")
    witness.write(
        "tests/test_a.py",
        test_small="devices(1, memory='4GiB')",
        test_picky="devices(1); picky",
        test_hungry="devices(1, memory='40GiB')",
        test_three="devices(3)",
        test_eight="devices(8)",
    )
    run = project.run()
    assert {name: seen.hardware for name, seen in witness.take_by_name().items()} == {
        "test_small": "x1",
        "test_picky": "x2",
        "test_hungry": "x2",
        "test_three": "x4",
    }
    assert run.outcomes["test_eight"] == "error"
    assert_refused(run, "test_eight")


def test_an_unmarked_test_gets_the_suites_devices_else_the_largest_size(project, witness):
    project.declare("""
        l2 = Tier("l2")
        groups = [Hardware(f"x{n}", accelerator="H100", devices=n) for n in (1, 4)]
        old = Suite("old", paths=["tests/test_a.py"])
        told = Suite("told", paths=["tests/test_b.py"], devices=2, hardware=["x4"])
    """)
    project.devices("8xH100:80GiB")
    project.write(
        "conftest.py",
        """
        import pytest
        from witness import _witness
        def pytest_collection_modifyitems(items):
            for item in items:
                if mark := item.get_closest_marker("multi_gpu"):
                    item.add_marker(pytest.mark.devices(mark.kwargs["gpus"]))
        """,
    )
    witness.write("tests/test_a.py", test_unmarked="", test_none="devices(0)")
    witness.write("tests/test_b.py", test_told="", test_mapped="multi_gpu(gpus=3)")
    assert_passed(project.run())
    widths = {name: len(seen.devices) for name, seen in witness.take_by_name().items()}
    assert widths == {"test_unmarked": 4, "test_none": 0, "test_told": 2, "test_mapped": 3}


def test_a_machine_that_falls_short_of_a_named_group_is_at_fault(project, witness):
    project.declare(MIRRORS)
    witness.write("tests/test_a.py", test_a="")
    run = project.run("l4", env={"NOX_TIERS_DEVICES": "1xL40S:48GiB"})
    assert run.returncode == 75, run.output
    assert "L4" in run.output
    assert witness.take() == []


def test_what_cannot_run_here_is_unavailable_with_its_reason(project, witness):
    project.declare(MIRRORS + 'rocm = Suite("rocm", paths=["rocm"], hardware=["amd"])')
    project.devices("1xH100:40GiB")
    witness.write("rocm/test_r.py", test_rocm="")
    witness.write(
        "tests/test_a.py",
        test_one="devices(1)",
        test_two="devices(2)",
        test_hungry="devices(1, memory='79GiB')",
    )
    run = project.run()
    assert_passed(run)
    [seen] = witness.take()
    assert (seen.name, seen.hardware, run.row("test_one")["hardware"]) == (
        "test_one",
        "h100",
        "h100",
    )
    assert "declared" in run.output
    others = [row for row in run.rows if not row["id"].endswith("test_one")]
    assert [row["outcome"] for row in others] == ["unavailable"] * 3
    for reason in ("MI300X", "2 devices", "79GiB"):
        assert reason in run.output


def test_a_cpu_group_hides_gpus_and_lets_cores_stand_in(project, witness):
    project.declare(MIRRORS)
    project.devices("2xH100:80GiB")
    witness.write("tests/test_a.py", test_unmarked="", test_gpu="devices(1, cpu=False)")
    witness.write("tests/test_b.py", test_huge=("devices(4096)", "assert len(leases()) == 1"))
    run = project.run("l2", "--hardware=cpu")
    assert_passed(run)
    assert run.outcomes == {
        "test_unmarked": "passed",
        "test_gpu": "unavailable",
        "test_huge": "passed",
    }
    first, second = witness.take()
    assert first.end <= second.start
    assert first.devices == second.devices == []
    assert {first.name: first, second.name: second}["test_unmarked"].env["OMP_NUM_THREADS"] == "1"


def test_a_target_overrides_its_suite_and_takes_the_group_with_most_capacity(project, witness):
    project.declare("""
        l2, l3 = Tier("l2"), Tier("l3")
        groups = [Hardware("cpu"),
                  Hardware("rare", accelerator="H100", devices=1, queue="a", capacity=1),
                  Hardware("common", accelerator="H100", devices=1, queue="b", capacity=9)]
        unit = Suite("unit", paths=["tests/test_a.py"], budget="5m", hardware=["cpu",
            Target(["rare", "common"], tiers=["l3"], paths=["tests/test_b.py"], budget="7m")])
    """)
    project.devices("1xH100:80GiB")
    witness.write("tests/test_a.py", test_a="")
    witness.write("tests/test_b.py", test_b="")
    run = project.run("common")
    assert [(seen.name, seen.env["NOX_TIERS_TIER"]) for seen in witness.take()] == [
        ("test_b", "l3")
    ]
    assert "7m" in run.output
