"""How long the downloader waits when the hub tells it to, with a clock that takes no time."""

from types import SimpleNamespace

import pytest
from support.mock_hub import MockHub

from nox_tiers.errors import MachineFault
from nox_tiers.models import downloader
from nox_tiers.models.hub import Answered, GetCommit

NAME = "org/tiny"


def ask_for_main():
    return downloader.Downloader(NAME, "main").answer(GetCommit("main", retry=True))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as hub:
        hub.point_library_here(tmp_path, monkeypatch)
        yield hub


@pytest.fixture
def slept(monkeypatch):
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    monkeypatch.setattr(downloader, "time", clock)
    return pauses


@pytest.mark.parametrize(
    ("status", "rate_limit", "retry_after", "pause"),
    [
        (429, '"api";r=0;t=55', None, 56),
        (429, '"pages"; r=7; t=200, "api"; r=0; t=20', None, 21),
        (429, '"api";r=0;t=5', 30, 30),
        (429, '"api";r=10;t=200', None, 0.5),  # that quota is not what stopped us
        (503, '"api";r=0;t=200', None, 0.5),
        (429, '"api";r=0;t=soon', None, 0.5),
    ],
)
def test_the_wait_that_the_hub_names_is_kept(hub, slept, status, rate_limit, retry_after, pause):
    commit = hub.add(NAME)
    hub.fail(status, times=1, rate_limit=rate_limit, retry_after=retry_after)
    assert ask_for_main() == Answered(commit)
    assert (slept, len(hub.requests)) == ([pause], 2)


@pytest.mark.parametrize(
    ("limit", "reset", "pauses", "named"),
    [("", 239, [], "4m"), ("", 39, [40], "40s"), ("5m", 239, [240], "4m")],
)
def test_waits_must_fit_the_limit_together(hub, slept, monkeypatch, limit, reset, pauses, named):
    monkeypatch.setenv("NOX_TIERS_HUB_TIMEOUT", limit)
    hub.fail(429, rate_limit=f'"api";r=0;t={reset}')
    fault = ask_for_main()
    assert isinstance(fault, MachineFault)
    message = str(fault)
    assert slept == pauses
    assert f"(HTTP 429, retry after {named})" in message
    assert message.endswith("To wait longer, raise NOX_TIERS_HUB_TIMEOUT.")
