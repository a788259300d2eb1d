"""What the end of a run's output says of each failure."""

from dataclasses import replace

import pytest
from support.made_results import made_result

from nox_tiers.results.junit import headline
from nox_tiers.results.terminal import summary
from nox_tiers.results.terminal.failure_text import error_line
from nox_tiers.results.verdict import judge

RESULT = made_result(1, failing=[0])
[ROW] = RESULT.tests
CHAIN = "E   KeyError: 'a'\n\nDuring handling:\nE   ValueError: no a\nE   second line\n\nx.py:3: E"
NATIVE = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\n'
GROUP = """+ Exception Group Traceback (most recent call last):
  |   File "a.py", line 1, in f
  | ExceptionGroup: several (1 sub-exception)
  +-+---------------- 1 ----------------
    | Traceback (most recent call last):
    |   File "a.py", line 2, in g
    | ValueError: one
    +------------------------------------"""


def text_of(**fields):
    [(_, text)] = summary.failures(replace(RESULT, tests=(replace(ROW, **fields),)))
    return text


@pytest.mark.parametrize(
    ("outcome", "message", "line"),
    [
        ("failed", f"{CHAIN}\n\n--- Captured stdout call ---\nE   printed", "ValueError: no a"),
        ("failed", "Traceback:\n  File x\nOSError: full", "Traceback: OSError: full"),
        ("failed", "It exited with 3.\n$ make\n1\nno rule", "It exited with 3: no rule"),
        ("failed", f"{NATIVE}KeyError: 1\n\n{NATIVE}OSError: full\nmore", "OSError: full"),
        ("failed", GROUP, "ExceptionGroup: several (1 sub-exception); ValueError: one"),
        ("failed", "E   AssertionError: \nE   \nE   Not equal\nE   x", "AssertionError: Not equal"),
        ("failed", "E   KeyError: \n\nx.py:3: KeyError", "KeyError: "),
        ("failed", "It exited with 1.\n$ false", "It exited with 1."),
        ("crashed", "Crashed: by SIGSEGV.\nE   printed", "Crashed: by SIGSEGV."),
    ],
)
def test_the_line_above_the_verdict_has_the_error_that_ended_the_test(outcome, message, line):
    assert error_line(replace(ROW, outcome=outcome, message=message)) == line


def test_junit_names_the_same_error_as_the_terminal():
    assert headline(f"{CHAIN}\n\n--- Captured stdout call ---\nE   printed") == "ValueError: no a"
    assert headline("Crashed.\n\n--- Captured stderr ---\nE 0101 a server's log") == "Crashed."


def test_the_errors_above_the_verdict_fit_on_a_screen():
    *lines, rest = summary.last_errors(made_result(50, failing=range(50)))
    assert (len(lines), rest) == (10, "and 40 more")


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({}, f"for a prompt: nox -s l2 -- '{ROW.id}' --suite engine --pdb"),
        ({"id": "test_a.py", "worker": None}, "for a prompt: python -m pytest test_a.py"),
        ({"id": "engine::train"}, "for a prompt, run the command in your own shell"),
    ],
)
@pytest.mark.parametrize("error", ["E   bdb.BdbQuit", "_pytest.outcomes.Exit: Quitting debugger"])
def test_a_breakpoint_comes_with_the_way_to_a_prompt(fields, remedy, error):
    assert text_of(message=f"{error}\n", **fields).endswith(remedy)


def test_a_breakpoint_at_the_end_of_a_function_is_shown_by_its_place():
    frames = "frame = <frame at 0x7f, file 'a.py', line 3, code up>\n\n    def dispatch_return():"
    text = text_of(message=f"{frames}\nE   bdb.BdbQuit\n")
    assert (text.split()[0], "dispatch" in text) == ("a.py:3", False)


def test_a_test_that_only_prints_the_debuggers_name_is_an_ordinary_failure():
    assert "prompt" not in text_of(message="E   AssertionError: no BdbQuit")
    assert "prompt" not in text_of(message="E   assert 0\n\n--- Captured stdout ---\nbdb.BdbQuit")


def test_a_last_error_names_its_suite_if_the_test_ran_in_several():
    result = made_result(1, failing=[0])
    [failed] = result.tests
    assert f"{failed.id} - " in summary.last_errors(result)[0]
    passed = replace(failed, suite="other-cell", outcome="passed")
    [line] = summary.last_errors(replace(result, tests=(failed, passed)))
    assert f"{failed.id} ({failed.suite} on {failed.hardware}) - " in line


def test_the_verdict_does_not_count_a_file_as_a_test():
    result = made_result(2, failing=[0, 1])
    test, other = result.tests
    file = replace(other, id="tests/test_broken.py", outcome="error")
    reason = judge(result.runs, [test, file], [], []).reason
    assert reason == "1 test did not pass, and some tests could not be collected or set up"
