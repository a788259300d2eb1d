"""A place in sessions/."""

from typing import NamedTuple


class Origin(NamedTuple):
    file: str
    line: int
