"""Runs on a cluster's login host, and does what the nox at the other end of its input asks.

It is sent over ssh as text, and runs on whichever python3 is there. So it uses only the standard
library of Python 3.6. Each request and each answer is one line of JSON.

If its input ends or falls silent, it cancels its jobs. If it is itself killed, the jobs stop when
they see that it no longer updates the file `heartbeat`.
"""

import base64
import fcntl
import hashlib
import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

MARK = b"nox-tiers:"  # A login shell may print lines too, so ours start with this.
SILENCE_SECONDS = 60
TREE, RUN_PREFIX, HEARTBEAT = "tree", "nox-tiers-", "heartbeat"
OUTPUT, STATUS, RESULTS = "output", "status", "results"  # These are in each job's folder.
# A job in any other of Slurm's states has not ended yet.
ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE", "PREEMPTED", "NODE_FAIL"),
    *("BOOT_FAIL", "OUT_OF_MEMORY", "REVOKED", "FORGOTTEN"),
)
_SLURM_SECONDS = 1.0  # Slurm is asked for the jobs' states no more often than this.
_CANCEL_SECONDS = 60
_LOOKS_AFTER_TIMEOUT = 5
_KEEP_SECONDS = 14 * 86400
_MOST_BYTES_OF_A_LOG = 32 << 20
_SNAPSHOT_NAME = re.compile(r"[0-9a-f]{12}-\d+")
_STATE_FOLDER = ".nox-tiers"


def digest_of(file: Path) -> str:
    """Return a text that stands for a file's content and kind, or "" if it is no file or link."""
    try:
        mode = file.lstat().st_mode
        if stat.S_ISLNK(mode):
            return "link:" + os.readlink(str(file))  # noqa: PTH115
        if not stat.S_ISREG(mode):
            return ""
        digest = hashlib.sha256()
        with file.open("rb") as opened:
            for block in iter(lambda: opened.read(1 << 20), b""):
                digest.update(block)
    except (FileNotFoundError, NotADirectoryError):
        return ""
    return ("program:" if mode & stat.S_IXUSR else "file:") + digest.hexdigest()[:32]


def pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def unpack(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


class _Slurm:
    """Starts and watches jobs through Slurm's own commands."""

    def __init__(self, name: str) -> None:
        self._name, self._asked_at = name, 0.0
        self.states: dict[str, list[str]] = {}  # Each has a job's state, its nodes and a reason.
        self.problem = ""  # If Slurm did not answer when it was last asked, this says why.
        self.looks_owed = 0  # Slurm must answer this often before we trust that no job is left.

    def start(self, script: Path, options: "list[str]") -> str:
        ours = ["--parsable", "--no-requeue", "--job-name=" + self._name, "--output=/dev/null"]
        try:
            printed = _run(["sbatch", *options, *ours, str(script)])
        except OSError as error:
            if "timed out" in str(error):  # Slurm may yet make the job, once it answers again.
                self.looks_owed = _LOOKS_AFTER_TIMEOUT
            raise
        # A site's notices may come before the id, and a semicolon and a cluster's name after it.
        job = printed.strip().rpartition("\n")[2].partition(";")[0]
        self.states[job] = ["PENDING", "", "None"]
        return job

    def look(self) -> None:
        """Bring `states` up to date, unless Slurm was asked a moment ago."""
        if time.monotonic() - self._asked_at < _SLURM_SECONDS:
            return
        command = ["squeue", "--noheader", "--all", "--states=all", "--name=" + self._name]
        try:
            lines = _run([*command, "--format=%i|%T|%N|%r"]).splitlines()
        except OSError as error:
            self.problem = str(error)
        else:
            rows = (line.split("|", 3) for line in lines)
            listed = {row[0]: row[1:] for row in rows if len(row) == 4}
            # Slurm forgets a job a few minutes after its end.
            gone = {job: ["FORGOTTEN", "", ""] for job in self.states if job not in listed}
            self.states, self.problem = {**gone, **listed}, ""
            self.looks_owed = max(0, self.looks_owed - 1)
        self._asked_at = time.monotonic()

    def cancel(self, jobs: "list[str]") -> bool:
        try:
            _run(["scancel", "--quiet", *jobs])
        except OSError:
            time.sleep(_SLURM_SECONDS)
            return False
        return True


class _OwnHost:
    """Starts and watches jobs as processes of this host."""

    def __init__(self) -> None:
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self.states: dict[str, list[str]] = {}
        self.problem, self.looks_owed = "", 0

    def start(self, script: Path, options: "list[str]") -> str:
        null = subprocess.DEVNULL
        process = subprocess.Popen(
            ["bash", str(script)], stdin=null, stdout=null, stderr=null, start_new_session=True
        )
        self._processes[str(process.pid)] = process
        self.look()
        return str(process.pid)

    def look(self) -> None:
        for job, process in self._processes.items():
            state = {None: "RUNNING", 0: "COMPLETED"}.get(process.poll(), "FAILED")
            self.states[job] = [state, "", ""]

    def cancel(self, jobs: "list[str]") -> bool:
        for job in jobs:
            if self._processes[job].poll() is None:
                os.killpg(int(job), signal.SIGTERM)
        return True


def _run(command: "list[str]") -> str:
    # These variables would change what squeue lists and what scancel cancels.
    env = {n: text for n, text in os.environ.items() if not n.startswith(("SQUEUE_", "SCANCEL_"))}
    pipe, null = subprocess.PIPE, subprocess.DEVNULL
    done = subprocess.run(command, env=env, stdin=null, stdout=pipe, stderr=pipe)
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip() or command[0] + " failed")
    return done.stdout.decode(errors="replace")


