"""Reading sessions/: values as users type them, and every mistake with its place and remedy."""

import dataclasses
import sys
from datetime import date

import pytest
from support.projects import Project

from nox_tiers import Tier
from nox_tiers.errors import UserError
from nox_tiers.project.loading import load_project
from nox_tiers.units import GIB

KNOWN = """
from nox_tiers import *
l2 = Tier("l2")
gpu = Hardware("h100", accelerator="H100", devices=2)
eagle = Suite("eagle", paths=["tests"])
tiny = Model("org/tiny")
default = Environment("default")
"""


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    made.write("tests/test_eagle.py", "")
    made.write("sessions/base.py", KNOWN)
    yield made
    for name in [name for name in sys.modules if name.partition(".")[0] == "sessions"]:
        del sys.modules[name]


def load(project, text):
    project.declare(text)
    return load_project(project.root)


def mistakes(project, text):
    with pytest.raises(UserError) as caught:
        load(project, text)
    return str(caught.value).splitlines()[1:]


MISTAKES = {
    'Tier("x", includes=["l22"])': 'did you mean "l2"',
    'Tier("x", includes=["x"])': "cycle",
    'Tier("l2")': "sessions/base.py:2",
    'Suite("h100", paths=["tests"])': "duplicate",
    'Model("org/tiny")': "duplicate",
    'Tier("x", bugdet="10m")': 'did you mean "budget"',
    'Tier("x", budget=10)': '"10m"',
    'Tier("x", budget="0s")': "budget",
    'Tier("x", max_model_size="2")': '"2GiB"',
    'Tier("x", on="pull_requests")': 'did you mean "pull_request"',
    'Tier("x", over_budget="error")': "fail",
    'Tier("x", marks="a, b")': '"or"',
    'Tier("x", marks=["a", "b"])': '"a or b"',
    'Tier("x", reruns=-1)': "0 or more",
    'Tier("x", only_rerun=["("])': "regular expression",
    'Tier("x", env=["A=1"])': '{"NAME": "value"}',
    'Tier("x", env={"A": None})': "quotes",
    'Tier("")': "empty",
    "Tier()": "name",
    'Hardware("x", accelerator="L4", memory=24)': '"24GiB"',
    'Hardware("x", accelerator="L4", devices=0)': "1 or more",
    'Hardware("x", accelerator="L4", memory="4GiB", reserve="8GiB")': "reserve",
    'Hardware("x", share="no")': "True or False",
    'Hardware("x", queue="q", capacity=0)': "capacity",
    'Hardware("x", queue="q", startup=5)': "startup",
    'Hardware("x", step=["plugins"])': "mapping",
    'Hardware("x", environment="defualt")': 'did you mean "default"',
    'Suite("x", paths=["tests/test_eagel.py"])': 'did you mean "tests/test_eagle.py"',
    'Suite("x", paths=["tests/**/check_*.py"])': "matches nothing",
    'Suite("x", paths=["tests"], hardware=["H100"])': 'did you mean "h100"',
    'Suite("x", paths=["tests"], hardware=[Target("h10")])': 'did you mean "h100"',
    'Suite("x", paths=["tests"], hardware=["h100", "h100"])': "twice",
    'Suite("x", includes=["eagel"])': 'did you mean "eagle"',
    'Suite("x", paths=["tests"], after=["x"])': "cycle",
    'Suite("x", paths=["tests"], tiers=["L2"])': 'did you mean "l2"',
    'Suite("x", paths=["tests"], models=["org/tinny"])': 'did you mean "org/tiny"',
    'Suite("x", paths=["tests"], shards=0)': '"auto"',
    'Suite("x", paths=["tests"], isolate="module")': "file",
    'Suite("x", paths=["tests"], cwd="test")': 'did you mean "tests"',
    'Suite("x", paths=["tests"], parts=[Command("true")])': "parts",
    'Suite("x", parts=["tests"])': "Pytest",
    'Suite("x", parts=[Command("true", tiers=["l9"])])': "l9",
    'Suite("x", parts=[Pytest(["tets"])])': 'did you mean "tests"',
    'Model("x", path="tests", build=print)': "build",
    'Model("x", build="make")': "function",
    'Model("org/x", size="7B params")': "size",
    'Model("x", path="weights")': "matches nothing",
    'Environment("x", constraints="constraints/x.txt")': "nox -s lock",
    'Environment("x", system=True, install=["torch"])': "system",
    'Quarantine("t.py::a", reason="r", until="03/04/2030")': "2030-01-31",
    "Teir('x')": "Teir",
    "Tier('x'": "SyntaxError",
}


@pytest.mark.parametrize("written", MISTAKES)
def test_a_mistake_has_its_file_line_and_remedy(project, written):
    [mistake] = mistakes(project, f"x = {written}")
    assert mistake.startswith("sessions/ci.py:2: ")
    assert MISTAKES[written] in mistake


