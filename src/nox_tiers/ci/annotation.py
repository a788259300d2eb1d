"""Writes a build's verdict as HTML: the first line, then budgets, failures and flaky tests."""

from __future__ import annotations

import html
from collections.abc import Iterable, Iterator, Sequence

from nox_tiers.ci.headline import not_judged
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

# Both services accept 1 MiB, which these sections and about fifteen lists have to share.
_BUDGET_BYTES, _FAULT_BYTES, _FAILURE_BYTES, _LIST_BYTES = 250_000, 100_000, 400_000, 15_000
_MESSAGE_CHARACTERS = 3000


def style_of(result: Result, plan: BuildPlan) -> str:
    """Return the annotation's colour, by Buildkite's name for it."""
    if result.status != "passed":
        return "error"
    is_flaky = any(row.outcome == "flaky" for row in result.tests)
    if is_flaky or any(map(is_over, result.tiers)) or not_judged(result, plan):
        return "warning"
    return "success"


def annotation(result: Result, plan: BuildPlan) -> str:
    """Return the HTML. No block contains a blank line, after which Markdown would take over."""
    assert result.build
    facts = [time_and_cost(result.build), *lines_of_steps(result.build)]
    # The last line of a summary says "passed", which is not known of steps that were not judged.
    if result.status != "passed" or not not_judged(result, plan):
        facts.insert(0, summary.last_line(result))
    blocks = [f"<p><strong>{_line(result.build.headline, 2000)}</strong></p>", _paragraph(facts)]
    if result.tiers:
        rows = _what_fits(_budget_rows(result), _BUDGET_BYTES, "<tr><td>{}</td></tr>")
        blocks.append(f"<table>{''.join(rows)}</table>")
    if result.comparison:
        blocks.append(f"<p>{_line(comparing.heading(result.comparison))}.</p>")
        blocks += [_folded_list(*titled) for titled in comparing.lists(result.comparison)]
    # The facts above already have a line for each fault that is about a step.
    faults = (_preformatted(fault.message) for fault in result.faults if not fault.step)
    blocks += _what_fits(faults, _FAULT_BYTES, "<p>{}</p>")
    reruns = RerunCommands(result)
    failures = (_failure(row, reruns) for row in result.tests if row.outcome in FAILING)
    blocks += _what_fits(failures, _FAILURE_BYTES, "<p>{}</p>")
    flaky = [row for row in result.tests if row.outcome == "flaky"]
    quarantined = [row for row in result.tests if row.outcome == "quarantined"]
    title, savings = savings_block(result.savings)
    blocks += [
        _folded_list("Flaky", [f"{row.id} ({row.attempts} attempts)" for row in flaky]),
        _folded_list("Quarantined", [row.id for row in quarantined]),
        _folded_list("Held", result.held),
        _paragraph([f"{title}:", *savings]) if savings else "",
        _folded_list("Notes", result.notes),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _budget_rows(result: Result) -> Iterator[str]:
    def row(cells: Iterable[str], tag: str = "td") -> str:
        return f"<tr>{''.join(f'<{tag}>{_line(cell)}</{tag}>' for cell in cells)}</tr>"

    yield row(["", "wall-clock", "budget", "used", "not counted in the budget"], "th")
    for tier in result.tiers:
        yield row([tier.name, *summary.against_budget(tier), summary.beside_the_clock(tier)], "th")
    for suite in sorted(result.suites, key=lambda suite: -suite.seconds):
        name = f"{suite.tier}: {suite.name} on {suite.hardware}"
        yield row([name, *summary.against_budget(suite), ""])


def _failure(row: Row, reruns: RerunCommands) -> str:
    title = f"{row.outcome}: <code>{_line(row.id)}</code> on {_line(row.hardware)}"
    if row.owners:
        title += f" ({_line(' '.join(row.owners))})"
    commands = reruns.command(row)
    if elsewhere := reruns.on_cluster(row):
        commands += f"\n# without such a machine:\n{elsewhere}"
    return (
        f"<details><summary>{title}: {_line(headline(row.message), 120)}</summary>"
        f"<pre><code>{_escaped(shorten(commands, 20_000))}</code></pre>"
        f"{_preformatted(row.message)}</details>"
    )


def _paragraph(lines: Iterable[str]) -> str:
    texts = (f"{_line(line)}<br>" for line in lines if line)
    return f"<p>{''.join(_what_fits(texts, _LIST_BYTES, '{}'))}</p>"


def _folded_list(title: str, lines: Sequence[str]) -> str:
    if not lines:
        return ""
    items = (f"<li><code>{_line(line)}</code></li>" for line in lines)
    body = "".join(_what_fits(items, _LIST_BYTES, "<li>{}</li>"))
    return f"<details><summary>{title}: {len(lines):,}</summary><ul>{body}</ul></details>"


def _what_fits(blocks: Iterable[str], room: int, wrapper: str) -> Iterator[str]:
    """Yield the blocks that fit in `room` bytes, and then a count of the rest in `wrapper`."""
    omitted = 0
    for block in blocks:
        room -= len(block.encode()) + 2
        if room >= 0:
            yield block
        else:
            omitted += 1
    if omitted:
        yield wrapper.format(f"and {omitted:,} more, in this step's artifacts")


def _preformatted(message: str) -> str:
    return f"<pre>{_escaped(shorten(message, _MESSAGE_CHARACTERS))}</pre>"


def _line(text: str, most: int = 1000) -> str:
    return _escaped(one_line(text, most))


def _escaped(text: str) -> str:
    return html.escape(printable(text)).replace("\n", "&#10;")
