"""Tests whose outcome may be their worker's doing. They run again, together, where it cannot be."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nox_tiers.planning.all_devices import may_get_more, seen_at_collection, with_all_devices
from nox_tiers.planning.routing import Admitted
from nox_tiers.records.job import Placement
from nox_tiers.records.units import count_of
from nox_tiers.records.wording import listing
from nox_tiers.runner.tally import Tally


class Doubts:
    def __init__(self, placement: Placement, tally: Tally, note: Callable[[str], None]) -> None:
        self._placement, self._tally, self._note = placement, tally, note
        self._tests: Sequence[Admitted] = ()
        self._bonds: dict[str, list[Admitted]] = {}
        self._waiting: dict[str, Admitted] = {}

    def expect(self, tests: Sequence[Admitted]) -> None:
        self._tests = tests
        for each in (each for each in tests if each.test.bond):
            self._bonds.setdefault(each.test.bond or "", []).append(each)

    def __contains__(self, test: Admitted) -> bool:
        return test.test.id in self._waiting

    def add(self, test: Admitted) -> None:
        """Tests that must share its process go with it, even those that have passed."""
        if test in self:
            return
        widen = may_get_more(test, self._placement)
        for each in self._bonds.get(test.test.bond or "", [test]):
            if self._tally.reopen(each.test.id):
                same = each._replace(claim=test.claim._replace(decisive=True))
                wide = with_all_devices(each, self._placement)
                self._waiting[each.test.id] = wide if widen else same

    def take_if_due(self) -> list[Admitted]:
        """They wait for the part's other tests, since each start may need all devices free."""
        if not self._waiting or len(self._waiting) < len(self._tally.open):
            return []
        waiting, self._waiting = self._waiting, {}
        due = [waiting[each.test.id] for each in self._tests if each.test.id in waiting]
        if wide := [each.test for each in due if each.widened]:
            devices = seen_at_collection(self._placement)
            self._note(
                f"{self._placement.job.key}: {count_of(len(wide), 'test')} skipped or differed "
                f"with fewer devices, and so got all {devices}, as later runs will at once; a "
                f"devices mark settles it: {listing((test.id for test in wide), most=3)}"
            )
        if others := [each.test.id for each in due if not each.widened]:
            self._note(
                f"{self._placement.job.key}: a worker that started before its devices were free "
                f"skipped or lacked {listing(others, most=3)}, so another ran it again"
            )
        return due
