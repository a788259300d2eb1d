"""Has the agent start jobs, and keeps what is known of each: its state, output and journal."""

from __future__ import annotations

import posixpath
import re
import shlex
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from nox_tiers.ci.cluster import agent
from nox_tiers.ci.cluster.connection import Connection
from nox_tiers.ci.cluster.snapshot import Sent
from nox_tiers.errors import MachineFault
from nox_tiers.storage import JOURNAL
from nox_tiers.wording import listing

_JOURNAL = f"{agent.RESULTS}/{JOURNAL}"
_FEW_JOBS, _QUICK_POLL_SECONDS, _POLL_SECONDS = 16, 0.2, 1.0
_SHARED_DISK_SECONDS = 60  # A file that a node wrote may take this long to show on the login host.
_SLURM_DOWN_SECONDS = 300
# A job that is pending for one of these reasons will never start as it is.
_HOPELESS = re.compile(
    r"Partition(Node|Time)Limit|PartitionConfig|BadConstraints|DependencyNeverSatisfied"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|ReservationDeleted|launch.failed"
    r"|(Assoc|QOS)(Max\w*Per(Job|Node)|Min)\w*"
)


@dataclass(eq=False)
class Submission:
    """One job that was handed to the cluster."""

    name: str
    options: Sequence[str] = ()  # These were given to sbatch.
    id: str = ""
    state: str = "PENDING"
    nodes: str = ""
    reason: str = ""  # Slurm gives this reason for the state.
    submitted_at: float = 0.0
    queued: float | None = None  # It waited this many seconds before it started.
    ended_at: float | None = None  # Slurm first listed it as ended at this time.
    # These are its files so far. The job writes its status last, and the agent reads it first. So
    # once there is a status, the other two files are complete.
    files: dict[str, bytearray] = field(
        default_factory=lambda: {
            name: bytearray() for name in (agent.STATUS, agent.OUTPUT, _JOURNAL)
        }
    )

    @property
    def shown_name(self) -> str:
        return self.name.removesuffix("+1")  # Only a later attempt needs its number.

    @property
    def journal(self) -> bytearray:
        return self.files[_JOURNAL]

    @property
    def output(self) -> str:
        return self.files[agent.OUTPUT].decode(errors="replace")

    @property
    def status(self) -> int | None:
        """The exit status of its nox, if it got as far as writing that down."""
        written = self.files[agent.STATUS]
        return int(written) if written.endswith(b"\n") else None

    @property
    def is_waiting(self) -> bool:
        """Whether Slurm has looked at it, and has a reason not to start it yet."""
        return self.state == "PENDING" and self.reason not in ("", "None")

    @property
    def why_hopeless(self) -> str | None:
        """The message for the user, if the job is pending for a reason that cannot clear."""
        if not (self.is_waiting and _HOPELESS.match(self.reason)):
            return None
        problem = f"Slurm will never start the job {self.shown_name}: {self.reason}"
        return f"{problem}\n{remedy_for(self.options)}"

    def is_over(self, now: float) -> bool:
        """Return whether the job has ended, and all that it wrote has arrived.

        If a signal ended it, this waits for Slurm, which alone knows why that signal was sent.
        """
        if self.status is not None and self.status < 128:
            return True
        if self.ended_at is None:
            return False
        awaits_files = self.state == "COMPLETED" and self.status is None
        return not awaits_files or now - self.ended_at > _SHARED_DISK_SECONDS


def remedy_for(options: Sequence[str]) -> str:
    """Say what to do about a job whose options Slurm does not accept."""
    return f"It asked for: {' '.join(options)}\nCorrect the slurm= of its Cluster or its Hardware."


