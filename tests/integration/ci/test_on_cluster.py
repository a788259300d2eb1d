"""`--on`, through a real ssh and a real Slurm."""

import os
import signal
from contextlib import closing

import psutil
import pytest
from support.advising import facts
from support.clusters import CAN_START, NOX, SlurmCluster
from support.fake_agent_tools import call
from support.probing import wait_for_output
from support.projects import wait_until

pytestmark = pytest.mark.skipif(not CAN_START, reason="a Slurm cluster needs root and Debian")

GROUP = """
l2 = Tier("l2")
h100 = Hardware("h100", accelerator="H100", devices=2, cluster="lab", slurm="--gres=gpu:h100:2")
"""
AWKWARD = "it's $(id) `id` %j *"


@pytest.fixture(scope="module")
def shared_cluster():
    with closing(SlurmCluster()) as started:
        yield started


@pytest.fixture
def cluster(shared_cluster):
    """A cluster with no jobs. A test that breaks a host must take `own_cluster` instead."""
    shared_cluster.forget_jobs()
    return shared_cluster


@pytest.fixture
def own_cluster():
    with closing(SlurmCluster()) as started:
        yield started


def write_waiting_tests(project):
    """One test fails only once, and a later one waits until the file `go` exists."""
    runs = str(project.scratch / "runs")
    project.write("tests/test_a.py", f"def test_before(): open({runs!r}, 'a').write('x')")
    project.write(
        "tests/test_b.py",
        f"""
        import os, time
        from pathlib import Path
        NOTES = Path({str(project.scratch)!r})

        def test_fails_once():
            has_run = (NOTES / "ran").exists()
            (NOTES / "ran").touch()
            assert has_run

        def test_waits():
            (NOTES / "node").write_text(os.uname().nodename)
            while not (NOTES / "go").exists():
                time.sleep(0.05)
        """,
    )


def wait_for_node(project, running):
    """Return the node of the waiting test, once nox has heard of the tests before it."""
    file = project.scratch / "node"
    wait_until(lambda: (file.exists() and file.read_text()) or running.process.poll() is not None)
    node = file.read_text()
    file.unlink()
    return node


def test_the_working_tree_and_nothing_else_is_tested(project, cluster):
    cluster.adopt(
        project,
        GROUP
        + f"""
a100 = Hardware("a100", accelerator="A100")
build = Suite("build", parts=[Command("echo built > ignored.so")], hardware=["h100"])
main = Suite({AWKWARD!r}, paths=["tests"], hardware=["h100"], shards=2, after=["build"],
             env={{"DECLARED": {AWKWARD!r}}})
other = Suite("other", paths=["tests"], hardware=["a100"])
""",
    )
    project.write("ignored.key", "private")
    project.write("old.txt", "")
    project.write("tests/test_b.py", "def test_edited(): assert False")
    project.git("add", ".")
    project.git("commit", "-qm.")
    project.write(
        "tests/test_b.py", "import os\ndef test_edited(): assert os.path.exists('old.txt')"
    )
    project.write(
        "tests/test_a.py",
        f"""
        import os, pytest

        @pytest.mark.parametrize("text", [{AWKWARD!r}])
        def test_surroundings(text):
            assert os.environ["DECLARED"] == text
            assert os.path.exists("ignored.so") and not os.path.exists("ignored.key")
            assert os.environ["CUDA_VISIBLE_DEVICES"] in ("0,1", "2,3")
            unwanted = {{"ONLY_HERE", "SLURM_NTASKS", "SLURM_PROCID", "ROCR_VISIBLE_DEVICES"}}
            assert unwanted.isdisjoint(os.environ)
        """,
    )
    run = project.run("l2", "--on", "lab", env={"ONLY_HERE": "1"})
    assert run.returncode == 0, run.output
    assert sorted(row["outcome"] for row in run.rows) == [*["passed"] * 3, "unavailable"]
    assert len(cluster.jobs("all")) == 3
    assert call(project, "report").returncode == 0

    (project.root / "old.txt").unlink()
    awkward_id = f"tests/test_a.py::test_surroundings[{AWKWARD}]"
    project.write("tests/test_c.py", "")
    tests = "--suite", AWKWARD, awkward_id, "tests/test_b.py"
    run = project.run("l2", "--on", "lab", *tests, "--junitxml", "noxfile.py/junit.xml")
    assert "lab: sent 1 file" in run.output
    assert "cannot write the report" in run.output  # That must not earn failed tests a retry.
    assert run.returncode == 1
    assert run.row("test_edited")["outcome"] == "failed"
    assert run.row(awkward_id)["outcome"] == "passed"
    assert "--hardware h100 --on lab" in run.output
    assert run.output.split("log: ")[1].split()[0].endswith("-gw0.log")

    project.write("old.txt", "")
    run = project.run("l2", "--on", "lab", "--lf")
    assert run.returncode == 0, run.output
    assert [row["id"] for row in run.rows if row["suite"] == AWKWARD] == [
        "tests/test_b.py::test_edited"
    ]


