"""What --on decides: which jobs exist, what is sent, and what a job's end means."""

import json
import os
import subprocess
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import msgspec
import pytest
from support.projects import Project, wait_until

from nox_tiers.ci.cluster import agent, orders
from nox_tiers.ci.cluster.attempts import Attempts
from nox_tiers.ci.cluster.connection import Connection
from nox_tiers.ci.cluster.jobs import groups_on, plan_jobs, sbatch_options, without_counterparts
from nox_tiers.ci.cluster.snapshot import TreeSnapshot, differing_files
from nox_tiers.ci.cluster.submissions import Submission
from nox_tiers.cli.running import cluster_job
from nox_tiers.errors import MachineFault, UserError
from nox_tiers.plan.job import Request, Shard
from nox_tiers.plan.resolving import jobs_of
from nox_tiers.project.loading import load_project
from nox_tiers.project.specs import ClusterSpec, HardwareSpec
from nox_tiers.results.rerun import RerunCommands
from nox_tiers.results.result import (
    Ended,
    Fault,
    JobInfo,
    Row,
    RunInfo,
    Selected,
    Surroundings,
    TierInfo,
)
from nox_tiers.results.verdict import exit_status, judge_events

PART = "l2", "suite", "h100", 0
LAB = 'l2 = Tier("l2")\nlab = Cluster("lab", ssh="login", folder="/x", slurm=[])\n'


def declared(tmp_path, text):
    project = Project(tmp_path)
    project.declare(LAB + text)
    return load_project(project.root)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('c = Cluster("c", ssh="-oProxyCommand=x", folder="/x")', "is not a host"),
        ('c = Cluster("c", ssh="h", folder="tests")', "is relative"),
        ('c = Cluster("c", ssh="h")', "folder: this is required"),
        ('c = Cluster("c", folder="/x")', "names no machines"),
        ('c = Cluster("c", folder="/x", slurm=["gpu"])', "not an option of sbatch"),
        ('c = Cluster("c", folder="/x", slurm=["--array=0-1"])', "cannot be used"),
        ('c = Cluster("c", folder="/x", slurm=["-a0-1"])', "cannot be used"),
        ('h = Hardware("h", cluster="lap")', 'did you mean "lab"'),
        ('h = Hardware("h", slurm="-p gpu")', "it has no cluster"),
        ('s = Suite("s", parts=[Pytest(ranks=0)])', "1 or more"),
        ('s = Suite("s", parts=[Command("true", nodes=10**6)])', "at most 128"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, complaint):
    with pytest.raises(UserError, match=f"sessions/ci.py:4.*{complaint}"):
        declared(tmp_path, text)


@pytest.mark.parametrize(
    "typed", ['"-p gpu --mem=1G"', '["-p gpu", "--mem=1G"]', '["-p", "gpu", "--mem=1G"]']
)
def test_options_mean_the_same_however_they_are_split(tmp_path, typed):
    project = declared(tmp_path, f'c = Cluster("c", folder="~/x", slurm={typed})')
    assert project.clusters["c"].slurm == ("-p", "gpu", "--mem=1G")


def test_our_options_yield_to_the_users():
    cluster, group = ClusterSpec("lab", "/x", slurm=("-p", "gpu")), HardwareSpec("h", "H100", 4)
    assert {"--gres=gpu:4", "--cpus-per-task=8"} < {*sbatch_options(cluster, group)}
    group = HardwareSpec("h", "H100", 4, slurm=("--gpus-per-node=8", "--cpus-per-gpu=9"))
    ours = "--nodes=2", "--ntasks-per-node=1", "--no-kill", "--time=30"
    assert sbatch_options(cluster, group, 2, 30) == (*ours, "-p", "gpu", *group.slurm)


@pytest.mark.parametrize(
    ("given", "ours"),
    [("--gres-flags=enforce-binding", "--gres=gpu:4"), ("--gres=nvme:1", "--gpus-per-node=4")],
)
def test_gpus_are_asked_for_beside_other_resources(given, ours):
    assert ours in sbatch_options(
        ClusterSpec("lab", "/x", slurm=(given,)), HardwareSpec("h", "H100", 4)
    )


def test_only_work_that_the_cluster_does_not_cover_is_unavailable(tmp_path):
    project = declared(
        tmp_path,
        """
x2 = Hardware("x2", accelerator="H100", devices=2, cluster="lab")
x8 = Hardware("x8", accelerator="H100", devices=8)
amd = Hardware("amd", accelerator="MI300X")
sizes = Suite("sizes", hardware=["x2", "x8", "amd"], shards=2, after=["build"])
build = Suite("build", parts=[Command("true", nodes=3)], hardware=["x2"])
rocm = Suite("rocm", hardware=["amd"])
""",
    )
    cluster = project.clusters["lab"]
    groups = groups_on(project, cluster)
    jobs = without_counterparts(jobs_of(project, project.tiers["l2"]), groups)
    elsewhere = [str(job.key) for job in jobs if job.hardware not in groups]
    assert elsewhere == ["sizes on x8", "rocm on amd"]
    there = [job for job in jobs if job.hardware in groups]
    planned = plan_jobs(project, cluster, there, lambda step: step.declared_shards)
    assert [(job.name, job.after, job.options[0]) for job in planned] == [
        ("l2_build_x2", (), "--nodes=3"),
        ("l2_sizes_x2.0", ("l2_build_x2",), "--nodes=1"),
        ("l2_sizes_x2.1", ("l2_build_x2",), "--nodes=1"),
    ]


