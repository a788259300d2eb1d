"""What a run leaves on the screen, for someone who is used to pytest."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.projects import PATIENCE
from support.shared_runs import copy_of, once

NOISE = "print(*(f'{name} says {n}' for n in range(9000)), sep='\\n')"
DECLARED = """
    l2 = Tier("l2")
    unit = Suite("unit", paths=["tests"], parallel=1)
    loud = Suite("loud", parts=[Command("seq -f 'command says %g' 0 8999; exit 3", name="it")])
    known = Quarantine("tests/test_a.py::test_pases", "flaky", "2999-01-01")
"""
TESTS = f"""
    import os
    def noise(name): {NOISE}
    def test_passes(): pass
    def test_fails(): noise("test"); raise ValueError("the " + "cause")
    def test_crashes(): noise("crash"); os.abort()
    def test_stops():
        answer = 42
        breakpoint()
        assert answer
"""


def noisy_run(project):
    project.declare(DECLARED)
    project.write("pytest.ini", "[pytest]\naddopts = -q")
    project.write("tests/test_a.py", TESTS)
    project.write("tests/test_b.py", f"name = 'import'\n{NOISE}\nimport nonesuch")
    return project.run()


@pytest.fixture
def noisy(tmp_path_factory):
    return once(tmp_path_factory, "noisy", noisy_run)


def typed_into(project, command, keys):
    words = [sys.executable, "-m", *command]
    options = {"capture_output": True, "text": True, "timeout": PATIENCE}
    return subprocess.run(words, input=keys, cwd=project.root, env=project.env, **options)


def test_q_in_the_projects_settings_lists_only_what_failed(noisy):
    run, _ = noisy
    listed = re.findall(r"^\[\d+/\d+\] (\w+)", run.stdout, re.MULTILINE)
    assert sorted(listed) == ["crashed", "error", "failed", "failed", "failed"]
    assert run.outcomes["test_passes"] == "passed"


def test_the_errors_come_last_and_a_log_has_all_of_the_output(noisy):
    run, _ = noisy
    *errors, verdict = run.stdout.splitlines()[-6:]
    assert verdict.startswith("FAILED (")
    for words in ("ValueError: the cause", "SIGABRT", "'nonesuch'", "status 3: command says 8999"):
        assert any(words in line for line in errors), errors
    assert run.stdout.index("test says 8999") < run.stdout.index("E   ValueError: the cause")
    for name in ("test", "crash", "import", "command"):
        below = run.stdout[run.stdout.index(f"{name} says 8999") :]
        log = Path(re.search(r"the whole output: (.*)", below)[1]).read_text()
        assert len(set(re.findall(rf"{name} says \d+", log))) == 9000, name


def test_a_quarantine_that_matches_no_test_is_named(noisy):
    run, _ = noisy
    assert 'matches no test; did you mean "tests/test_a.py::test_passes"?' in run.stdout


def test_a_breakpoint_names_the_command_that_gives_a_prompt(noisy, tmp_path):
    run, project = noisy
    assert "BdbQuit" not in run.output
    command = shlex.split(re.search(r"for a prompt: (.*)", run.stdout)[1])
    done = typed_into(copy_of(project, tmp_path), command, "p f'<{answer}>'\ncontinue\n")
    assert (done.returncode, "<42>" in done.stdout) == (0, True), done.stdout
    assert "Quarantine" not in done.stdout  # A narrowed run does not speak of that.


def test_pdb_takes_commands_and_shows_each_failure_once(project):
    project.devices("2xH100:80GiB")
    project.write(
        "tests/test_a.py",
        """
        import pytest
        pytestmark = pytest.mark.devices(1)
        def test_continued(): n = 6; raise ValueError("first " + "cause")
        def test_next(): pass
        def test_quit(): n = 7; raise ValueError("second " + "cause")
        def test_last(): pass
        """,
    )
    keys = "p f'<{n * 7}>'\ncontinue\np f'<{n * 7}>'\nquit\n"
    done = typed_into(project, ["nox", "-s", "l2", "--", "--pdb"], keys)
    assert done.returncode == 1
    for words in ("first cause", "<42>", "second cause", "<49>"):
        assert done.stdout.count(words) == 1, done.stdout
    assert "FAILED (1 passed, 2 failed, 1 not_run)" in done.stdout
