"""`nox -s devices -- --check`, with real processes and leases on fake hardware."""

import json
import os
import platform
import sys
from contextlib import nullcontext

import psutil
import pytest
from support.fake_host import FakeHost, load_fake_nvml, uuid_of
from support.projects import Finished

from nox_tiers.cli import devices
from nox_tiers.host.ledger import Ledger, LedgerEntry
from nox_tiers.host.selfcheck import trials
from nox_tiers.host.selfcheck.trials import (
    DETECTION,
    DRIVER,
    LEASE,
    MASK,
    OF_EACH_GPU,
    RELEASED,
    SEEN,
)

GIB = 1 << 30
PASSED, FAILED, NOT_TRIED = "passed", "failed", "not tried"


@pytest.fixture
def check_here(project, monkeypatch, capfd):
    """Makes the check in this process, which saves starting nox. Its workers are still real."""
    monkeypatch.setitem(sys.modules, "pynvml", load_fake_nvml())
    monkeypatch.chdir(project.root)

    def check(host=None, *, as_json=True, **env):
        for name in os.environ.keys() - project.env.keys():
            monkeypatch.delenv(name)
        for name, value in (project.env | (host.env if host else {}) | env).items():
            monkeypatch.setenv(name, value or "")
        with host or nullcontext():
            status = devices._check(as_json=as_json)
        return Finished(status, *capfd.readouterr(), None)

    return check


def check(project, host, *options, **env):
    with host:
        run = project.tool("devices", "--check", *options, env=host.env | env)
    assert "Traceback" not in run.output
    assert not project.processes()
    return run


def lines_of(run):
    checks = json.loads(run.stdout)["checks"]
    return {(c["name"], ",".join(c["devices"])): (c["outcome"], c["detail"]) for c in checks}


def outcomes_on(lines, device):
    return [lines[name, device][0] for name in OF_EACH_GPU]


@pytest.fixture
def lease(project):
    """Adds an entry of another run to the project's ledger."""
    ledger, held = Ledger(project.env), []

    def add(holder, **fields):
        with ledger.locked():
            held.append(ledger.add(LedgerEntry("other", holder, 0.0, **fields)))

    yield add
    with ledger.locked() as entries:
        assert sorted(entries) == sorted(lease.path.name for lease in held)
    for lease in held:
        lease.release()


