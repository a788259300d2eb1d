"""What a CI job's log shows while the run is under way."""

import pytest
from support.made_results import made_result

from nox_tiers.results.terminal.progress import Board, CiLines, WorkerStatus


def test_lines_of_two_scripts_never_run_into_each_other(capsys):
    view = CiLines(Board())
    for script, text in [("a", "one"), ("a", " more"), ("b", "1%\r2%\r\n\n"), ("a", "rest")]:
        view.script_output(script, text)
    view.say("a row")
    view.close()
    assert (
        capsys.readouterr().out == "  a | one more\n  b | 1%\r  b | 2%\n  b | \n  a | rest\na row\n"
    )


def test_progress_comes_once_a_minute(capsys):
    board = Board(budgets={"l2": 600.0}, seconds={"l2": 150.0}, selected=9)
    board.outcomes.update(passed=3, crashed=1)
    board.workers["gw0"] = WorkerStatus("tests/test_a.py::test_slow", ("0",), 1000.0)
    view = CiLines(board)
    for now in range(1000, 1130):
        view.tick(now)
    view.close()
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("[after 1m] 4 of 9 done, 1 failed; l2 has used 25% of its budget; ")
    assert second.endswith("running tests/test_a.py::test_slow (2m)")


def test_a_long_collection_is_shown_ever_more_rarely(capsys):
    view = CiLines(board := Board())
    for now in range(58):
        board.set_import("p1", f"tests/test_{now // 5}.py" if now else "tests", now - now % 5)
        if now >= 30:
            board.set_import("p1", None, now)
        view.tick(now)
    view.close()
    assert capsys.readouterr().out.splitlines() == [
        "collecting: 1 file so far, importing tests/test_0.py (3s)",
        "collecting: 2 files so far, importing tests/test_1.py (1s)",
        "collecting: 3 files so far, importing tests/test_2.py (2s)",
        "collecting: 5 files so far, importing tests/test_4.py (4s)",
    ]


@pytest.mark.parametrize(("level", "shown"), [(0, 3), (-1, 1), (-2, 1)])
def test_a_quiet_part_lists_only_what_failed(capsys, level, shown):
    view, rows = CiLines(board := Board()), made_result(3, failing=[1]).tests
    board.set_verbosity(rows[0].key[1:], level)
    for row in rows:
        view.row(row)
    view.close()
    out = capsys.readouterr().out
    assert (len(out.splitlines()), rows[1].id in out) == (shown, True)
