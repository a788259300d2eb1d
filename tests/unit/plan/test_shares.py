"""Which jobs a session picks on a machine, and which tests each job and shard then runs."""

import json
from functools import partial

import pytest
from support.fake_agent_tools import load
from support.projects import Project

from nox_tiers.cli.running.preparing import prepare
from nox_tiers.errors import MachineFault, UserError
from nox_tiers.host.inventory import find_machine
from nox_tiers.plan import manifest
from nox_tiers.plan.job import Request, Shard
from nox_tiers.plan.manifest import Demand, Manifest, Traits
from nox_tiers.plan.narrowing import may_be_true
from nox_tiers.plan.resolving import jobs_of
from nox_tiers.plan.selecting import Router, share_of
from nox_tiers.project.paths import Scope
from nox_tiers.units import GIB

PLAIN = Traits()
MIRRORS = """
    l2 = Tier("l2")
    groups = [Hardware("cpu"), Hardware("l4", accelerator="L4", devices=1, memory="24GiB"),
              Hardware("h100", accelerator="H100", devices=2, memory="80GiB"),
              Hardware("amd", accelerator="MI300X", devices=1)]
    unit = Suite("unit", paths=["tests"], hardware=["cpu", "l4", "h100", "amd"])
"""


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def collected(name, demand=None, marks="", file="tests/test_a.py"):
    return manifest.Test(f"{file}::{name}", file, demand), marks.split()


def outcomes(project, tests, devices="cpu", quick=PLAIN, **asked):
    """Return the name, job and outcome of each test of a run. One that would run has "runs".

    In a part that has the variable QUICK, every test has the traits `quick`.
    """
    for test, _ in tests:
        project.write(test.file, "")

    def collect(part):
        in_paths = Scope(part.paths).has_test
        return Manifest(
            tuple(
                test._replace(traits=quick) if "QUICK" in part.env else test
                for test, marks in tests
                if in_paths(test.id) and all(may_be_true(text, marks) for text in part.marks)
            )
        )

    machine = find_machine({"NOX_TIERS_DEVICES": devices})
    plan = prepare(load(project.root), Request(**asked), machine)
    router, rows = Router(plan.project, ()), []
    placements = {placement.job.key: placement for placement in plan.placements}

    def route(job, part):
        others = [other for other in router.included(job, part) if other.job.key in placements]
        included = [(other.job, route(*other)) for other in others]
        return router.route(
            placements[job.key], part, collect(part), lambda other: collect(other.part), included
        )

    for placement in plan.placements:
        for part in placement.job.parts:
            routing = route(placement.job, part)
            share = share_of(plan, placement, part, collect(part), routing)
            ends = {routed.test.id: "runs" for routed in share.runnable}
            ends |= {known.id: known.outcome for known in share.known_outcomes}
            job = " ".join(placement.job.key)
            rows += [(test.partition("::")[2], job, end) for test, end in ends.items()]
    return sorted(rows)


def test_a_named_size_runs_only_the_tests_that_no_smaller_mandatory_size_takes(project):
    project.declare("""
        l2 = Tier("l2")
        one = Hardware("x1", accelerator="H100", devices=1, memory="20GiB", marks="not picky")
        two = Hardware("x2", accelerator="H100", devices=2, memory="80GiB")
        four = Hardware("x4", accelerator="H100", devices=4, memory="80GiB")
        spare = Hardware("spare", accelerator="H100", devices=1, memory="10GiB")
        unit = Suite("unit", paths=["tests"], hardware=[
            Target("x4", optional=True), "x2", "x1", Target("spare", optional=True)])
    """)
    tests = [
        collected("small", Demand(1, 4 * GIB)),
        collected("picky", Demand(1), "picky"),
        collected("hungry", Demand(1, 40 * GIB)),
        collected("three", Demand(3)),
    ]
    assert outcomes(project, tests, "4xH100:80GiB", hardware="x2") == [
        ("hungry", "l2 unit x2", "runs"),
        ("picky", "l2 unit x2", "runs"),
    ]
    assert outcomes(project, tests, "4xH100:80GiB", hardware="spare") == []


