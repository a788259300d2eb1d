"""Generated projects give what plain pytest gives. `bench -- generated` runs any number."""

from pathlib import Path

import pytest

GENERATED = Path(__file__).parents[3] / "benchmarks" / "generated.py"


@pytest.mark.parametrize("seed", range(6))
def test_ids_outcomes_and_the_verdict_are_pytest_s(project, seed):
    run = project.python(GENERATED, f"--seed={seed}", "--projects=1", "--jobs=1")
    assert run.returncode == 0, run.output
    assert "1 projects" in run.stdout
