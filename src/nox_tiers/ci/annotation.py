"""Writes a build's verdict as HTML: the first line, then budgets, failures and flaky tests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from markupsafe import Markup

from nox_tiers.ci.headline import not_judged
from nox_tiers.ci.markup import html
from nox_tiers.ci.plan import BuildPlan
from nox_tiers.results import comparing
from nox_tiers.results.junit import headline
from nox_tiers.results.rerun import RerunCommands
from nox_tiers.results.result import Result, Row
from nox_tiers.results.terminal import summary
from nox_tiers.results.terminal.summary import lines_of_steps, time_and_cost
from nox_tiers.results.verdict import is_over
from nox_tiers.terminal_text import one_line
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


def annotation(result: Result, plan: BuildPlan) -> Markup:
    assert result.build
    facts = [time_and_cost(result.build), *lines_of_steps(result.build)]
    # The last line of a summary says "passed", which is not known of steps that were not judged.
    if result.status != "passed" or not not_judged(result, plan):
        facts.insert(0, summary.last_line(result))
    first_line = one_line(result.build.headline, 2000)
    blocks = [html("<p><strong>{}</strong></p>", first_line), _paragraph(facts)]
    if result.tiers:
        rows = _what_fits(_budget_rows(result), _BUDGET_BYTES, "<tr><td>{}</td></tr>")
        blocks.append(html("<table>{}</table>", Markup().join(rows)))
    if result.comparison:
        blocks.append(html("<p>{}.</p>", _line(comparing.heading(result.comparison))))
        blocks += [_folded_list(*titled) for titled in comparing.lists(result.comparison)]
    # The facts above already have a line for each fault that is about a step.
    faults = (_preformatted(fault.message) for fault in result.faults if not fault.step)
    blocks += _what_fits(faults, _FAULT_BYTES, "<p>{}</p>")
    reruns = RerunCommands(result)
    failures = (_failure(row, reruns) for row in result.failed_rows)
    blocks += _what_fits(failures, _FAILURE_BYTES, "<p>{}</p>")
    flaky = [row for row in result.tests if row.outcome == "flaky"]
    quarantined = [row for row in result.tests if row.outcome == "quarantined"]
    title, savings = savings_block(result.savings)
    blocks += [
        _folded_list("Flaky", [f"{row.id} ({row.attempts} attempts)" for row in flaky]),
        _folded_list("Quarantined", [row.id for row in quarantined]),
        _folded_list("Held", result.held),
        _paragraph([f"{title}:", *savings]) if savings else Markup(),
        _folded_list("Notes", result.notes),
    ]
    return Markup("\n\n").join(filter(None, blocks)) + "\n"


def _budget_rows(result: Result) -> Iterator[Markup]:
    def row(cell: str, texts: Iterable[str]) -> Markup:
        return html("<tr>{}</tr>", Markup().join(html(cell, _line(text)) for text in texts))

    yield row("<th>{}</th>", ["", "wall-clock", "budget", "used", "not counted in the budget"])
    for tier in result.tiers:
        waits = summary.beside_the_clock(tier)
        yield row("<th>{}</th>", [tier.name, *summary.against_budget(tier), waits])
    for suite in sorted(result.suites, key=lambda suite: -suite.seconds):
        name = f"{suite.tier}: {suite.name} on {suite.hardware}"
        yield row("<td>{}</td>", [name, *summary.against_budget(suite), ""])


def _failure(row: Row, reruns: RerunCommands) -> Markup:
    """A test's own words go in <code> or <pre>, where no service turns "@name" into a link."""
    title = html("{}: <code>{}</code> on {}", row.outcome, _line(row.id), _line(row.hardware))
    if row.owners:
        title += html(" ({})", _line(" ".join(row.owners)))
    if error := headline(row.message):
        title += html(": <code>{}</code>", one_line(error, 120))
    commands = reruns.command(row)
    if elsewhere := reruns.on_cluster(row):
        commands += f"\n# without such a machine:\n{elsewhere}"
    return html(
        "<details><summary>{}</summary><pre><code>{}</code></pre>{}</details>",
        title,
        shorten(commands, 20_000),
        _preformatted(row.message),
    )


def _paragraph(lines: Iterable[str]) -> Markup:
    texts = (html("{}<br>", _line(line)) for line in lines if line)
    return html("<p>{}</p>", Markup().join(_what_fits(texts, _LIST_BYTES, "{}")))


def _folded_list(title: str, lines: Sequence[str]) -> Markup:
    if not lines:
        return Markup()
    items = (html("<li><code>{}</code></li>", _line(line)) for line in lines)
    return html(
        "<details><summary>{}</summary><ul>{}</ul></details>",
        f"{title}: {len(lines):,}",
        Markup().join(_what_fits(items, _LIST_BYTES, "<li>{}</li>")),
    )


def _what_fits(blocks: Iterable[Markup], room: int, template: str) -> Iterator[Markup]:
    """Yield the blocks that fit in `room` bytes, and then a count of the rest in `template`."""
    omitted = 0
    for block in blocks:
        room -= len(block.encode()) + 2
        if room >= 0:
            yield block
        else:
            omitted += 1
    if omitted:
        yield html(template, f"and {omitted:,} more, in this step's artifacts")


def _preformatted(message: str) -> Markup:
    return html("<pre>{}</pre>", shorten(message, _MESSAGE_CHARACTERS))


def _line(text: str) -> str:
    return one_line(text, 1000)
