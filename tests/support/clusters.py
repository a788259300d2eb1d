"""A real Slurm cluster with a real sshd, from slurm_up.sh. Only its cards are declared."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from support.projects import wait_until

CAN_START = os.geteuid() == 0 and all(map(shutil.which, ("apt-get", "ssh", "ip", "nsenter")))
# Each node has its own /var/tmp, as it would have its own /tmp.
NOX = (
    "NOX_TIERS_LOCK_DIR=/var/tmp/leases NOX_TIERS_DEVICES=4xH100:80GiB "
    f"{shlex.quote(sys.executable)} -m nox"
)


class SlurmCluster:
    """The hosts are `login`, `n1` and `n2` with four H100s each, and `n3`."""

    def __init__(self, settings="SlurmdTimeout=300"):
        """By default, Slurm is too patient to give up on a node just because this host is busy."""
        self._forgotten = set()
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # A socket's path must be short.
        # ssh takes its settings from the real home folder, unless it is told otherwise.
        ssh = self.folder / "bin" / "ssh"
        ssh.parent.mkdir()
        ssh.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {self.folder}/ssh/config "$@"\n')
        ssh.chmod(0o755)
        with FileLock(Path(tempfile.gettempdir(), "slurm-debs.lock")):
            script = Path(__file__).with_name("slurm_up.sh")
            env = os.environ | {"SLURM_EXTRA": settings}
            subprocess.run([script, self.folder], env=env, check=True, stdout=subprocess.DEVNULL)

    def adopt(self, project, declarations, *, slurm="[]", nox=NOX):
        """Make the project a git checkout that declares this cluster as `lab`."""
        project.env["PATH"] = f"{self.folder / 'bin'}:{project.env['PATH']}"
        folder = str(project.scratch / "on the cluster")
        cluster = (
            f'lab = Cluster("lab", ssh="login", folder={folder!r}, slurm={slurm}, nox={nox!r})'
        )
        project.write("sessions/cluster.py", f"from nox_tiers import Cluster\n{cluster}\n")
        project.declare(declarations)
        project.write(".gitignore", "__pycache__\nignored*\n")
        project.git("init", "-q")

    def run(self, *command, host="login"):
        argv = [self.folder / "on", host, *command]
        return subprocess.run(argv, capture_output=True, text=True, cwd="/").stdout

    def jobs(self, states="PENDING,RUNNING,COMPLETING"):
        """Return the id, the nodes and the comment of each of these jobs."""
        listed = self.run("squeue", "-h", f"--states={states}", "--format=%i|%N|%k")
        jobs = (line.split("|") for line in listed.splitlines())
        return [job for job in jobs if job[0] not in self._forgotten]

    def forget_jobs(self):
        """End any job that an earlier test has left, and list none of those so far again."""
        if left := self.jobs():
            self.run("scancel", *(job[0] for job in left))
            wait_until(lambda: not self.jobs())
        self._forgotten.update(job[0] for job in self.jobs("all"))

    @contextmanager
    def host_key_unknown(self):
        known_hosts = self.folder / "ssh" / "known_hosts"
        keys = known_hosts.read_text()
        known_hosts.write_text("")
        try:
            yield
        finally:
            known_hosts.write_text(keys)

    def switch_off(self, node):
        subprocess.run([self.folder / "down", node], check=True)

    def switch_on(self, node):
        subprocess.run([self.folder / "boot", node], check=True)

    def mark_down(self, node):
        """Do at once what Slurm does when a node has been silent for its SlurmdTimeout."""
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")

    def close(self):
        subprocess.run([self.folder / "down"], check=True)
        shutil.rmtree(self.folder)