class Agent:
    """Answers nox's requests. Each public method is one of them, and `open` must come first.

    A snapshot is the folder `nox-tiers-UID/KEY-NUMBER`, with a `lock`, a `tree`, and a folder for
    the current run. The key stands for one checkout, whose later runs bring the same tree up to
    date. The number is 0, unless another run of that checkout is going on at the same time.
    """

    def __init__(self) -> None:
        self._engine: _Slurm | _OwnHost = _OwnHost()
        self._run_folder: Path | None = None
        self._cancelled: set[str] = set()

    def open(self, folder: str, snapshot: str, run: str, has_slurm: bool) -> "list[Any]":
        """Take the snapshot with this name, unless another run has it.

        Return its path, or None if it is in use; and the name of the last run that took it.
        """
        expanded = os.path.expanduser(os.path.expandvars(folder))  # noqa: PTH111
        if "$" in expanded or not Path(expanded).is_absolute():
            raise OSError(folder + " is no absolute path there, or has a variable that is not set")
        home = Path(expanded, f"nox-tiers-{os.getuid()}")
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if home.lstat().st_uid != os.getuid():
            raise OSError(f"{home} belongs to another user")
        (home / ".gitignore").write_text("*\n")
        self._tree, lock = home / snapshot / TREE, home / snapshot / "lock"
        self._tree.mkdir(parents=True, exist_ok=True)
        is_free = _lock(lock) is not None  # The file stays open, and so locked, until we end.
        last_run = _text_of(lock.with_name("last-run"))
        if not is_free:
            return [None, last_run]
        lock.with_name("last-run").write_text(run)
        for abandoned in lock.parent.glob(RUN_PREFIX + "*"):
            _remove(abandoned)
        self._run_folder = lock.with_name(run)
        self._run_folder.mkdir()
        self._engine = _Slurm(run) if has_slurm else _OwnHost()
        threading.Thread(target=_beat, args=[self._run_folder / HEARTBEAT], daemon=True).start()
        _prune(home)
        return [str(lock.parent), last_run]

    def compare(self, files: "dict[str, str]") -> "list[list[str]]":
        """Remove the files that were sent before and are no longer wanted.

        Then return the files that differ from these digests, and whatever jobs have added.
        """
        listed = self._tree.with_name("sent.json")
        for name in set(json.loads(_text_of(listed) or "[]")).difference(files):
            path = self._tree / name
            if path.parent.resolve() == self._tree.resolve() / Path(name).parent:  # Follow no link.
                _remove(path)
                with suppress(OSError):  # Python could import even an empty folder.
                    os.removedirs(str(path.parent))
        self._tree.mkdir(exist_ok=True)
        listed.with_suffix(".new").write_text(json.dumps(list(files)))
        listed.with_suffix(".new").replace(listed)
        folders = {str(folder) for name in files for folder in Path(name).parents}
        others = []
        for folder in sorted(folders):  # A folder comes before those inside it.
            path = self._tree / folder
            if path.is_symlink() or path.is_file():
                path.unlink()
            path.mkdir(exist_ok=True)
            for entry in path.iterdir():
                name = str(entry.relative_to(self._tree))
                if name not in files and name not in folders and entry.name != _STATE_FOLDER:
                    others.append(name + ("/" if entry.is_dir() and not entry.is_symlink() else ""))
        return [[name for name in files if digest_of(self._tree / name) != files[name]], others]

    def remove(self, names: "list[str]") -> None:
        for name in names:
            _remove(self._tree / name)

    def append(self, pieces: "list[list[str]]") -> None:
        """Write pieces of files into the tree. Each has a name, the file's digest and its data."""
        for name, digest, data in pieces:
            kind, _, target = digest.partition(":")
            if kind == "link":
                (self._tree / name).symlink_to(target)
                continue
            with (self._tree / name).open("ab") as file:
                file.write(unpack(data))
            (self._tree / name).chmod(0o755 if kind == "program" else 0o644)

    def write(self, files: "dict[str, str]") -> None:
        """Write files into the run's folder."""
        assert self._run_folder
        for name, data in files.items():
            (self._run_folder / name).parent.mkdir(exist_ok=True)
            (self._run_folder / name).write_bytes(unpack(data))

    def start(self, script: str, options: "list[str]") -> str:
        assert self._run_folder
        return self._engine.start(self._run_folder / script, options)

    def cancel(self) -> None:
        """Cancel every job that has neither ended nor been cancelled before."""
        jobs = [job for job in self._unended() if job not in self._cancelled]
        if jobs and self._engine.cancel(jobs):
            self._cancelled.update(jobs)

    def poll(self, offsets: "dict[str, dict[str, int]]") -> "list[Any]":
        """Return the jobs' states, and what each job's files have gained since these offsets."""
        assert self._run_folder
        self._engine.look()
        gained = {
            folder: {
                name: _read(self._run_folder / folder / name, at) for name, at in of_job.items()
            }
            for folder, of_job in offsets.items()
        }
        return [self._engine.states, self._engine.problem, gained]

    def logs(self, folder: str) -> "dict[str, str]":
        assert self._run_folder
        logs = (self._run_folder / folder / RESULTS / "logs").glob("*.log")
        return {
            log.name: _read(log, max(0, log.stat().st_size - _MOST_BYTES_OF_A_LOG)) for log in logs
        }

    def close(self) -> None:
        """Cancel what is left, and keep the snapshot locked until the jobs have let go of it."""
        deadline = time.monotonic() + _CANCEL_SECONDS
        while (self._unended() or self._engine.looks_owed) and time.monotonic() < deadline:
            self.cancel()
            time.sleep(0.1)
            self._engine.look()
        if self._run_folder:
            shutil.rmtree(str(self._run_folder), ignore_errors=True)

    def _unended(self) -> "list[str]":
        return [job for job, (state, _, _) in self._engine.states.items() if state not in ENDED]


