"""Makes several processes end as one: if any of them fails, the others are ended."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from nox_tiers.host.processes.orders import End
from nox_tiers.run.commands import Send, Stop
from nox_tiers.run.events import Gone, Said
from nox_tiers.run.gangs.members import Member

_OTHERS_SHOWN, _LINES_OF_OTHERS = 7, 40


class Gang:
    """Takes the coordinator's orders and the members' events. Its answers are in `outbox`.

    A member is known by its position, which for a pytest is its rank.
    """

    def __init__(self, name: str, members: Sequence[Member]) -> None:
        self.name, self._members = name, members
        self._working = [number for number, member in enumerate(members) if not member.only_watches]
        # A `Said` or a `Gone` is for the coordinator, and a `Send` or a `Stop` is for a member.
        self.outbox: deque[Said | Gone | Send | Stop] = deque()
        self._ends: dict[int, Gone] = {}
        self._culprit: int | None = None  # This member was the first to fail by itself.
        self._is_ending = False

    def send(self, message: object) -> None:
        """Take a message from the coordinator. A shell command gets none."""

    def hear(self, member: int, message: object) -> None:
        """Take a message from a member. A shell command sends none."""

    def tick(self) -> None:
        """Note that TICK_SECONDS have passed."""

    def end(self, order: End) -> None:
        self._end(range(len(self._members)), order)

    def _end(self, members: Iterable[int], order: End) -> None:
        self._is_ending = True
        for member in members:
            if member not in self._ends:
                self.outbox.append(Stop(self._members[member].launch.process, order))

    def gone(self, member: int, event: Gone) -> None:
        self._ends[member] = event
        has_failed = not self._is_ending and not self._has_ended_well(member)
        if self._culprit is None and (has_failed or event.exited.lost_host):
            self._culprit = member
        if has_failed or (not self._is_ending and self._ends.keys() >= {*self._working}):
            self.end(End("interrupt"))
        if len(self._ends) == len(self._members):
            self._report_end()

    def _has_ended_well(self, member: int) -> bool:
        return member in self._working and self._ends[member].exited.status == 0

    def _report_end(self) -> None:
        """Tell the coordinator that the gang has ended, as the first member to fail did."""
        culprit = self._culprit
        if culprit is None:
            failed = (member for member in self._working if self._ends[member].exited.status != 0)
            culprit = next(failed, 0)
        ends = self._ends.values()
        exited = self._ends[culprit].exited._replace(
            where=self._members[culprit].label,
            leftovers=tuple(process for end in ends for process in end.exited.leftovers),
            stuck=any(end.exited.stuck for end in ends),
        )
        others = [member for member in self._working if member != culprit]
        # The output of the member that failed comes last, so that it is still on the screen.
        sections = [
            *self._last_lines_of(others, self._output_of),
            self._section(culprit, self._output_of(culprit)),
        ]
        self.outbox.append(Gone(self.name, exited, "\n".join(filter(None, sections))))

    def _output_of(self, member: int) -> str:
        return self._ends[member].output

    def _last_lines_of(self, members: Sequence[int], output_of: Callable[[int], str]) -> list[str]:
        return [
            self._section(member, "\n".join(output_of(member).splitlines()[-_LINES_OF_OTHERS:]))
            for member in members[:_OTHERS_SHOWN]
        ]

    def _section(self, member: int, text: str) -> str:
        return f"--- {self._members[member].label} ---\n{text}" if text else ""