def test_a_test_that_no_size_fits_is_an_error_in_one_named_group(project):
    project.declare("""
        l2 = Tier("l2")
        groups = [Hardware(f"x{n}", accelerator="H100", devices=n) for n in (1, 2)]
    """)
    tests = [collected("wide", Demand(4))]
    rows = [outcomes(project, tests, "8xH100:80GiB", hardware=name) for name in ("x1", "x2")]
    assert [[end for *_, end in of_group] for of_group in rows] == [[], ["error"]]


@pytest.mark.parametrize(
    ("machine", "groups"),
    [
        ("2xH100:80GiB", ["h100"]),
        ("1xL4:22GiB", ["l4"]),
        ("1xA100:40GiB", ["l4", "h100"]),
        ("1xMI250:64GiB", ["amd"]),
        ("cpu", ["cpu"]),
    ],
)
def test_with_no_group_named_a_suite_runs_once_as_the_closest(project, machine, groups):
    project.declare(MIRRORS)
    [row] = outcomes(project, [collected("a", Demand(1))], machine, tier="l2")
    assert row in [("a", f"l2 unit {group}", "runs") for group in groups]


@pytest.mark.parametrize("machine", ["1xL40S:48GiB", "1xL4:21GiB", "cpu"])
def test_a_machine_that_falls_short_of_a_named_group_is_at_fault(project, machine):
    project.declare(MIRRORS)
    with pytest.raises(MachineFault, match="1 x L4"):
        outcomes(project, [collected("a")], machine, hardware="l4")


def test_a_target_of_another_tier_leaves_this_tier_as_the_suite_says(project):
    project.declare("""
        l2, l3 = Tier("l2"), Tier("l3")
        groups = [Hardware("cpu"), Hardware("h100", accelerator="H100", devices=1)]
        unit = Suite("unit", paths=["tests/test_a.py"], hardware=[
            "cpu", Target("h100", tiers=["l3"], paths=["tests/test_b.py"])])
    """)
    tests = [collected("a"), collected("b", file="tests/test_b.py")]
    assert outcomes(project, tests, "1xH100:80GiB", tier="l2") == [("a", "l2 unit cpu", "runs")]


def test_a_tier_runs_what_it_includes_under_its_own_settings(project):
    project.declare("""
        l2 = Tier("l2", marks="core", env={"SEEN_L2": "1"})
        l3 = Tier("l3", marks="advanced", includes=["l2"], env={"SEEN_L3": "1"})
        nightly = Tier("nightly")
        early = Suite("early", paths=["tests/test_a.py"], tiers=["l2"])
        late = Suite("late", paths=["tests/test_b.py"], tiers=["nightly", "l3"])
    """)
    tests = [
        collected("core", marks="core"),
        collected("both", marks="core advanced"),
        collected("none"),
        collected("advanced", marks="advanced", file="tests/test_b.py"),
        collected("unmarked", file="tests/test_b.py"),
    ]
    assert outcomes(project, tests, tier="l3") == [
        ("advanced", "l3 late local", "runs"),
        ("both", "l3 early local", "runs"),
        ("core", "l3 early local", "runs"),
    ]
    loaded = load(project.root)
    jobs = jobs_of(loaded, loaded.tiers["l3"])
    assert [part.env for job in jobs for part in job.parts] == [{"SEEN_L3": "1"}] * 2


def test_a_suites_session_runs_what_it_includes_and_no_other_suite(project):
    project.declare("""
        l2 = Tier("l2")
        eagle = Suite("eagle", paths=["tests/test_eagle.py"], marks="head")
        spec = Suite("spec", paths=["tests"], includes=["eagle"])
        other = Suite("other", paths=["tests/test_ngram.py"])
    """)
    tests = [
        collected("head", marks="head", file="tests/test_eagle.py"),
        collected("rest", file="tests/test_eagle.py"),
        collected("ngram", file="tests/test_ngram.py"),
    ]
    of_spec = [
        ("head", "l2 eagle local", "runs"),
        ("ngram", "l2 spec local", "runs"),
        ("rest", "l2 spec local", "runs"),
    ]
    assert outcomes(project, tests, suites=("spec",)) == of_spec
    assert outcomes(project, tests, suites=("eagle",)) == of_spec[:1]


