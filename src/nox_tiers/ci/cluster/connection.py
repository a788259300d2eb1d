"""The one connection to a cluster: the system's `ssh`, with our agent at its other end."""

from __future__ import annotations

import json
import os
import shlex
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from nox_tiers.ci.cluster import agent
from nox_tiers.errors import MachineFault, UserError
from nox_tiers.project.specs import ClusterSpec

# On the login host itself, jobs get only these of the shell's variables, much as through ssh.
_OF_A_LOGIN = ("HOME", "USER", "LOGNAME", "SHELL", "PATH", "LANG", "SLURM_CONF")
_SSH_OPTIONS = ("-T", "-o", "ServerAliveInterval=10", "-o", "ServerAliveCountMax=4")
_GOODBYE_SECONDS = 0.1


class ClusterRefused(UserError):
    """The cluster could not do what was asked, and has said why."""


class Connection:
    """Starts the agent, and sends it one request at a time.

    The user's names and arguments all travel as JSON, so no shell can misread them.
    """

    def __init__(self, cluster: ClusterSpec) -> None:
        self.cluster = cluster
        source = Path(agent.__file__).read_bytes()
        starter = f"import sys; exec(sys.stdin.buffer.read({len(source)}))"
        # A login shell reads the site's profile, which may be what puts Slurm on the PATH.
        command = ["bash", "-lc", f'exec python3 -I -c "{starter}"']
        env = {name: os.environ[name] for name in _OF_A_LOGIN if name in os.environ}
        if cluster.ssh:
            command = ["ssh", *_SSH_OPTIONS, "--", cluster.ssh, shlex.join(command)]
        try:
            self._process = subprocess.Popen(
                command,
                env=None if cluster.ssh else env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                # ssh keeps the terminal, to ask about host keys and passwords. But it must outlive
                # a Ctrl-C, after which nox still has jobs to cancel and results to fetch.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
                start_new_session=not cluster.ssh,
            )
        except OSError as error:
            raise UserError(f"{command[0]} cannot be started: {error.strerror}") from None
        try:
            self._exchange(source)
        except MachineFault:
            self.close()
            check = f"ssh {cluster.ssh} python3 --version" if cluster.ssh else "bash -lc python3"
            raise MachineFault(
                f"the cluster {cluster.name} cannot be reached, for the reason printed above; "
                f"make `{check}` work"
            ) from None
        except KeyboardInterrupt:
            self._process.terminate()
            raise

    def ask(self, request: str, *arguments: object) -> Any:
        """Call a method of `agent.Agent`, and return its value.

        Raise ClusterRefused if the method fails, and MachineFault if the connection has dropped.
        """
        return self._exchange(json.dumps({"do": request, "with": arguments}).encode() + b"\n")

    def _exchange(self, data: bytes) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        with suppress(OSError):
            self._process.stdin.write(data)
            self._process.stdin.flush()
            for line in self._process.stdout:
                if line.startswith(agent.MARK) and line.endswith(b"\n"):
                    answer = json.loads(line.removeprefix(agent.MARK))
                    if "error" in answer:
                        raise ClusterRefused(f"on {self.cluster.name}: {answer['error']}")
                    return answer["value"]
        raise MachineFault(
            f"the connection to {self.cluster.name} has dropped, so any jobs there will stop; "
            "run again, with --resume if some had begun"
        )

    def close(self) -> None:
        """End the agent's input. It then cleans up by itself, and ssh ends after it."""
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GOODBYE_SECONDS)
