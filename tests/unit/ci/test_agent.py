"""An error of Buildkite's agent never passes for an answer."""

import pytest

from nox_tiers.ci.buildkite import agent
from nox_tiers.errors import MachineFault

FAILED = "fatal: failed to get step: POST https://agent.invalid/v3/steps/404/export"


@pytest.fixture
def state_after(tmp_path, monkeypatch):
    """Return a function that gives a step's state, if the agent fails with the given words."""
    program = tmp_path / "buildkite-agent"
    program.write_text('#!/bin/sh\necho "$ERROR" >&2\nexit 1\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    def state(error):
        monkeypatch.setenv("ERROR", error)
        return agent.state_of("404")

    return state


@pytest.mark.parametrize("error", ["404 Not Found", f"{FAILED}: 404 Not Found: No step found"])
def test_a_step_that_is_not_found_is_unknown(state_after, error):
    assert state_after(error) == "unknown"


@pytest.mark.parametrize(
    "error",
    [
        f"{FAILED}: net/http: TLS handshake timeout",
        f"{FAILED}: EOF",
        f"{FAILED}: 401 Unauthorized",
        f"{FAILED}: host not found",
        f"404 Not Found\n{FAILED}: http2: client connection lost",
        "",
    ],
)
def test_any_other_error_is_a_fault_of_the_machine(state_after, error):
    with pytest.raises(MachineFault):
        state_after(error)
