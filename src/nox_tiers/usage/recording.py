"""Turns the logs of one part's processes into a table of which tests used each unit."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from nox_tiers.usage.carrying import Carrying
from nox_tiers.usage.columns import bits_of, pack
from nox_tiers.usage.record import FACTS, LOADED, UNSEEN, Unit, indirect
from nox_tiers.usage.traces import Stretch
from nox_tiers.usage.tree import Tree


class Table:
    """Gathers which of a part's tests used each unit."""

    def __init__(self, tests: Iterable[str]) -> None:
        self.numbers = {test: number for number, test in enumerate(tests)}
        self.marks: dict[str, str] = {}  # This has only the tests that ran to their end.
        self._users: dict[Unit, array[int]] = defaultdict(lambda: array("I"))
        self._shared_bits: dict[Unit, int] = defaultdict(int)

    def add(self, test: str, units: Iterable[Unit]) -> None:
        number = self.numbers[test]
        for unit in units:
            self._users[unit].append(number)

    def add_to_all(self, tests: Iterable[str], units: Iterable[Unit]) -> None:
        """Add the units to many tests at once. They are in the table even if there is no test."""
        bits = bits_of((self.numbers[test] for test in tests), len(self.numbers))
        for unit in units:
            earlier = self._shared_bits[unit]
            # Sharing one int saves memory, since it has a bit for every test.
            self._shared_bits[unit] = earlier | bits if earlier else bits

    def packed(self) -> tuple[dict[str, dict[str, int]], list[str]]:
        """Return the table as the `used` and the `columns` of a Recording."""
        used: dict[str, dict[str, int]] = {}
        columns: dict[str, int] = {}
        for unit in sorted({*self._users, *self._shared_bits}):
            bits = bits_of(self._users[unit], len(self.numbers)) | self._shared_bits[unit]
            used.setdefault(unit[0], {})[unit[1]] = columns.setdefault(pack(bits), len(columns))
        return used, list(columns)


def with_indirect(units: Collection[Unit], own: Collection[Unit] = ()) -> Iterator[Unit]:
    """Yield a test's units, and an `indirect` marker for each that the test did not use itself."""
    yield from units
    yield from (indirect(unit) for unit in units if unit not in own and unit[1] != LOADED)


def add_worker(table: Table, stretches: list[Stretch], tree: Tree) -> None:
    """Add one worker's log. What it ran counts for every test that could have seen the result."""
    carrying = Carrying({path: outline for path, outline in tree.outlines.items() if outline})
    for_all = carrying.complete(stretches[0])
    tests: list[str] = []
    used: set[Unit] = set()  # These were used since the latest test began or ended.
    own: set[Unit] = set()  # The worker itself used these, outside the set-up of shared fixtures.
    setting_up: list[set[Unit]] = []  # One shared fixture may ask for another as it is set up.
    of_fixture: dict[int, set[Unit]] = defaultdict(set)
    users_of_fixture: dict[int, list[str]] = defaultdict(list)
    for stretch in stretches[1:]:
        cut, units = stretch.cut, carrying.complete(stretch)
        for gathered in (used, *setting_up):
            gathered |= units
        if not setting_up:
            own |= stretch.own.units
        if not cut or cut.kind in ("test begins", "session ends"):
            if tests:  # What happens between two tests counts for the earlier one.
                table.add(tests[-1], with_indirect(used - for_all))
            else:
                for_all |= used
            used, own, setting_up = set(), set(), []
        elif cut.kind == "fixture begins":
            setting_up.append(set())
        elif cut.kind == "fixture ends":
            requested = (of_fixture[number] for number in cut.fixtures[1:])
            of_fixture[cut.fixtures[0]] = setting_up.pop().union(*requested)
        elif cut.kind == "fixture is gone" and stretch.own.units:
            # A teardown counts for the fixture's users. The test that it ran in may not be one.
            table.add_to_all(users_of_fixture[cut.fixtures[0]], with_indirect(units - for_all))
        elif cut.kind == "test ends" and cut.test in table.numbers:
            for number in cut.fixtures:
                used |= of_fixture[number]
                users_of_fixture[number].append(cut.test)
            if not cut.sees_all_threads:
                used |= set(_unseen(used, tree))
            table.add(cut.test, with_indirect(used - for_all, own))
            table.marks[cut.test] = cut.marks
            tests.append(cut.test)
            used = set()
    table.add_to_all(tests, with_indirect(for_all))


def _unseen(used: set[Unit], tree: Tree) -> Iterator[Unit]:
    """Yield a gap for each `backward` method that may have run unseen.

    Before 3.12, Python reports nothing from threads that native code starts, as autograd does.
    """
    for path, name in used:
        if name.endswith(".forward") and (outline := tree.outlines.get(path)):
            backward = name.removesuffix("forward") + "backward"
            if backward in outline.functions and (path, backward) not in used:
                yield FACTS, UNSEEN + f"{backward} may have run in a thread of torch's"