def test_a_sound_host_passes_on_its_free_devices_and_leaves_the_others_alone(project, lease):
    stranger = {"used": GIB // 2, "processes": [{"pid": 4711, "used": GIB // 2}]}
    cards = [{}, {"used": GIB}, {}, {}, stranger, {"used": 30 * GIB}, {}]
    host = FakeHost(project.scratch / "host", cards)
    lease("l3 in /builds/hunter2-hunter2", memory={uuid_of(2): GIB})
    lease("nightly", memory={uuid_of(3): GIB}, turn=1)
    run = check(project, host, CUDA_VISIBLE_DEVICES="0,1,2,3,4,5", CI_TOKEN="hunter2-hunter2")
    assert run.returncode == 0, run.output
    assert host.touched() == [0, 1]
    lines = {" ".join(line.split()) for line in run.stdout.splitlines()}
    assert {
        f"Python {platform.python_version()}",
        "inherited CUDA_VISIBLE_DEVICES=0,1,2,3,4,5",
        f"1 NVIDIA H100 80GB HBM3 80GiB {uuid_of(1)}",
        f"passed 1 {DRIVER} CUDA 12.8",
        f"passed 1 {SEEN} 512MiB and a context were taken, and the use rose by 512MiB",
        f"not tried 2 {MASK} leased by l3 in /builds/[hidden]",
        f"not tried 3 {MASK} awaited by nightly",
        f"not tried 4 {MASK} busy: 512MiB is in use by pid 4711 (512MiB)",
        f"not tried 5 {MASK} busy: 30GiB is in use by a process that this machine does not show",
        "11 passed, 0 failed, 16 not tried",
    } <= lines
    assert "shows device 0, device 1" in run.stdout
    assert "shows no device" in run.stdout
    assert "hunter2" not in run.output


def test_a_mask_that_reaches_another_card_fails_and_takes_nothing_there(project, lease):
    host = FakeHost(project.scratch / "host", [{}, {}, {}], driver_order=[1, 0, 2])
    lease("l3", memory={uuid_of(1): GIB})
    run = check(project, host, "--json")
    lines = lines_of(run)
    assert (run.returncode, json.loads(run.stdout)["status"]) == (1, "failed")
    assert outcomes_on(lines, "0") == [PASSED, FAILED, NOT_TRIED, NOT_TRIED]
    assert lines[MASK, "0"][1].endswith("shows device 1, and should show device 0")
    assert lines[MASK, "0,2"][0] == FAILED
    assert outcomes_on(lines, "2") == [PASSED] * 4
    assert host.touched() == [2]


def test_each_fault_of_a_driver_fails_its_own_check(project, check_here, monkeypatch):
    cards = [
        {"leaks": True},
        {"hides": True},
        {"faults": {"cuInit": 802}},
        {"faults": {"cuMemAlloc_v2": 2}},
        {"faults": {"cuInit": "abort"}},
        {"faults": {"cuInit": "hang"}},
    ]

    class ImpatientWorker(trials.TrialWorker):
        """A minute is too long to wait for a driver that hangs, so device 5 alone gets less."""

        def __init__(self, template, spawn, *others):
            super().__init__(template, spawn, *others)
            self.hangs, self.has_started = spawn.env["CUDA_VISIBLE_DEVICES"] == "5", False

        def next_report(self, seconds):
            limit = 0.5 if self.hangs and self.has_started else seconds
            self.has_started = True
            return super().next_report(limit)

    monkeypatch.setattr(trials, "TrialWorker", ImpatientWorker)
    host = FakeHost(project.scratch / "host", cards)
    run = check_here(host, NOX_TIERS_RELEASE_TIMEOUT="1s")
    failures = {key: why for key, (outcome, why) in lines_of(run).items() if outcome == FAILED}
    assert failures == {
        (RELEASED, "0"): "512MiB is still in use 1s after SIGKILL; if it is only late, raise "
        "NOX_TIERS_RELEASE_TIMEOUT",
        (SEEN, "1"): "512MiB and a context were taken, and the use rose by 0B",
        (DRIVER, "2"): "cuInit gave SYSTEM_NOT_READY (802)",
        (SEEN, "3"): "cuMemAlloc_v2 gave OUT_OF_MEMORY (2)",
        (DRIVER, "4"): "the worker was killed by SIGABRT (Aborted): Fatal Python error: Aborted",
        (DRIVER, "5"): "the worker did not answer in 0.5s",
    }
    assert run.returncode == 1
    assert set(project.processes()) <= {psutil.Process()}


def test_declared_devices_get_only_the_lease_check(project, check_here):
    project.devices("2xH100:80GiB")
    run = check_here()
    lines = lines_of(run)
    assert lines.pop((LEASE, ""))[0] == PASSED
    assert set(lines.values()) == {(NOT_TRIED, "the devices are declared by NOX_TIERS_DEVICES")}
    assert (run.returncode, json.loads(run.stdout)["status"]) == (0, NOT_TRIED)


def test_nothing_is_tried_beside_an_exclusive_suite(project, lease, check_here):
    lease("benchmarks", exclusive=True)
    run = check_here(FakeHost(project.scratch / "host", [{}]), as_json=False)
    assert run.stdout.count("the whole host is leased by benchmarks") == 5
    assert run.stdout.endswith("0 passed, 0 failed, 5 not tried; no GPU was tried\n")
    assert run.returncode == 0


def test_a_ledger_that_cannot_be_used_is_a_failure_with_a_remedy(project, check_here):
    host = FakeHost(project.scratch / "host", [{}])
    run = check_here(host, NOX_TIERS_LOCK_DIR=str(project.root / "noxfile.py"))
    outcome, why = lines_of(run)[LEASE, ""]
    assert (run.returncode, outcome, host.touched()) == (1, FAILED, [])
    assert "set NOX_TIERS_LOCK_DIR" in why


@pytest.mark.parametrize("error", ["LibRmVersionMismatch", "DriverNotLoaded"])
def test_a_driver_that_does_not_start_fails(project, lease, check_here, error):
    lease("benchmarks", exclusive=True)  # so that no worker need be started
    driver = project.write("nvml.json", json.dumps({"gpus": [{}], "init_error": error}))
    run = check_here(NOX_TIERS_DEVICES=None, FAKE_NVML=str(driver))
    assert (run.returncode, json.loads(run.stdout)["status"]) == (1, FAILED)
    assert error in lines_of(run)[DETECTION, ""][1]
