"""Submits a run's jobs as their turns come, and follows them to their ends."""

from __future__ import annotations

import re
import signal
import time
from collections import Counter
from collections.abc import Mapping

from nox_tiers.ci.cluster import agent, orders
from nox_tiers.ci.cluster.attempts import Attempts
from nox_tiers.ci.cluster.connection import ClusterRefused
from nox_tiers.ci.cluster.jobs import ClusterJob
from nox_tiers.ci.cluster.relay import Relay
from nox_tiers.ci.cluster.submissions import Submission, Submissions, remedy_for
from nox_tiers.errors import MachineFault
from nox_tiers.project.specs import ClusterSpec
from nox_tiers.results.result import Fault, Result
from nox_tiers.storage import to_json

_STOP_SECONDS = 15  # Cancelled jobs get this long to finish their journals.
_QUEUE_IS_FULL = re.compile(r"MaxSubmit|submit limit")
_SLURM_IS_DOWN = re.compile(r"timed out|Unable to contact|Zero Bytes")
_MOST_SUBMISSIONS_AT_ONCE = 25  # Between such batches, the jobs are polled.
# Without Slurm, nothing else limits a host's jobs, and each imports its suite as soon as it starts.
_CAPACITY_OF_A_HOST = 4


class Follower:
    """Submits each job as soon as its `after=` and its group's `capacity` allow."""

    def __init__(
        self,
        cluster: ClusterSpec,
        jobs: Mapping[ClusterJob, Attempts],
        submissions: Submissions,
        relay: Relay,
        prefix: str,
    ) -> None:
        self._attempts, self._prefix = jobs, prefix
        self._usual_capacity = _CAPACITY_OF_A_HOST if cluster.slurm is None else float("inf")
        self._submissions, self._relay = submissions, relay
        self._waiting = list(jobs)
        self._job_of: dict[Submission, ClusterJob] = {}  # The jobs that are under way.
        self._unfinished_shards = Counter(job.step for job in jobs)
        self._failed_steps: set[str] = set()
        self._queue_is_full = False
        self._stopped = ""  # Once the run is stopped, this says why.
        self._give_up_at = float("inf")
        self.results: dict[ClusterJob, Result] = {}
        self.faults: list[Fault] = []
        self.signal: int | None = None  # This is the first signal that interrupted the run.

    def on_signal(self, number: int, _: object) -> None:
        self.signal = self.signal or number
        self._stop(f"the run was interrupted by {signal.Signals(number).name}")

    def _stop(self, reason: str) -> None:
        """Cancel all jobs at the next turn. A second call ends the wait for them."""
        self._give_up_at = time.monotonic() + (0 if self._stopped else _STOP_SECONDS)
        self._stopped = self._stopped or reason

    def run(self) -> None:
        """Give every job a result, whatever happens to the cluster or to the connection."""
        for job, attempts in self._attempts.items():
            if attempts.latest and attempts.latest.result.status == "passed":
                self._finish(job)  # It has passed in the run that is resumed.
        try:
            while (self._waiting or self._submissions.under_way) and not self._stopped:
                self._submit_those_due()
                self._poll()
            self._submissions.cancel()
            while self._submissions.under_way and time.monotonic() < self._give_up_at:
                self._poll()
        except (MachineFault, ClusterRefused) as error:
            self._fail(Fault(str(error), retry=isinstance(error, MachineFault)))
        for submission, job in self._job_of.items():
            self._attempts[job].ended(submission, was_stopped=True)
        for job in self._attempts.keys() - self.results.keys():
            self.results[job] = self._attempts[job].result(self._stopped)

    def _fail(self, fault: Fault) -> None:
        self.faults.append(fault)
        if not self._stopped:
            self._stop(fault.message.partition("\n")[0])

    def _submit_those_due(self) -> None:
        running = Counter(job.group.name for job in self._job_of.values())
        most = len(self._job_of) + _MOST_SUBMISSIONS_AT_ONCE
        for job in list(self._waiting):
            if failed := self._failed_steps.intersection(job.after):
                self._finish(job, f"it runs after {min(failed)}, which did not pass")
                continue
            is_due = not any(self._unfinished_shards[step] for step in job.after)
            may_submit = not (self._stopped or self._queue_is_full) and len(self._job_of) < most
            has_room = running[job.group.name] < (job.group.capacity or self._usual_capacity)
            if is_due and may_submit and has_room:
                self._submit(job)
                running[job.group.name] += 1

    def _submit(self, job: ClusterJob) -> None:
        attempts, path_of = self._attempts[job], self._submissions.path_of
        parts = (
            orders.OrderedPart(member.suite.name, part.index, part.narrowing, part.prerequisite)
            for member in job.members
            for part in member.parts
        )
        order = orders.Order(
            orders.FORMAT, job.step, job.shard, job.group.name, (*parts,), (*attempts.failures,)
        )
        files = {orders.ORDER: to_json(order).encode()}
        if attempts.latest:
            files[orders.EARLIER] = attempts.latest.data
        name = f"{job.name}+{attempts.count + 1}"
        arguments = ["-s", self._prefix + job.tier, "--", "--out", path_of(name, agent.RESULTS)]
        arguments += ["--job-order", path_of(name, orders.ORDER)]
        try:
            self._job_of[self._submissions.submit(name, arguments, job.options, files)] = job
            self._waiting.remove(job)
        except ClusterRefused as refusal:
            self._queue_is_full = bool(self._job_of and _QUEUE_IS_FULL.search(str(refusal)))
            if _SLURM_IS_DOWN.search(str(refusal)):
                self._fail(Fault(f"Slurm does not answer {refusal}; try again later", retry=True))
            elif not self._queue_is_full:
                problem = f"the job {job.name} was refused {refusal}"
                self._fail(Fault(f"{problem}\n{remedy_for(job.options)}"))

    def _poll(self) -> None:
        if not self._submissions.under_way:
            return
        over = self._submissions.poll(self._relay.view.say)
        for submission in self._job_of:
            self._relay.update(submission)
        self._relay.show_states(self._submissions)
        for submission in over:
            job, self._queue_is_full = self._job_of.pop(submission), False
            if self._attempts[job].ended(submission, was_stopped=bool(self._stopped)):
                self._relay.view.say(f"{job.name} did not finish, and is submitted again")
                self._waiting.insert(0, job)
            else:
                self._finish(job, self._stopped or "its job ended before it began to test")
            self._relay.keep_logs(submission, self._submissions.logs_of(submission))
        if not self._stopped and (problem := self._submissions.why_hopeless()):
            self._fail(Fault(problem))

    def _finish(self, job: ClusterJob, why_not_run: str = "") -> None:
        result = self.results[job] = self._attempts[job].result(why_not_run)
        self._waiting = [other for other in self._waiting if other is not job]
        self._unfinished_shards[job.step] -= 1
        if result.status not in ("passed", "over_budget"):
            self._failed_steps.add(job.step)