class Loopback:
    """A connection whose agent is in this process."""

    def __init__(self, folder):
        self.cluster, self._agent = ClusterSpec("lab", str(folder)), agent.Agent()

    def ask(self, request, *arguments):
        return getattr(self._agent, request)(*json.loads(json.dumps(arguments)))


def test_the_copy_follows_every_change_and_keeps_only_ignored_files(tmp_path, monkeypatch):
    monkeypatch.setattr(agent, "_lock", lambda file: os.open(file, os.O_CREAT))
    monkeypatch.setattr(agent, "_beat", lambda file: None)
    project, folder = Project(tmp_path), tmp_path / "there"
    root = project.root
    for name in (
        "kept",
        "becomes_folder",
        "becomes_link/a",
        "deleted/a",
        "x.secret",
        "odd\n\udcff é",
    ):
        project.write(name, "1")
    project.write(".gitignore", "*.secret\n")
    project.write("nested/.gitignore", "private\n")
    project.write("nested/private", "")
    (root / "large").write_bytes(os.urandom(2_500_000))
    subprocess.run(["git", "init", "-q", root / "nested"], check=True)
    project.git("init", "-q")
    project.git("add", "kept", "becomes_link", "deleted")

    copies = []

    def send(resumed=None):
        snapshot = TreeSnapshot.of(root)
        sent = snapshot.send(Loopback(folder), resumed)
        copies.append(sent)
        tree = Path(sent.folder, agent.TREE)
        assert not differing_files(tree, snapshot.files)
        files = {
            str(path.relative_to(tree))
            for path in tree.rglob("*")
            if not path.is_dir() or path.is_symlink()
        }
        return sent.files, files - snapshot.files.keys(), snapshot.files, tree

    _, others, files, tree = send()
    assert not others
    assert "nested/.gitignore" in files
    assert {"x.secret", "nested/private"}.isdisjoint(files)
    for name in ("built.secret", "conftest.py", "nested/private"):
        (tree / name).write_text("made by a job")
    made = {"built.secret", "nested/private"}
    assert send(copies[0].copy)[:2] == (0, {*made, "conftest.py"})
    assert send(copies[0].copy)[:2] == (0, made)
    assert [sent.is_as_left for sent in copies] == [False, True, False]
    with pytest.raises(UserError, match=r"git ignores x\.secret"):
        TreeSnapshot.of(root).refuse_if_unsent(root, [".", "kept::a", "deleted", "x.secret::a"])

    (tree / "kept").write_text("2")
    (root / "becomes_folder").unlink()
    project.write("becomes_folder/a", "")
    (root / "becomes_link").rename(tmp_path / "outside")
    (root / "becomes_link").symlink_to(tmp_path / "outside")
    (root / "deleted/a").unlink()
    (root / "noxfile.py").chmod(0o755)
    project.write(".gitignore", "*.secret\nlarge\n")
    assert send()[:2] == (5, made)
    assert (tmp_path / "outside/a").exists()


def test_runs_at_once_get_their_own_copies_and_only_old_copies_are_pruned(tmp_path):
    home = tmp_path / f"nox-tiers-{os.getuid()}"
    old, theirs = home / f"{'a' * 12}-0", [tmp_path / f"{'b' * 12}-0", home / "mine"]
    for folder in (old, *theirs):
        (folder / "tree").mkdir(parents=True)
        (folder / "last-run").touch()
        os.utime(folder / "last-run", (0, 0))
    cluster = ClusterSpec("lab", str(tmp_path))
    with closing(Connection(cluster)) as one, closing(Connection(cluster)) as other:
        ask = "open", str(tmp_path), f"{'c' * 12}-0", "nox-tiers-run", False
        assert one.ask(*ask) == [str(home / ask[2]), ""]
        assert other.ask(*ask) == [None, "nox-tiers-run"]
    assert not old.exists()
    assert all((folder / "tree").exists() for folder in theirs)
    wait_until(lambda: not list(home.glob("*/nox-tiers-run")))


def info(run="one", **fields):
    job = JobInfo(*PART[:3], {0: "tests"}, cluster="lab")
    return RunInfo(run, 0.0, "", (TierInfo("l2"),), (job,), **{"step": "step", **fields})


