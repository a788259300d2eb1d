"""Hosts that fill their disks and block signals, and imports that hang or abort."""

import fcntl
import json
import signal

from support.probing import notes, wait_for, write
from support.projects import wait_until


def test_a_preload_that_aborts_and_a_report_that_cannot_be_written_change_no_outcome(project):
    project.declare(
        'l2 = Tier("l2")\nenv = Environment("default", system=True, preload=["engine"])'
    )
    project.write("engine.py", 'import os\n"NOX_TIERS_TIER" in set(os.environ) or os._exit(134)')
    write(
        project, "tests/test_a.py", "import engine\ndef test_a(): pass\ndef test_b(): assert False"
    )
    run = project.run("l2", "--junitxml", "/dev/full/junit.xml")
    assert (run.returncode, "cannot write the report" in run.output) == (1, True)
    assert "FAILED tests/test_a.py::test_b" in run.stdout
    assert (run.outcomes, run.result["faults"]) == ({"test_a": "passed", "test_b": "failed"}, [])
    assert "workers start cold" in run.stdout


def test_signals_work_if_inherited_blocked_and_while_another_process_locks_the_ledger(project):
    test = 'def test_a(): note("blocked", len(signal.pthread_sigmask(0, ()))); wait_for("never")'
    write(project, "tests/test_a.py", test)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, signal.SIGTERM])
    try:
        running = project.start(cold=True)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    assert wait_for(project, running, "blocked") == [0]
    with (project.scratch / "leases" / "ledger.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        running.process.terminate()
        run = running.wait()
    assert (run.returncode, run.result["faults"]) == (128 + signal.SIGTERM, [])


def test_a_suite_whose_collection_times_out_does_not_take_its_includer_with_it(project):
    project.declare("""
        l2 = Tier("l2")
        slow = Suite("slow", paths=["tests"], env={"HANG": "1"}, timeout="1s")
        outer = Suite("outer", paths=["tests"], includes=["slow"])
    """)
    write(project, "tests/test_a.py", 'os.environ.get("HANG") and hang_in_c()\ndef test_a(): pass')
    run = project.run()
    assert (run.returncode, run.row("test_a")["outcome"]) == (1, "passed")


def test_a_part_keeps_its_template_and_one_that_still_imports_is_no_stuck_device(project):
    project.declare("""
        l2 = Tier("l2")
        env = Environment("default", system=True, preload=["engine"])
        slow = Suite("slow", paths=["tests"], env={"NAME": "slow"}, timeout="1s")
        suites = [Suite(name, paths=["tests"], env={"NAME": name}) for name in "abcd"]
    """)
    project.devices("1xH100:80GiB")
    write(
        project,
        "engine.py",
        'note("imports", name := os.environ["NAME"]); name == "slow" and hang_in_c()',
    )
    write(project, "tests/test_a.py", "def test_a(): pass")
    run = project.run("l2", "--serial")
    assert sorted(name for name in notes(project, "imports") if name != "slow") == [*"abcd"]
    assert [row["outcome"] for row in run.rows] == ["timed_out", *["passed"] * 4]


def test_a_killed_run_leaves_no_secret(project):
    project.env |= {
        "AWS_ACCESS_KEY_ID": "AKIAEXAMPLE12345",
        "API_TOKEN": "Zk9q7" + "Lm2pX4vB8n" * 5,
    }
    write(
        project,
        "tests/test_a.py",
        """
        @pytest.mark.parametrize("key", [os.environ["AWS_ACCESS_KEY_ID"]])
        def test_fails(key): assert os.environ["API_TOKEN"] == "x"
        def test_prints():
            print(os.environ["API_TOKEN"], "redis://:hunter2@cache", "done", flush=True)
            wait_for("never")
        """,
    )
    running = project.start("l2", "-s", cold=True)
    wait_until(lambda: "[hidden] redis://[hidden]@cache done" in running.output)
    running.process.kill()
    wait_until(lambda: not project.processes())
    left = [file.read_text() for file in running.out.rglob("*") if file.is_file()]
    for text in (*left, running.output, project.run("l2", "--collect-only").output):
        assert not any(part in text for part in ("AKIA", "Zk9q7", "vB8n", "hunter2")), text


def test_plan_and_audit_collect_for_each_tier_that_a_module_asks_about(project):
    project.declare('tiers = [Tier("l2"), Tier("l3")]')
    project.write("sizes.py", "import os\nTIER = dict(os.environ).get('NOX_TIERS_TIER')")
    test = "import sizes\n@pytest.mark.parametrize('tier', [sizes.TIER])\ndef test_a(tier): pass"
    write(project, "tests/test_a.py", test)
    found = json.loads(project.tool("plan", "tests/test_a.py", "--json").stdout)["tests"]
    assert {test["id"]: test["runs_in"] for test in found} == {
        f"tests/test_a.py::test_a[{tier}]": [f"{tier}: tests on local"] for tier in ("l2", "l3")
    }
