from pathlib import Path

import pytest

from nox_tiers.plan.job import Request
from nox_tiers.plan.narrowing import narrow, narrow_to_failed
from nox_tiers.plan.resolving import command_manifest, jobs_of, merge_steps, split_filters
from nox_tiers.project.specs import CommandSpec, Project, PytestSpec, SuiteSpec, TierSpec

PARTS = (CommandSpec("true", "build"), PytestSpec(("tests/a",)), PytestSpec(("tests/b/*.py",)))


def kept(*, paths=(), args=(), failed=None, ordered=False):
    tier = TierSpec("l2")
    project = Project(Path(), {"l2": tier}, suites={"s": SuiteSpec("s", PARTS, ordered=ordered)})
    jobs, request = jobs_of(project, tier, args), Request(paths=paths, pytest_args=args)
    if failed:
        jobs, _ = narrow_to_failed(jobs, request, lambda job: failed.get(job.suite, ()))
    else:
        jobs = narrow(jobs, request)
    return [part.index for job in jobs for part in job.parts]


@pytest.mark.parametrize(
    ("how", "parts"),
    [
        ({}, [0, 1, 2]),
        ({"paths": ("tests",)}, [1, 2]),
        ({"paths": ("tests/b/test_x.py::test_y",)}, [2]),
        ({"paths": ("tests/ab",)}, []),
        ({"paths": ("s::build",)}, [0]),
        ({"paths": ("tests/b",), "ordered": True}, [0, 2]),
        ({"args": ("-k", "BUILD or other")}, [0, 1, 2]),
        ({"args": ("-k", "build", "-k", "not (build)")}, [1, 2]),
        ({"args": ("-m", "slow")}, [1, 2]),
        ({"args": ("-m", "not devices(cpu=False)")}, [0, 1, 2]),
        ({"failed": {"s": ["tests/a/test_x.py::test_y"]}}, [1]),
        ({"failed": {"s": ["s::build"]}}, [0]),
        ({"failed": {"other": ["tests/a/test_x.py::test_y"]}}, []),
    ],
    ids=str,
)
def test_only_parts_that_can_hold_a_wanted_test_are_kept(how, parts):
    assert kept(**how) == parts


def test_every_spelling_of_a_filter_is_found():
    found = split_filters(["-k", "a", "-kb", "-xk", "c", "-m=d", "-m", "", "--maxfail=2"])
    assert found == (("-x", "-m=", "--maxfail=2"), ("d",), ("a", "b", "c"))


@pytest.mark.parametrize("words", [["-k", ""], ["-k", " "], ["-k="]])
def test_an_empty_expression_is_kept_for_pytest_and_is_no_filter(words):
    assert split_filters([*words, "word"]) == (("-k=", "word"), (), ())


def test_a_command_obeys_args_rather_than_addopts_as_pytest_would():
    tier = TierSpec("l2", args=("-x",))
    [job] = jobs_of(Project(Path(), {"l2": tier}, suites={"s": SuiteSpec("s", PARTS)}), tier)
    assert command_manifest(job, job.parts[0], (), addopts=["--maxfail=5"]).maxfail == 1


def test_in_steps_mappings_merge_and_lists_replace():
    merged = merge_steps({"agents": {"a": 1}, "plugins": [1]}, {"agents": {"b": 2}, "plugins": [2]})
    assert merged == {"agents": {"a": 1, "b": 2}, "plugins": [2]}
