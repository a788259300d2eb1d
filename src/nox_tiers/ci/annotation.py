"""Writes a build's verdict as HTML: the first line, then budgets, failures and flaky tests."""

from __future__ import annotations

import html
from collections.abc import Iterable, Iterator, Sequence

from nox_tiers.ci.headline import unjudged_uploaders
from nox_tiers.ci.plan import BuildPlan
from nox_tiers.results import comparing
from nox_tiers.results.junit import headline
from nox_tiers.results.outcomes import FAILING
from nox_tiers.results.rerun import RerunCommands
from nox_tiers.results.result import Result, Row
from nox_tiers.results.terminal import summary
from nox_tiers.results.terminal.summary import lines_of_steps, time_and_cost
from nox_tiers.results.verdict import is_over
from nox_tiers.terminal_text import one_line, printable
from nox_tiers.usage.savings import savings_block
from nox_tiers.wording import shorten

_MOST_BYTES = 1_000_000  # Both services accept 1 MiB.
# Each section may fill this share of the limit. "lists" is the share of every single list.
_SHARES = {"budgets": 0.25, "faults": 0.1, "failures": 0.4, "lists": 0.015}
_MESSAGE_CHARACTERS = 3000


def style_of(result: Result, plan: BuildPlan) -> str:
    """Return the annotation's colour, by Buildkite's name for it."""
    if result.status != "passed":
        return "error"
    is_flaky = any(row.outcome == "flaky" for row in result.tests)
    if is_flaky or any(map(is_over, result.tiers)) or unjudged_uploaders(result, plan):
        return "warning"
    return "success"


def annotation(result: Result, plan: BuildPlan) -> str:
    """Return the HTML. No block contains a blank line, after which Markdown would take over."""
    reruns = RerunCommands(result)
    failures = (_failure(row, reruns) for row in result.tests if row.outcome in FAILING)
    # The opening already has a line for each fault that is about a step.
    faults = (_preformatted(fault.message) for fault in result.faults if not fault.step)
    flaky = [
        f"{row.id} ({row.attempts} attempts)" for row in result.tests if row.outcome == "flaky"
    ]
    budgets = "".join(_what_fits(_budget_rows(result), "budgets", "<tr><td>{}</td></tr>"))
    blocks = [
        *_opening(result, plan),
        f"<table>{budgets}</table>" if result.tiers else "",
        *_comparison(result),
        *_what_fits(faults, "faults", "<p>{}</p>"),
        *_what_fits(failures, "failures", "<p>{}</p>"),
        _folded_list("Flaky", flaky),
        _folded_list(
            "Quarantined", [row.id for row in result.tests if row.outcome == "quarantined"]
        ),
        _folded_list("Held", result.held),
        *_savings(result),
        _folded_list("Notes", result.notes),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _opening(result: Result, plan: BuildPlan) -> Iterator[str]:
    assert result.build
    yield f"<p><strong>{_escaped(one_line(result.build.headline, 2000))}</strong></p>"
    lines = [time_and_cost(result.build), *lines_of_steps(result.build)]
    # The last line of a summary says "passed", which is not known of steps that were not judged.
    if result.status != "passed" or not unjudged_uploaders(result, plan):
        lines.insert(0, summary.last_line(result))
    texts = (f"{_escaped(one_line(line, 1000))}<br>" for line in lines if line)
    yield f"<p>{''.join(_what_fits(texts, 'lists', '{}'))}</p>"


def _comparison(result: Result) -> Iterator[str]:
    if result.comparison:
        yield f"<p>{_escaped(one_line(comparing.heading(result.comparison)))}.</p>"
        for title, lines in comparing.lists(result.comparison):
            yield _folded_list(title, lines)


def _savings(result: Result) -> Iterator[str]:
    title, lines = savings_block(result.savings)
    if lines:
        texts = (f"{_escaped(one_line(line))}<br>" for line in lines)
        yield f"<p>{title}:</p>"
        yield "".join(_what_fits(texts, "lists", "{}"))


def _escaped(text: str) -> str:
    return html.escape(printable(text)).replace("\n", "&#10;")


def _preformatted(message: str) -> str:
    return f"<pre>{_escaped(shorten(message, _MESSAGE_CHARACTERS))}</pre>"


def _what_fits(blocks: Iterable[str], section: str, wrapper: str) -> Iterator[str]:
    """Yield the blocks that fit the section's share, then a count of the rest in `wrapper`."""
    room, omitted = _SHARES[section] * _MOST_BYTES, 0
    for block in blocks:
        room -= len(block.encode()) + 2
        if room >= 0:
            yield block
        else:
            omitted += 1
    if omitted:
        yield wrapper.format(f"and {omitted:,} more, in this step's artifacts")


def _budget_rows(result: Result) -> Iterator[str]:
    def row(cells: Iterable[str], tag: str = "td") -> str:
        return f"<tr>{''.join(f'<{tag}>{_escaped(one_line(cell))}</{tag}>' for cell in cells)}</tr>"

    yield row(["", "wall-clock", "budget", "used", "not counted in the budget"], "th")
    for tier in result.tiers:
        yield row([tier.name, *summary.against_budget(tier), summary.beside_the_clock(tier)], "th")
    for suite in sorted(result.suites, key=lambda suite: -suite.seconds):
        name = f"{suite.tier}: {suite.name} on {suite.hardware}"
        yield row([name, *summary.against_budget(suite), ""])


def _failure(row: Row, reruns: RerunCommands) -> str:
    test, hardware = _escaped(one_line(row.id)), _escaped(one_line(row.hardware))
    title = f"{row.outcome}: <code>{test}</code> on {hardware}"
    if row.owners:
        title += f" ({_escaped(one_line(' '.join(row.owners)))})"
    commands = reruns.command(row)
    if elsewhere := reruns.on_cluster(row):
        commands += f"\n# without such a machine:\n{elsewhere}"
    return (
        f"<details><summary>{title}: {_escaped(one_line(headline(row.message), 120))}</summary>"
        f"<pre><code>{_escaped(shorten(commands, 20_000))}</code></pre>"
        f"{_preformatted(row.message)}</details>"
    )


def _folded_list(title: str, lines: Sequence[str]) -> str:
    if not lines:
        return ""
    items = (f"<li><code>{_escaped(one_line(line))}</code></li>" for line in lines)
    body = "".join(_what_fits(items, "lists", "<li>{}</li>"))
    return f"<details><summary>{title}: {len(lines):,}</summary><ul>{body}</ul></details>"
