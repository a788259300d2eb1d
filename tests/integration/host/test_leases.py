"""Runs on one host share its devices through the ledger."""

import os
import shutil
import signal
import sys

import pytest
from support.model_processes import as_user
from support.probing import assert_green, note, notes, wait_for, wait_for_output, write
from support.projects import Running, wait_until

TEST = """
    def test_a():
        name = os.environ["RUN"]
        hold("device-" + os.environ["CUDA_VISIBLE_DEVICES"] + os.environ.get("SHARE", ""))
        note("order", name)
        note(name, int(os.environ["MASTER_PORT"]))
        wait_for("release")
"""


@pytest.fixture
def host(project):
    project.devices("1xH100:80GiB")
    write(project, "tests/test_a.py", TEST)
    return project


def test_runs_wait_in_arrival_order_say_for_whom_and_can_be_stopped_meanwhile(host):
    first = host.start(env={"RUN": "first"})
    wait_for(host, first, "first")
    # As a cleaner of temporary files would. The others must still find the first run's lease.
    shutil.rmtree(folder := host.scratch / "leases", ignore_errors=True)
    wait_until(lambda: list(folder.glob("*.lease")))
    waiting = {}
    for name in ("second", "stopped", "third"):
        waiting[name] = host.start(env={"RUN": name})
        wait_for_output(waiting[name], f"pid {first.process.pid}")
        assert "waiting for devices" in waiting[name].output
    stopped = waiting.pop("stopped")
    stopped.process.send_signal(signal.SIGTERM)
    assert stopped.wait().result["status"] == "interrupted"
    note(host, "release")
    for running in (first, *waiting.values()):
        assert_green(running.wait())
    assert notes(host, "order") == ["first", "second", "third"]
    assert f"deleted from {folder}" in first.output


def test_runs_share_a_device_by_memory_but_not_with_an_exclusive_suite(host):
    host.declare(
        """
        l2 = Tier("l2")
        shared = Suite("shared", paths=["tests"])
        alone = Suite("alone", paths=["tests"], exclusive=True)
        """
    )
    write(
        host, "tests/test_a.py", f"\n    pytestmark = pytest.mark.devices(1, memory='9GiB'){TEST}"
    )
    sharing = [host.start("shared", env={"RUN": "port", "SHARE": share}) for share in "ab"]
    one, other = wait_for(host, sharing[0], "port", 2)
    assert abs(one - other) >= 16
    alone = host.start("alone", env={"RUN": "alone", "SHARE": "a"})
    wait_for_output(alone, "waiting")
    assert not notes(host, "alone")
    note(host, "release")
    for running in (*sharing, alone):
        assert_green(running.wait())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")
def test_one_user_waits_for_another_and_takes_over_when_that_run_is_killed(host):
    for folder in (host.scratch, host.scratch / "notes"):
        folder.chmod(0o777)
    (host.scratch / "leases").mkdir()
    (host.scratch / "leases").chmod(0o1777)  # like /tmp, so the first run makes a new folder in it
    write(
        host,
        "tests/test_a.py",
        "def test_a(): note(str(os.getuid())); os.getuid() == 61002 or time.sleep(600)",
    )

    def start(uid):
        out = host.scratch / f"out-{uid}"
        own = {"HOME": str(out), "USER": f"user{uid}", "TMPDIR": str(host.scratch)}
        private = ["sh", "-c", 'umask 077; exec "$@"', "sh"]
        command = [*as_user(uid), *private, sys.executable, "-m", "nox", "-s", "l2", "--"]
        return Running([*command, "--out", str(out)], host, out, own)

    host.root.chmod(0o777)
    first = start(61001)
    wait_for(host, first, "61001")
    second = start(61002)
    wait_for_output(second, f"pid {first.process.pid}")
    assert not notes(host, "61002")
    first.process.kill()
    assert_green(second.wait())


def test_a_ledger_that_breaks_during_a_run_ends_it_as_a_machine_fault(host):
    breaking = """
        def test_a():
            folder = os.environ["NOX_TIERS_LOCK_DIR"]
            os.rename(folder, folder + ".gone")
            os.symlink(os.devnull, folder)
    """
    write(host, "tests/test_a.py", breaking)
    write(host, "tests/test_b.py", "def test_b(): pass")
    # Each file needs a worker of its own, and so a lease.
    host.declare('l2 = Tier("l2")\ns = Suite("s", paths=["tests"], isolate="file")')
    run = host.run()
    assert (run.returncode, run.outcomes) == (75, {"test_a": "passed", "test_b": "not_run"})
    assert "cannot keep device leases" in run.output
