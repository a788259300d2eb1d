"""The random seeds of a run.

Under plain pytest, hash order and unseeded random numbers differ from run to run. They differ here
too, but each run chooses its seeds once and records them, so that --reproduce can use them again.
"""

from __future__ import annotations

import os
from functools import cache
from typing import NamedTuple

HASH_SEED = "PYTHONHASHSEED"
_LARGEST_SEED = 2**32 - 1  # Python and NumPy accept nothing larger.


class Seeds(NamedTuple):
    """The seeds that all processes and shards of a run share, so that they collect alike."""

    collection: int = 0  # This seeds `random`, NumPy and torch.
    hash_seed: str = "0"

    @classmethod
    def made_from(cls, data: bytes) -> Seeds:
        number = 1 + int.from_bytes(data, "little") % _LARGEST_SEED
        return cls(number, str(number))


def fresh_seeds() -> Seeds:
    return Seeds.made_from(os.urandom(8))


@cache
def first_seeds() -> Seeds:
    """Return the seeds of an ordinary run, which stay the same for the life of this process.

    This lets a template start with the right PYTHONHASHSEED before the run has been planned.
    """
    return fresh_seeds()
