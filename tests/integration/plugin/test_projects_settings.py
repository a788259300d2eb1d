"""What the project or the shell has set is kept, and what varies under pytest varies here."""

import random
from pathlib import Path

import numpy
from support.probing import assert_green, assert_red, notes, write
from support.projects import NEEDS_A_WORKER
from support.shared_runs import in_shared_run

SHELL = {"PYTHONHASHSEED": "7", "OMP_NUM_THREADS": "64", "MASTER_PORT": "29555"}
SHARED_ENV = {**SHELL, "OFFLINE": "1"}
DRAWS = """
    import random
    import numpy
    @pytest.mark.parametrize("n", [random.getrandbits(60), int(numpy.random.randint(2**60))])
    def test_parameter(n): pass
    def test_draws(): note("drawn", [random.random(), numpy.random.rand(), hash("text")])
"""


def test_unseeded_draws_differ_between_runs_and_reproduce_repeats_them(project):
    write(project, "tests/test_a.py", DRAWS)
    project.declare('l2 = Tier("l2")\ns = Suite("s", paths=["tests"], split=False)')
    first, second = (project.start(cold=True).wait() for _ in range(2))  # Forks share a hash seed.
    again = project.run("l2", "--reproduce", first.out)
    for run in (first, second, again):
        assert_green(run)
    one, other, repeated = notes(project, "drawn")
    assert (set(one) & set(other), repeated) == (set(), one)
    assert first.outcomes.keys() & second.outcomes.keys() == {"test_draws"}


SEEDED = """
    import random
    import numpy
    random.seed(42)
    numpy.random.seed(42)
    def test_draws(): note("SUITE.drawn", [random.random(), numpy.random.rand()])
"""


@in_shared_run({"test_a.py": SEEDED})
def test_a_seed_at_the_top_of_a_file_is_kept_for_its_test(suite):
    assert suite.passed, suite.output
    expected = [random.Random(42).random(), numpy.random.RandomState(42).rand()]
    assert suite.notes("drawn") == [expected]


SEEN = f"[hash('text'), *map(os.environ.get, {list(SHELL)})]"


@in_shared_run({"test_a.py": f"def test_a(): note('SUITE.seen', {SEEN})"})
def test_the_shells_variables_are_kept(suite, project):
    assert suite.passed, suite.output
    expected = int(project.python("-c", "print(hash('text'))", env=SHELL).stdout)
    assert suite.notes("seen") == [[expected, *SHELL.values()]]


@in_shared_run(
    {
        "test_a.py": """
            @pytest.mark.skipif("RUN_SLOW" not in os.environ, reason="slow")
            def test_slow(): assert "OFFLINE" not in os.environ
        """
    },
    settings="""
        parts=[Pytest(["SUITE"]), Command('test "$RUN_SLOW,$OFFLINE" = "a b,"', name="shell")],
        setup=["export RUN_SLOW='a b'", "unset OFFLINE"],
    """,
)
def test_what_setup_exports_or_unsets_reaches_collection_tests_and_commands(suite):
    assert suite.outcomes == {"test_slow": "passed", "shell": "passed"}


def test_a_mask_that_setup_exports_is_refused(project):
    project.devices("2xH100:80GiB")
    project.declare('l2 = Tier("l2")\ns = Suite("s", setup=["export CUDA_VISIBLE_DEVICES=1"])')
    write(project, "tests/test_a.py", "def test_a(): pass")
    run = project.run()
    assert_red(run)
    assert "Its setup changes CUDA_VISIBLE_DEVICES" in run.output


def test_basetemp_leaves_room_for_the_path_of_a_socket(project):
    project.declare("""
        l2 = Tier("l2")
        suites = [Suite(f"a-suite-with-a-long-name-{n}", paths=["tests"]) for n in range(2)]
    """)
    write(project, "tests/test_a.py", "def test_a(tmp_path): note('paths', str(tmp_path))")
    base = project.scratch / "base"
    assert_green(project.run("l2", f"--basetemp={base}"))
    paths = set(notes(project, "paths"))
    assert [len(path) - len(f"{base}/test_a0") for path in paths] == [4, 4]
    # xdist has session fixtures share files one level above a worker's folder. Suites must not.
    assert len({Path(path).parents[1] for path in paths}) == 2


NOTES_TMP_PATH = "def test_a(tmp_path): note('SUITE.path', str(tmp_path))"


@in_shared_run({"test_a.py": NEEDS_A_WORKER + NOTES_TMP_PATH})
def test_tmp_path_is_no_longer_than_under_plain_pytest(suite):
    [path] = map(Path, suite.notes("path"))
    of_user = path.parents[2]
    assert of_user.name.startswith("pytest-of-")
    assert len(str(path)) <= len(str(of_user / "pytest-0/test_a0"))
