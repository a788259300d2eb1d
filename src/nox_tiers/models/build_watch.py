"""Watches, from inside the builder's process, what a recipe reads.

Python code is watched through audit events, and by wrapping the functions that raise none.
Compiled code is seen only by the files that this process has open or mapped. Inside the checkout,
`built.py` also watches with inotify, which misses no short read and sees child processes too.
"""

from __future__ import annotations

import os
import pathlib
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

from nox_tiers.models.build_callers import Callers
from nox_tiers.models.build_record import FORMAT, BuildRecord, Present, Use

_STARTS_A_PROCESS = ("os.system", "os.exec", "os.posix_spawn", "os.fork")
_SAMPLE_SECONDS = 0.02  # between two looks at the files that this process has open
# Compiled code opens the system's libraries, locales and certificates. They are not model inputs.
_SYSTEM_FOLDERS = ("/etc", "/lib", "/lib64", "/usr/lib", "/usr/lib64")


@dataclass
class Observed:
    """What the builder saw a recipe do."""

    record: BuildRecord
    started_a_process: bool = False
    written: list[str] = field(default_factory=list)  # the files and folders that the recipe made


class BuildWatch:
    """Once started, it notes the paths, variables, processes and connections of this process."""

    def __init__(self, present: Present, draft: Path) -> None:
        self._present, self._draft = present, draft
        self._callers = Callers()
        self._record = BuildRecord(FORMAT)
        self._started_a_process = self._is_finished = False
        self._asked_the_hub = self._read_a_snapshot = False
        self._states: dict[tuple[Use, str], str] = {}
        self._written = {draft, draft.resolve()}
        self._library_files: set[Path] = set()
        self._refs: set[Path] = set()
        self._variables: set[str] = set()
        self._iterated_names: dict[int, object] = {}  # what iterating over os.environ gave, by id
        self._seen_open: set[str] = set()  # real paths, whether Python or compiled code opened them
        self._read_by_compiled_code: list[tuple[Use, str, str]] = []
        self._thread = threading.local()
        self._sampler = threading.Thread(target=self._keep_sampling, daemon=True)
        self._machine_folders = ["/proc/", "/sys/"]
        if sys.prefix != sys.base_prefix and not present.top.is_relative_to(sys.prefix):
            self._machine_folders.append(f"{sys.prefix}/")
        software = (*_SYSTEM_FOLDERS, sys.prefix, sys.base_prefix, *self._callers.library_folders)
        self._software_folders = tuple(f"{os.path.realpath(folder)}/" for folder in software)

    def start(self) -> None:
        sys.addaudithook(self._audit)
        self._wrap_file_queries()
        self._wrap_variables()
        self._sampler.start()

    def finish(self) -> Observed:
        self._is_finished = True
        self._sampler.join()
        self._sample_open_files()
        record, present = self._record, self._present
        for module in list(sys.modules.values()):
            # Compiled modules are loaded without an `open` event. The module's `__dict__` is read
            # directly, because asking a lazy module for an attribute would load it.
            if issubclass(type(module), ModuleType):
                file = object.__getattribute__(module, "__dict__").get("__file__")
                if isinstance(file, str) and file.endswith(".so"):
                    self._use("content", file)
        # Starting a process by `spawn` raises no audit event.
        if any(name.startswith("multiprocessing.popen_") for name in sys.modules):
            self._started_a_process = True
        for use, name, state in self._read_by_compiled_code:
            if (present.root / name).exists():  # otherwise it was a temporary file
                self._states.setdefault((use, name), state)
        self._note_distributions()
        self._note_refs()
        if self._started_a_process:
            record.read_every_variable = True
            self._note("tree", present.top)
        record.paths = [(use, name, state) for (use, name), state in self._states.items()]
        record.variables = sorted(self._variables - {"_"})  # the shell sets `_` for each command
        return Observed(record, self._started_a_process, sorted(map(str, self._written)))

    def _note_distributions(self) -> None:
        """Record each installed package of which the recipe read a file."""
        unowned = set(map(str, self._library_files))
        for name, metadata in self._present.installed.items():
            files = {f"{metadata.parent}/{file}" for file, _ in self._present.files_of(name)}
            if self._started_a_process or not files.isdisjoint(unowned):
                self._record.distributions[name] = self._present.distribution(name)
            unowned -= files
        # A file of no package was put there by hand, or by the system's package manager.
        for file in map(Path, sorted(unowned)):
            if file.is_file() and not file.parent.name.endswith(".dist-info"):
                self._note("content", file)

    def _note_refs(self) -> None:
        """Record each branch or tag by which the recipe loaded a model, since those can move."""
        refs = sorted(filter(Path.is_file, self._refs))
        if self._asked_the_hub and not refs and not self._read_a_snapshot:
            self._record.unknown = "it uses the hub without its cache, so no commit is known"
        for ref in refs:
            self._note("content", ref)
            folder, _, *branch = ref.relative_to(self._present.cache).parts
            kind, *name = folder.split("--")
            if self._asked_the_hub and kind == "models":
                self._record.branches.append(("/".join(name), "/".join(branch), ref.read_text()))
            elif self._asked_the_hub:
                self._record.unknown = f"it fetches {'/'.join(name)} without naming a commit"

    # These methods handle what the recipe does.

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._handle(self._opened, arguments[0], arguments[2])
        elif event == "os.listdir":
            self._handle(self._listed, arguments[0])
        elif event == "os.scandir":
            self._handle(self._scanned, arguments[0])
        elif event == "sqlite3.connect":
            self._handle(self._opened_database, arguments[0])
        elif event == "tempfile.mkdtemp":
            self._handle(self._wrote, _absolute(arguments[0]))
        elif event == "subprocess.Popen":
            self._handle(self._started, arguments[1])
        elif event in _STARTS_A_PROCESS:
            self._handle(self._started, arguments[:1])
        elif event == "socket.connect":
            self._handle(self._connected, arguments[1])

    def _handle(self, handler: Callable[..., None], *arguments: object) -> None:
        """Call a handler, and ignore the events that the handler itself causes."""
        if self._is_finished or getattr(self._thread, "is_handling", False):
            return
        self._thread.is_handling = True
        try:
            handler(*arguments)
        finally:
            self._thread.is_handling = False

    def _opened(self, file: Any, flags: int) -> None:
        if isinstance(file, int):
            return
        path = _absolute(file)
        self._seen_open.add(os.path.realpath(path))
        if flags & (os.O_TRUNC | os.O_EXCL):
            self._wrote(path)
        elif path.parent.name == "__pycache__":
            callers = self._callers
            if not str(path).startswith((*callers.library_folders, *callers.python_folders)):
                # Python trusts a .pyc whose source has the same size and time, so it could run
                # other code than we record. This error makes it read the source instead.
                raise FileNotFoundError(path)
            self._use("content", path.parents[1] / f"{path.name.partition('.')[0]}.py")
        # rmtree opens each folder by its bare name, which would seem to be in the working folder.
        elif flags & os.O_ACCMODE != os.O_WRONLY and not self._callers.is_rmtree():
            self._use("content", path)

    def _wrote(self, path: Path) -> None:
        self._written.update((path, path.parent.resolve() / path.name))
        if path.is_relative_to(self._draft):  # the inputs of this file may still be open
            self._sample_open_files()

    def _opened_database(self, database: Any) -> None:
        if not isinstance(database, str | bytes | os.PathLike):
            return
        name = os.fsdecode(database)
        if name.startswith("file:"):
            name = unquote(urlsplit(name).path)
        if name not in ("", ":memory:"):
            self._seen_open.add(os.path.realpath(name))
            self._use("content", name)
            self._use("content", f"{os.path.realpath(name)}-wal")  # it has the latest changes

    def _listed(self, folder: Any) -> None:
        if not isinstance(folder, int):
            self._use("modules" if self._callers.is_import() else "listing", folder or ".")

    def _scanned(self, folder: Any) -> None:
        self._listed(folder)
        # The caller may go on to call `stat` on any entry, which cannot be watched.
        if not isinstance(folder, int) and self._callers.is_direct():
            with suppress(OSError):
                for entry in _absolute(folder or ".").iterdir():
                    self._use("status", entry)

    def _queried(self, function: str, file: Any) -> None:
        if isinstance(file, str | bytes | os.PathLike):
            self._use("existence" if function == "access" else self._callers.use_of_stat(), file)

    def _started(self, command: Any) -> None:
        if self._callers.is_probing_the_machine():
            return
        self._started_a_process = True
        arguments = [command] if isinstance(command, str | bytes | os.PathLike) else command
        for argument in map(os.fsdecode, arguments):
            for word in filter(os.path.isfile, {argument, *argument.split()}):
                self._use("content", word)

    def _connected(self, address: object) -> None:
        if self._callers.is_hub():
            self._asked_the_hub = True
        elif isinstance(address, tuple):
            self._record.unknown = "it uses the network, and what it gets there may have changed"

    def _keep_sampling(self) -> None:
        while not self._is_finished:
            self._handle(self._sample_open_files)
            time.sleep(_SAMPLE_SECONDS)

    def _sample_open_files(self) -> None:
        """Note the files that compiled code has open or mapped at this moment."""
        for file in _open_files() - self._seen_open:
            self._seen_open.add(file)
            path = Path(file)
            in_checkout = path.is_relative_to(self._present.top)
            if not in_checkout and file.startswith(self._software_folders):
                continue
            # A file outside may be a huge library. Its size and time are quick to check, and are
            # the same from every checkout.
            use: Use = "content" if in_checkout else "status"
            if path.is_file() and self._triage(use, path):
                name = self._present.name_of(path)
                self._read_by_compiled_code.append((use, name, self._present.state(use, name)))

    # These methods decide which paths go into the record.

    def _use(self, use: Use, file: Any) -> None:
        path = _absolute(file)
        if self._triage(use, path) and (
            path.is_relative_to(self._present.top) or self._matters_outside_checkout(use)
        ):
            self._note(use, path)

    def _triage(self, use: Use, path: Path) -> bool:
        """Return whether a path is an ordinary input, which needs its own entry in the record.

        A file of a library or of the hub's cache is not. It is only remembered here, and `finish`
        records the package or the branch that it belongs to.
        """
        text = f"{path}/"
        if text.startswith(self._callers.library_folders):
            if use == "content":
                self._library_files.add(path)
            return False
        if text.startswith((*self._callers.python_folders, *self._machine_folders)):
            return False
        if not self._written.isdisjoint([path, *path.parents]):
            return False
        real_path = path.parent.resolve() / path.name
        if not real_path.is_relative_to(self._present.cache):
            return True
        # Only refs/ can change. All else in the cache is named after its commit or its content.
        subfolder = real_path.relative_to(self._present.cache).parts[1:2]
        if subfolder == ("refs",):
            self._refs.add(real_path)
        elif use == "content" and subfolder == ("snapshots",):
            self._read_a_snapshot = True
        return False

    def _matters_outside_checkout(self, use: Use) -> bool:
        """Return whether this use of a path outside the checkout can affect the model.

        Three kinds cannot: a library's check for a tool or a file, Python's search for modules, and
        huggingface_hub's reading of its own settings, such as its token.
        """
        if use in ("existence", "size", "status"):
            return not self._callers.is_library()
        return use != "modules" and not self._callers.is_hub()

    def _note(self, use: Use, path: Path) -> None:
        """Record the path's state at once, so that an edit during the build counts as a change."""
        name = self._present.name_of(path)
        self._states.setdefault((use, name), self._present.state(use, name))

    # These methods wrap the functions for which Python raises no audit event.

    def _wrap_file_queries(self) -> None:
        for name in ("stat", "lstat", "access"):
            original = getattr(os, name)
            wrapped = self._wrapped_query(name, original)
            setattr(os, name, wrapped)
            for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in supporting:
                    supporting.add(wrapped)
        # In Python 3.10, pathlib keeps its own reference to os.stat.
        if accessor := getattr(pathlib, "_NormalAccessor", None):
            accessor.stat = staticmethod(os.stat)

    def _wrapped_query(self, name: str, function: Callable[..., object]) -> Callable[..., object]:
        def wrapped(path: object, *arguments: object, **options: object) -> object:
            if options.get("dir_fd") is None:
                self._handle(self._queried, name, path)
            return function(path, *arguments, **options)

        return wrapped

    def _wrap_variables(self) -> None:
        environ: Any = type(os.environ)
        get, iterate = environ.__getitem__, environ.__iter__

        def wrapped_get(variables: object, name: object) -> object:
            self._handle(self._read_variable, name)
            return get(variables, name)

        def wrapped_iterate(variables: object) -> Iterator[object]:
            names = list(iterate(variables))
            self._handle(self._iterated_variables, names)
            return iter(names)

        environ.__getitem__, environ.__iter__ = wrapped_get, wrapped_iterate

    def _read_variable(self, name: object) -> None:
        # A name that came from iterating, as in `os.environ.copy()`, was not asked for by name.
        if not isinstance(name, str | bytes) or id(name) in self._iterated_names:
            return
        # The variables of huggingface_hub say how to reach the hub, and not what to get there.
        if not self._callers.is_hub():
            self._variables.add(os.fsdecode(name))

    def _iterated_variables(self, names: list[Any]) -> None:
        # Remember these very string objects, so that `_read_variable` can tell a copy of the
        # environment from a request by name. Python has only one object for each one-letter string,
        # so such a name cannot be told apart, and always counts as requested.
        self._iterated_names.update((id(name), name) for name in names if len(name) > 1)
        if not self._callers.is_probing_the_machine():
            self._record.read_every_variable = True


def _absolute(file: Any) -> Path:
    return Path(os.path.abspath(os.fsdecode(file)))  # noqa: PTH100


def _open_files() -> set[str]:
    """Return the paths that this process has mapped or open for reading. Only Linux tells."""
    paths = set()
    with suppress(OSError):
        for mapping in Path("/proc/self/maps").read_bytes().splitlines():
            paths.add(os.fsdecode(mapping.split(maxsplit=5)[-1]))
        for descriptor in Path("/proc/self/fd").iterdir():
            with suppress(OSError):  # it has just been closed
                # Standard output and standard error are the caller's log.
                if int(descriptor.name) > 2 and descriptor.lstat().st_mode & stat.S_IRUSR:
                    paths.add(str(descriptor.readlink()))
    return {path for path in paths if path.startswith("/")}
