"""Writes HTML for a build's page, where the service reads it as Markdown.

A service accepts only `Markup`, which escapes any plain text that is joined to it. So a user's
text cannot become markup, even if a caller forgets that it is a user's.
"""

from __future__ import annotations

from markupsafe import Markup

from nox_tiers.terminal_text import printable


def html(template: str, *values: str) -> Markup:
    """Put the values in the places of the template's `{}`. Those that are not Markup are escaped.

    The result is one line, because after a blank line the service would read Markdown again.
    """
    texts = (value if isinstance(value, Markup) else printable(value) for value in values)
    return Markup(template).format(*texts).replace("\n", Markup("&#10;"))
