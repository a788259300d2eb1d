"""Wraps the private parts of pytest that the plugin uses, so that no other module needs them."""

from __future__ import annotations

import os
from collections.abc import Callable, Container
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import _pytest.pathlib
import _pytest.tmpdir
import pytest
from _pytest.assertion.rewrite import AssertionRewritingHook
from _pytest.config import default_plugins
from _pytest.main import search_pypath
from _pytest.mark import KeywordMatcher, MarkMatcher
from _pytest.mark.expression import Expression
from _pytest.skipping import evaluate_skip_marks, evaluate_xfail_marks

__all__ = ["Expression", "evaluate_skip_marks", "evaluate_xfail_marks", "search_pypath"]

BUILT_IN_PLUGINS = tuple(f"_pytest.{name}" for name in default_plugins)


def matchers_of(item: pytest.Item) -> dict[str, Any]:
    """Return the matchers with which the expressions of -m and -k are evaluated for this item."""
    from_item = getattr(MarkMatcher, "from_item", None)  # pytest 9.2 has replaced this method.
    marks = from_item(item) if from_item else MarkMatcher.from_markers(item.iter_markers())
    return {"-m": marks, "-k": KeywordMatcher.from_item(item)}


def is_autouse(fixture: pytest.FixtureDef[object]) -> bool:
    return getattr(fixture, "_autouse", False)


def fixtures_asked_for(item: pytest.Item) -> list[str]:
    """Return the names of the test's fixtures, including those from `getfixturevalue`."""
    return list(getattr(getattr(item, "_request", None), "fixturenames", ()))


def printed_by(item: pytest.Item | None) -> str:
    """Return the output that pytest has captured for this test so far."""
    return "".join(text for _, _, text in getattr(item, "_report_sections", ()))


def tear_down(session: pytest.Session, keep_for: pytest.Item | None) -> str:
    """Tear down the fixtures that `keep_for` does not need, and return the text of any error."""
    try:
        session._setupstate.teardown_exact(keep_for)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt | pytest.exit.Exception):
            raise
        return str(pytest.ExceptionInfo.from_current().getrepr(style="short", tbfilter=True))
    return ""


def before_session_teardown(session: pytest.Session, call: Callable[[], None]) -> None:
    """Have pytest make this call once all fixtures but the session's have been torn down."""
    if session in session._setupstate.stack:
        session.addfinalizer(call)  # The finalizer that is added last runs first.


def silence_terminal(config: pytest.Config) -> None:
    config.get_terminal_writer()._file = Path(os.devnull).open("w")  # noqa: SIM115


def clean_up_through(register: Callable[..., object]) -> None:
    """Have pytest register its deletion of old temporary folders with `register`.

    Older releases would leave that to the interpreter's exit, for which nox allows little time.
    """
    _pytest.pathlib.atexit = SimpleNamespace(register=register)  # type: ignore[attr-defined]


def excuse_from_rewriting(preloaded: Container[str]) -> None:
    """Silence pytest's warning that a preloaded plugin is already imported.

    Under -W error, that warning would end the session.
    """
    warn = AssertionRewritingHook._warn_already_imported

    def warn_of_others(hook: AssertionRewritingHook, name: str) -> None:
        if name not in preloaded:
            warn(hook, name)

    AssertionRewritingHook._warn_already_imported = warn_of_others  # type: ignore[assignment]


def shorten_default_basetemp() -> None:
    """Have pytest name its temporary folder `_7` instead of `pytest-7`.

    Each worker has a numbered folder inside the controller's, which makes `tmp_path` longer. The
    shorter name makes up for that. The length matters because the path of a Unix socket is limited
    to 108 bytes.
    """
    make_folder = vars(_pytest.tmpdir)["make_numbered_dir_with_cleanup"]

    def make_short_folder(**options: object) -> object:
        return make_folder(**options | {"prefix": "_"})

    vars(_pytest.tmpdir)["make_numbered_dir_with_cleanup"] = make_short_folder


def shows_output(config: pytest.Config) -> bool:
    """Return whether pytest lets what tests print go to the screen, as under -s."""
    return config.getoption("capture") in ("no", "tee-sys")
