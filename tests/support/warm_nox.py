"""Runs the real nox in a fork of a Python that has already imported it.

Half the time of a short run goes into starting Python and importing. A fork skips that, and is
otherwise the same as `python -m nox`: it has its own session, folder, variables and output.
"""

import json
import os
import runpy
import select
import subprocess
import sys
from functools import cache

# Python reads the variables that begin like this as it starts, so a fork cannot change them.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ", "NOX_TIERS_USAGE", "COV")


def can_fork_with(env):
    """Return whether a fork would behave as a new Python does with these variables."""
    return _at_start(env) == _at_start(_server().env)


def _at_start(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


def run(arguments, cwd, env, logs, patience):
    """Run nox to its end, and return its exit status. `logs` are for stdout and stderr."""
    server = _server()
    print(json.dumps([arguments, cwd, env, logs, patience], default=str), file=server.stdin)
    server.stdin.flush()
    status = json.loads(server.stdout.readline())
    assert status is not None, f"nox did not end within {patience} s"
    return status


@cache
def _server():
    """Start the Python that is forked. It ends when this process closes its input."""
    env, pipe = dict(os.environ), subprocess.PIPE
    server = subprocess.Popen([sys.executable, __file__], stdin=pipe, stdout=pipe, text=True)
    server.env = env
    return server


def _serve():
    """Fork for each request. This returns only in a fork, with the request."""
    import gc
    import signal

    import nox.tasks  # noqa: F401

    import nox_tiers.cli.run
    import nox_tiers.cli.sessions
    import nox_tiers.project.declarations

    nox_tiers.results.page.rendering.compile_templates()
    gc.freeze()
    for line in open(os.dup(0)):  # noqa: PTH123, SIM115
        *request, patience = json.loads(line)
        has_ended, is_alive = os.pipe()  # The fork's end of this closes as it exits.
        if not (pid := os.fork()):
            return request
        os.close(is_alive)
        is_in_time = select.select([has_ended], [], [], patience)[0]
        if not is_in_time:
            os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.close(has_ended)
        os.write(1, f"{json.dumps(status if is_in_time else None)}\n".encode())
    sys.exit()


def _become_nox(arguments, cwd, env, logs):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream, log in enumerate(logs, start=1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), stream)
    sys.path[0], sys.argv[1:] = cwd, arguments
    runpy.run_module("nox", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _become_nox(*_serve())