DIFFERENCES = [
    Traits(skip="quick"),
    Traits(xfail="lenient"),
    Traits(xfail="strict"),
    Traits(parameters=1),
]
SMOKE_AND_FULL = """
    l2 = Tier("l2")
    smoke = Suite("smoke", paths=["tests"], env={"QUICK": "1"})
    full = Suite("full", paths=["tests"], includes=["smoke"])
"""


def jobs_that_run(*args, **kwargs):
    return [job[3:] for _, job, end in outcomes(*args, **kwargs) if end == "runs"]


@pytest.mark.parametrize("quick", DIFFERENCES)
def test_an_included_suite_takes_no_test_that_it_excuses_or_changes(project, quick):
    project.declare(SMOKE_AND_FULL)
    test, marks = collected("a")
    assert jobs_that_run(project, [(test, marks)], quick=quick) == ["full local", "smoke local"]
    alike = test._replace(traits=quick), marks
    assert jobs_that_run(project, [alike], quick=quick) == ["smoke local"]


@pytest.mark.parametrize(
    ("ours", "is_taken"), list(zip(DIFFERENCES, [True, True, False, False], strict=True))
)
def test_an_included_suite_may_be_stricter_than_its_includer(project, ours, is_taken):
    project.declare(SMOKE_AND_FULL)
    test, marks = collected("a")
    jobs = jobs_that_run(project, [(test._replace(traits=ours), marks)])
    assert jobs == (["smoke local"] if is_taken else ["full local", "smoke local"])


@pytest.mark.parametrize(
    ("of_smoke", "expected"),
    [
        ('hardware=["x2"]', ["smoke x2"]),
        ('hardware=["x1"]', []),
        ('hardware=["x1", "x2"]', []),
        ('hardware=["amd"]', []),
        ('hardware=["amd"], setup="./prepare"', []),
        ('hardware=["twin"], setup="./prepare"', ["full x2"]),
        ('hardware=["twin"], env={"QUICK": "1"}', ["full x2"]),
    ],
)
def test_an_included_suite_keeps_what_it_surely_runs_elsewhere(project, of_smoke, expected):
    project.declare(f"""
        l2 = Tier("l2")
        groups = [Hardware(name, accelerator="H100", devices=count)
                  for name, count in dict(x1=1, x2=2, twin=2).items()]
        amd = Hardware("amd", accelerator="MI300X")
        smoke = Suite("smoke", paths=["tests"], {of_smoke})
        full = Suite("full", paths=["tests"], hardware=["x2"], includes=["smoke"])
    """)
    tests = [collected("a", Demand(1))]
    skips = Traits(skip="quick")
    assert jobs_that_run(project, tests, "2xH100:80GiB", skips, hardware="x2") == expected


def test_an_included_suite_on_a_larger_group_keeps_the_tests_that_fit_only_there(project):
    project.declare("""
        l2 = Tier("l2")
        groups = [Hardware(f"x{count}", accelerator="H100", devices=count) for count in (1, 4)]
        wide = Suite("wide", paths=["tests"], hardware=["x4"], setup="./prepare")
        full = Suite("full", paths=["tests"], hardware=["x1"], includes=["wide"])
    """)
    assert not outcomes(project, [collected("a", Demand(4))], "1xH100:80GiB", hardware="x1")


