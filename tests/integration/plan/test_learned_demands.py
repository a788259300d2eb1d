"""devices="auto", on a stand-in driver whose memory tests really take."""

import json
from pathlib import Path

import pytest
from support.advising import edit, facts
from support.fake_agent_tools import call
from support.projects import NEEDS_A_WORKER
from support.witness import Witness, assert_passed

GIB = 1 << 30
HEAD = "import os, pytest\nfrom fake_memory import *\nfrom fake_torch import cuda, use\n"


@pytest.fixture
def witness(project):
    nvml = project.scratch / "nvml.json"
    nvml.write_text(json.dumps({"gpus": [{}] * 4}))
    del project.env["NOX_TIERS_DEVICES"]
    driver = str(Path(__file__).parents[2] / "support" / "fake_nvml")
    path = ":".join(filter(None, [driver, project.env.get("PYTHONPATH")]))
    project.env |= {"FAKE_NVML": str(nvml), "PYTHONPATH": path}
    project.declare('l2 = Tier("l2")\ns = Suite("s", paths=["tests"], devices="auto")')
    return Witness(project)


def write(project, **files):
    for name, text in files.items():
        project.write(f"tests/test_{name}.py", HEAD + text + "\n")


def claims(run):
    return {
        row["id"].split("::")[1]: (len(row["devices"]), round(row["memory"] / GIB), row["learned"])
        for row in run.rows
    }


def test_one_run_measures_each_test_and_later_runs_pack_them(project, witness):
    write(
        project,
        a="def test_large(): use(60)",
        b="def test_third_card(): use(1, 2)",
        c="def test_small(): use(2)",
        d="def test_spike(): use(14, release=True)",
        e="def test_no_gpu(): pass\n@pytest.mark.skip\ndef test_skipped(): pass",
        f="@pytest.mark.devices(2)\ndef test_marked(): use(1)",
        g="def test_fills(): use(80 * float(os.environ['NOX_TIERS_MEMORY_FRACTION']))",
        h="def test_keeper(): use(50)\ndef test_kept(): use(1)",
        i="@pytest.fixture\ndef server():\n    resize(0, 7 * GIB)\ndef test_leaks(server): pass",
    )
    first = project.run()
    assert set(claims(first).values()) == {(4, 0, False), (2, 0, False)}
    assert first.row("test_spike")["peak_memory"] == 14.25 * GIB
    learned = {
        "test_large": (1, 0, True),
        "test_third_card": (3, 5, True),
        "test_small": (1, 5, True),
        "test_spike": (1, 20, True),
        "test_no_gpu": (1, 5, True),
        "test_skipped": (1, 5, True),
        "test_marked": (2, 0, False),
        "test_fills": (1, 0, True),
        "test_keeper": (1, 0, True),
        "test_kept": (1, 0, True),
        "test_leaks": (1, 10, True),
    }
    [advice] = (each for each in facts(project, "advise")["advice"] if each["kind"] == "auto")
    assert advice["tests"] == ["tests/test_h.py::test_keeper"]

    # They travel with the committed timings. An edited test is measured again.
    assert_passed(call(project, "timings", "--update"))
    (project.root / ".nox-tiers/timings.json").unlink()
    edit(project, "tests/test_c.py", "use(2)", "use(3)")
    [job] = facts(project, "plan", "--tier", "l2")["jobs"]
    assert job["learned"]["tests/test_d.py::test_spike"] == {"devices": 1, "memory": 20 * GIB}
    assert job["unmeasured_tests"] == 1
    witness.take()
    second = project.run()
    assert_passed(second)
    assert claims(second) == learned | {"test_small": (4, 0, False)}
    assert len(witness.take_by_name()) == 10
    assert "learned demand" in (second.out / "report.html").read_text()


def test_learning_changes_nothing_that_a_test_sees_and_a_failure_stands(project, witness):
    # In a shared worker, the memory that test_grows leaves would be put down to the next test too.
    project.declare("""
        l2 = Tier("l2")
        apart = Suite("apart", paths=["tests/test_grows.py"], devices="auto")
        s = Suite("s", paths=["tests"], args=["--ignore=tests/test_grows.py"], devices="auto")
    """)
    head = "CHANGED = 'CHANGED' in os.environ\n"
    sees = "len(cards()), os.environ['NOX_TIERS_MEMORY_FRACTION'], os.environ['OMP_NUM_THREADS']"
    sources = {
        "grows": "def test_grows(): use(1, 3 if CHANGED else 0)",
        "two_cards": "def test_two_cards(): assert not (CHANGED and len(cards()) > 1)",
        "crashes": "def test_crashes():\n  if CHANGED: os._exit(3)",
        # A new skip on a shared card runs again alone, but a test that always skips does not.
        "asks": "def test_asks():\n  if CHANGED and not os.path.exists('asked'):\n"
        "    open('asked', 'w'), pytest.skip('little is free')\n  assert not CHANGED",
        "steady": f"def test_sees(record_property): record_property('sees', ({sees}))\n"
        "def test_small(): use(1)\ndef test_skips(): pytest.skip()",
    }
    write(project, **{name: head + source for name, source in sources.items()})
    first = project.run()
    assert_passed(first)
    witness.take()

    second = project.run(env={"CHANGED": "1"})
    assert second.outcomes == {
        "test_sees": "passed",
        "test_grows": "passed",
        "test_two_cards": "failed",
        "test_crashes": "crashed",
        "test_asks": "failed",
        "test_small": "passed",
        "test_skips": "skipped",
    }
    assert claims(second) == dict.fromkeys(second.outcomes, (1, 5, True)) | {
        "test_asks": (4, 0, False)
    }
    assert {row["attempts"] for row in second.rows} == {1}
    assert second.row("test_sees")["properties"] == first.row("test_sees")["properties"]

    third = project.run()
    still_packed = {name for name, (_, _, is_learned) in claims(third).items() if is_learned}
    assert still_packed == {"test_sees", "test_small", "test_skips"}


def test_an_import_that_fails_once_in_a_packed_worker_gets_no_free_attempt(project, witness):
    fails_once = "if 'PYTEST_XDIST_WORKER' in os.environ and os.path.exists('fail'):\n"
    fails_once += "    os.remove('fail')\n    raise ValueError('no engine')\n"
    write(project, a=NEEDS_A_WORKER + fails_once + "def test_a(): use(1)")
    assert_passed(project.run())
    project.write("fail", "")
    row = project.run().row("test_a")
    assert (row["outcome"], row["learned"]) == ("error", True)
    assert "no engine" in row["message"]


def test_one_worker_keeps_the_state_that_its_files_share(project, witness):
    edit(project, "sessions/ci.py", 'devices="auto"', 'devices="auto", parallel=1')
    # The second file is the longer, with timings or without, so packing would put it first.
    longer = "@pytest.mark.parametrize('n', range(5))\ndef test_b(n): use(10), os.shared"
    write(project, a="def test_a(): os.shared = use(1)", b=longer)
    for _ in range(2):
        assert_passed(project.run())


def test_nothing_is_learned_on_declared_devices(project, witness):
    write(project, a="def test_a(): use(1)")
    project.devices("4xH100:80GiB")
    assert claims(project.run()) == {"test_a": (4, 0, False)}
    assert '"device_use": {}' in (project.root / ".nox-tiers/timings.json").read_text()