def test_a_lost_job_goes_on_elsewhere_and_its_failure_stands(project, own_cluster):
    cluster = own_cluster
    cluster.adopt(project, GROUP + 'all = Suite("all", paths=["tests"], parallel=1)')
    write_waiting_tests(project)
    running = project.start("l2", "--on", "lab")
    node = wait_for_node(project, running)
    wait_until(lambda: "failed" in running.output)
    cluster.switch_off(node)
    cluster.mark_down(node)
    assert wait_for_node(project, running) != node
    (project.scratch / "go").touch()
    run = running.wait()
    assert run.returncode == 1, run.output
    expected = {"test_before": "passed", "test_fails_once": "failed", "test_waits": "passed"}
    assert run.outcomes == expected
    assert run.row("test_before")["resumed"]
    assert "was submitted again after it lost its node" in run.output


def test_a_run_that_is_stopped_in_any_way_leaves_no_job_and_can_be_resumed(project, cluster):
    cluster.adopt(
        project,
        GROUP.replace("h100:2", "h100:4")
        + """
all = Suite("all", paths=["tests"], parallel=1, isolate="file")
wide = Suite("wide", parts=[Command("true", nodes=2)])  # It stays pending while `all` has a node.
""",
    )
    write_waiting_tests(project)
    resume = []
    for how in ("killed", "interrupted", "disconnected"):
        running = project.start("l2", "--on", "lab", *resume)
        wait_for_node(project, running)
        wait_for_output(running, "test_fails_once")
        wait_for_output(running, "(Resources): l2_wide")
        if how == "disconnected":
            [ssh] = psutil.Process(running.process.pid).children()
            ssh.kill()
        else:
            os.killpg(running.process.pid, signal.SIGKILL if how == "killed" else signal.SIGINT)
        stopped = running.wait()
        assert stopped.returncode != 0
        wait_until(lambda: not cluster.jobs())
        assert call(project, "report").returncode != 0
        if how != "killed":
            assert stopped.outcomes["test_waits"] == stopped.outcomes["true"] == "not_run"
        resume = ["--resume", stopped.out]

    (project.scratch / "go").touch()
    run = project.run("l2", "--on", "lab", *resume)
    assert (project.scratch / "runs").read_text() == "x"
    assert run.returncode == 0, run.output
    assert run.outcomes["test_fails_once"] == "flaky"
    assert run.row("test_before")["resumed"]
    assert run.outcomes["test_waits"] == run.outcomes["true"] == "passed"


def test_what_can_never_run_fails_at_once(project, cluster):
    project.write("tests/test_a.py", "def test_a(): pass")
    for settings, complaint in (
        ({"slurm": '["--time=600"]'}, "will never start the job l2_tests_h100: Partition"),
        ({"slurm": '["-p nowhere"]'}, "nvalid partition"),
        ({"nox": "no-such-nox"}, "no-such-nox: command not found"),
    ):
        cluster.adopt(project, GROUP, **settings)
        run = project.run("l2", "--on", "lab")
        assert (run.returncode, run.result["status"]) == (1, "error"), run.output
        assert complaint in run.output
        assert [row["outcome"] for row in run.rows] == ["not_run"]
    assert not cluster.jobs()
    with cluster.host_key_unknown():
        run = project.run("l2", "--on", "lab")
    assert run.returncode == 75
    assert "Host key verification failed" in run.output


