"""The data from which table.js builds the table of tests.

A result may have a hundred thousand rows. So the data is stored by column, and a text that many
rows share is written only once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from nox_tiers.results.junit import headline
from nox_tiers.results.outcomes import FAILED_ONCE, MEANINGS
from nox_tiers.results.page.naming import LogNames, shard_name
from nox_tiers.results.page.rendering import LONGEST_OUTPUT, visible
from nox_tiers.results.rerun import RerunCommands
from nox_tiers.results.result import Result, Row
from nox_tiers.terminal_text import one_line
from nox_tiers.units import show_duration, show_size
from nox_tiers.wording import listing, shorten

_LONGEST_ID = 1000
_IN_FULL = 4_000_000  # Once the page has this much output, a row keeps only one line of its own.
_AT_ALL = 6_000_000  # Once it has this much, a row keeps none.
_ONE_LINE = 200
_MOST_COMMANDS = 5000
_RANKS = {outcome: rank for rank, outcome in enumerate(MEANINGS)}


class _Column(NamedTuple):
    """A column after the outcome and the id. It is left out if no row has a value for it."""

    name: str
    heading: str
    # A "text" is shown as it is. A "moment" and a "duration" are numbers of seconds, and the
    # longest duration is sorted first.
    kind: Literal["text", "moment", "duration"]
    value_of: Callable[[Row], str | float | None]
    filter_label: str = ""  # If this is set, the column gets a menu with this as its first choice.
    is_searched: bool = False
    is_shown: bool = True


def _columns(result: Result) -> list[_Column]:
    shards: dict[str, str] = {}  # The keys are the ids of runs.
    if len(result.runs) > 1:
        for run in result.runs:
            shards |= dict.fromkeys([*run.carried_from, run.info.id], shard_name(run.info))
    return [
        _Column("tier", "Tier", "text", lambda row: row.tier, "All tiers", is_shown=False),
        _Column("suite", "Suite", "text", lambda row: row.suite, "All suites", True),
        _Column("hardware", "Hardware", "text", lambda row: row.hardware, "All hardware", True),
        _Column("shard", "Shard", "text", lambda row: shards.get(row.run), "All shards", True),
        _Column("devices", "Devices", "text", lambda row: ", ".join(row.devices)),
        _Column("earlier", "Earlier attempts", "text", _earlier_attempts, is_searched=True),
        _Column("start", "Began", "moment", lambda row: row.start),
        _Column("fixtures", "Fixtures", "duration", lambda row: _fixture_seconds(row) or None),
        _Column("took", "Took", "duration", _seconds_of_all_attempts),
    ]


def table_data(result: Result) -> dict[str, object]:
    rows = result.tests
    reruns, logs = RerunCommands(result), LogNames(result)
    failed = [index for index, row in enumerate(rows) if row.outcome in FAILED_ONCE]
    columns = (_column_data(column, rows) for column in _columns(result))
    return {
        "outcomes": [
            {"name": name, "sign": meaning.sign, "tone": meaning.tone}
            for name, meaning in MEANINGS.items()
        ],
        "outcome": [_RANKS[row.outcome] for row in rows],
        "id": [_name(row.id) for row in rows],
        "columns": list(filter(None, columns)),
        # A row shows these three when it is opened.
        "facts": _pooled(_facts(row, logs) for row in rows),
        "message": _pooled(_messages(rows)),
        "rerun": {index: visible(reruns.command(rows[index])) for index in failed[:_MOST_COMMANDS]},
        # The timeline draws each test's last attempt from these three.
        "start": [row.start for row in rows],
        "seconds": [row.seconds for row in rows],
        "fixtures": [_fixture_seconds(row) for row in rows],
    }


def _column_data(column: _Column, rows: Sequence[Row]) -> dict[str, object] | None:
    values = list(map(column.value_of, rows))
    if all(value in (None, "") for value in values):
        return None
    data = column._asdict()
    del data["value_of"]
    if column.kind == "text":
        return {**data, **_pooled(str(value or "") for value in values)}
    return {**data, "values": values}


def _pooled(texts: Iterable[str]) -> dict[str, object]:
    """Return each different text once, and for each row the index of its text."""
    pool: dict[str, int] = {}
    picks = [pool.setdefault(text, len(pool)) for text in texts]
    return {"texts": [visible(text) for text in pool], "picks": picks}


def _name(test_id: str) -> str:
    plain = len(test_id) <= _LONGEST_ID and test_id.isprintable()
    return test_id if plain else visible(one_line(test_id, _LONGEST_ID))


def _earlier_attempts(row: Row) -> str:
    return listing(f"{old.outcome} after {show_duration(old.seconds)}" for old in row.earlier)


def _fixture_seconds(row: Row) -> float:
    return round(row.shared_seconds, 3) or 0  # "0" is shorter than "0.0".


def _seconds_of_all_attempts(row: Row) -> float | None:
    if row.start is None and not row.seconds:
        return None
    return round(row.seconds + sum(attempt.seconds for attempt in row.earlier), 6)


def _facts(row: Row, logs: LogNames) -> str:
    facts = [f"tier {row.tier}", *logs.of(row)]
    if row.owners:
        facts.append(f"owners: {' '.join(row.owners)}")
    if row.attempts > 1:
        facts.append(f"{row.attempts} attempts")
    if row.learned:
        facts.append("learned demand")
    if row.memory:
        facts.append(f"claims {show_size(row.memory)}")
    if row.peak_memory is not None:
        facts.append(f"peak memory {show_size(row.peak_memory)}")
    elif row.devices:
        facts.append("peak memory not measured")
    if row.resumed:
        facts.append("carried forward from an earlier run")
    return " · ".join([*facts, *row.models])


def _messages(rows: Sequence[Row]) -> list[str]:
    """Return each row's output, cut to fit the page. The worst outcomes get the room first."""
    kept, used = {"": ""}, 0
    for row in sorted((row for row in rows if row.message), key=lambda row: _RANKS[row.outcome]):
        if row.message not in kept:
            kept[row.message] = _cut(row.message, used)
            used += len(kept[row.message])
    return [kept[row.message] for row in rows]


def _cut(message: str, used: int) -> str:
    if used >= _AT_ALL:
        return "[the output is in result.json]"
    if used >= _IN_FULL and len(message) > _ONE_LINE:
        return f"{headline(message)[:_ONE_LINE]}\n[the rest is in result.json]"
    return shorten(message, LONGEST_OUTPUT)
