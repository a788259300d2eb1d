"""Whole builds in which each job has its own pids, mounts and variables."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.fake_agent_tools import MERGE, PULL_REQUEST
from support.fake_containers import ContainerBuild, bake
from support.projects import wait_until

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")

PLUGINS = {
    "docker": {"docker#v5.13.0": {"image": "tests", "environment": ["MY_TOKEN"]}},
    "compose": {"docker-compose#v5.10.0": {"run": "tests", "env": ["MY_TOKEN"]}},
    "kubernetes": {"kubernetes": {"podSpec": {"containers": [{"image": "tests"}]}}},
}
UPLOADER = {"image": "tests", "propagate-environment": True, "mount-buildkite-agent": True}


def declare(project, plugin, text, **fields):
    project.declare(f"""
        in_image = dict(step={{"plugins": [{PLUGINS.get(str(plugin)) or plugin}]}}, **{fields})
        gpu = Hardware("gpu", accelerator="H100", queue="gpu", **in_image)
        {text}
    """)


def build_of(project, checkout=None, **variables):
    return ContainerBuild(project, {"gpu": ["1xH100:80GiB"]}, checkout, **variables or MERGE)


def start(build, nox="nox", *, in_container=False):
    upload = f"{nox} -s pipeline -- --upload"
    if not in_container:
        return build.start(upload)
    return build.start(upload, agents={"queue": "gpu"}, plugins=[{"docker#v5.13.0": UPLOADER}])


@pytest.mark.parametrize("plugin", ["docker", "compose", "kubernetes"])
def test_a_project_in_its_image_from_the_label_to_the_verdict(project, plugin):
    text = """l2 = Tier("l2", on="pull_request", label="ready")
        engine = Suite("engine", paths=["tests"], sources=["engine/"], shards=2)
        other = Suite("other", parts=[Command("true")], sources=["other/"])"""
    declare(project, plugin, text, workdir="/app", nox="BUILT=yes nox")
    for name in "ab":
        project.write(
            f"tests/test_{name}.py",
            f"import os, engine.compiled\ndef test_{name}(): assert os.environ['BUILT']",
        )
    project.write("engine/__init__.py", "")
    project.write(".gitignore", "compiled.py")
    checkout = project.scratch / "checkout"
    checkout.mkdir()
    project.root = project.root.rename(checkout / "my app")
    project.git("init", "-qb", "main", checkout)
    project.git("add", "-A")
    project.git("commit", "-qm", "First")
    project.git("switch", "-qc", "topic")
    project.write("engine/__init__.py", "CHANGED = True")
    project.git("commit", "-qam", "A change")
    (bake(project) / "engine/compiled.py").touch()  # which the checkout lacks

    build = build_of(project, checkout, **PULL_REQUEST)
    start(build, "nox -f 'my app/noxfile.py'", in_container=plugin == "docker")
    build.unblock("l2_label")
    keys = ["upload", "l2_label_upload", "l2_engine_gpu", "l2_engine_gpu", "l2_verdict"]
    assert [(job.key, job.status) for job in build.jobs] == [(key, 0) for key in keys], build.logs
    assert "engine/__init__.py changed" in build.log("l2_label_upload")
    result = build.result("l2_verdict")
    assert [row["outcome"] for row in result["tests"]] == ["passed", "passed"]
    assert result["held"] == ["other on gpu in l2: left behind its block step"]
    assert build.annotation[0] == "success"


@pytest.mark.parametrize("plugin", ["docker", "compose"])
def test_a_cancel_leaves_a_report_and_no_secret(project, plugin):
    command = "echo $MY_TOKEN; echo waiting; sleep 600"
    text = f"""l3, cpu = Tier("l3", on="merge"), Hardware("cpu", queue="cpu")
        s = Suite("s", parts=[Command({command!r}, name="x")], hardware=["gpu"])"""
    declare(project, plugin, text)
    project.env["MY_TOKEN"] = "not-a-real-token"
    bake(project)
    build = build_of(project)
    build.cancels["l3_s_gpu"] = lambda log: "s::x | waiting" in log
    start(build)
    assert build.statuses("l3_s_gpu") != [0]
    assert build.result("l3_s_gpu")["status"] == "interrupted", build.logs
    texts = [f.read_text() for f in (build.state / "artifacts").rglob("*") if f.is_file()]
    assert any("waiting\n" in text for text in texts)
    assert not any("not-a-real-token" in text for text in (*texts, build.logs))
    assert build.statuses("l3_verdict") == [1]


def test_an_image_of_other_code_is_never_green(project):
    declare(project, "docker", 'l3 = Tier("l3", on="merge")', workdir="/app")
    project.write("tests/test_a.py", "def test_a(): pass")
    bake(project)
    project.write("tests/new/test_new.py", "def test_new(): assert False")
    build = start(build_of(project))
    assert (set(build.statuses("l3_tests_gpu")), build.statuses("l3_verdict")) == ({75}, [1])
    assert "differs in tests/new/test_new.py" in build.annotation[1]


def test_containers_of_an_image_on_one_host_share_its_card_and_its_models(project):
    plugin = {"docker#v5.13.0": {"volumes": ["/notes:/notes"]}}
    text = """l3 = Tier("l3", on="merge")
        def build(folder):
            with open("/notes/lines", "a") as file: file.write("built\\\\n")
            (folder / "config.json").write_text("{}")
        tiny = Model("local/tiny", build=build, size="1MB")""".replace("\\\\", "\\")
    declare(project, json.dumps(plugin), text, image="tests")
    project.write(
        "tests/test_a.py",
        """
        import os, time, pytest

        def note(word):
            with open("/notes/lines", "a") as file: file.write(word + "\\n")

        @pytest.mark.devices(1)
        @pytest.mark.model("local/tiny")
        def test_a(model):
            note("begins")
            while not os.path.exists("/notes/go"): time.sleep(0.02)
            note("ends")
        """,
    )
    bake(project)
    builds, notes = [build_of(project), build_of(project)], project.scratch / "host/notes"
    with ThreadPoolExecutor() as pool:
        playing = [pool.submit(start, build, in_container=True) for build in builds]
        logs = [build.state / "checkout-1.log" for build in builds]
        try:
            wait_until(
                lambda: any(f.exists() and "waiting for devices" in f.read_text() for f in logs)
            )
        finally:
            (notes / "go").touch()
    for build in (each.result() for each in playing):
        assert build.statuses("l3_verdict") == [0], build.logs
    assert (notes / "lines").read_text().split() == ["built", "begins", "ends", "begins", "ends"]


def test_the_second_job_on_a_host_installs_nothing(project):
    """This needs an index, so the container gets the variables that say how to reach one."""
    uv = pytest.importorskip("uv").find_uv_bin()
    reach = [name for name in project.env if re.match(r"(?i)UV_|SSL_|\w+_proxy$", name)]
    text = """l3, default = Tier("l3", on="merge"), Environment("default", lock="uv.lock")
        cpu = Hardware("cpu", queue="cpu")
        first = Suite("first", paths=["a"], hardware=["gpu"])
        second = Suite("second", paths=["b"], hardware=["gpu"], after=["first"])"""
    declare(project, {"docker#v5.13.0": {"environment": reach}}, text, image="tests")
    project.write("pyproject.toml", '[project]\nname = "app"\nversion = "1"')
    for name in "ab":
        test = "import sys\ndef test_it(): assert sys.prefix.startswith('/nox-tiers/environments/')"
        project.write(f"{name}/test_{name}.py", test)
    subprocess.run([uv, "lock", "-q", "-p", sys.executable], cwd=project.root, check=True)
    bake(project)
    build = start(build_of(project))
    assert build.statuses("l3_verdict") == [0], build.logs
    assert "installing the environment" in build.log("l3_first_gpu")
    assert "the environment" not in build.log("l3_second_gpu")
