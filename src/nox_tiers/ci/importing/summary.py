"""Tells the user what each imported step has become, and what is left to check."""

from __future__ import annotations

from collections import Counter

from nox_tiers.ci.importing.conversion import Imported
from nox_tiers.ci.importing.modules import TO_GET_FASTER
from nox_tiers.terminal_text import one_line, table
from nox_tiers.units import count_of
from nox_tiers.wording import listing


def describe(imported: Imported) -> str:
    rows = [
        [
            step.old.entry.place(),
            step.kind,
            f"{step.name} on {step.hardware}" if step.script else step.name,
            "; ".join(step.reasons),
        ]
        for step in imported.steps
    ]
    return "\n\n".join(filter(None, [table(rows), _totals(imported), _to_check(imported)])) + "\n"


def _totals(imported: Imported) -> str:
    steps = [step for step in imported.steps if not step.old.is_join]
    kinds = Counter(step.kind for step in steps)
    waits = imported.pipeline.waits
    mirrors = sum(bool(step.old.mirror_of) for step in imported.steps)
    read = count_of(len(steps) - mirrors + waits, "step")
    if mirrors:
        read += f" and {count_of(mirrors, 'mirror')}"
    became = [count_of(kinds[kind], kind) for kind in ("suite", "Command", "raw Step")]
    if waits:
        became.append(f"{count_of(waits, 'wait')} (now dependencies)")
    return f"{read} = {' + '.join(became)}"


def _to_check(imported: Imported) -> str:
    """Return the list of notes. Each appears once, with the steps and groups that it is about."""
    lines = list(imported.pipeline.notes)
    lines += [f"{listing(names, 3)}: {note}" for note, names in imported.notes().items()]
    heading = "To check (marked CHECK in sessions/):"
    return "\n  ".join([heading, *(one_line(line, 500) for line in lines)]) if lines else ""


def next_steps(prefix: str, *, verified: bool) -> str:
    lines = [
        "",
        "The suites behave as the old steps did; their machines need nox-tiers installed.",
        "To get faster, start with this; sessions/tiers.py has more:",
        f"  {TO_GET_FASTER[0]}",
        "",
        "Next:",
        *([] if verified else ["  the same command with --verify, to compare the tests"]),
        f"  nox -s {prefix}pipeline -- --tier l2",
        f"  nox -s {prefix}l2",
    ]
    return "\n".join(lines)
