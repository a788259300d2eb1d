"""Which sessions a command line asks for, as far as that can be told before nox says so."""

import pytest

from nox_tiers.cli.sessions import _is_asked_for


@pytest.mark.parametrize(
    ("line", "is_asked_for"),
    [
        ("-s pipeline -- --upload", True),
        ("--session=pipeline", True),
        ("-s l2 -- -k pipeline", False),
        ("-s l2 -- --suite=pipeline", False),
    ],
)
def test_an_argument_of_a_session_is_not_a_session(monkeypatch, line, is_asked_for):
    monkeypatch.setattr("sys.argv", ["nox", *line.split()])
    monkeypatch.delenv("NOXSESSION", raising=False)
    assert _is_asked_for("pipeline") == is_asked_for
