"""Recording the state of a checkout, so that a later run can tell whether it has changed.

Two things are recorded, besides the digest of the code:

- As a run begins, each loose file gets a digest. A loose file is one that git neither tracks nor
  ignores, and that is not source code. Tests read such files, but they also write them. So when
  `report` compares two runs, it ignores the loose files that either of them created.
- As a run begins and ends, one digest covers every file, and another the shell's variables. Only
  --resume compares these. It can be that strict, because it goes on in the same shell and checkout.
  It also requires that each loose file which was there at the start is unchanged.
"""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from nox_tiers.project.fingerprint import blob_hash, code_digest, is_in_code_digest, top_and_commit
from nox_tiers.project.git import git
from nox_tiers.project.specs import COMMITTED_TIMINGS, STATE_FOLDER, Project
from nox_tiers.results.conditions import digest_of
from nox_tiers.results.result import Run, Surroundings
from nox_tiers.storage import JOURNAL, RESULT, is_our_junit, is_ours
from nox_tiers.wording import listing

# The smallest loose files are read, up to this many bytes. The rest are known by size and time.
_MOST_BYTES = 512 << 20
_LEAST_COST = 64 << 10  # Opening a file counts as reading at least this many bytes.
_MOST_IN_A_FOLDER = 100  # A folder with more loose files gets one digest for them all.
# Every run ends by looking at every file. In a huge or slow checkout it gives up at these limits.
_MOST_FILES, _MOST_SECONDS = 200_000, 3.0
_MOST_SECONDS_AT_START = 0.25

_TOOL_FOLDERS = {".git", ".nox", STATE_FOLDER, "__pycache__", "node_modules"}
_SIGNS_OF_TOOLS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")