def test_all_mistakes_come_at_once_in_the_order_written(project):
    project.write("sessions/more.py", "from nox_tiers import *\nm = Model('a/b', size=3)")
    found = mistakes(
        project,
        """
        a = Suite("a", includes=["b"], budget=5)
        b = Suite("b", includes=["a"])
        c = Tier("c", bugdet="1m", includes=["nowhere"])
        d = [
            Suite("d", paths=["absent"]),
            Suite("eagle", paths=["tests"]),
        ]
        """,
    )
    places = [line.partition(": ")[0].removeprefix("sessions/") for line in found]
    assert places == [*(f"ci.py:{line}" for line in (2, 2, 4, 4, 6, 7)), "more.py:2"]


@pytest.mark.parametrize(
    "text",
    [
        'Tier("l3")',
        'import nox_tiers\nnox_tiers.Tier("l3")',
        'for name in ["a"]:\n    Suite(\n        name,\n    )',
        'for name in "ab":\n    suite = Suite(name)',
        'suite = Suite("a")\nsuite = Suite("b")',
        'suite = Suite("a")\nsuite = Suite("b")\nsuites = [suite]',
        'for _ in "x":\n    for name in "ab":\n        suite = Suite(name)\n    suites = [suite]',
    ],
)
def test_a_declaration_that_no_variable_has_is_not_silently_dropped(project, text):
    [mistake] = mistakes(project, text)
    assert "this would be ignored" in mistake
    assert "assign it to a name" in mistake


@pytest.mark.parametrize(
    "text",
    [
        'suite = Suite("a")\nif True:\n    suite = Suite("b")',
        'suite = Suite("b", budget="1m")\nsuite = Suite("b")',
        'from dataclasses import replace\nsuite = Suite("a")\nsuite = replace(suite, name="b")',
        'suites = [\n    Suite("a"),\n    Suite("b"),\n][1:]',
        'suites = []\nfor name in "b":\n    suite = Suite(name)\n    suites.append(suite)',
        's = []\nfor n in "ab":\n    suite = Suite(n)\n    if n == "b":\n        s += [suite]',
        'suite = Suite("a")\nkept = [suite] if False else []\nsuite = Suite("b")',
    ],
)
def test_a_declaration_may_be_dropped_on_purpose(project, text):
    assert list(load(project, text).suites) == ["eagle", "b"]


def test_a_project_with_no_tier_is_told_what_to_write(project):
    (project.root / "sessions/base.py").unlink()
    with pytest.raises(UserError, match=r'Tier\("l2"\)'):
        load(project, "")


def test_modules_may_import_each_others_declarations(project):
    loaded = load(
        project,
        """
        from sessions.base import l2
        from .base import gpu
        more = [Tier("l3", includes=[l2]), Suite("s", paths=["tests"], hardware=[gpu])]
        """,
    )
    assert list(loaded.tiers) == ["l2", "l3"]
    assert loaded.tiers["l3"].includes == ("l2",)
    assert loaded.suites["s"].hardware[0].hardware == ("h100",)


def test_values_are_read_as_users_type_them(project):
    loaded = load(
        project,
        r"""
        from datetime import timedelta
        from pathlib import Path
        t = Tier("t", includes="l2", budget=timedelta(minutes=2), on="Pull Request",
                 args="-k 'a or b'", env={"TP": 2}, max_model_size="2 gib")
        s = Suite("s", paths=[Path("tests"), ".\\tests\\test_eagle.py", "./tests/"],
                  hardware="h100", shards="Auto", devices="2", setup="make")
        m = Model("org/m", abilities="Chat", files="*.json")
        q = Quarantine("t.py::a", reason="r", until="2030-1-31")
        """,
    )
    tier, suite, model = loaded.tiers["t"], loaded.suites["s"], loaded.models["org/m"]
    assert (tier.includes, tier.budget, tier.on) == (("l2",), 120, "pull_request")
    assert (tier.args, tier.env, tier.max_model_size) == (("-k", "a or b"), {"TP": "2"}, 2 * GIB)
    assert set(suite.parts[0].paths) == {"tests", "tests/test_eagle.py"}
    assert (suite.shards, suite.devices, suite.setup) == ("auto", 2, ("make",))
    assert (model.abilities, model.files) == ({"chat"}, ("*.json",))
    assert loaded.quarantines[0].until == date(2030, 1, 31)


@pytest.mark.parametrize(
    "field",
    [
        'paths="made"',
        'parts=Pytest("made")',
        'hardware=[Target("h100", paths="made")]',
        'hardware=Target("h100", parts=[Command("true", cwd="made")])',
    ],
)
def test_a_path_may_be_missing_only_if_its_own_suite_has_a_setup(project, field):
    with_setup = f's = Suite("s", setup="mkdir made", {field})\n'
    assert "s" in load(project, with_setup).suites
    with pytest.raises(UserError, match=r"1 mistake.*\n.*matches nothing"):
        load(project, f'other = Suite("other", {field})\n{with_setup}')


def test_one_command_in_two_folders_is_two_tests(project):
    loaded = load(project, 's = Suite("s", parts=[Command("pwd"), Command("pwd", cwd="tests")])')
    assert len({part.name for part in loaded.suites["s"].parts}) == 2


def test_declarations_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Tier("l2").budget = "1m"
