"""Turns the facts that `plan --json` prints into text for a person to read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nox_tiers.results.junit import headline
from nox_tiers.terminal_text import one_line, table
from nox_tiers.units import count_of, show_duration, show_size
from nox_tiers.usage.choice import UNREACHED

_MOST_SLOTS = 60
_MOST_REASONS = 10

_Facts = Mapping[str, Any]


def plan_lines(facts: _Facts, prefix: str) -> Iterator[str]:
    yield from _schedule(facts["schedule"])
    parts = Counter((job["tier"], job["suite"], job["hardware"]) for job in facts["jobs"])
    for job in facts["jobs"]:
        name = f"{job['suite']} on {job['hardware']}"
        if parts[job["tier"], job["suite"], job["hardware"]] > 1:
            name += f", part {job['part']}"
        yield from map(one_line, _job(job, name))
    yield from (f"held: {one_line(line)}" for line in facts["held"])
    yield "" if facts["jobs"] else "No suite is affected."
    for tier in facts["tiers"]:
        budget, seconds = tier["budget_seconds"], tier["seconds"]
        line = f"{tier['name']}: about {show_duration(seconds)} on {facts['machine']}"
        if budget:
            line += f", {seconds / budget:.0%} of its budget of {show_duration(budget)}"
            if seconds > budget:
                line += f"; OVER BUDGET, see `nox -s {prefix}advise`"
        yield one_line(line)
    if guessed := facts["guessed_tests"]:
        yield f"Times are guesses for {count_of(guessed, 'test')} that no run has timed yet."


def _schedule(bookings: Sequence[_Facts]) -> Iterator[str]:
    rows = [["start", "end", "devices", "suite", "tests", "file", ""]]
    for booking in bookings[:_MOST_SLOTS]:
        devices = ",".join(booking["devices"]) or "none"
        if booking["memory"]:
            devices += f" ({show_size(booking['memory'])})"
        times = [show_duration(booking["start"]), show_duration(booking["end"])]
        what = [booking["suite"], str(booking["tests"]), booking["file"]]
        remarks = []
        if booking["guess"]:
            remarks.append("guess")
        if booking["learned"]:
            remarks.append("learned demand")
        rows.append([*times, devices, *what, ", ".join(remarks)])
    if bookings:
        yield table(rows, right=(0, 1, 4))
        if len(bookings) > _MOST_SLOTS:
            yield f"and {len(bookings) - _MOST_SLOTS:,} more; see --json"
        yield ""


def _job(job: _Facts, name: str) -> Iterator[str]:
    line = (
        f"{name}: {len(job['tests']):,} of "
        f"{count_of(job['collected'], 'test')}, {show_duration(job['work_seconds'])} of work"
    )
    if budget := job["budget_seconds"]:
        line += f"; about {show_duration(job['busy_seconds'])} of its {show_duration(budget)}"
        if job["busy_seconds"] > budget:
            line += ", OVER BUDGET"
    yield line
    if learned := len(job["learned"]):
        yield f"- {learned:,} with a learned demand"
    if unmeasured := job["unmeasured_tests"]:
        yield f"- {unmeasured:,} with all devices, until they pass on real ones and are measured"
    if by_usage := job["by_usage"]:
        verb = "would be left out" if by_usage["is_shadow"] else "left out"
        left_out, saved = by_usage["held"], show_duration(by_usage["held_seconds"])
        yield f"- {len(left_out):,} {verb}, which saves {saved}: {UNREACHED}"
    selected = Counter(by_usage["reasons"].values()).most_common() if by_usage else ()
    for reasons in (
        [f"{count:,} selected: {why}" for why, count in selected],
        [f"{count:,} removed by {why}" for why, count in job["removed"].items()],
        [f"{count:,} {why}" for why, count in job["cannot_run"].items()],
        [f"error: {test}: {headline(why)}" for test, why in job["errors"].items()],
    ):
        yield from (f"- {reason}" for reason in reasons[:_MOST_REASONS])
        if len(reasons) > _MOST_REASONS:
            yield f"- and {len(reasons) - _MOST_REASONS:,} more; see --json"
