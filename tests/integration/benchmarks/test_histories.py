"""Generated histories show no false green. `bench -- histories` runs any number."""

from pathlib import Path

import pytest

HISTORIES = Path(__file__).parents[3] / "benchmarks" / "histories.py"


# These resume a run, select by paths, and pack with devices="auto".
@pytest.mark.parametrize("seed", [9, 15, 46])
def test_no_failure_is_hidden_and_nothing_of_the_users_is_lost(project, seed, tmp_path_factory):
    # Each would otherwise compile Python's library, pytest and nox for itself.
    project.env["PYTHONPYCACHEPREFIX"] = str(tmp_path_factory.getbasetemp() / "bytecode")
    run = project.python(HISTORIES, f"--first={seed}", "--histories=1", "--jobs=1")
    assert run.returncode == 0, run.output
    assert " 0 have a fault" in run.stdout
