"""Compares a worker's tests with those that the controller collected with all devices.

A worker may see fewer devices, and suites count devices to decide what to skip. The comparison
makes sure that no test is skipped, expected to fail or changed just because of that.
"""

from __future__ import annotations

from collections.abc import Mapping

import pytest

from nox_tiers.plan.manifest import Traits
from nox_tiers.plugin.collection import Collection
from nox_tiers.plugin.report_text import text_of
from nox_tiers.plugin.traits import TraitReader, skip_as
from nox_tiers.project.paths import covers
from nox_tiers.run.messages import Expected, Finished, Task, Work

_MARK_IT = "Mark the test with the devices that it needs, as in @pytest.mark.devices(2)."
_OTHER_PARAMETERS = "its parameters change with the devices that it was given."


def differences(
    work: Work, items: Mapping[str, pytest.Item], collection: Collection
) -> dict[str, str]:
    """Return, by identity, how each test differs from the one that the controller collected."""
    traits_of = TraitReader(collection.items)
    how_by_test = {}
    for identity, expected in work.expected.items():
        if (item := items.get(identity)) and (how := _difference(expected, traits_of(item))):
            how_by_test[identity] = how
    if work.fewer_devices:
        return how_by_test
    # The suspects had other parameters in a worker with fewer devices. If they have the
    # controller's parameters again here, the devices were the cause. Otherwise the parameters
    # differ in every process, as a free port does, and that is no error.
    for identity, parameters in work.suspects.items():
        if (item := items.get(identity)) and traits_of(item).parameters == parameters:
            how_by_test[identity] = _OTHER_PARAMETERS
    return how_by_test


def _difference(expected: Expected, here: Traits) -> str | None:
    in_controller = expected.traits
    if in_controller.skip is not None:
        return None
    if here.skip is not None:
        return "its skip condition is true only with the devices that it was given."
    # A difference in xfail matters, with one exception: a test that has a devices mark, and is an
    # xfail only in the controller, simply runs here without the xfail.
    if here.xfail != in_controller.xfail and (here.xfail or not expected.marked):
        return "its xfail condition changes with the devices that it was given."
    if here.parameters != in_controller.parameters:
        return _OTHER_PARAMETERS
    return None


class ManifestComparison:
    """Decides which of a worker's tests may run here, and which outcomes need confirming.

    Create it before the first test, which may change what marks and parameters refer to.
    """

    def __init__(
        self,
        work: Work,
        items: Mapping[str, pytest.Item],
        collection: Collection,
    ) -> None:
        self._work, self._items, self._problems = work, items, collection.problems
        self._differences = differences(work, items, collection)
        self._test_groups_unconfirmed: set[str | None] = set()
        for identity, (traits, marked) in work.expected.items():
            if not marked and identity in items:
                skip_as(traits, items[identity])

    def item_to_run(self, task: Task) -> pytest.Item | None:
        """Return the task's item, or None if it is missing or must not run in this worker."""
        if task.identity in self._differences or (
            task.test_group and task.test_group in self._test_groups_unconfirmed
        ):
            return None
        return self._items.get(task.identity)

    def needs_confirming(self, task: Task) -> bool:
        """Return whether a skip or an xfail of this test must be confirmed with all devices."""
        if (expected := self._work.expected.get(task.identity)) is None:
            return False
        # If the controller also found that the test skips, there is nothing to confirm. The
        # exception is a test whose fixtures run before it skips, as in unittest: if this worker did
        # not collect that test, its fixtures have not run.
        lacks_fixtures = expected.traits.skips_late and task.identity not in self._items
        if expected.traits.skip is not None and not lacks_fixtures:
            return False
        return not expected.marked

    def judge(self, task: Task, finished: Finished, *, skipped_in_part: bool) -> Finished:
        """Return the result, marked as unconfirmed if it is a skip or an xfail that needs checking.

        This worker's share of the devices may have caused that outcome, so nox runs such a test
        again with all devices.
        """
        if not self.needs_confirming(task):
            return finished
        # An xfail is believed only if the controller saw a lenient xfail mark. Under a strict mark,
        # the test might pass with all devices, and that would be a failure.
        foreseen = self._work.expected[task.identity].traits.xfail == "lenient"
        # A test with a learned demand passed when it was measured, so its xfail is a surprise.
        foreseen &= self._work.auto != "learned"
        excused = (
            finished.outcome == "skipped"
            or (finished.outcome == "xfailed" and not foreseen)
            or (finished.outcome == "passed" and skipped_in_part)
        )
        return self._unconfirmed(task, finished) if excused else finished

    def without_running(self, task: Task) -> Finished:
        """Return the result of a test for which `item_to_run` gave no item."""
        expected = self._work.expected.get(task.identity)
        finished = Finished("error", self._why_not(task), ran=False)
        import_failed = any(
            report.failed and covers(name, task.identity) for name, report in self._problems.items()
        )
        # If this worker sees all the devices, a lack of them cannot be why the import failed.
        if import_failed and not self._work.fewer_devices:
            return finished
        if self.needs_confirming(task) or (
            task.test_group and task.test_group in self._test_groups_unconfirmed
        ):
            return self._unconfirmed(task, finished)
        if self._work.fewer_devices and self._differences.get(task.identity) == _OTHER_PARAMETERS:
            return self._unconfirmed(task, finished)._replace(trouble="other_parameters")
        if expected and expected.traits.skip is not None:
            return Finished("skipped", expected.traits.skip, ran=False)
        return finished

    def _unconfirmed(self, task: Task, finished: Finished) -> Finished:
        self._test_groups_unconfirmed.add(task.test_group)
        return finished._replace(trouble="unconfirmed")

    def _why_not(self, task: Task) -> str:
        if task.identity in self._differences:
            return f"{self._differences[task.identity]} {_MARK_IT}"
        for name, report in self._problems.items():
            if covers(name, task.identity):
                did = "skipped itself" if report.skipped else "failed"
                return f"{name} {did} only in its worker: {text_of(report)}\n{_MARK_IT}"
        return (
            f"its worker, which sees only its own devices, collected no such test. {_MARK_IT} "
            "If instead its id has a value that differs between processes, give it a fixed id."
        )
