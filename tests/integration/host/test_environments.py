"""The Python that tests run in, with real virtualenv and pip, and a folder of wheels as index."""

import asyncio
import hashlib
import os
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.projects import NOXFILE
from support.witness import Witness, assert_passed

from nox_tiers.host.environments import own_wheel
from nox_tiers.host.environments.package_tools import Pip


@pytest.fixture
def witness(project):
    return Witness(project)


def write_wheel(project, name, version, files):
    info = f"{name}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    path = project.write(f"wheels/{name}-{version}-py3-none-any.whl", "")
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    return path


def release(project, version):
    write_wheel(project, "nox_tiers_sample", version, {"nox_tiers_sample.py": f"V = '{version}'"})


@pytest.fixture
def no_index(project):
    """Replace what nox-tiers requires with one small wheel, which leads to our own packages."""
    assert any(line.startswith("pytest") for line in own_wheel.requirements())
    replaced = f"import {own_wheel.__name__} as own\nown.requirements = lambda: ['pytest-and-more']"
    project.write("noxfile.py", f"{replaced}\n{NOXFILE}")
    lines = [f"import site; site.addsitedir({folder!r})" for folder in site.getsitepackages()]
    write_wheel(project, "pytest_and_more", "1", {"outer.pth": "\n".join(lines)})
    project.env |= {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull, "PIP_COMPILE": "0"}
    project.env["VIRTUALENV_SYMLINK_APP_DATA"] = "1"  # Its pip is then already compiled.
    project.env.pop("PIP_FIND_LINKS", None)


def test_lock_writes_pins_and_an_environment_is_built_from_them(project, witness, no_index):
    release(project, "1.0")
    release(project, "2.0")
    project.write("constraints/default.txt", "nox-tiers-sample==1.0\n")
    hashed = hashlib.sha256(write_wheel(project, "hashed", "1", {}).read_bytes()).hexdigest()
    project.write("needs.txt", f"nox-tiers-sample\nhashed==1 --hash=sha256:{hashed}")
    project.declare("""
        l2 = Tier("l2")
        default = Environment("default", install=["--find-links", "wheels", "-r", "needs.txt"],
                              constraints="constraints/default.txt")
        host = Environment("host", system=True)
        own = Suite("own", paths=["tests/test_a.py"])
        outer = Suite("outer", paths=["tests/test_b.py"], environment="host")
    """)
    body = "import nox_tiers_sample; note(version=nox_tiers_sample.V)"
    witness.write("tests/test_a.py", test_own=("", body))
    witness.write("tests/test_b.py", test_outer="")
    project.env |= {"PIP_TARGET": str(project.scratch / "elsewhere"), "PIP_USER": "1"}
    assert_passed(project.tool("lock"))
    [by_hand] = project.root.glob(".nox-tiers/default.txt.*")
    assert by_hand.read_text() == "nox-tiers-sample==1.0\n"
    pins = (project.root / "constraints/default.txt").read_text()
    assert "nox-tiers-sample==2.0" in pins
    assert "pytest-and-more==" in pins

    release(project, "3.0")  # only the pins keep this one out
    run = project.run()
    assert_passed(run)
    assert not (project.scratch / "elsewhere").exists()
    assert run.output.count("installing the environment") == 1
    seen = witness.take_by_name()
    assert seen["test_own"].python != sys.prefix
    assert seen["test_own"].notes["version"] == "2.0"
    assert seen["test_outer"].python == sys.prefix

    async def run_step(step):
        env = {name: project.env[name] for name in project.env.keys() - step.unset}
        subprocess.run(step.argv, cwd=project.root, env=env | step.env, check=True)

    pip = Pip(Path(seen["test_own"].python), project.scratch / "log", run_step)
    unpinned = ["--find-links", "wheels", "nox-tiers-sample"]
    assert asyncio.run(pip.would_upgrade({"nox-tiers-sample"}, unpinned))


def test_what_one_suite_installs_does_not_make_another_pass(project, no_index):
    release(project, "1.0")
    project.declare("""
        l2, default = Tier("l2"), Environment("default", install=["--find-links", "wheels"])
        installs = Suite("installs", parts=[Command("pip install -f wheels nox-tiers-sample")])
        uses = Suite("uses", parts=[Command("python -c 'import nox_tiers_sample'")],
                     after=["installs"])
    """)
    run = project.run()
    assert (run.returncode, set(run.outcomes.values())) == (1, {"passed"}), run.output
    assert "(nox-tiers-sample) were installed or removed in the environment default" in run.output
    assert project.run("l2", "--resume", run.out).returncode == 1


def test_a_release_never_stands_in_for_a_source_that_only_uv_reads(project, witness, no_index):
    release(project, "1.0")
    project.declare("""
        l2 = Tier("l2")
        default = Environment("default", groups=["test"], install=["--find-links", "wheels"])
    """)
    witness.write("tests/test_a.py", test_a="")
    settings = "[dependency-groups]\ntest = ['nox-tiers-sample']\n[tool.uv.sources]\n"
    harmless = "nox-tiers-sample = [{index = 'cpu'}]\nnot-installed = {path = 'x'}"
    project.write("pyproject.toml", settings + harmless)
    assert_passed(project.run())
    project.write("pyproject.toml", settings + "Nox_Tiers_Sample = {workspace = true}")
    run = project.run()
    assert run.returncode == 1
    assert "takes Nox_Tiers_Sample from [tool.uv.sources]" in run.output


def test_no_venv_installs_nothing_and_workers_share_a_preload_but_not_their_masks(project, witness):
    project.devices("3xH100:80GiB")
    project.declare("""
        l2 = Tier("l2")
        default = Environment("default", install=["--no-index", "absent"], preload=["heavy"])
    """)
    project.env["PYTHONPATH"] = str(project.root)
    project.write("heavy.py", "import os\nIMPORTER = os.getpid()")
    body = "import heavy; note(importer=heavy.IMPORTER); meet('both', 2)"
    witness.write("tests/test_a.py", test_1=("devices(1)", body), test_2=("devices(2)", body))
    assert_passed(project.run("l2", nox_args=["--no-venv"]))
    first, second = witness.take()
    assert first.python == second.python == sys.prefix
    assert first.notes == second.notes
    assert sorted(first.devices + second.devices) == ["0", "1", "2"]
