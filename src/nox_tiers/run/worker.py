"""The base class of the coordinator's workers, whether they run pytest or a command."""

from __future__ import annotations

from collections.abc import Sequence

from nox_tiers.host.processes.orders import End, Exited, Leftover
from nox_tiers.host.processes.resources import Resources
from nox_tiers.plan.learned_demands import measurement_after
from nox_tiers.plan.routing import RoutedTest
from nox_tiers.plan.scheduling.state import Slot
from nox_tiers.plan.timings.format import DeviceUse
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.result import Activity, Row
from nox_tiers.run.commands import Release
from nox_tiers.run.dispatch import Dispatch
from nox_tiers.run.events import Gone
from nox_tiers.run.gauge import Gauge
from nox_tiers.run.messages import Finished
from nox_tiers.run.peaks import Peaks
from nox_tiers.run.processes import Process
from nox_tiers.run.progress import Doing
from nox_tiers.run.shared import Shared
from nox_tiers.wording import listing


class WorkerProcess(Process):
    """Follows one process that runs tests on fixed devices, from its lease to its exit."""

    role = "worker"

    def __init__(self, shared: Shared, name: str, slot: Slot) -> None:
        super().__init__(shared.out, name)
        assert isinstance(slot.kind.owner, Dispatch)
        self._shared, self.slot = shared, slot
        self.dispatch = slot.kind.owner
        self.claim = self.dispatch.claim_of(slot.kind)
        self._devices = [shared.plan.machine.devices[index] for index in slot.mask]
        # These name the devices that the worker is expected to use. Under devices="auto", it may
        # see more.
        self.labels = tuple(device.label for device in self._devices[: len(slot.devices)])
        self._port: int | None = None
        self._log = f"{name}.log"
        self.has_lease = False
        self.awaits_gap = False  # Its chunk may not begin until the start_gap is over.
        self.can_change_outcomes = True  # It may still run a test, or fail in a teardown.
        self.gauge = Gauge()
        self.peaks = Peaks()

    @property
    def chunk_tests(self) -> Sequence[RoutedTest]:
        chunk = self.slot.chunk
        return chunk.batch.tests[chunk.start : chunk.stop] if chunk else ()

    @property
    def is_ready(self) -> bool:
        """Whether the worker could begin its chunk now, were it not for any start_gap."""
        return self.has_lease

    def take_chunk(self) -> None:
        """Get ready for the chunk that the scheduler has just put in this worker's slot."""
        self.awaits_gap = bool(self.slot.kind.start_gap)

    def gap_is_over(self) -> None:
        self.awaits_gap = False

    def leased(self, port: int | None) -> None:
        self._port, self.has_lease = port, True

    def advance(self) -> None:
        """Do what the state of the worker's part and slot now calls for."""
        raise NotImplementedError

    def retire(self) -> None:
        """Let the worker end once its running test has."""
        self.slot.leave()
        if self.launched_at is None:
            self.end(End("interrupt"))

    def update_estimate(self, now: float) -> None:
        """Correct the time at which the scheduler expects the worker to be free."""
        self.slot.stay_busy_until(now)

    def usage_seen(self, usage: Resources) -> None:
        gauge, is_testing = self.gauge, bool(self.slot.chunk) and not self.is_importing
        gauge.read(usage, self._out.now - (self.launched_at or 0.0), testing=is_testing)
        self.slot.usage_seen(gauge.ram, gauge.cores_wanted)

    def gone(self, event: Gone) -> None:
        super().gone(event)
        if self.exited and not self.interrupted:
            self._judge_exit(self.exited)
        self.dispatch.requeue(self.chunk_tests)
        self.slot.end_chunk()
        self.slot.leave()
        self.can_change_outcomes = False
        self._show_activity(None)
        self._out.put(Release(self.name, vacant=event.exited.status is not None))

    def _judge_exit(self, exited: Exited) -> None:
        """Record what the worker's exit means for its tests."""
        raise NotImplementedError

    def _variables(self) -> dict[str, str]:
        """Return the environment variables that tell the worker about its share of the host."""
        return self.dispatch.variables_for(self.claim, self._devices, self._port)

    def _show_activity(self, activity: Activity | None, label: str = "") -> None:
        """Put what the worker now does on the timeline and the screen. None is for nothing."""
        timeline, shown = self._shared.timeline, None
        timeline.end(self, self.gauge.end_span())
        if activity:
            timeline.begin(self, activity, label, self.dispatch.job.key, self.name, self.labels)
            shown = label if activity == "run" else f"{activity}: {label}"
        self._out.put(Doing(self.name, shown, self.labels))

    def _row(self, routed: RoutedTest, start: float, finished: Finished) -> Row:
        """Return the row for an attempt that has just ended in this worker."""
        peaks = self.peaks.take(finished.torch_memory)
        models, swapped = self.dispatch.models.used_by(routed, finished.asked_for)
        return Row(
            routed.test.id,
            *self.dispatch.scoreboard.key,
            finished.outcome,
            message=finished.message,
            run=self._shared.settings.run_id,
            attempts=finished.attempts,
            seconds=round(finished.seconds, 4),
            fixture_seconds=round(finished.fixture_seconds, 4),
            session_seconds=round(finished.session_seconds, 4),
            properties=finished.properties,
            awaits_teardown=finished.awaits_teardown,
            devices=self.labels,
            start=start,
            worker=self.name,
            models=models,
            swapped=swapped,
            peak_memory=max(peaks) if peaks else None,
            memory=routed.claim.memory if routed.claim.shared else 0,
            all_devices=routed.widened,
            neighbours=finished.outcome in FAILING and self._shared.processes.had_company(self),
            learned=routed.claim.auto == "learned",
            device_use=self._device_use(routed, finished, peaks),
        )

    def _device_use(
        self, routed: RoutedTest, finished: Finished, peaks: Sequence[int] | None
    ) -> DeviceUse | None:
        """Return what `devices="auto"` should remember of the test after this attempt."""
        if not routed.claim.auto or self._shared.plan.machine.declared:
            return None
        if routed.claim.counted:  # The driver cannot tell its memory from that of its neighbours.
            peaks = peaks or [memory.peak for memory in finished.torch_memory]
        return measurement_after(
            routed, self.dispatch.setting, peaks, passed=finished.outcome == "passed"
        )

    def _note_leftovers(self, culprit: str, leftovers: Sequence[Leftover]) -> None:
        if leftovers:
            commands = listing((f"`{process.command}`" for process in leftovers), most=3)
            count = "a process" if len(leftovers) == 1 else f"{len(leftovers)} processes"
            self._out.note(f"{culprit} left {count} running, now ended: {commands}")
