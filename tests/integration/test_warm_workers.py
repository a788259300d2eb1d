"""Workers forked from preloaded modules, and starts that are spaced out."""

import pytest

RECORD_IMPORT = """
    import os
    with open("imports.txt", "a") as file:
        print(os.getpid(), file=file)
"""
TEST = """
    import os, heavy, pytest

    @pytest.mark.devices(1)
    def test_{name}():
        assert os.environ["CUDA_VISIBLE_DEVICES"] in "01"
        assert getattr(heavy, "MASK", None) in (None, os.environ["CUDA_VISIBLE_DEVICES"])
"""


def run_with_preload(project, heavy):
    project.devices("2xH100:80GiB")
    project.write("heavy.py", RECORD_IMPORT + "    " + heavy)
    for name in "ab":
        project.write(f"tests/test_{name}.py", TEST.format(name=name))
    project.declare("""
        l2 = Tier("l2", args=["-W", "error"])
        default = Environment("default", system=True, preload=["heavy"])
        suite = Suite("all", isolate="file")
    """)
    run = project.run()
    assert run.outcomes == {"test_a": "passed", "test_b": "passed"}, run.output
    return run, len((project.root / "imports.txt").read_text().split())


def test_a_preloaded_module_is_imported_once_for_all_collections_and_workers(project):
    run, imports = run_with_preload(project, "pass")
    assert (imports, run.result["notes"]) == (1, [])


@pytest.mark.parametrize(
    ("heavy", "reason"),
    [
        (
            "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()",
            "starts threads",
        ),
        ("MASK = os.getenv('CUDA_VISIBLE_DEVICES')", "reads CUDA_VISIBLE_DEVICES"),
        (
            "import sys, unittest.mock as m; sys.modules['torch'] = m.Mock()",  # in a bad fork
            "starts CUDA",
        ),
    ],
)
def test_a_module_that_cannot_be_shared_means_cold_starts_and_a_reason(project, heavy, reason):
    run, imports = run_with_preload(project, heavy)
    assert imports == 5  # the trial, two collections and two workers
    assert f"importing heavy {reason}" in run.stdout


def test_start_gap_spaces_out_starts_on_a_shared_device_across_runs(project):
    project.devices("1xH100:80GiB")
    project.declare("""
        l2 = Tier("l2")
        gpu = Hardware("gpu", accelerator="H100", start_gap="1s")
    """)
    for name in "ab":
        project.write(
            f"tests/test_{name}.py",
            f"""
            import pathlib, pytest, uuid

            @pytest.mark.devices(1, memory="1GiB")
            def test_{name}():
                pathlib.Path(f"start-{{uuid.uuid4()}}").touch()
            """,
        )
    began = project.write("began", "").stat().st_mtime
    assert [run.wait().returncode for run in [project.start(), project.start()]] == [0, 0]
    starts = sorted(file.stat().st_mtime for file in project.root.glob("start-*"))
    assert len(starts) == 4
    assert starts[-1] - began >= 3
