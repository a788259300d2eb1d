"""The recorder, which logs the first use of each function and file in a process.

nox_tiers.pth starts it in every Python that has NOX_TIERS_USAGE, however that was started. It hears
of calls through calls.py, and of files and processes through an audit hook. coverage.py would not
do: it loses the data of a killed process, and it sees neither files nor functions that are only
read.
"""

from __future__ import annotations

import atexit
import os
import sys
from _thread import get_ident
from posix import O_ACCMODE, O_WRONLY, getcwd

from nox_tiers.usage.tracing import children, dynamo, log
from nox_tiers.usage.tracing.calls import Calls
from nox_tiers.usage.tracing.log import BLIND, CODE, INNER, OPENED, READ, LogWriter, Thing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import CodeType, FrameType
    from typing import Any

_HERE = __file__.rpartition("/")[0]
_INSPECT = f"{os.__file__.rpartition('/')[0]}/inspect.py"
_MOST_CALLS = 16  # The callers of a function are logged for only this many calls in one stretch.
# These modules read a .py file, or list a folder, only to find code, run it or show a traceback.
_ONLY_RUN = (
    *("importlib._bootstrap", "_frozen_importlib", "runpy", "zipimport", "linecache"),
    *("importlib.metadata", "importlib_metadata", "pkg_resources"),
)
_TOOLS = ("_pytest.", "pluggy.", "coverage.", "nox_tiers.")
_ASK_THE_SYSTEM = ("platform", "ctypes.util", "uuid")  # These start `uname` and the like.
_KEEP_FILES = ("linecache", "gettext", "mimetypes", "filecmp", "zoneinfo")  # These have caches.
# These open a file on behalf of their caller.
_PASS_THROUGH = ("pathlib", "tokenize", "codecs", "glob", "os")

_recorder: Recorder | None = None


def start() -> Recorder | None:
    """Start this process's recorder, if the variable asks for one, and return it."""
    global _recorder
    if not _recorder and (path := os.environ.get(log.VARIABLE)):
        try:
            _recorder = Recorder(path)
        except (OSError, StopIteration):
            # The log then lacks our first entry, which shows as a gap in the record.
            pass
    return _recorder


