"""Phrases that many messages share."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable

from nox_tiers.records.errors import UserError


def listing(names: Iterable[str], most: int = 12) -> str:
    every = list(names)
    rest = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(every[:most]) + rest


def closest(name: str, known: Iterable[str], cutoff: float = 0.5) -> str | None:
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[close[0]] if close else None


def suggest(name: str, known: Collection[str]) -> str:
    """The remedy for a name that is not among `known`."""
    if close := closest(name, known):
        return f'did you mean "{close}"?'
    return f"the choices are {listing(known)}" if known else "none is declared in sessions/"


def check_name(option: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UserError(f'{option}: "{name}" is not declared; {suggest(name, known)}')


def shorten(text: str, most: int) -> str:
    """The start and the end, where the cause and the last words are."""
    if len(text) <= most:
        return text
    half = most // 2 - 30
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
