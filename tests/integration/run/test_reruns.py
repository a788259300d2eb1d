"""Second attempts: after failures, crashes, a full device and a poisoned context."""

from unittest.mock import ANY

from support.probing import assert_green, assert_red, junit_cases, notes, write

POISON = """
    from types import SimpleNamespace

    poisoned = []

    def query():
        if poisoned: raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def poison(): poisoned.append(True)

    stream = SimpleNamespace(query=query, synchronize=query)
    cuda = SimpleNamespace(
        is_initialized=lambda: True, current_stream=lambda: stream, synchronize=query
    )
"""


def attempts(run):
    return {name: (outcome, run.row(name)["attempts"]) for name, outcome in run.outcomes.items()}


def test_a_pass_on_a_later_attempt_is_flaky_and_visible(project):
    project.declare('l2 = Tier("l2", reruns=2, test_timeout="4s")')
    write(
        project,
        "tests/test_a.py",
        """
        @pytest.fixture
        def shaky_setup(): assert attempt("setup") > 1
        @pytest.fixture
        def shaky_teardown():
            yield
            assert attempt("teardown") > 1

        def test_steady(): pass
        def test_fails_once(): assert attempt("fails") > 1
        def test_setup(shaky_setup): pass
        def test_teardown(shaky_teardown): pass
        def test_crashes_once(): attempt("crashes") > 1 or segfault()
        def test_hangs_once(): attempt("hangs") > 1 or hang_in_c()
        def test_fails_then_crashes():
            number = attempt("both")
            assert number > 1
            number > 2 or segfault()
        """,
    )
    run = project.run()
    once = ["fails_once", "setup", "teardown", "crashes_once", "hangs_once"]
    assert attempts(run) == {
        "test_steady": ("passed", 1),
        **{f"test_{name}": ("flaky", 2) for name in once},
        "test_fails_then_crashes": ("flaky", 3),
    }
    assert_green(run)
    assert "flaky" in run.output
    assert "test_crashes_once" in run.output
    assert len(junit_cases(run)) == 7


def test_failures_crashes_subtests_and_poisoned_contexts_share_one_allowance(project):
    project.declare("""
        l2 = Tier("l2", reruns=1)
        suites = [Suite(name, paths=[name]) for name in ("allowance", "subtests", "poison")]
    """)
    write(
        project,
        "allowance/test_a.py",
        """
        def test_always_crashes(): attempt("always"); segfault()
        def test_crashes_then_fails(): attempt("crash first") > 1 or segfault(); assert False
        def test_fails_then_crashes(): assert attempt("fail first") > 1; segfault()
        @pytest.mark.flaky(reruns=2)
        def test_with_its_own_mark(): attempt("mark") > 1 or segfault(); assert False
        def test_last(): pass
        """,
    )
    write(
        project,
        "subtests/test_a.py",
        """
        import unittest

        if hasattr(pytest, "Subtests"):
            def test_shaky(subtests):
                with subtests.test("part"): assert attempt("shaky") > 1
        else:
            def test_shaky(): assert attempt("shaky") > 1

        class TestCase(unittest.TestCase):
            def test_middle(self):
                for number in range(3):
                    with self.subTest(number=number): self.assertNotEqual(number, 1)
        """,
    )
    write(project, "torch.py", POISON)
    write(
        project,
        "poison/test_a.py",
        """
        import torch

        def poison_once(name):
            if attempt(name) == 1: torch.poison()

        def test_plain(): poison_once("plain"); torch.query()
        @pytest.mark.flaky(reruns=1, rerun_except="ValueError")
        def test_marked(): poison_once("marked"); torch.query()
        def test_other_error(): poison_once("other"); assert not torch.poisoned
        """,
    )
    run = project.run()
    assert attempts(run) == {
        "test_always_crashes": ("crashed", 2),
        "test_crashes_then_fails": ("failed", 2),
        "test_fails_then_crashes": ("crashed", 2),
        "test_with_its_own_mark": ("failed", 3),
        "test_last": ("passed", 1),
        "test_shaky": ("flaky", 2),
        "TestCase::test_middle": ("failed", ANY),
        **dict.fromkeys(["test_plain", "test_marked", "test_other_error"], ("flaky", 2)),
    }
    counts = [len(notes(project, name)) for name in ("always", "crash first", "fail first", "mark")]
    assert counts == [2, 2, 2, 3]
    assert len(junit_cases(run)) == len(run.rows)
    assert_red(run)