def ended(state, *events, status=None, run="one", output="some"):
    submission = Submission("job", state=state, ended_at=0.0)
    opening = [info(run), Surroundings("", ""), Selected(*PART, ("a", "b"))] if events else []
    for event in (*opening, *events):
        submission.journal.extend(
            json.dumps({type(event).__name__: msgspec.to_builtins(event)}).encode() + b"\n"
        )
    submission.files[agent.OUTPUT] += output.encode()
    submission.files[agent.STATUS] += b"" if status is None else b"%d\n" % status
    return submission


def row(test, outcome, run="one"):
    return Row(test, *PART, outcome, run=run)


@pytest.mark.parametrize(
    ("submission", "again", "exit"),
    [
        (ended("COMPLETED", row("a", "passed"), row("b", "passed"), Ended(1), status=0), False, 0),
        (ended("NODE_FAIL", row("a", "passed"), row("b", "passed"), Ended(1)), False, 0),
        (ended("COMPLETED", row("a", "passed"), row("b", "passed"), status=0), True, 75),
        (ended("COMPLETED", output=""), True, 75),
        (ended("COMPLETED", status=0), False, 1),
        (ended("COMPLETED", status=75), True, 75),
        (ended("NODE_FAIL", row("a", "passed")), True, 75),
        (ended("PREEMPTED", row("a", "passed"), Ended(1, True), status=143), True, 75),
        (ended("CANCELLED", row("a", "passed"), row("b", "passed"), Ended(1, True)), False, 1),
        (ended("TIMEOUT", row("a", "passed"), Ended(1, True), status=143), False, 1),
        (ended("COMPLETED", row("a", "passed"), Fault("hub", True), Ended(1), status=75), True, 75),
    ],
)
def test_a_job_is_judged_by_its_journal_and_tried_three_times_at_most(submission, again, exit):
    attempts = Attempts("job", info())
    assert attempts.ended(submission) == again
    if again:
        assert [attempts.ended(submission) for _ in range(2)] == [True, False]
    assert exit_status(attempts.result("")) == exit


@pytest.mark.parametrize("trouble", [row("a", "failed"), Fault("at exit", part=PART)])
def test_a_second_attempt_clears_nothing_that_the_first_found(trouble):
    attempts = Attempts("job", info())
    attempts.ended(ended("NODE_FAIL", trouble))
    passes = (row(test, "passed", "two") for test in "ab")
    attempts.ended(ended("COMPLETED", *passes, Ended(1), status=0, run="two"))
    assert exit_status(attempts.result("")) == 1


@pytest.mark.parametrize(
    ("reason", "is_hopeless"),
    [
        *((reason, True) for reason in ("PartitionNodeLimit", "QOSMaxWallDurationPerJobLimit")),
        *((reason, False) for reason in ("Priority", "QOSMaxGRESPerUser", "ReqNodeNotAvail, x")),
    ],
)
def test_only_a_reason_that_cannot_clear_stops_the_run(reason, is_hopeless):
    assert bool(Submission("job", reason=reason).why_hopeless) == is_hopeless


def test_a_sites_notices_and_the_clusters_name_are_not_taken_for_a_job(monkeypatch):
    printed = {"sbatch": "Billing: lab\n7;east\n", "squeue": "| Notice |\n7|RUNNING|n1|None\n"}
    monkeypatch.setattr(agent, "_run", lambda command: printed[command[0]])
    monkeypatch.setattr(agent, "_SLURM_SECONDS", 0)
    slurm = agent._Slurm("run")
    assert slurm.start(Path("script"), []) == "7"
    slurm.look()
    assert slurm.states == {"7": ["RUNNING", "n1", "None"]}


def test_a_node_that_lacks_the_groups_cards_blames_the_declaration(tmp_path, monkeypatch):
    monkeypatch.setenv("NOX_TIERS_DEVICES", "1xA100:80GiB")
    project = declared(tmp_path, 'h100 = Hardware("h100", accelerator="H100", cluster="lab")')
    order = orders.Order(1, "step", Shard(), "h100", (orders.OrderedPart("tests", 0, (), False),))
    with pytest.raises(MachineFault, match=r'A100.*correct Hardware\("h100"\)') as fault:
        cluster_job._plan(project, Request("l2"), order, Mock(pytest_args=()))
    assert "--on" not in str(fault.value)


@pytest.mark.parametrize(
    ("fields", "outcome", "is_offered"),
    [({}, "failed", True), ({"step": ""}, "unavailable", True), ({"step": ""}, "failed", False)],
)
def test_on_is_offered_where_the_machine_was_not_at_hand(fields, outcome, is_offered):
    offer = RerunCommands(judge_events([info(**fields)])).on_cluster(row("a.py", outcome))
    assert offer == ("nox -s l2 -- a.py --suite suite --on lab" if is_offered else None)
