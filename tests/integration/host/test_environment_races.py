"""When an environment is built, with stand-ins for pip that are quick, or stop when told to."""

import site

import pytest
from support.probing import assert_green, note, notes, wait_for, wait_for_output, write
from support.witness import assert_refused


@pytest.fixture
def checkout(project):
    project.declare('l2 = Tier("l2")\ndefault = Environment("default", install=["engine"])')
    write(
        project,
        "tests/test_a.py",
        "import engine\ndef test_a(): assert engine.WHOLE\ndef test_b(): assert engine.WHOLE",
    )
    project.write("stand_ins/pip/__init__.py", "")
    project.write(
        "stand_ins/pip/__main__.py",
        f"""
        import pathlib, sys, sysconfig, probe
        packages = pathlib.Path(sysconfig.get_path("purelib"))
        if "engine" in sys.argv:
            (packages / "engine.py").open("x").write("WHOLE = False")
            probe.note("installs")
            probe.wait_for("downloaded")
            (packages / "engine.py").write_text("WHOLE = True")
            lines = [f"import site; site.addsitedir({{p!r}})" for p in {site.getsitepackages()}]
            (packages / "outer.pth").write_text("\\n".join(lines))
        """,
    )
    project.env["PYTHONPATH"] = f"{project.root / 'stand_ins'}:{project.root}"
    project.env["VIRTUALENV_NO_SEED"] = "1"
    return project


def test_one_run_installs_while_others_wait_and_a_half_built_environment_is_rebuilt(checkout):
    notes_of_the_user = checkout.write(".nox-tiers/envs/default/mine/notes.txt", "keep")
    killed = checkout.start(cold=True)
    wait_for(checkout, killed, "installs")
    shards = [checkout.start("l2", "--shard-id", index, "--num-shards", 2) for index in (0, 1)]
    for shard in shards:
        wait_for_output(shard, "waiting")
    killed.process.kill()
    wait_for(checkout, shards[0], "installs", 2)
    note(checkout, "downloaded")
    runs = [shard.wait() for shard in shards]
    for run in runs:
        assert_green(run)
        [tier] = run.result["tiers"]
        assert tier["seconds"] + tier["waits"]["install"] <= run.result["runs"][0]["seconds"] + 0.1
    assert len(runs[0].rows + runs[1].rows) == 2
    assert sum("installing the environment" in run.output for run in runs) == 1
    assert len(notes(checkout, "installs")) == 2
    assert notes_of_the_user.exists()
    assert len(list(checkout.root.glob(".nox-tiers/envs/default/*/in-use"))) == 1
    assert not checkout.processes()


def test_a_failed_install_is_explained_and_spares_a_project_that_is_built_from_a_copy(checkout):
    checkout.declare("""
        l2 = Tier("l2")
        default = Environment("default", install=["./engine"])
        broken = Environment("broken", install=["absent-package"])
        groups = [Hardware("cpu"), Hardware("odd", environment="broken")]
        a = Suite("a", paths=["tests/test_a.py"], hardware=["cpu"])
        b = Suite("b", paths=["tests/test_b.py"], hardware=["odd"])
    """)
    write(checkout, "tests/test_b.py", "def test_broken(): note('ran')")
    checkout.write("engine/setup.py", "")
    checkout.write("engine/code", "WHOLE = True")
    checkout.write("engine/build/lib/deleted.py", "")
    checkout.write(
        "stand_ins/pip/__main__.py",
        f"""
        import pathlib, sys, sysconfig
        if "absent-package" in sys.argv:
            sys.exit("ERROR: No matching distribution found for absent-package")
        packages = pathlib.Path(sysconfig.get_path("purelib"))
        for source in (pathlib.Path(word) for word in sys.argv if word.endswith("/engine")):
            assert not (source / "build").exists()
            (packages / "engine.py").write_text((source / "code").read_text())
            lines = [f"import site; site.addsitedir({{p!r}})" for p in {site.getsitepackages()}]
            (packages / "outer.pth").write_text("\\n".join(lines))
        """,
    )
    run = checkout.run()
    assert_refused(run, "broken", "absent-package")
    assert [run.row(name)["outcome"] for name in ("test_a", "test_b")] == ["passed"] * 2
    assert not notes(checkout, "ran")
