"""What other tests count on, when nox and its templates are forks."""

from support.probing import assert_green, notes, write


def test_a_worker_would_be_found_if_it_outlived_its_run(project):
    seen = "psutil.Process().environ()['STARTED_BY_TEST']"
    write(project, "tests/test_a.py", f"import psutil\ndef test_a(): note('tag', {seen})")
    assert_green(project.run())
    assert notes(project, "tag") == [project.env["STARTED_BY_TEST"]]


def test_a_module_of_the_project_hides_one_that_is_already_imported(project):
    project.write("colorlog.py", "raise SystemExit(42)")
    assert project.nox("-l").returncode == 42
