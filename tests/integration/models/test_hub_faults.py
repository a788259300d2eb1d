"""What a run makes of a hub or a model cache that fails."""

import re
import signal

import pytest
from support.mock_xet import MockXet
from support.probing import assert_red, write
from support.projects import wait_until

TESTS = """
    @pytest.mark.model("org/tiny")
    def test_marked(model): assert Path(model.path, "model.safetensors").stat().st_size == 200_000
    def test_on_demand(models): models.get("org/tiny")
    def test_without(): pass
"""
BUSY_TESTS = """
    @pytest.mark.model("org/busy")
    def test_busy_marked(model): pass
    def test_busy_on_demand(models): models.get("org/busy")
"""


@pytest.fixture
def hub(project, hub):
    hub.add("org/tiny")
    project.declare('l2 = Tier("l2")\ntiny = Model("org/tiny")')
    write(project, "tests/test_a.py", TESTS)
    return hub


@pytest.fixture
def busy(project, hub):
    """Add a second model, for which the hub asks us to wait an hour, and two tests of it."""
    models = 'models = [Model("org/tiny"), Model("org/busy")]'
    project.declare(f'l2 = Tier("l2", test_timeout="3s")\n{models}')
    write(project, "tests/test_busy.py", BUSY_TESTS)
    hub.fail(429, repo="org/busy", retry_after=3600)


def test_a_stalled_or_busy_hub_is_worth_a_retry_and_is_no_timeout_of_a_test(project, hub, busy):
    hub.fail("stall", file="model.safetensors")
    run = project.run(env={"NOX_TIERS_HUB_TIMEOUT": "4s"})
    assert run.outcomes == {
        "test_marked": "not_run",
        "test_on_demand": "not_run",
        "test_busy_marked": "not_run",
        "test_busy_on_demand": "not_run",
        "test_without": "passed",
    }
    assert (run.returncode, run.result["status"]) == (75, "error")
    assert re.search("org/tiny: .* stalled.*Try again later", run.output)
    assert re.search("org/busy: .*HTTP 429.*Try again later", run.output)
    assert not project.processes()


def test_a_gated_model_or_a_failed_test_is_not_worth_a_retry(project, hub, busy):
    hub.fail("gated")
    write(project, "tests/test_b.py", "def test_fails(): assert False")
    run = project.run()
    assert run.outcomes["test_without"] == "passed"
    assert run.outcomes["test_busy_marked"] == "not_run"
    assert run.outcomes["test_marked"] == "error"
    assert run.outcomes["test_on_demand"] in ("error", "failed")
    assert "HF_TOKEN" in run.row("test_marked")["message"]
    assert_red(run)


def test_a_cache_left_by_a_stop_is_explained_offline_and_completed_online(project, hub):
    hub.fail("stall", file="model.safetensors")
    running = project.start()
    wait_until(hub.faulted.is_set)
    running.process.send_signal(signal.SIGTERM)
    assert running.wait().result["status"] == "interrupted"
    assert not project.processes()
    hub.heal()

    offline = project.run(env={"HF_HUB_OFFLINE": "1"})
    assert offline.returncode != 0
    assert offline.outcomes["test_without"] == "passed"
    assert "HF_HUB_OFFLINE" in offline.row("test_marked")["message"]
    assert project.tool("models", "--fetch").returncode == 0
    [weights] = project.scratch.glob("huggingface/hub/models--*/snapshots/*/model.safetensors")
    assert weights.stat().st_size == 200_000


def test_xet_needs_no_home_and_its_refusals_are_told_from_a_bad_network(project, hub):
    pytest.importorskip("hf_xet")
    # Root may write anywhere, but not below a file.
    project.env |= {"HOME": "/dev/null/home", "HF_HOME": None, "HF_HUB_DISABLE_XET": None}
    with MockXet() as hub.xet:
        for status, exit_status, words in [(404, 1, "HTTP 404"), (429, 75, "limits our requests")]:
            hub.xet.status = status
            done = project.tool("models", "--fetch")
            assert (done.returncode, words in done.output) == (exit_status, True), done.output
        hub.xet.status = None
        assert project.tool("models", "--fetch").returncode == 0
        assert (hub.xet.served, hub.downloads["org/tiny", "model.safetensors"]) == (1, 0)
