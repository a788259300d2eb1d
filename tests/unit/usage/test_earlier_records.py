"""A record that was made by other rules still opens, but leaves no test out."""

from dataclasses import replace

import pytest
from support.fake_agent_tools import load
from support.projects import Project

from nox_tiers.plan.job import Request
from nox_tiers.plan.resolving import jobs_of
from nox_tiers.usage.outlining import RULES
from nox_tiers.usage.record import LOADED, Recording, Usage, outline_key
from nox_tiers.usage.recording import Table
from nox_tiers.usage.selecting import Selector
from nox_tiers.usage.settings import SelectionDigests, key_of
from nox_tiers.usage.stored import merge

A, B = "tests/test_a.py::test_a", "tests/test_a.py::test_b"
AGAIN = "record it again, with --record-usage"


class Recorded:
    """An unchanged project, of which records can be made up."""

    def __init__(self, folder):
        made = Project(folder)
        made.declare('l2 = Tier("l2", select="usage")\nunit = Suite("unit", paths=["tests"])')
        made.write("tests/test_a.py", "def test_a(): pass\ndef test_b(): pass")
        self._project = load(made.root)
        [self.job] = jobs_of(self._project, self._project.tiers["l2"])
        self.selector = Selector(self._project, Request(), "")

    def record(self, tests, rules, made=1.0, tier="l2"):
        tree, [part], file = self.selector.tree, self.job.parts, "tests/test_a.py"
        table = Table(tests)
        table.add_to_all(tests, [(file, LOADED)])
        key = key_of(self._project, Request(), self.job, part)
        whole = SelectionDigests(self._project, Request()).of(self.job, part, "l2")
        marks = [""] * len(tests)
        recording = Recording(
            made, tier, *key, tree.digest, tests, marks, *table.packed(), whole, rules=rules
        )
        outlines = {outline_key(file, tree.files[file]): replace(tree.outline(file), rules=rules)}
        return Usage(recordings=[recording], trees={tree.digest: tree.files}, outlines=outlines)

    def choose(self, *records):
        """Return the choice of a run, and why a pipeline gives the step a machine."""
        self.selector.usage = merge(records)
        choice = self.selector.choice(self.job, self.job.parts[0])
        return choice, self.selector.of_step([self.job]).why


@pytest.fixture
def recorded(tmp_path):
    return Recorded(tmp_path)


@pytest.mark.parametrize("rules", [0, RULES + 1])
def test_it_leaves_nothing_out_and_says_to_record_again(recorded, rules):
    choice, why = recorded.choose(recorded.record([A, B], rules))
    assert (choice.left_out, AGAIN in choice.everything, AGAIN in why) == (set(), True, True)


def test_only_the_tests_that_were_recorded_again_are_left_out(recorded):
    choice, why = recorded.choose(recorded.record([A, B], 0), recorded.record([A], RULES, made=2))
    assert (choice.left_out, AGAIN in choice.runs[B], AGAIN in why) == ({A}, True, True)


def test_nothing_of_it_remains_once_all_tests_are_recorded_again(recorded):
    again, earlier = recorded.record([A, B], RULES, made=2), recorded.record([A, B], 0, tier="l3")
    choice, why = recorded.choose(again, earlier)
    assert (choice.left_out, why) == ({A, B}, "")
    assert [outline.rules for outline in recorded.selector.usage.outlines.values()] == [RULES]
