"""A damaged file of our own gets a message, and never a wrong result."""

import json
import os

from support.probing import (
    assert_green,
    note,
    notes,
    wait_for,
    wait_for_output,
    write,
)
from support.refusals import refusal_of


def test_shards_do_not_guess_their_split_from_damaged_timings(project):
    write(project, "tests/test_a.py", "def test_a(): pass")
    files = {"tests/test_a.py": {"tests": {"test_a": float("nan")}}}
    timings = {"format": 1, "hardware": {"cpu": {"files": files}}}
    project.write("sessions/timings.json", json.dumps(timings))
    assert "sessions/timings.json" in refusal_of(project, "--shard-id", 0, "--num-shards", 2)


def test_damaged_timings_and_dead_leases_cost_nothing_but_a_live_lease_keeps_its_device(project):
    project.devices("1xH100:80GiB")
    write(project, "tests/test_a.py", "def test_a(): hold('gpu'); note('in'); wait_for('release')")
    project.write(".nox-tiers/timings.json", '{"format": 1, "hardware": {"cp')
    project.write("sessions/timings.json", "<<<<<<< HEAD\n{}\n=======\n")
    leases = project.scratch / "leases"
    (leases / f"{'a' * 32}.lease").mkdir(parents=True)
    (leases / f"{'b' * 32}.lease").write_bytes(b'{"run": \xff')
    (leases / "ledger.lock").write_bytes(b"\0garbage")
    os.mkfifo(leases / f"{'c' * 32}.lease")
    dead = set(leases.glob("*.lease"))
    first = project.start()
    wait_for(project, first, "in")

    for live in set(leases.glob("*.lease")) - dead:
        live.write_text("{")
    second = project.start()
    wait_for_output(second, "lease is damaged")
    assert len(notes(project, "in")) == 1
    note(project, "release")
    assert_green(run := first.wait())
    assert_green(second.wait())
    assert ".nox-tiers/timings.json" in run.output
    assert "sessions/timings.json" in run.output
    assert json.loads((project.root / ".nox-tiers/timings.json").read_text())


def test_a_ledger_that_cannot_be_kept_is_the_machines_fault(project):
    write(project, "tests/test_a.py", "def test_a(): pass")
    (project.scratch / "leases").write_text("a file in its place")
    run = project.run()
    assert (run.returncode, run.outcomes) == (75, {"test_a": "not_run"})
    assert "NOX_TIERS_LOCK_DIR" in run.output
    assert "Traceback" not in run.output
