"""Starts the real nox, and its templates, as forks of Pythons that have done their imports.

Most of a short run's time goes into starting Python and importing: once in nox, and again in the
template, which imports pytest. A fork skips that. It is otherwise like `python -m MODULE`, with its
own session, folder, variables and files. Wherever a fork could behave differently, a new Python
takes its place.

Two things differ all the same, so a test of either must ask for `cold=True`: a template is not the
child of its nox, and every run draws the same hash seed.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import inspect
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cache
from types import SimpleNamespace

NOX, TEMPLATE = "nox", "nox_tiers.host.processes.template"
TAG = "STARTED_BY_TEST"  # This variable has 32 characters that say which project a process is of.
# Python reads the variables that begin like this as it starts, so a fork cannot change them.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ", "NOX_TIERS_USAGE", "COV")
_HASH_SEED = "0"  # The tools that only collect tests give this one to their templates.


class Fork:
    """A process in a session of its own, with as much of `subprocess.Popen` as we need."""

    def __init__(self, command, *, cwd, env, stdin, stdout, stderr, pass_fds=()):
        """`command` is `python -m` with NOX or TEMPLATE, and the three streams are open files."""
        self._command, self._status = command, None
        ours, theirs = socket.socketpair()
        files = [file.fileno() for file in (theirs, stdin, stdout, stderr)]
        with ours, theirs:
            socket.send_fds(_server(command[2]).socket, [b"."], [*files, *pass_fds])
            request = [command, str(cwd), env, [0, 1, 2, *pass_fds]]
            ours.sendall(json.dumps(request).encode() + b"\n")
            self._answers = ours.dup()
        self.pid = self._answer()

    def _answer(self):
        return int(self._answers.recv(8, socket.MSG_WAITALL))

    def _status_within(self, seconds):
        if self._status is None and select.select([self._answers], [], [], seconds)[0]:
            self._status = self._answer()
            self._answers.close()
        return self._status

    def poll(self):
        return self._status_within(0)

    def wait(self, timeout=None):
        if self._status_within(timeout) is None:
            raise subprocess.TimeoutExpired(self._command, timeout)
        return self._status

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def _server(module):
    """Start the Python that is forked for this module. It ends when its socket is closed."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env[TAG] = "-" * 32
    if module == TEMPLATE:  # nox gives these to a template, unless the shell has set them.
        env = {"PYTHONFAULTHANDLER": "1", "PYTHONHASHSEED": _HASH_SEED} | env
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, __file__, module]
        process = subprocess.Popen(command, env=env, stdin=theirs, stdout=subprocess.DEVNULL)
    return SimpleNamespace(socket=ours, process=process)


# All that follows runs in a server, or in its forks.


def _import_for_nox():
    _server(TEMPLATE)
    for module in ("nox.tasks", "nox_tiers.cli.run", "nox_tiers.cli.sessions"):
        importlib.import_module(module)
    from nox_tiers.results.page.rendering import compile_templates

    compile_templates()


def _import_for_templates():
    from importlib import metadata

    from nox_tiers.plugin.pytest_adapter import BUILT_IN_PLUGINS

    ours = ("plugin.controller", "plugin.worker", "host.processes.keeper")
    for module in (
        *(f"nox_tiers.{name}" for name in ours),
        "pdb",
        "email.parser",
        *BUILT_IN_PLUGINS,
    ):
        importlib.import_module(module)
    for plugin in metadata.entry_points(group="pytest11"):
        plugin.load()
    inspect.getmodule(inspect.currentframe())  # This fills a cache that each first failure needs.


def _fork_the_templates():
    """Have this nox get its templates from their server, and draw that server's hash seed."""
    from nox_tiers.host.processes import starting
    from nox_tiers.seeds import Seeds

    def start(command, **options):
        if command[:3] != [sys.executable, "-m", TEMPLATE]:
            return subprocess.Popen(command, **options)
        assert options.pop("start_new_session")
        return Fork(command, stdin=sys.__stdin__, **options)

    starting.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": start})
    made_from = Seeds.made_from
    Seeds.made_from = lambda data: made_from(data)._replace(hash_seed=_HASH_SEED)


def _serve():
    """Fork for each request. This returns only in a fork, with the request and its files."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while files := socket.recv_fds(requests, 1, 16)[1]:
        if not os.fork():
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            with socket.socket(fileno=files[0]) as client, client.makefile() as lines:
                request = json.loads(lines.readline())
                if pid := os.fork():
                    _report_on(pid, client, files[1:])
            return *request, files[1:]
        for file in files:
            os.close(file)
    os._exit(0)


def _report_on(pid, client, its_files):
    """Send the client this child's pid, and later its exit status. Then exit."""
    for file in its_files:
        os.close(file)
    with suppress(ConnectionError):
        client.sendall(b"%8d" % pid)
        client.sendall(b"%8d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _become(command, cwd, env, numbers, files):
    """Do in this fork what `subprocess.Popen` and then `python -m` would do."""
    os.setsid()
    os.chdir(cwd)
    _renumber(files, numbers)
    folders = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    folders = [os.path.abspath(folder) for folder in (".", *folders)]  # noqa: PTH100
    wanted = _at_start(env)
    if command[2] == TEMPLATE and not command[4:]:  # It is not for pytest, so any seed will do.
        wanted.setdefault("PYTHONHASHSEED", _HASH_SEED)
    if wanted != _at_start(os.environ) or any(map(_hides_an_import, folders)):
        os.execve(command[0], command, env)
    _show_tag(env.get(TAG, ""))
    os.environ.clear()
    os.environ.update(env)
    sys.path[:1], sys.argv[1:], sys.orig_argv = folders, command[3:], command
    if command[2] == NOX:
        sys.modules["nox"].options.error_on_missing_interpreters = "CI" in env  # As on import.
        _fork_the_templates()
    runpy.run_module(command[2], run_name="__main__", alter_sys=True)


def _renumber(files, numbers):
    """Give each file its number. All move out of the way first, since one may have another's."""
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(moved, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)


def _at_start(env):
    names = (name for name in env if name.startswith(_READ_AT_START) and name != "PYTHONPATH")
    return {name: env[name] for name in names}


def _hides_an_import(folder):
    """Return whether a new Python would import a module from this folder, where we have not."""
    names = {module.name for module in pkgutil.iter_modules([folder])}
    return not names.isdisjoint({*sys.modules, "sitecustomize", "usercustomize"})


def _show_tag(tag):
    """Let `Project.processes` find this process and its forks.

    Other processes see only the variables that the server started with, so overwrite that copy.
    """
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    ctypes.memmove(getenv(TAG.encode()), tag.encode().ljust(32), 32)


def _warm_up(module):
    """Do the imports, and spare each fork the work of undoing them as it exits.

    Python takes apart what is in sys.modules then, for which a fork must first copy those pages.
    The modules that the fork itself imports are still taken apart, with all their finalizers.
    """
    shared = {}
    atexit.register(lambda: [sys.modules.pop(name, None) for name in shared])  # This runs last.
    gc.disable()
    {NOX: _import_for_nox, TEMPLATE: _import_for_templates}[module]()
    shared.update(sys.modules)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(shared))  # Now nothing can free them.
    gc.freeze()
    gc.enable()


if __name__ == "__main__":
    _warm_up(sys.argv[1])
    _become(*_serve())