def test_a_job_whose_submission_timed_out_is_cancelled_too(project):
    with closing(SlurmCluster("MessageTimeout=3")) as cluster:
        cluster.adopt(project, GROUP, slurm='["--begin=now+600"]')
        slurmctld = cluster.run("cat", "/run/slurmctld.pid").strip()
        cluster.run("kill", "-STOP", slurmctld)
        run = project.run("l2", "--on", "lab")
        cluster.run("kill", "-CONT", slurmctld)
        assert run.returncode == 75, run.output
        wait_until(lambda: cluster.jobs("CANCELLED"))


def test_tests_span_nodes_and_a_silent_node_fails_its_test(project, own_cluster):
    cluster = own_cluster
    cluster.adopt(
        project,
        GROUP
        + """
wide = Suite("wide", ordered=True, devices=1, parts=[
    Pytest(["tests/test_ranks.py"], ranks=2, nodes=2),
    Pytest(["tests/test_first_node.py"], nodes=2),
    Command('echo "last words of $(hostname)"; touch "$NOTES/$NODE_RANK"; sleep 600', name="both",
            nodes=2, env={"NOTES": NOTES}),
])
""".replace("NOTES}", f"{str(project.scratch)!r}}}"),
    )
    project.write(
        "tests/test_ranks.py",
        """
        from os import environ, uname

        def test_place():
            node = int(environ["RANK"]) // 2
            assert environ["NOX_TIERS_NODES"].split(",")[node] == uname().nodename
            assert (environ["MASTER_ADDR"], environ["WORLD_SIZE"]) == ("n1", "4")
            assert environ["CUDA_VISIBLE_DEVICES"] == "0,1"
            assert {"SLURM_PROCID", "ROCR_VISIBLE_DEVICES"}.isdisjoint(environ)
        """,
    )
    project.write(
        "tests/test_first_node.py",
        """
        import os, shlex, subprocess

        def test_starts_a_program_on_the_second():
            prefix = shlex.split(os.environ["NOX_TIERS_ON_NODE_1"])
            script = "echo $(hostname) $NODE_RANK $CUDA_VISIBLE_DEVICES $SLURM_PROCID"
            assert subprocess.check_output([*prefix, "sh", "-c", script]) == b"n2 1 0\\n"
        """,
    )
    running = project.start("l2", "--on", "lab")
    wait_until(lambda: (project.scratch / "1").exists() or running.process.poll() is not None)
    wait_until(
        lambda: any(
            b"of n2" in log.read_bytes() for log in project.scratch.glob("**/gw*-node1.log")
        )
    )
    cluster.run("ip", "link", "set", "n2", "down")
    run = running.wait()
    assert run.returncode == 1
    assert list(run.outcomes.values()) == ["passed", "passed", "crashed"], run.output
    assert "lost the node n2" in run.row("both")["message"]
    assert "last words of n2" in run.row("both")["message"]
    wait_until(lambda: "sleep 600" not in cluster.run("ps", "ax", host="n2"))


def test_a_job_without_gres_takes_no_card(project, cluster):
    declarations = 'l2 = Tier("l2")\ncpu = Hardware("any", accelerator="auto", cluster="lab")'
    cluster.adopt(project, declarations)
    shown = project.tool("devices", "--on", "lab")
    assert shown.returncode == 0, shown.output
    assert "no GPU" in shown.stdout
    assert "Slurm gave this job no GPU" in shown.stdout


def test_a_plain_host_runs_the_jobs_itself(project, cluster):
    group = 'l2 = Tier("l2")\nh100 = Hardware("h100", accelerator="H100", cluster="lab")\n'
    cluster.adopt(project, group + 'all = Suite("all", shards=4)', slurm="None", nox=NOX)
    project.write(
        "tests/test_a.py", "import os\ndef test_a(): assert os.uname().nodename == 'login'"
    )
    plan = facts(project, "plan", "--on", "lab")
    assert [job["name"] for job in plan["jobs"]] == ["l2_all_h100"]
    run = project.run("l2", "--on", "lab")
    assert run.returncode == 0, run.output
    assert run.outcomes == {"test_a": "passed"}
    assert not cluster.jobs("all")
