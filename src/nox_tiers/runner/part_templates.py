"""The template that a part's pytest processes are forked from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

from nox_tiers.processes.launcher import Template
from nox_tiers.records.messages import StalePreload


class PartTemplates:
    """It changes when a preloaded module proves not to be what plain pytest would import."""

    def __init__(
        self,
        with_preload: Callable[[Sequence[str]], AbstractContextManager[Template]],
        preload: Sequence[str],
        note: Callable[[str], None],
    ) -> None:
        self._with_preload, self._preload, self._note = with_preload, preload, note
        self._in_use = ExitStack()
        self.current = self._in_use.enter_context(with_preload(preload))

    def do_without(self, stale: StalePreload) -> None:
        if stale.module in self._preload:
            self._preload = tuple(each for each in self._preload if each != stale.module)
            self.current = self._in_use.enter_context(self._with_preload(self._preload))
            why = f"importing {stale.module} {stale.reason}"
            self._note(f"workers start cold, without preload: {why}")

    def close(self) -> None:
        self._in_use.close()
