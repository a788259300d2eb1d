"""Copying a child's output into its log, with secrets hidden before they are written."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from nox_tiers.secrets.sharing import SharedSecrets

_BLOCK = 1 << 20


class LogCopy:
    """Follows the temporary file that a child writes to, and appends what is new to its log."""

    def __init__(self, output: int, log: str, shared: SharedSecrets) -> None:
        self._output, self._log, self._shared = output, Path(log), shared
        self._copied, self._last_bytes = 0, b""

    def copy_some(self, *, ended: bool = False) -> bool:
        """Copy up to one block of new output, and return whether more may be waiting.

        Until the child has `ended`, text that could be the start of a secret is kept back.
        """
        with suppress(OSError):  # the disk is full, or the output is a terminal
            known = len(self._last_bytes)
            if os.pread(self._output, known, self._copied - known) != self._last_bytes:
                self._copied, self._last_bytes = 0, b""  # `> /dev/stderr` has emptied the file
            block = os.pread(self._output, _BLOCK, self._copied)
            is_full, text = len(block) == _BLOCK, block.decode(errors="surrogateescape")
            # Learn new secrets after the read, so that every secret in this block is known.
            self._shared.catch_up()
            secrets = self._shared.secrets
            if is_full:
                text = secrets.without_open_end(text) or text
            elif not ended:
                text = secrets.without_open_end(text)
            if text:
                copied = text.encode(errors="surrogateescape")
                self._copied, self._last_bytes = self._copied + len(copied), copied[-64:]
                with self._log.open("ab") as log:
                    log.write(secrets.hide(text).encode(errors="surrogateescape"))
            return is_full
        return False

    def rename(self, log: str) -> None:
        with suppress(OSError):
            self._log.rename(log)
        self._log = Path(log)

    def copy_the_rest(self) -> None:
        while self.copy_some(ended=True):
            pass
