"""Makes a build say so if `pipeline` or the verdict ends without having done its work.

Buildkite's agent takes empty input for an empty pipeline, and its shell has no pipefail. So
if `pipeline` fails, `nox -s pipeline | buildkite-agent pipeline upload` would pass, and the build
with it. To prevent that, a pipeline of one failing step is printed. This works for any failure
after the noxfile has called `register()`. Before that call, no code of ours is running.
"""

from __future__ import annotations

import atexit
import json
import os
from collections.abc import Collection
from contextlib import suppress

from nox_tiers.errors import MachineFault

_NO_PIPELINE = "the pipeline could not be written, so no test has run"
_NO_VERDICT = "this build has no verdict"


def names_a_service(arguments: Collection[str]) -> bool:
    """Return whether a command line has an option such as --buildkite."""
    from nox_tiers.ci.services import SERVICES

    return any(f"--{name}" in arguments for name in SERVICES)


class Breakdown:
    """Reports a failure of `pipeline` or `report` at exit, unless `avert` is called first."""

    def __init__(self, tool: str, arguments: Collection[str]) -> None:
        # The import is done now, since some modules cannot be imported while Python exits.
        from nox_tiers.ci.services import SERVICES, find_service

        self.tool = tool
        self._service = find_service(os.environ, in_a_step=False)
        other_outputs = {"--upload", *(f"--{name}" for name in SERVICES if name != "buildkite")}
        self._is_piped_to_agent = (
            tool == "pipeline"
            and self._service is SERVICES["buildkite"]
            and other_outputs.isdisjoint(arguments)
        )
        self._move, self._cause = "Fix", "See the log of its step."
        atexit.register(self._announce)

    def explain(self, cause: str, *, may_pass: bool = False) -> None:
        """Set the cause to report. `may_pass` says that a retry may succeed."""
        self._move = "Retry" if may_pass else "Fix"
        self._cause = cause

    def avert(self) -> None:
        """Report nothing, since the tool has done its work."""
        atexit.unregister(self._announce)

    def _announce(self) -> None:
        from nox_tiers.ci.markup import html
        from nox_tiers.terminal_text import one_line

        if not (service := self._service):
            return
        if self._is_piped_to_agent:
            print(_failing_pipeline(), flush=True)
        what = _NO_PIPELINE if self.tool == "pipeline" else _NO_VERDICT
        # A line that ends in a colon only introduces the next, which names the place.
        first, _, rest = self._cause.replace(":\n", ": ", 1).partition("\n")
        line = one_line(f"{self._move}: {what}. {first}", 1000)
        page = html("<p><strong>{}</strong></p>", line) + "\n"
        if rest:
            page += "\n" + html("<pre>{}</pre>", rest[:20_000]) + "\n"
        with suppress(MachineFault):
            service.publish_breakdown(page)


def _failing_pipeline() -> str:
    """Return a pipeline of one step that fails.

    It quotes nothing from the project, since that might contain a secret or break the upload.
    """
    step: dict[str, object] = {
        "label": "nox-tiers: no pipeline",
        "command": f"echo 'nox-tiers: {_NO_PIPELINE}; see the log of the upload.'; exit 1",
        "depends_on": [],
    }
    if queue := os.environ.get("BUILDKITE_AGENT_META_DATA_QUEUE"):
        step["agents"] = {"queue": queue}
    return json.dumps({"steps": [step]})
