"""A wrong argument is refused with its remedy while the run is planned, before any test starts."""

import pytest
from support.projects import Project

from nox_tiers.cli.arguments import Call, value_given
from nox_tiers.cli.running import options
from nox_tiers.cli.running.preparing import prepare
from nox_tiers.errors import UserError
from nox_tiers.plan.job import Request
from nox_tiers.project.loading import load_project
from nox_tiers.results.rerun import OWN_OPTIONS

DECLARED = """
tiers = [Tier("l2"), Tier("l3")]
groups = [Hardware("cpu"), Hardware("h100-x2", accelerator="H100", devices=2)]
eagle = Suite("eagle", paths=["tests/test_a.py"])
"""


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--suite", "eagel"], ["eagel", "did you mean", "eagle"]),
        (["--hardware", "h100x2"], ["did you mean", "h100-x2"]),
        (["--tier", "l3"], ["--tier", "l2"]),
        (["tests/test_aa.py"], ["tests/test_aa.py", "tests/test_a.py"]),
        (["--shard-id", "2", "--num-shards", "2"], ["--shard-id"]),
        (["-k", "a (b)"], ["a (b)", "expression"]),
        (["--reproduse", "out"], ["did you mean --reproduce"]),
        (["--until-fail", "2", "--resume", "out"], ["--until-fail does not go with --resume"]),
        (["--fail-fast"], ["use -x"]),
        (["--on", "lab"], ["declares no cluster"]),
    ],
    ids=lambda value: value[0],
)
def test_a_wrong_argument_is_explained(tmp_path, monkeypatch, arguments, words):
    monkeypatch.setenv("NOX_TIERS_DEVICES", "cpu")
    project = Project(tmp_path)
    project.write("tests/test_a.py", "")
    project.declare(DECLARED)
    call = Call(load_project(project.root), "l2", tuple(arguments))
    with pytest.raises(UserError) as refusal:
        prepare(call.project, options.parse(options.run_parser(call), call, Request("l2"))[0])
    assert [word for word in words if word not in str(refusal.value)] == []


def test_every_option_reaches_the_request_and_is_known_to_rerun_lines(tmp_path):
    parser = options.run_parser(Call(load_project(Project(tmp_path).root), "l2", ()))
    others = vars(parser.parse_args([])).keys() - vars(Request()).keys()
    assert others == {"suite", "shard_id", "num_shards", "swap_model"}  # `parse` converts these.
    assert {name for name in parser._option_string_actions if name != "-h"} == set(OWN_OPTIONS)


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("--out=x --out y", "y"),
        ("--out x --out=y", "y"),
        ("--out x -- --out=y", "x"),
        ("--out x --out -1", "-1"),
        ("--out --serial", None),
    ],
)
def test_the_last_value_of_an_option_wins(line, value):
    assert value_given(line.split(), "--out") == value