# A shell, a terminal or a CI service changes these variables by itself between two commands.
_SELF_CHANGING = {
    *("_", "OLDPWD", "PWD", "SHLVL", "COLUMNS", "LINES", "XDG_SESSION_ID", "GPG_TTY"),
    *("SSH_AGENT_PID", "SSH_AUTH_SOCK", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY"),
    *("TMUX", "TMUX_PANE", "STY", "WINDOW", "WINDOWID", "TERM_SESSION_ID", "ITERM_SESSION_ID"),
    *("GNOME_TERMINAL_SCREEN", "GNOME_TERMINAL_SERVICE", "KITTY_PID", "KITTY_WINDOW_ID"),
    *("KONSOLE_DBUS_SESSION", "WEZTERM_PANE", "WT_SESSION"),
    *("VSCODE_GIT_IPC_HANDLE", "VSCODE_IPC_HOOK_CLI"),
    *("BUILDKITE_AGENT_ACCESS_TOKEN", "BUILDKITE_ENV_FILE", "BUILDKITE_ENV_JSON_FILE"),
    *("BUILDKITE_AGENT_JOB_API_SOCKET", "BUILDKITE_AGENT_JOB_API_TOKEN"),
    *("BUILDKITE_JOB_ID", "BUILDKITE_RETRY_COUNT"),
    *("GITHUB_ACTION", "GITHUB_ENV", "GITHUB_OUTPUT", "GITHUB_PATH", "GITHUB_RUN_ATTEMPT"),
    *("GITHUB_STATE", "GITHUB_STEP_SUMMARY", "RUNNER_TRACKING_ID"),
}

_Stamp = tuple[int, int]  # A file's size, and the time of its last change in nanoseconds.


class Checkout:
    """The state of the checkout and of the shell. Create it before the run begins."""

    def __init__(self, project: Project) -> None:
        self._root = project.root
        self._top, self.commit = top_and_commit(project, project.root)
        self.code = code_digest(project, self._top)
        variables = {name: text for name, text in os.environ.items() if name not in _SELF_CHANGING}
        self._variables = digest_of(variables)
        # nox-tiers itself writes to these places after a run has ended.
        self._our_places = {str(self._root / COMMITTED_TIMINGS)}
        declared_store = project.history.url if project.history else ""
        if store := os.environ.get("NOX_TIERS_HISTORY", "").strip() or declared_store:
            self._our_places.add(os.path.normpath(self._root / store))
        self._stamps = self._stamp_loose_files()
        self._counts = Counter(folder for name in self._stamps for folder in _folders_of(name))
        by_entry: dict[str, list[tuple[str, str]]] = {}
        for name, digest in self._digests():
            by_entry.setdefault(self._entry_of(name), []).append((name, digest))
        self.data: Mapping[str, str] = {
            entry: digest_of(sorted(files)) for entry, files in sorted(by_entry.items())
        }

    def written(self) -> tuple[str, ...]:
        """Return the entries of `data` that were made, changed or deleted since the run began."""
        changed = {name for name, _ in self._stamps.items() ^ self._stamp_loose_files().items()}
        for name in changed - self._stamps.keys():
            self._counts.update(_folders_of(name))
        return tuple(sorted(set(map(self._entry_of, changed))))

    def surroundings(self, *, at_start: bool = False) -> Surroundings:
        """Return the digests of the shell's variables and of all files, which --resume compares.

        A run records them as it starts and as it ends. Those from the start are used only if the
        run is killed before its end, so with `at_start` the walk over the files gives up much
        sooner.
        """
        stamps = self._stamp_every_file(_MOST_SECONDS_AT_START if at_start else _MOST_SECONDS)
        return Surroundings(self._variables, "" if stamps is None else digest_of(stamps))

    def change_since(self, runs: Sequence[Run]) -> str | None:
        """Say how the shell or the checkout differs from what these runs saw, if it does."""
        stamps = self._stamp_every_file(_MOST_SECONDS)
        files = digest_of(stamps)
        for run in runs:
            if not (then := run.surroundings):
                return "that run did not record the state of the checkout"
            if then.variables != self._variables:
                return "the shell's environment variables differ from those of that run"
            if stamps is None or not then.files:
                return "the checkout has too many files to check them all for changes"
            if then.files != files:
                ended = (run.info.began + run.seconds) * 1e9
                newer = sorted(name for name, (_, changed) in stamps.items() if changed > ended)
                names = listing(newer, most=3) or "a file was deleted or moved"
                return f"files in the checkout have changed since that run ended: {names}"
            # A file that changed while that run went on may be a test's output. But someone may
            # also have edited it after a test had read it, and there is no telling which.
            at_start = run.info.data or {}
            if edited := [name for name in at_start if self.data.get(name) != at_start[name]]:
                return (
                    f"files that git does not track or ignore changed during that run: "
                    f"{listing(edited, most=3)}; if tests write them, let git ignore them"
                )
        return None

    def _stamp_every_file(self, most_seconds: float) -> dict[str, _Stamp] | None:
        """Return a stamp for each file and link, or None if there are too many to look at.

        A stamp has the file's ctime, because `cp -p` and `tar` can give it its old mtime again.
        """
        stamps: dict[str, _Stamp] = {}
        deadline, top = time.monotonic() + most_seconds, os.path.join(self._top, "")  # noqa: PTH118
        for entry in self._walk():
            if len(stamps) > _MOST_FILES or time.monotonic() > deadline:
                return None
            name = entry.path.removeprefix(top)
            with suppress(OSError):  # The file has just been deleted.
                if entry.is_file():
                    status = entry.stat()
                    if not _is_our_output(entry.path, status):
                        stamps[name] = status.st_size, status.st_ctime_ns
                elif entry.is_symlink():  # The link may now lead to another folder.
                    status = entry.stat(follow_symlinks=False)
                    stamps[name] = status.st_size, status.st_ctime_ns
        return stamps

    def _walk(self) -> Iterator[os.DirEntry[str]]:
        """Yield everything in the checkout and behind its links, except what belongs to tools."""
        folders, visited = [str(self._top)], set()
        while folders:
            folder = folders.pop()
            try:
                status = os.stat(folder)  # noqa: PTH116
                if (status.st_dev, status.st_ino) in visited:
                    continue
                visited.add((status.st_dev, status.st_ino))
                entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            except OSError:  # The tests cannot list this folder either.
                continue
            for entry in entries:
                if entry.path in self._our_places:
                    continue
                with suppress(OSError):  # A link that leads to itself is not a folder.
                    if entry.is_dir():
                        if _belongs_to_a_tool(Path(entry.path)):
                            continue
                        folders.append(entry.path)
                yield entry

    def _entry_of(self, name: str) -> str:
        """Return the key in `data` for this file.

        That is its own name, or else the nearest folder above it that has too many loose files to
        list one by one.
        """
        for folder in _folders_of(name):
            if self._counts[folder] > _MOST_IN_A_FOLDER:
                return folder
        return name

    def _digests(self) -> Iterator[tuple[str, str]]:
        bytes_left = _MOST_BYTES
        for name in sorted(self._stamps, key=lambda name: (self._stamps[name][0], name)):
            stamp = self._stamps[name]
            bytes_left -= max(stamp[0], _LEAST_COST)
            yield name, blob_hash(self._top / name) if bytes_left >= 0 else str(stamp)

    def _stamp_loose_files(self) -> dict[str, _Stamp]:
        stamps = {}
        for name in self._untracked():
            path = self._top / name
            if is_in_code_digest(self._top, name) or path == self._root / COMMITTED_TIMINGS:
                continue
            with suppress(OSError):  # The file has just been deleted.
                if path.is_file() and not _is_our_output(str(path), status := path.stat()):
                    stamps[name] = status.st_size, status.st_mtime_ns
        return stamps

    def _untracked(self) -> Iterator[str]:
        """Yield the files that git neither tracks nor ignores. Without git, that is all of them."""
        if self.commit:
            yield from untracked_files(self._top)
            return
        for parent, folders, files in os.walk(self._top):
            folders[:] = [name for name in folders if not _belongs_to_a_tool(Path(parent, name))]
            yield from (os.path.relpath(Path(parent, file), self._top) for file in files)


def untracked_files(top: Path) -> Iterator[str]:
    """Yield the files that git neither tracks nor ignores, apart from those of tools and runs."""
    is_left_out = cache(lambda folder: _belongs_to_a_tool(top / folder))
    listed = git(top, "ls-files", "-z", "--others", "--exclude-standard") or ""
    for name in filter(None, listed.split("\0")):
        if not any(map(is_left_out, _folders_of(name))):
            yield name


def _folders_of(name: str) -> list[str]:
    """Return the folders above a file, the innermost first, each with a slash at its end."""
    return [f"{folder}/" for folder in Path(name).parents if folder.name]


def _belongs_to_a_tool(folder: Path) -> bool:
    """Return whether this is a run's folder, an environment or a cache, and so is not test data."""
    return (
        folder.name in _TOOL_FOLDERS
        or folder.name.endswith(".egg-info")
        or any(os.path.exists(folder / sign) for sign in _SIGNS_OF_TOOLS)  # noqa: PTH110
        or is_ours(folder / JOURNAL)
        or is_ours(folder / RESULT)
    )


def _is_our_output(file: str, status: os.stat_result) -> bool:
    """Return whether this is a copy of junit.xml, or the file that this process prints to."""
    if file.endswith(".xml") and is_our_junit(Path(file)):
        return True
    return any(os.path.samestat(status, os.fstat(descriptor)) for descriptor in (1, 2))
