"""Real shards, and the report that merges them."""

import json
import shutil

from support.fake_agent_tools import call


def shards(project, total, *arguments):
    return [
        project.run(
            "l2",
            *("--shard-id", at, "--num-shards", total, *arguments),
            env={"PYTHONHASHSEED": str(at + 1), "SHARD": str(at)},
        )
        for at in range(total)
    ]


def report(project, *folders):
    done = call(project, "report", *folders, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode == 0) == (result["status"] == "passed")
    return result


def test_two_tests_on_three_shards(project):
    for name in "ab":
        project.write(f"tests/test_{name}.py", "def test_it(): pass")
    runs = shards(project, 3)
    assert [run.returncode for run in runs] == [0] * 3
    folders = [run.out for run in runs]
    copy = shutil.copytree(folders[0], project.scratch / "copy")
    for given in (folders, [*folders, *folders, copy]):
        result = report(project, *given)
        assert (result["status"], len(result["tests"])) == ("passed", 2)
    for lost in range(3):
        result = report(project, *folders[:lost], *folders[lost + 1 :])
        assert result["status"] != "passed"
        assert f"shard {lost}" in result["reason"]


def test_shards_that_select_nothing_are_not_green(project):
    project.write("tests/test_a.py", "def test_it(): pass")
    runs = shards(project, 2, "-k", "nothing")
    assert all(run.returncode for run in runs)
    assert "nothing was selected" in report(project, *(run.out for run in runs))["reason"]


def test_shuffled_shards_are_disjoint_and_complete_if_they_collected_the_same_tests(project):
    project.write(
        "conftest.py",
        """
        import os, random

        def pytest_collection_modifyitems(items):
            random.Random(os.environ["SHARD"]).shuffle(items)
        """,
    )
    project.write(
        "tests/test_a.py",
        """
        import os, pytest

        @pytest.mark.parametrize("word", list(set(os.environ.get("WORDS", "abcdefgh"))))
        def test_it(word): pass
        """,
    )
    project.write("tests/test_new.py", "def test_it(): pass")
    known = {f"tests/test_a.py::test_it[{word}]": 10 for word in "abcdef"}
    call(project, "timings", "--update", project.write(".test_durations", json.dumps(known)))
    runs = shards(project, 2)
    assert sorted(len(run.rows) for run in runs) == [4, 5]
    result = report(project, *(run.out for run in runs))
    assert (result["status"], len(result["tests"])) == ("passed", 9)

    # A shard that has collected other tests cannot take the place of one of them.
    arguments = ("--shard-id", 1, "--num-shards", 2)
    other = project.run("l2", *arguments, env={"SHARD": "1", "WORDS": "abcdefgx"})
    assert "different tests" in report(project, runs[0].out, other.out)["reason"]
