"""Seeds `random`, NumPy and torch, but never overrides a seed that the project has set.

All processes of a run must collect the same tests, even if their parameters are drawn at random. So
each file is imported under a seed that they share. Tests then draw under a seed that differs
between workers and between runs, and that --reproduce can give them again.
"""

from __future__ import annotations

import importlib.util
import os
import random
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

_WORDS = 624  # A Mersenne Twister's state has this many words, and is renewed after as many draws.
# After this many renewals we stop looking, and assume that the project has seeded the generator.
_MOST_RENEWALS = 500


def _python_follows(module: Any, seed: int) -> bool:
    """Return whether drawing from this seed leads to the present state of `random`."""
    ours, state = random.Random(seed), module.getstate()[1][:_WORDS]
    for _ in range(_MOST_RENEWALS):
        if ours.getstate()[1][:_WORDS] == state:
            return True
        ours.getrandbits(32 * _WORDS)
    return False


def _numpy_follows(module: Any, seed: int) -> bool:
    """Return whether drawing from this seed leads to the present state of `numpy.random`."""
    state = module.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return False
    ours = module.RandomState(seed)
    for _ in range(_MOST_RENEWALS):
        if (ours.get_state()[1] == state["state"]["key"]).all():
            return True
        ours.bytes(4 * _WORDS)
    return False


class _Library(NamedTuple):
    """Says how to seed a library's generator, and how to tell that nobody has reseeded it since."""

    seed: Callable[[Any, int], object]
    follows: Callable[[Any, int], bool]


_LIBRARIES = {
    "random": _Library(lambda module, seed: module.seed(seed), _python_follows),
    "numpy.random": _Library(lambda module, seed: module.seed(seed), _numpy_follows),
    "torch": _Library(
        lambda module, seed: module.default_generator.manual_seed(seed),
        lambda module, seed: module.default_generator.initial_seed() == seed,
    ),
}


class Draws:
    """Seeds the global generators that the project has left unseeded.

    It is also an import hook, so that it can seed a library as soon as that is imported.
    """

    def __init__(self) -> None:
        self._seed = int.from_bytes(os.urandom(4), "little")
        self._ours: dict[str, ModuleType] = {}
        self._projects_state: Any = None
        self._is_finding = False

    def take_over(self) -> None:
        """Start seeding the generators. Call this before any of the project's code is imported."""
        for name in _LIBRARIES.keys() & sys.modules.keys():
            self._seed_library(name, sys.modules[name])
        sys.meta_path.insert(0, self)

    def before_forks(self) -> None:
        """Save a seed that a preloaded module gave to `random`, which Python reseeds in a fork."""
        self.reseed(os.urandom(8))
        if not self._ours.pop("random", None):
            self._projects_state = random.getstate()

    def after_fork(self) -> None:
        """Restore the project's seed, and give this process its own for all other generators."""
        if self._projects_state:
            random.setstate(self._projects_state)
        else:
            self._seed_library("random", random)
        self.reseed(os.urandom(8))

    def reseed(self, *words: object) -> None:
        """Derive a new seed from `words`, for each generator that the project has not seeded."""
        earlier, self._seed = self._seed, zlib.crc32(ascii(words).encode())
        ours, self._ours = self._ours, {}
        for name, module in ours.items():
            # The module may be a mock, or a stand-in that has no generator.
            with suppress(Exception):
                if _LIBRARIES[name].follows(module, earlier):
                    self._seed_library(name, module)

    def let_go(self, seed: str) -> None:
        """Seed the generators for the tests. A library that a test imports later seeds itself."""
        self.reseed(seed)
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def _seed_library(self, name: str, module: ModuleType) -> None:
        with suppress(Exception):
            _LIBRARIES[name].seed(module, self._seed)
            self._ours[name] = module

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        """Arrange for a library to be seeded right after its import.

        Any later would be too late: a file may import it, and then draw from it or seed it.
        """
        if name not in _LIBRARIES or self._is_finding or name in sys.modules:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and isinstance(loader := spec.loader, SourceFileLoader):

            def execute(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                self._seed_library(name, module)

            loader.exec_module = execute  # type: ignore[method-assign]
        return spec


DRAWS = Draws()
