"""The value that each source of advice gives to `advise`. Its fields are the tool's JSON."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

LEAST_SECONDS = 15  # Saving less than this in each run is not worth a person's time.


@dataclass(frozen=True)
class Advice:
    """One finding, with the edit that it calls for and what that saves."""

    kind: Literal["move", "include", "swap", "memory", "auto", "flaky", "polluted", "slower"]
    minutes: float  # The edit saves this many in each run.
    measure: Literal["wall-clock", "machine", "device", "test"]  # This is the kind of minutes.
    finding: str
    edit: str
    tests: tuple[str, ...] = ()

    @property
    def saves_much(self) -> bool:
        return self.minutes * 60 >= LEAST_SECONDS

    @property
    def is_worthwhile(self) -> bool:
        """Whether to show this advice. A failure or a broken budget matters whatever it costs.

        Advice with no minutes is about a risk, or about a saving that no run has measured yet.
        """
        return self.saves_much or not self.minutes or self.kind in ("move", "flaky", "polluted")