def test_an_included_suite_takes_no_test_that_it_cannot_run_here(project):
    project.declare("""
        l2 = Tier("l2")
        x2 = Hardware("x2", accelerator="H100", devices=2)
        smoke = Suite("smoke", paths=["tests"], devices=2)
        full = Suite("full", paths=["tests"], devices=1, includes=["smoke"])
    """)
    assert outcomes(project, [collected("a"), collected("wide", Demand(2))], "1xH100:80GiB") == [
        ("a", "l2 full x2", "runs"),
        ("a", "l2 smoke x2", "unavailable"),
        ("wide", "l2 smoke x2", "unavailable"),
    ]


def declare_sizes(project, one="", two="", suite=""):
    project.declare(f"""
        l2 = Tier("l2")
        other = Environment("other", system=True)
        one = Hardware("x1", accelerator="H100", devices=1, {one})
        two = Hardware("x2", accelerator="H100", devices=2, {two})
        unit = Suite("unit", paths=["tests"], {suite})
    """)


@pytest.mark.parametrize("quick", DIFFERENCES)
def test_a_size_takes_no_test_that_it_excuses_or_changes(project, quick):
    run = partial(jobs_that_run, project, devices="2xH100:80GiB", quick=quick)
    declare_sizes(project, one='env={"QUICK": "1"}')
    assert run([collected("small", Demand(1))], hardware="x2") == ["unit x2"]
    declare_sizes(project, two='env={"QUICK": "1"}')
    assert run([collected("unmarked")], hardware="x1") == ["unit x1"]
    assert run([collected("wide", Demand(2))]) == ["unit x2"]


@pytest.mark.parametrize(
    ("one", "suite", "is_shared_out"),
    [
        ('env={"A": "1"}', "", True),
        ("", 'setup="./prepare"', True),
        ('env={"A": "1"}', 'setup="./prepare"', True),
        ('image="other"', "", False),
        ('environment="other"', "", False),
        ('queue="small"', "", True),
    ],
)
def test_sizes_that_cannot_rely_on_each_other_run_all_that_fits(project, one, suite, is_shared_out):
    declare_sizes(project, one, suite=suite)
    tests = [collected("small", Demand(1)), collected("unmarked"), collected("wide", Demand(2))]
    rows = outcomes(project, tests, "2xH100:80GiB")
    expected = {("small", "x1"), ("unmarked", "x2"), ("wide", "x2")}
    if not is_shared_out:
        expected |= {("small", "x2"), ("unmarked", "x1")}
    assert rows == sorted((test, f"l2 unit {group}", "runs") for test, group in expected)


def test_a_suites_session_takes_the_first_declared_tier_that_has_it(project):
    project.declare("""
        l2, l3, nightly = Tier("l2"), Tier("l3", marks="advanced"), Tier("nightly")
        early = Suite("early", paths=["tests"], tiers=["l2"])
        late = Suite("late", paths=["tests"], tiers=["nightly", "l3"])
    """)
    tests = [collected("advanced", marks="advanced"), collected("unmarked")]
    assert outcomes(project, tests, suites=("late",)) == [("advanced", "l3 late local", "runs")]
    assert len(outcomes(project, tests, suites=("late",), tier="nightly")) == 2
    with pytest.raises(UserError, match='no job of "late" in tier "l2"'):
        outcomes(project, tests, suites=("late",), tier="l2")


def test_shards_split_by_committed_time_whatever_a_machine_has_learned(project):
    def write_timings(path, **seconds):
        files = {f"tests/test_{name}.py": {"tests": {name: seconds[name]}} for name in seconds}
        project.write(path, json.dumps({"format": 1, "hardware": {"local": {"files": files}}}))

    tests = [collected(name, file=f"tests/test_{name}.py") for name in "abcd"]
    write_timings("sessions/timings.json", a=10, b=30, c=10, d=10)
    split = []
    for number, learned in enumerate([{"a": 900}, {"d": 900}]):
        write_timings(".nox-tiers/timings.json", **learned)
        split.append([name for name, *_ in outcomes(project, tests, shard=Shard(number, 2))])
    assert sorted(split) == [["a", "c", "d"], ["b"]]
