"""Launchers that run side by side never take the same port."""

import pytest
from support.coordinating import RAM, Run, only, plan_of

from nox_tiers.host.processes.orders import Exited
from nox_tiers.project.specs import CommandSpec, SuiteSpec
from nox_tiers.run import commands as c
from nox_tiers.run import events as e
from nox_tiers.run import variables
from nox_tiers.run.command_worker import takes_default_port
from nox_tiers.run.neighbours import ADDRESS_IN_USE
from nox_tiers.run.progress import Verbosity


@pytest.mark.parametrize(
    ("torch", "given", "port"),
    [
        ("", (), "20015"),
        ("2.9.1+cu128", (), "20015"),
        ("2.9.1", ["MASTER_PORT"], "20015"),
        ("2.9.1", ["PET_MASTER_PORT"], None),
        ("2.13.0+cpu", (), None),
    ],
)
def test_torchrun_gets_a_port_unless_it_has_one_or_finds_one(torch, given, port):
    assert variables.of_port(20_000, given, torch).get("PET_MASTER_PORT") == port


@pytest.mark.parametrize(
    ("command", "takes"),
    [
        ("accelerate launch --num_processes 2 train.py", True),
        ("python -m accelerate.commands.launch train.py", True),
        ("cd x && DEBUG=1 deepspeed train.py", True),
        ("timeout 600 uv run deepspeed --num_gpus 2 train.py", True),
        ("if true; then bash -c '.venv/bin/deepspeed \"$SCRIPT\"'; fi", True),
        ("pytest tests/deepspeed -x", False),
        ("accelerate launch --main_process_port 0 a.py; accelerate-launch b.py", True),
        ("accelerate launch --main_process_port $MASTER_PORT train.py", False),
        ("deepspeed --master_port=$MASTER_PORT train.py", False),
        ("pip install deepspeed accelerate", False),
        ("torchrun train.py --deepspeed ds.json", False),
    ],
)
def test_which_commands_take_the_default_port(command, takes):
    assert takes_default_port(command) == takes


def run_of(*scripts, **request):
    parts = tuple(CommandSpec(script, name=str(at), devices=1) for at, script in enumerate(scripts))
    return Run(plan_of([SuiteSpec("s", parts=parts)], gpus=3, request=request))


def test_such_commands_take_turns_and_others_run_beside_them():
    run = run_of("accelerate launch a.py", "accelerate launch b.py", "torchrun c.py")
    launches = {launch.script: launch for launch in only(c.Launch, run.waits(2))}
    [first], [second] = launches.keys() - {"s::2"}, {"s::0", "s::1"} - launches.keys()
    assert launches["s::2"].spawn.env["PET_MASTER_PORT"] == "20015"
    [launch] = only(c.Launch, run.says(launches[first].process, Exited(0)))
    assert launch.script == second
    assert "--main_process_port $MASTER_PORT" in run.result().notes[0]


def test_accelerates_own_words_for_a_taken_port_are_known():
    error = "Tried to launch on port `29500`, but another process is utilizing it. Please specify"
    assert ADDRESS_IN_USE.search(error)


@pytest.mark.parametrize(
    ("args", "level"),
    [
        (["-xq"], -1),
        (["--quiet", "-q"], -2),
        (["-q", "-v"], 0),
        (["-kq"], 0),
        (["-qra", "--runslow", "-n", "2"], -1),
        (["-rq"], 0),
        (["--verbosity=-1"], -1),
        (["--maxfail=many"], 0),
    ],
)
def test_a_command_is_as_quiet_as_pytest_would_be(args, level):
    [verbosity] = only(Verbosity, run_of("true", pytest_args=tuple(args)).play(e.Tick(RAM)))
    assert verbosity.level == level