class Submissions:
    """The jobs of one run that are under way."""

    def __init__(self, connection: Connection, sent: Sent, place: str) -> None:
        """`place` is the noxfile's folder within the checkout."""
        self._connection, self._sent, self._place = connection, sent, place
        self.under_way: list[Submission] = []
        self._slurm_answered_at = time.monotonic()
        self._reasons_told: set[str] = set()

    def path_of(self, *names: str) -> str:
        """Return the path that a file in the run's folder has on the cluster."""
        return posixpath.join(self._sent.folder, self._sent.copy.run, *names)

    def write(self, files: Mapping[str, bytes]) -> None:
        self._connection.ask("write", {name: agent.pack(data) for name, data in files.items()})

    def submit(
        self,
        name: str,
        arguments: Sequence[str],
        options: Sequence[str],
        files: Mapping[str, bytes] | None = None,
    ) -> Submission:
        """Start a job that calls nox with these arguments, and has these files in its folder."""
        files = {**(files or {}), "script": self._script(name, arguments)}
        self.write({f"{name}/{file}": data for file, data in files.items()})
        submission = Submission(name, options, submitted_at=time.monotonic())
        submission.id = self._connection.ask(
            "start", f"{name}/script", [f"--comment={name}", *options]
        )
        self.under_way.append(submission)
        return submission

    def _script(self, name: str, arguments: Sequence[str]) -> bytes:
        cluster = self._connection.cluster
        nox = cluster.nox or ("nox" if cluster.ssh else shlex.join([sys.executable, "-m", "nox"]))
        root = posixpath.join(self._sent.folder, agent.TREE, self._place)
        lines = [
            "#!/bin/bash",
            # If a job's folder is missing, Slurm runs it in /tmp, and says nothing.
            f"cd {shlex.quote(root)} || exit 1",
            f"exec >{shlex.quote(self.path_of(name, agent.OUTPUT))} 2>&1 </dev/null || exit 1",
            "trap : TERM",  # nox gets the signal too, and this shell must wait for it.
            shlex.join(["bash", "-c", f'trap : TERM; {nox} "$@"', "nox", *arguments]),
            f"echo $? >{shlex.quote(self.path_of(name, agent.STATUS))}",
        ]
        return "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")

    def poll(self, say: Callable[[str], None]) -> list[Submission]:
        """Wait a moment, bring all jobs up to date, and return those that are now over.

        `say` gets a line for each reason to be pending that no job has had before.
        """
        time.sleep(_QUICK_POLL_SECONDS if len(self.under_way) <= _FEW_JOBS else _POLL_SECONDS)
        offsets = {
            job.name: {name: len(data) for name, data in job.files.items()}
            for job in self.under_way
        }
        states, problem, gained = self._connection.ask("poll", offsets)
        now = time.monotonic()
        if not problem:
            self._slurm_answered_at = now
        elif now - self._slurm_answered_at > _SLURM_DOWN_SECONDS:
            raise MachineFault(f"Slurm has not answered for minutes: {problem}")
        for job in self.under_way:
            job.state, job.nodes, job.reason = states[job.id]
            for name, data in gained[job.name].items():
                job.files[name] += agent.unpack(data)
            # Over NFS, what is still being written may read as zeros. It is read again next time.
            if (unwritten := job.journal.find(0, offsets[job.name][_JOURNAL])) >= 0:
                del job.journal[unwritten:]
            if job.state == "PENDING" and job.files[agent.OUTPUT]:
                job.state = "RUNNING"  # Slurm is asked less often than the files are read.
            if job.queued is None and job.state != "PENDING":
                job.queued = now - job.submitted_at
            if job.ended_at is None and job.state in agent.ENDED:
                job.ended_at = now
        over = [job for job in self.under_way if job.is_over(now)]
        self.under_way = [job for job in self.under_way if job not in over]
        for reason, line in self.pending().items():
            if reason not in self._reasons_told:
                self._reasons_told.add(reason)
                say(line)
        return over

    def pending(self) -> dict[str, str]:
        """Return a line for each reason for which jobs wait in Slurm's queue, by that reason."""
        names: dict[str, list[str]] = {}
        for job in self.under_way:
            if job.is_waiting:
                names.setdefault(job.reason, []).append(job.shown_name)
        return {
            reason: f"pending in Slurm's queue ({reason}): {listing(jobs, most=3)}"
            for reason, jobs in names.items()
        }

    def why_hopeless(self) -> str | None:
        """Return the message for the user, if some job is pending and will never start."""
        return next(filter(None, (job.why_hopeless for job in self.under_way)), None)

    def logs_of(self, submission: Submission) -> dict[str, bytes]:
        logs = self._connection.ask("logs", submission.name)
        return {posixpath.basename(name): agent.unpack(data) for name, data in logs.items()}

    def cancel(self) -> None:
        self._connection.ask("cancel")