def _lock(file: Path) -> "int | None":
    descriptor = os.open(str(file), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _prune(home: Path) -> None:
    """Delete the snapshots that no run has used for a long time."""
    for snapshot in home.iterdir():
        with suppress(OSError):  # Without that file, it is not ours.
            is_old = time.time() - (snapshot / "last-run").stat().st_mtime > _KEEP_SECONDS
            is_ours = _SNAPSHOT_NAME.fullmatch(snapshot.name) and not snapshot.is_symlink()
            lock = _lock(snapshot / "lock") if is_old and is_ours else None
            if lock is not None:
                _remove(snapshot / TREE)
                _remove(snapshot)
                os.close(lock)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(str(path))
    else:
        with suppress(FileNotFoundError):
            path.unlink()


def _text_of(file: Path) -> str:
    return file.read_text() if file.exists() else ""


def _read(file: Path, offset: int) -> str:
    try:
        os.listdir(str(file.parent))  # noqa: PTH208 - NFS would remember that the file is missing.
        with file.open("rb") as opened:
            opened.seek(offset)
            return pack(opened.read())
    except FileNotFoundError:
        return pack(b"")


def _beat(file: Path) -> None:
    while True:
        with suppress(OSError):
            file.write_text(str(time.time()))
        time.sleep(5)


def _receive(unread: bytearray) -> "dict[str, Any] | None":
    while not unread.endswith(b"\n"):
        signal.alarm(SILENCE_SECONDS)
        block = os.read(0, 1 << 20)
        signal.alarm(0)
        if not block:
            return None
        unread += block
    request: dict[str, Any] = json.loads(unread.decode())
    unread.clear()
    return request


def _send(answer: "dict[str, Any]") -> None:
    rest = memoryview(b"\n" + MARK + json.dumps(answer).encode() + b"\n")
    while rest:
        signal.alarm(SILENCE_SECONDS)
        rest = rest[os.write(1, rest[: 1 << 16]) :]
        signal.alarm(0)


def main() -> None:
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(1))
    # A hang-up also closes the input. Stopping for that cannot cut a request short.
    signal.signal(signal.SIGHUP, lambda *_: None)
    agent, unread = Agent(), bytearray()
    try:
        _send({"value": None})
        for request in iter(lambda: _receive(unread), None):
            try:
                answer = {"value": getattr(agent, request["do"])(*request["with"])}
            except (OSError, UnicodeError) as error:
                answer = {"error": str(error)}
            _send(answer)
    finally:
        signal.alarm(0)
        agent.close()


if __name__ == "__main__":
    main()
