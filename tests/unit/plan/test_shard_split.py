"""The split over shards, the number of them, and the timings of other tools."""

import json
import random
from types import SimpleNamespace

import pytest
from support.fake_agent_tools import call, uploaded
from support.projects import Project

from nox_tiers.errors import UserError
from nox_tiers.plan import manifest
from nox_tiers.plan.estimates import Estimates
from nox_tiers.plan.shards import Weighted, split_by_time
from nox_tiers.plan.timings.format import FileTimings, HardwareTimings, Timings


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def workload(chance, measured):
    tests, files = [], {}
    for file in (f"tests/test_{number}.py" for number in range(60)):
        width = chance.choice([1, 1, 1, 2, 4, 8])
        times = {f"t{n}": chance.uniform(1, 200) for n in range(chance.randint(1, 6))}
        known = {name: time for name, time in times.items() if chance.random() < measured}
        files[file] = FileTimings(chance.choice([0, 20]), known)
        for name in times:
            test_group = "together" if chance.random() < 0.03 else None
            tests.append(
                Weighted(manifest.Test(f"{file}::{name}", file, test_group=test_group), width)
            )
    return tests, Estimates(Timings(hardware={"g": HardwareTimings(files=files)}), hardware="g")


@pytest.mark.parametrize("measured", [0, 0.7, 1])
@pytest.mark.parametrize("total", [1, 4, 7, 300])
def test_the_split_is_disjoint_complete_and_blind_to_order(measured, total):
    chance, suite = random.Random(total), SimpleNamespace(split=True)
    tests, estimates = workload(chance, measured)
    shards = split_by_time(tests, suite, estimates, total)
    assert sorted(test for _, ids in shards for test in ids) == sorted(t.test.id for t in tests)
    test_groups = {each.test.id for each in tests if each.test.test_group}
    assert any(test_groups <= set(ids) for _, ids in shards)
    chance.shuffle(tests)
    assert split_by_time(tests, suite, estimates, total) == shards


@pytest.mark.parametrize("seed", range(10))
def test_the_slowest_shard_is_near_the_best_possible(seed):
    tests, estimates = workload(random.Random(seed), 1)
    widths = {each.test.id: each.weight for each in tests}

    def device_seconds(ids):
        files = {test.partition("::")[0]: widths[test] for test in ids}
        fixtures = sum(estimates.setup(file) * width for file, width in files.items())
        return fixtures + sum(estimates.test(test) * widths[test] for test in ids)

    shards = split_by_time(tests, SimpleNamespace(split=True), estimates, 4)
    assert max(device_seconds(ids) for _, ids in shards) <= 1.05 * device_seconds(widths) / 4


@pytest.mark.parametrize(
    ("settings", "timings", "expected"),
    [
        ("", {"tests": 0}, 1),
        ("", {"tests": 5}, 1),
        ("", {}, 3),
        ("", {"setup": 200}, 4),
        ("", {"start": 100}, 4),
        ("", {"memory": 8 * 2**30}, 1),
        ("parallel=1", {"memory": 8 * 2**30}, 3),
        ("split=False", {}, 1),
        ("ordered=True", {}, 1),
        ('budget="10s"', {}, 24),
    ],
)
def test_auto_is_the_fewest_shards_that_fit(project, settings, timings, expected):
    """24 tests of a minute each in one file, and ten minutes for them."""
    project.declare(f"""
        l2 = Tier("l2", budget="10m")
        g = Hardware("g", accelerator="H100", devices=1, memory="80GiB", queue="g")
        a = Suite("a", paths=["tests"], shards="auto", {settings})
    """)
    project.write("tests/test_a.py", "")
    file = {"setup": 0, "memory": 0, "tests": 24, "start": 1} | timings
    file["tests"] = {f"t{number}": 60 for number in range(file["tests"])}
    group = {"starts": {"a": file.pop("start")}, "files": {"tests/test_a.py": file}}
    project.write("sessions/timings.json", json.dumps({"format": 1, "hardware": {"g": group}}))
    assert uploaded(project, "--tier", "l2")["l2_a_g"].get("parallelism", 1) == expected


JUNIT = """<?xml version="1.0"?><testsuites><testsuite>
<testcase classname="tests.test_a" name="test_x[a.b::c]" time="1.5"/>
<testcase classname="tests.test_a.TestB" name="test_y" time="2"/>
<testcase classname="tests.test_a" name="test_broke" time="0.1"><failure/></testcase>
<testcase classname="elsewhere.test_a" name="test_z" time="3"/>
</testsuite></testsuites>"""
DURATIONS = {
    "tests/test_a.py::test_x[a.b::c]": 1.5,
    "tests/test_a.py::TestB::test_y": 2,
    "elsewhere/test_a.py::test_z": 3,
}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("junit.xml", JUNIT),
        (".test_durations", json.dumps(DURATIONS)),
        (".test_durations", json.dumps(list(DURATIONS.items()))),
        (".test_durations", json.dumps({f"{test}@gpu": time for test, time in DURATIONS.items()})),
    ],
    ids=["junit", "durations", "older durations", "xdist groups"],
)
def test_other_tools_timings_are_imported(project, name, text):
    project.write("tests/test_a.py", "")
    assert (
        "left out 1 case" in call(project, "timings", "--update", project.write(name, text)).stderr
    )
    files = json.loads((project.root / "sessions/timings.json").read_text())["hardware"]["*"][
        "files"
    ]
    assert list(files) == ["tests/test_a.py"]
    assert files["tests/test_a.py"]["tests"] == {"test_x[a.b::c]": 1.5, "TestB::test_y": 2}


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.xml", JUNIT[:-5], "not XML"),
        ("a.xml", JUNIT.replace("1.5", "1,5"), "1,5"),
        ("a.json", "{", "not JSON"),
        ("a.json", "3", "not a mapping"),
        ("a.json", '{"tests/test_a.py::t": NaN}', "write seconds"),
        ("a.json", '{"test_a.py::t": 1}', "no timings"),
    ],
    ids=["cut", "comma", "open", "number", "nan", "other root"],
)
def test_timings_that_make_no_sense_are_refused(project, name, text, words):
    project.write("tests/test_a.py", "")
    with pytest.raises(UserError, match=words):
        call(project, "timings", "--update", project.write(name, text))