def test_only_rerun_applies_to_crashes_and_commands_too(project):
    project.declare(
        """
        l2 = Tier("l2", reruns=1, only_rerun=["ConnectionError", "SIGKILL"])
        all = Suite("all", parts=[
            Pytest(["tests"]),
            Command("test -e a || { touch a; echo ConnectionError; false; }", name="matches"),
            Command("test -e b || { touch b; false; } # ConnectionError", name="differs"),
        ])
        """
    )
    write(
        project,
        "tests/test_a.py",
        """
        def test_matches():
            if attempt("a") == 1: raise ConnectionError
        def test_differs(): assert attempt("b") > 1
        def test_crash_matches(): attempt("c") > 1 or os.kill(os.getpid(), signal.SIGKILL)
        def test_crash_differs(): attempt("d") > 1 or segfault()
        """,
    )
    run = project.run()
    assert [(row["outcome"], row["attempts"]) for row in run.rows] == [
        ("flaky", 2),
        ("failed", 1),
        ("flaky", 2),
        ("crashed", 1),
        ("flaky", 2),
        ("failed", 1),
    ]


def test_a_full_device_is_tried_once_alone_and_a_poisoned_context_is_replaced(project):
    project.devices("1xH100:80GiB")
    project.declare("""
        l2 = Tier("l2")
        pair = Suite("pair", paths=["tests"])
        others = [Suite(name, paths=[name], after=["pair"]) for name in ("alone", "poison")]
    """)
    write(project, "fakes.py", "class OutOfMemoryError(RuntimeError): pass")
    write(
        project,
        "tests/test_greedy.py",
        """
        from fakes import OutOfMemoryError

        @pytest.mark.devices(1, memory="10GiB")
        def test_greedy():
            if attempt("greedy") == 1:
                wait_for("neighbour")
                raise OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")
            assert is_free("neighbour")
            assert int(os.environ["NOX_TIERS_MEMORY_BYTES"]) > 70 << 30
        """,
    )
    write(
        project,
        "tests/test_neighbour.py",
        """
        @pytest.mark.devices(1, memory="20GiB")
        def test_neighbour():
            hold("neighbour")
            note("neighbour")
            wait_for("greedy")
            wait_for_journal("too small")
            leases()
        """,
    )
    write(
        project,
        "alone/test_a.py",
        """
        @pytest.mark.devices(1, memory="10GiB")
        def test_shared(): raise RuntimeError("CUDA out of memory")
        @pytest.mark.devices(1)
        def test_alone(): raise RuntimeError("CUDA out of memory")
        """,
    )
    write(
        project,
        "alone/test_b.py",
        """
        @pytest.mark.devices(1, memory="10GiB")
        def test_engine():
            if os.environ["NOX_TIERS_MEMORY_FRACTION"] != "0.9":
                subprocess.run([sys.executable, "-c", "assert 0, 'Error in memory profiling.'"])
                raise RuntimeError("Engine core initialization failed")
        """,
    )
    write(project, "torch.py", POISON)
    write(
        project,
        "poison/test_a.py",
        """
        import torch
        def test_poisons(): torch.poison(); torch.query()
        def test_second(): torch.query()
        def test_poisons_and_passes(): torch.poison()
        def test_third(): torch.query()
        """,
    )
    run = project.run()
    assert attempts(run) == {
        "test_greedy": ("flaky", 2),
        "test_neighbour": ("passed", 1),
        "test_shared": ("failed", 2),
        "test_alone": ("failed", 1),
        "test_engine": ("flaky", 2),
        "test_poisons": ("failed", 1),
        **dict.fromkeys(["test_second", "test_poisons_and_passes", "test_third"], ("passed", 1)),
    }
    assert "too small" in run.output
    assert "test_engine ran out of memory on a shared device" in " ".join(run.output.split())
    assert_red(run)
