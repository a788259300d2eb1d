"""Tells from the call stack whose code is at work in a build: the project's or a library's.

Libraries do many things that have no bearing on a model, such as looking for a compiler as they
are imported. `build_watch` uses this to keep those out of a build's record.
"""

from __future__ import annotations

import sys
import sysconfig
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Literal

from nox_tiers.models.build_record import Use, library_folders

_MODULE_FINDERS = ("importlib._bootstrap", "_frozen_importlib", "importlib.metadata")
# These modules start programs only to learn what kind of machine this is.
_MACHINE_PROBES = ("platform", "ctypes.util", "uuid")
_OUR_FOLDER = f"{Path(__file__).parents[1]}/"
_WATCHER = "nox_tiers.models.build_"


class Callers:
    """Each method answers for the call that the current thread is making."""

    def __init__(self) -> None:
        self.library_folders = tuple(f"{folder}/" for folder in library_folders())
        self.python_folders = (f"{sysconfig.get_path('stdlib')}/", _OUR_FOLDER)

    def is_library(self) -> bool:
        """Return whether an installed library makes the call, and not the project's own code."""
        return bool(self._library_frames())

    def is_hub(self) -> bool:
        packages = (_module_of(frame).partition(".")[0] for frame in self._library_frames())
        return "huggingface_hub" in packages

    def is_import(self) -> bool:
        return any(_module_of(frame).startswith(_MODULE_FINDERS) for frame in self._python_frames())

    def is_direct(self) -> bool:
        """Return whether the call was made directly, and not by a helper such as `os.walk`."""
        return not self._python_frames()

    def is_probing_the_machine(self) -> bool:
        """Return whether a library is only finding out about the machine, as many do on import."""
        return (
            self.is_hub()
            or any(frame.f_code.co_name == "<module>" for frame in self._library_frames())
            or any(_module_of(frame) in _MACHINE_PROBES for frame in self._python_frames())
        )

    def is_rmtree(self) -> bool:
        return any(
            "rmtree" in frame.f_code.co_name and _module_of(frame) == "shutil" for frame in _stack()
        )

    def use_of_stat(self) -> Use:
        """Return how much the caller learns from a call of `os.stat`."""
        for frame in self._python_frames():
            function = frame.f_code.co_name
            if function == "getsize":
                return "size"
            if function in ("getmtime", "getctime", "getatime"):
                return "status"
            # Path.stat and Path.lstat hand the whole result to their caller. Any other helper, such
            # as `exists` or `is_dir`, is taken to tell only what is there.
            if function not in ("stat", "lstat"):
                return "existence"
        return "status"

    def _python_frames(self) -> list[FrameType]:
        """Return the standard library's frames through which the call came, innermost first."""
        frames = []
        for frame in takewhile(lambda frame: self._author_of(frame) == "python", _stack()):
            frames.append(frame)
            if frame.f_code.co_name == "<module>":  # the frames beyond it only import that module
                break
        return frames

    def _library_frames(self) -> list[FrameType]:
        """Return the frames of installed libraries between the project's code and the call."""
        frames = takewhile(lambda frame: self._author_of(frame) != "project", _stack())
        return [frame for frame in frames if self._author_of(frame) == "library"]

    def _author_of(self, frame: FrameType) -> Literal["python", "library", "project"]:
        """Return whose code a frame runs. Ours counts as Python's, wherever it is installed."""
        file = frame.f_code.co_filename
        if file.startswith(self.library_folders) and not file.startswith(_OUR_FOLDER):
            return "library"
        return "python" if file.startswith(("<", *self.python_folders)) else "project"


def _stack() -> Iterator[FrameType]:
    """Yield the current thread's frames, innermost first, without those that do the watching."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not _module_of(frame).startswith(_WATCHER):
            yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
