"""Generated projects give what plain pytest gives. `bench -- generated` runs any number."""

import importlib
import os
import sys
from pathlib import Path
from subprocess import CompletedProcess
from unittest import mock

import pytest
from support.projects import Running
from support.warm_python import Fork

GENERATED = Path(__file__).parents[3] / "benchmarks" / "generated.py"


def test_the_command_compares_a_project(project):
    run = project.python(GENERATED, "--seed=0", "--projects=1", "--jobs=1")
    assert run.returncode == 0, run.output
    assert "1 projects" in run.stdout


@pytest.fixture
def generated(project, monkeypatch):
    """The benchmark's module, which here forks nox. Plain pytest is still a new Python."""
    monkeypatch.syspath_prepend(GENERATED.parent)
    module = importlib.import_module("generated")
    call = module.oracle.call

    def call_or_fork(command, cwd, env):
        if command[:3] != [sys.executable, "-m", "nox"]:
            return call(command, cwd, env)
        project.root = cwd
        done = Running(list(map(str, command)), project, None, env, start=Fork).wait()
        return CompletedProcess(command, done.returncode, done.output)

    monkeypatch.setattr(module.oracle, "call", call_or_fork)
    with mock.patch.dict(os.environ, project.env, clear=True):
        yield module


@pytest.mark.parametrize("seed", range(1, 6))
def test_ids_outcomes_and_the_verdict_are_pytest_s(generated, seed, tmp_path):
    differences, of_pytest, _ = generated.try_seed(seed, tmp_path)
    assert of_pytest.rows, of_pytest.output
    assert differences == []
