"""Chooses the recorded tests of a part that a change can reach. When in doubt, a test runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

from nox_tiers.usage.choice import Choice, Doubt
from nox_tiers.usage.columns import numbers_in, unpack
from nox_tiers.usage.differences import Difference
from nox_tiers.usage.modules import Name
from nox_tiers.usage.outlining import is_test_file
from nox_tiers.usage.reach import Reach
from nox_tiers.usage.record import (
    ANY_NAME,
    ANY_OWN_NAME,
    FACTS,
    FAILED,
    FAULT,
    LISTED,
    LOADED,
    OPENED,
    SEES_ANY_NAME,
    SIGNATURE,
    SKIPPED,
    STARTS_PROGRAMS,
    UNSEEN,
    Recording,
    Unit,
    indirect,
)

# A reason uses these words for the units that are not functions.
_DEEDS = {
    OPENED: "reads {path} or names it to a program",
    LISTED: "lists the folder {path}",
    STARTS_PROGRAMS: "starts a program, which may read that file",
    SEES_ANY_NAME: "runs code from outside the checkout, which may mention any name",
}
_BY_ITSELF = "during the test, its process {deed}"
_BY_OTHERS = "it may rely on a shared set-up, another process or an earlier test that {deed}"
_BY_ALL = "the collection or set-up of all tests {deed}"


def choose_from(recording: Recording, difference: Difference, choice: Choice) -> None:
    """Add each test of one recording to the choice, as one that runs or is left out."""
    reach, tests = difference.reach, recording.tests
    why_of: dict[int, str] = {}
    chosen, everyone = 0, (1 << len(tests)) - 1
    for bits, why in _reasons(recording, difference):
        why_of |= dict.fromkeys(numbers_in(bits & ~chosen), why)
        chosen |= bits
        if chosen == everyone:
            break
    methods = {name.rpartition(".")[2]: (path, name) for path, name in reach.names if "." in name}
    for number, test in enumerate(tests):
        if not test:
            continue
        if reason := why_of.get(number) or _why_it_has_changed(test, reach, methods):
            choice.runs[test] = reason
        else:
            choice.left_out.add(test)
    choice.failed.update(_tests_of(recording, (FACTS, FAILED)))
    choice.skipped.update(_tests_of(recording, (FACTS, SKIPPED)))
    choice.collects = choice.collects or reach.collects_anew or _recollects(recording, difference)
    for path, why in reach.may_not_import.items():
        if _users(recording, (path, LOADED)):
            choice.doubts.append(Doubt(path, why, partial(_tests_of, recording, (path, LOADED))))
            choice.collects = choice.collects or f"{why}, which may break the import of {path}"


def _users(recording: Recording, unit: Unit) -> int:
    """Return the tests that used a unit, as bits."""
    column = recording.used.get(unit[0], {}).get(unit[1])
    return 0 if column is None else unpack(recording.columns[column], len(recording.tests))


def _tests_of(recording: Recording, unit: Unit) -> list[str]:
    return [recording.tests[number] for number in numbers_in(_users(recording, unit))]


def _why_it_has_changed(test: str, reach: Reach, methods: Mapping[str, Name]) -> str | None:
    """Return the change, if any, to the test's own definition: its marks, class or file.

    `methods` has the changed test methods, by their own names.
    """
    file, _, names = test.partition("::")
    path_in_file = names.partition("[")[0].split("::")
    if reason := reach.test_files.get(file):
        return f"{reason}; that may concern every test of {file}"
    if reason := reach.names.get((file, path_in_file[0])):
        return reason
    # A test method may be inherited, or override another, so its name alone counts.
    if len(path_in_file) == 1 or not (namesake := methods.get(path_in_file[-1])):
        return None
    return reach.names.get((file, ".".join(path_in_file))) or (
        f"{reach.names[namesake]}; it has the same name as {namesake[1]} in {namesake[0]}, "
        "which it may inherit or override"
    )


def _reasons(recording: Recording, difference: Difference) -> Iterator[tuple[int, str]]:
    """Yield each set of tests that must run, and why. The most helpful reasons come first."""
    reach, collection = difference.reach, set(recording.collection)
    users = partial(_users, recording)
    yield users((FACTS, FAILED)), "it failed when it was recorded"
    yield users((FACTS, FAULT)), "when it was recorded, its suite failed outside any test"
    uses = [unit for unit in reach.units if unit[1] != LOADED]
    uses.sort(key=lambda unit: unit[1] in _DEEDS)
    for unit in uses:
        if unit not in collection and (bits := users(unit) & ~users(indirect(unit))):
            yield bits, _in_words(unit, reach, _BY_ITSELF)
    for unit in uses:
        if bits := users(unit):
            whose = _BY_ALL if unit in collection else _BY_OTHERS
            yield bits, _in_words(unit, reach, whose)
    for (path, name), why in reach.units.items():
        if name == LOADED and path not in recording.used and is_test_file(path):
            yield (1 << len(recording.tests)) - 1, f"{why}; every worker will import {path}"
        elif name == LOADED:
            yield users((path, name)), f"{why}; {path} is imported before or during the test"
    if reach.collects_anew:
        skipped = "it skipped when it was recorded, and the change may alter the marks of tests"
        yield users((FACTS, SKIPPED)), f"{reach.collects_anew}; {skipped}"
    for fact, why in _gaps(recording, difference):
        yield users(fact), why


def _in_words(unit: Unit, reach: Reach, whose: str) -> str:
    """Return the change, and then who did what with the unit that it reached."""
    (path, name), why = unit, reach.units[unit]
    function = name.removesuffix(SIGNATURE).rstrip("'")
    verb = "inspects" if name.endswith(SIGNATURE) else "uses"
    if name in _DEEDS:
        deed = _DEEDS[name].format(path=path)
    elif why.startswith(f"{function} in {path} "):
        deed = f"{verb} that function"
    else:
        deed = f"{verb} {function} in {path}"
        if (word := reach.mentions.get(unit)) in (ANY_NAME, ANY_OWN_NAME):
            deed += ", which looks up names as it runs"
        elif word:
            deed += f", which mentions {word.lstrip('&@').strip('.')}"
    return f"{why}; {whose.format(deed=deed)}"


def _gaps(recording: Recording, difference: Difference) -> Iterator[tuple[Unit, str]]:
    """Yield each gap in the recording, as a reason to run its tests, if anything has changed."""
    for fact in recording.used.get(FACTS, ()):
        if difference.first and fact.startswith(UNSEEN):
            gap = fact.removeprefix(UNSEEN)
            yield (FACTS, fact), f"{difference.first} changed, and its record has gaps: {gap}"


def _recollects(recording: Recording, difference: Difference) -> str:
    """Return why there may now be other tests, or marks that move one here from another size."""
    collection = set(recording.collection)
    for unit, why in (*difference.reach.units.items(), *_gaps(recording, difference)):
        if unit in collection:
            return f"its collection may differ, since {why}"
    return ""
