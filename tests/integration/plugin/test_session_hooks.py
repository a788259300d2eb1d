"""Conftests that change how a session runs or ends get plain pytest's verdict, or a red run."""

from support.probing import assert_red, note, notes, write
from support.shared_runs import in_shared_run

SHARED_ENV = {"NOX_TIERS_DEVICES": "2xH100:80GiB"}
TWO_TESTS = "def test_a(): pass\ndef test_b(): pass"
ADDS_A_TEST = """
def test_adds(request):
    added = pytest.Function.from_parent(request.node.parent, name="added", callobj=lambda: 1 / 0)
    request.session.items.append(added)
"""
EXITS_AT_ONCE = """
def pytest_sessionfinish(session): session.config.status = session.exitstatus
def pytest_unconfigure(config): os._exit(config.status + EXTRA)
"""
OWN_WARNING = """
import warnings
def test_a():
    class Local(UserWarning): pass
    warnings.warn(Local("mind the gap"))
def test_b(): pass
"""
CONTEXT = """
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.context = "decode"
    return report
"""


@in_shared_run({"test_a.py": ADDS_A_TEST})
def test_a_test_that_is_added_as_tests_run_is_not_silently_dropped(suite):
    assert not suite.passed
    assert "tests were added to session.items" in suite.output


@in_shared_run({"conftest.py": EXITS_AT_ONCE.replace("EXTRA", "0"), "test_a.py": TWO_TESTS})
def test_pytest_unconfigure_may_end_the_process_with_the_status_of_the_session(suite):
    assert suite.passed, suite.output


@in_shared_run({"conftest.py": EXITS_AT_ONCE.replace("EXTRA", "3"), "test_a.py": TWO_TESTS})
def test_any_other_status_from_pytest_unconfigure_fails_the_run(suite):
    assert any("status 3 once its tests were over" in fault["message"] for fault in suite.faults)


@in_shared_run({"test_a.py": OWN_WARNING})
def test_a_test_may_define_its_own_class_of_warning(suite):
    assert suite.passed, suite.output
    assert "mind the gap" in suite.output


@in_shared_run({"conftest.py": CONTEXT, "test_a.py": TWO_TESTS})
def test_a_report_that_a_hook_gave_a_context_is_no_subtest(suite):
    assert suite.outcomes == {"test_a": "passed", "test_b": "passed"}


GEVENT = """
import _thread
real = _thread.start_new_thread
def patched(*args): return real(*args)
patched.__module__ = "gevent.thread"
_thread.start_new_thread = patched
"""


@in_shared_run({"conftest.py": GEVENT, "test_a.py": TWO_TESTS})
def test_green_threads_are_refused_since_they_would_hang_the_controller(suite):
    assert any("gevent has patched" in fault["message"] for fault in suite.faults)


COUNTS_PASSES = """
def pytest_sessionfinish(session):
    terminal = session.config.pluginmanager.get_plugin("terminalreporter")
    assert len(terminal.stats.get("passed", ())) < 2
"""
# This plugin has a hook for the whole session too, but only reports.
REPORTS = "def pytest_terminal_summary(terminalreporter): assert terminalreporter"


def test_resume_carries_no_pass_past_a_hook_that_judges_the_whole_session(project):
    project.declare('l2, suites = Tier("l2"), [Suite(n, paths=[n]) for n in ("judged", "plain")]')
    write(project, "judged/conftest.py", COUNTS_PASSES)
    write(project, "site-packages/reports.py", REPORTS)
    project.env |= {"PYTHONPATH": str(project.root / "site-packages"), "PYTEST_PLUGINS": "reports"}
    for name in ("judged", "plain"):
        write(project, f"{name}/test_a.py", 'def test_fails(): assert notes("fixed")')
        write(project, f"{name}/test_b.py", f'def test_passes(): note("{name}")')
    first = project.run("l2", "--serial")
    note(project, "fixed")
    second = project.run("l2", "--serial", "--resume", first.out)
    assert_red(second)
    assert "no pass is carried forward, since a hook in conftest may fail" in second.output
    assert (len(notes(project, "judged")), len(notes(project, "plain"))) == (2, 1)
