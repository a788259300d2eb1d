"""The folder that a run writes to: choosing it, writing its reports, and deleting old ones."""

from __future__ import annotations

import os
import re
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nox_tiers.cli.arguments import COLLECT_ONLY, value_given
from nox_tiers.errors import MachineFault, UserError
from nox_tiers.host.processes import presence
from nox_tiers.project.paths import slug
from nox_tiers.project.specs import STATE_FOLDER
from nox_tiers.results.folders import read_folder
from nox_tiers.results.junit import junit_xml
from nox_tiers.results.page.document import report_html
from nox_tiers.results.result import Fault, Result
from nox_tiers.results.verdict import judge
from nox_tiers.run.messages import COVERAGE_OPTIONS
from nox_tiers.secrets.hiding import known_secrets
from nox_tiers.storage import (
    JOURNAL,
    JUNIT,
    PAGE,
    RESULT,
    is_ours,
    not_ours,
    noted_logs,
    read_json,
    refuse_to_replace_others,
    to_json,
    write_whole,
)
from nox_tiers.usage.record import USAGE_FILE

_FOLDERS_KEPT = 30
_LATEST = "latest.json"
_RUN_FILES = (RESULT, JUNIT, PAGE, USAGE_FILE, JOURNAL)
# This is the name that a run's folder gets without --out. Only such a folder is ever deleted.
_GENERATED_NAME = re.compile(r"\d{8}T\d{6}-.+-[0-9a-f]{4}")

# These are the folders of this call's sessions so far. nox gives every session the same --out.
_used_folders: list[Path] = []


@dataclass
class _Latest:
    """The format of latest.json: the folders of the last call of nox that ran tests."""

    format: int
    folders: list[str]


def _runs(root: Path) -> Path:
    return root / STATE_FOLDER / "runs"


def state_folder(root: Path) -> Path:
    """Return the project's .nox-tiers/. If need be, create it and make git ignore it."""
    folder = root / STATE_FOLDER
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
        if not (folder / ".gitignore").exists():
            (folder / ".gitignore").write_text("*\n")
    return folder


class RunFolder:
    """The folder of one session's run. An earlier result in it must never pass for this run's.

    It reads its options straight from the session's arguments, because it must also work when
    those cannot be parsed, or when sessions/ cannot be loaded.
    """

    def __init__(self, root: Path, session: str, arguments: Sequence[str]) -> None:
        self._root, self._session, self._arguments = root, slug(session), arguments
        self._is_first_session, self._is_claimed = not _used_folders, False
        self._out = value_given(arguments, "--out")
        if self._out:
            path = Path(os.path.normpath(root / Path(self._out).expanduser()))
            self._path = path / self._session if path in _used_folders else path
        else:
            self._path = self._generated_path()

    def _generated_path(self) -> Path:
        name = f"{time.strftime('%Y%m%dT%H%M%S')}-{self._session}-{uuid.uuid4().hex[:4]}"
        return _runs(self._root) / name

    def own_folder_in(self, earlier: Path) -> Path:
        """Return the folder to resume, given the --out of an earlier call of nox.

        If that call had several sessions, each but the first has a folder inside its --out.
        """
        inner = earlier / self._session
        return inner if not self._is_first_session and inner.is_dir() else earlier

    def claim(self) -> Path:
        """Return the folder. The first call creates it, or deletes an earlier run's files from it.

        That leaves an empty journal, which `report` refuses until the run has written to it.
        """
        folder = self._path
        if self._is_claimed:
            return folder
        state_folder(self._root)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if presence.is_locked(folder / JOURNAL):
                raise UserError(f"another run is writing to {folder}; give each run its own --out")
            empty_folder(folder)
            (folder / JOURNAL).touch()
            if _GENERATED_NAME.fullmatch(folder.name):
                presence.lock(folder.resolve())  # No other run prunes a folder that is locked.
        except OSError as error:
            problem = f"cannot write to {folder}: {error.strerror}; give another --out"
            raise UserError(problem) from None
        self._is_claimed = True
        self._record_as_latest()
        return folder

    def _record_as_latest(self) -> None:
        _used_folders.append(self._path)
        folders = [os.path.relpath(folder, self._root) for folder in _used_folders]
        with suppress(OSError):
            write_whole(state_folder(self._root) / _LATEST, to_json(_Latest(1, folders)))

    def record_refusal(self, refusal: UserError | MachineFault) -> None:
        """Write a failed result that says why the run was refused, in place of any earlier one."""
        if any(word in (*COLLECT_ONLY, "-h", "--help") for word in self._arguments):
            return  # This call would not have run a test, so it has no result.
        fault = self._fault_for(refusal)
        try:
            if self._is_claimed or not self._is_input_of_this_run():
                write_reports(judge([], [], [fault], []), self.claim())
            else:
                self._add_to_earlier_result(fault)
        except (UserError, MachineFault):
            # We may not write in --out. Use a new folder, so that a bare `report` still fails.
            if self._out and self._path not in _used_folders:
                self._out, self._path = None, self._generated_path()
                self.record_refusal(refusal)

    def _fault_for(self, refusal: UserError | MachineFault) -> Fault:
        """Return the refusal as a fault with its step and shard, which a build's verdict names."""
        shard = value_given(self._arguments, "--shard-id") or ""
        return Fault(
            known_secrets().hide(f"a run was refused: {refusal}"),
            retry=isinstance(refusal, MachineFault),
            step=value_given(self._arguments, "--step") or "",
            shard=int(shard) if shard.isdecimal() else 0,
        )

    def _is_input_of_this_run(self) -> bool:
        """Return whether --resume or --reproduce names this folder, or one above it."""
        inputs = (value_given(self._arguments, option) for option in ("--resume", "--reproduce"))
        folders = (os.path.abspath(folder) for folder in inputs if folder)  # noqa: PTH100
        return bool(self._out) and any(map(self._path.is_relative_to, folders))

    def _add_to_earlier_result(self, fault: Fault) -> None:
        """Record a refusal in the folder that this run was to resume or reproduce.

        The earlier run's rows stay, so that it can still be resumed. But if it passed, its status
        becomes `error`, so that it is not mistaken for the result of the refused run.
        """
        self._record_as_latest()
        if (earlier := read_folder(self._path)).status == "passed":
            reason = fault.message.partition("\n")[0]
            failed = replace(earlier, status="error", reason=reason, faults=(fault,))
            write_reports(failed, self._path)