class Recorder:
    """Logs each function or file that this process uses, once for each caller in each test."""

    def __init__(self, path: str) -> None:
        with open(f"{path.rpartition('/')[0]}/{log.PACKAGES}", "rb") as file:
            self._packages = frozenset(os.fsdecode(file.read()).split("/"))
        ours = _HERE if "nox_tiers" in self._packages else _HERE.rsplit("/", 2)[0]
        python = os.__file__.rpartition("/")[0], f"{sys.prefix}/bin", ours
        self._elsewhere = tuple(f"{folder}/" for folder in (*python, "/proc", "/sys", "/dev"))
        self._ours = f"{ours}/"
        self._libraries: set[object] = set()
        self._seen: set[object] = set()
        self._counts: dict[object, int] = {}  # This counts each function's calls.
        self._busy: set[int] = set()  # These threads are inside a handler.
        self._log = LogWriter(path, log.STARTED, *children.own_digests())
        # This is set once torch.compile has been told to skip the recorder.
        self._is_hidden = False
        self._calls = Calls(self._called, self._libraries, self.blind)
        self._handlers: dict[str, Callable[..., None]] = {
            **self._calls.handlers(),
            "open": self._opened,
            "os.listdir": self._listed,
            "os.scandir": self._listed,
            "sqlite3.connect": self._opened,
            "object.__getattr__": self._looked_into,
            "subprocess.Popen": self._executed,
            "os.fork": self._forking,
            "os.system": self._started,
            "os.exec": self._replaced,
            "os.posix_spawn": self._spawned,
        }
        sys.addaudithook(self._audit)
        atexit.register(self._stop)
        self._calls.again()
        os.register_at_fork(after_in_child=lambda: self._begin(self._log.path, log.FORKED))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in self._handlers and (thread := get_ident()) not in self._busy:
            self._busy.add(thread)
            try:
                self._handlers[event](*arguments)
            except Exception as error:  # An error of ours must not fail the test.
                self.blind(f"the recorder met a {type(error).__name__}")
            finally:
                self._busy.discard(thread)

    def _stop(self) -> None:
        """Stop at exit, since Python is about to empty all modules and run finalizers meanwhile."""
        self._handlers = {}
        self._calls.stop()

    def _begin(self, path: str, how: str) -> None:
        self._log = LogWriter(path, how)
        self._seen.clear()
        self._counts.clear()
        self._calls.again()

    def lead(self, path: str) -> None:
        """Begin a new log, which this process's descendants share."""
        os.environ[log.VARIABLE] = path
        self._begin(path, log.LEADS)

    def cut(self, label: str) -> None:
        """End a stretch, such as a test. What is used after this is logged anew."""
        for thread, frame in sys._current_frames().items():
            if thread != get_ident():
                # A server's loop is called only once, but serves many tests.
                for running in _stack(frame):
                    self._called(running)
        if not self._handlers:
            self.blind("Python's exit handlers were run early")
        self._log.add(log.CUT, label)
        self._seen.clear()
        self._counts.clear()
        self._log.flush()
        self._calls.again()

    def blind(self, why: str) -> None:
        """Log that something may have gone unseen, so that the test runs on any change."""
        self._use((BLIND, 0, why), None)

    def _is_library(self, path: str) -> bool:
        _, is_installed, inside = path.rpartition("-packages/")
        if is_installed:
            return inside.partition("/")[0].removesuffix(".py") not in self._packages
        return path.startswith(self._elsewhere)

    def _thing_of(self, code: CodeType, names: dict[str, Any]) -> Thing | None:
        """Return what to log for code whose globals are `names`, or None for a library's."""
        path, home = code.co_filename, names.get("__file__")
        if not isinstance(home, str):
            home = ""
        elif self._is_library(home):
            # `_called` must keep hearing of the functions of inspect.
            if home != _INSPECT and home not in self._libraries:
                self._libraries.add(home)
                if "-packages/" in home and not home.startswith(self._ours):
                    self._log.use((log.LIBRARY, 0, home), None)
            return None
        if path.startswith("<"):
            # Of code that has no file, only that of `python -c` is logged, since it may use any
            # name. multiprocessing starts its processes with `-c` too, but that line uses none.
            is_main = code.co_name == "<module>" and names.get("__name__") == "__main__"
            is_own = is_main and not home and "multiprocessing." not in " ".join(code.co_names[:1])
            return (CODE, 0, path) if is_own else None
        if home.endswith("/" + path.rpartition("/")[2]):
            path = home  # pytest's cached code keeps the old path of a checkout that has moved.
        if self._is_library(path):
            return None
        if code.co_name == "<module>":
            return CODE, 0, _absolute(path)
        return INNER if code.co_name[0] == "<" else CODE, code.co_firstlineno, _absolute(path)

    def _called(self, frame: FrameType) -> bool:
        """Log a call, and return whether further calls of this function are of interest."""
        code = frame.f_code
        key = code.co_firstlineno, code.co_name, code.co_filename
        if (count := self._counts.get(key, 0)) >= _MOST_CALLS:
            return False
        try:
            if not self._is_hidden and dynamo.FOLDER in key[2]:
                self._is_hidden = True
                dynamo.hide(*self._calls.entries, self._audit)
            if key[1:] == ("findsource", _INSPECT):
                self._asked_for_source(frame.f_locals.get("object"), frame.f_back)
                return True
            thing = self._thing_of(code, frame.f_globals)
            self._counts[key] = count + 1 if thing else _MOST_CALLS
            if thing:
                self._use(thing, frame.f_back)
            if thing and count + 1 == _MOST_CALLS:
                self._use((log.BUSY, *thing[1:]), None)
            if thing and key[1] == "<module>":
                self._use((log.NAMED, 0, f"{thing[2]}\n{_module_of(frame)}"), None)
        except Exception as error:  # An error of ours must not fail the test.
            self.blind(f"the recorder met a {type(error).__name__}")
        return True

    def _asked_for_source(self, owner: Any, asker: FrameType | None) -> None:
        """Log a call of `inspect.getsource`, which opens no file if linecache has the text."""
        asker = next((frame for frame in _stack(asker) if _module_of(frame) != "inspect"), None)
        if not asker or _module_of(asker).startswith(_TOOLS):
            return
        function = getattr(owner, "__func__", owner)
        if isinstance(function, type(start)):
            thing = self._thing_of(function.__code__, function.__globals__)
            if thing and thing[0] == CODE:
                self._use((READ, *thing[1:]), asker)
        elif isinstance(owner, (type, type(sys))):
            module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
            if (file := getattr(module, "__file__", None)) and not self._is_library(file):
                self._use((OPENED, 0, file), asker)

    def _nearest(self, frame: FrameType | None) -> Thing | None:
        """Return the innermost function of the project on this frame's stack."""
        for caller in _stack(frame):
            if caller.f_globals.get("__file__") in self._libraries:
                continue
            if thing := self._thing_of(caller.f_code, caller.f_globals):
                return thing
        return None

    def _use(self, thing: Thing, frame: FrameType | None) -> None:
        caller = self._nearest(frame)
        if (thing, caller) not in self._seen or thing[0] == log.PYTHON:
            self._seen.add((thing, caller))
            self._log.use(thing, caller)

    def _opened(self, file: Any, _mode: object = None, flags: int = 0) -> None:
        frame = sys._getframe(1).f_back
        if isinstance(file, int):
            # multiprocessing's `spawn` has no audit event, except for opening the pipe to the new
            # process.
            if frame and _module_of(frame).startswith("multiprocessing.popen_"):
                self._forking()
                if log.VARIABLE not in os.environ:
                    self.blind(f"a process was spawned without {log.VARIABLE}")
            return
        # rmtree opens each folder by its bare name, which would seem to be in the working folder.
        if flags & O_ACCMODE == O_WRONLY or (frame and "rmtree" in frame.f_code.co_name):
            return
        path = _absolute(os.fsdecode(file))
        if path.endswith(".pyc") or self._is_library(path):
            return
        if not path.endswith(".py"):
            self._use((log.KEPT if self._may_keep(frame) else OPENED, 0, path), frame)
        elif _is_for_data(frame):
            self._use((OPENED, 0, path), frame)

    def _may_keep(self, opener: FrameType | None) -> bool:
        """Return whether a file is opened by a library that may have a cache of its own.

        The project's own caches are found later, in its code (usage/carrying.py).
        """
        for frame in _stack(opener):
            module, file = _module_of(frame), frame.f_globals.get("__file__")
            if module.startswith(_TOOLS) or self._thing_of(frame.f_code, frame.f_globals):
                return False
            if module in _KEEP_FILES or "-packages/" in str(file):
                return True
        return False

    def _listed(self, folder: Any) -> None:
        frame = sys._getframe(1).f_back
        if not isinstance(folder, int) and _is_for_data(frame):
            path = _absolute(os.fsdecode(folder or "."))
            if not self._is_library(f"{path}/"):
                self._use((log.LISTED, 0, path), frame)

    def _looked_into(self, owner: Any, attribute: str) -> None:
        """Log a read of `__code__`: Triton, numba and torch.compile run functions without calls."""
        if attribute != "__code__" or owner.__globals__.get("__file__") in self._libraries:
            return
        frame = sys._getframe(1).f_back
        thing = self._thing_of(owner.__code__, owner.__globals__)
        if thing and thing[0] == CODE and (kind := _purpose_of(frame)):
            self._use((kind, *thing[1:]), frame)

    def _forking(self) -> None:
        self._use((log.COPY, 0, ""), sys._getframe())

    def _started(self, command: Any, cwd: Any = None, env: Any = None) -> None:
        if any(_module_of(frame) in _ASK_THE_SYSTEM for frame in _stack(sys._getframe())):
            return
        folder = _absolute(os.fsdecode(cwd or "."))
        for thing in children.things_of(command, folder, env):
            self._use(thing, sys._getframe())

    def _executed(self, program: Any, command: Any, cwd: Any, env: Any) -> None:
        # The command's first word may be any name.
        self._started([program, *command[1:]], cwd, env)

    def _replaced(self, program: Any, command: Any, env: Any) -> None:
        if os.access(program, os.X_OK):  # execvp tries each folder of the PATH in turn.
            self._executed(program, command, None, env)

    def _spawned(self, program: Any, command: Any, env: Any) -> None:
        # subprocess has raised an event of its own.
        if _module_of(sys._getframe(2)) != "subprocess":
            self._executed(program, command, None, env)


def _absolute(path: str) -> str:
    return path if path.startswith("/") else f"{getcwd()}/{path}"


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_for_data(opener: FrameType | None) -> bool:
    """Return whether a file or folder is read as data, and not just to find or run code."""
    for frame in _stack(opener):
        module = _module_of(frame)
        # A loader reads both code and a package's data.
        if module.partition(".")[0] not in _PASS_THROUGH and frame.f_code.co_name != "get_data":
            return not module.startswith((*_ONLY_RUN, *_TOOLS))
    return False


def _purpose_of(reader: FrameType | None) -> str:
    """Return the kind of entry for a read of `__code__`, or "" if no test can see the result."""
    # Plugins and `mock.patch` ask of every test whether it is a coroutine. That reads no signature.
    if reader and reader.f_code.co_name == "_has_code_flag":
        return ""
    for depth, frame in enumerate(_stack(reader)):
        if (module := _module_of(frame)) != "inspect":
            # `typing.overload` only asks for the function's line.
            if module.startswith(_TOOLS) or module == "typing":
                return ""
            return log.SIGNED if depth else READ
    return ""
