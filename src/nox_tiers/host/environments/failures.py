"""Tells whether a step of an install failed because of the project, or of the machine."""

from __future__ import annotations

import re

from nox_tiers.errors import MachineFault, UserError
from nox_tiers.secrets.hiding import HIDDEN

# With these words of pip, uv or git, the install is worth a retry elsewhere.
_MACHINE_TROUBLE = re.compile(
    r"No space left on device|NewConnectionError|ReadTimeoutError|ConnectTimeoutError"
    r"|Connection reset|too many 5\d\d error"
    r"|Request failed after \d+ retries|error sending request|Could not resolve host"
)
# Some private indexes have their token as a folder of the URL.
_URL = re.compile(r"https?://\S+")
_LONG_FOLDER = re.compile(r"(?<=/)[\w=-]{16,}(?=[/,]|$)")


def shows_machine_trouble(output: str) -> bool:
    return bool(_MACHINE_TROUBLE.search(output))


def failed_step(what: str, output: str, remedy: str) -> UserError | MachineFault:
    """Return the error for a program that failed, with the end of its output."""
    output = _URL.sub(lambda url: _LONG_FOLDER.sub(HIDDEN, url[0]), output)
    cause = "\n".join([f"{what}:", *output.splitlines()[-25:]])
    if shows_machine_trouble(cause):
        return MachineFault(f"{cause}\nCheck this machine's disk and network.")
    return UserError(f"{cause}\n{remedy}")