def write_reports(result: Result, folder: Path, junit_copy: Path | None = None) -> None:
    """Write result.json, report.html and junit.xml, and the copy that --junitxml asks for."""
    refuse_to_replace_others(folder, (RESULT, PAGE, JUNIT))
    try:
        write_whole(folder / RESULT, to_json(result) + "\n")
        write_whole(folder / PAGE, report_html(result))
        xml = junit_xml(result)
        write_whole(folder / JUNIT, xml)
        if junit_copy:
            # Write it in place, as pytest does, because it may be a link, a device or a mount.
            junit_copy.parent.mkdir(parents=True, exist_ok=True)
            junit_copy.write_text(xml, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise MachineFault(
            f"cannot write the report: {error}; free some space, or give another --out"
        ) from None


def empty_folder(folder: Path) -> None:
    """Delete the files that a run wrote in this folder, and no others.

    Raise UserError, and delete nothing, if a new run would replace a file of the user's.
    """
    refuse_to_replace_others(folder, _RUN_FILES)
    files = [log for log in folder.glob("logs/gw*.log") if re.fullmatch(r"gw\d+", log.stem)]
    files += noted_logs(folder / "logs")
    files += [*folder.glob("coverage/*/.coverage*"), *folder.glob(f"coverage/*/{COVERAGE_OPTIONS}")]
    if files and not is_ours(folder / JOURNAL):
        raise not_ours(folder, [str(files[0].relative_to(folder))])
    for file in (*files, *(folder / name for name in _RUN_FILES)):
        file.unlink(missing_ok=True)


def prune_run_folders(root: Path) -> None:
    """Delete the oldest of the run folders that nox-tiers named, unless their runs are alive."""
    with suppress(OSError):  # Another run may be pruning the same folders.
        journals = [
            journal
            for journal in _runs(root).glob(f"*/{JOURNAL}")
            if _GENERATED_NAME.fullmatch(journal.parent.name) and not journal.parent.is_symlink()
        ]
        for journal in sorted(journals, key=lambda file: file.stat().st_mtime_ns)[:-_FOLDERS_KEPT]:
            if not presence.is_locked(journal.parent):
                _delete_run_folder(journal.parent)


def _delete_run_folder(folder: Path) -> None:
    """Delete a run's files and its folder. A file that someone added stays, with its folder."""
    with suppress(UserError):  # Someone has replaced one of our files, so leave all of them.
        empty_folder(folder)
    for inner in (*folder.glob("coverage/*"), folder / "coverage", folder / "logs", folder):
        with suppress(OSError):  # Only an empty folder can be removed.
            inner.rmdir()


def latest_folders(root: Path) -> list[Path]:
    """Return the folder of each session of the last call of nox that ran tests."""
    if (file := root / STATE_FOLDER / _LATEST).exists():
        latest = read_json(file, _Latest, newest=1, remedy="give a run's folder")
        return [Path(os.path.normpath(root / folder)) for folder in latest.folders]
    journals = sorted(_runs(root).glob(f"*/{JOURNAL}"), key=lambda file: file.stat().st_mtime)
    return [journal.parent for journal in journals[-1:]]
