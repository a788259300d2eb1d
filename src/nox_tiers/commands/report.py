"""Merge the folders that runs, jobs and shards left into one verdict."""

from __future__ import annotations

from pathlib import Path

from nox_tiers.commands.arguments import Call, Parser
from nox_tiers.commands.publishing import print_summary, write_reports
from nox_tiers.records.errors import UserError
from nox_tiers.records.project import STATE_FOLDER
from nox_tiers.reports.text import show
from nox_tiers.results.folders import find_folders, merge, read_folder
from nox_tiers.results.storage import to_json
from nox_tiers.results.verdict import exit_status


def main(call: Call) -> int:
    parser = Parser(call, __doc__)
    parser.add_argument(
        "folders",
        nargs="*",
        metavar="DIR",
        type=Path,
        help="run folders, or folders of them; default: the latest local run",
    )
    parser.add_argument("--out", metavar="DIR", type=Path, help="write the merged reports here")
    parser.add_json()
    options = parser.parse_intermixed_args(call.arguments)
    folders = find_folders(options.folders or [latest_run(call.project.root)], besides=options.out)
    result = merge([read_folder(folder) for folder in folders])
    if options.out:
        write_reports(result, options.out.absolute())
    if options.json:
        show(to_json(result, indent=1))
    else:
        print_summary(
            result,
            options.out.absolute() if options.out else folders[0] if len(folders) == 1 else None,
        )
    return exit_status(result)


def latest_run(root: Path) -> Path:
    journals = (root / STATE_FOLDER / "runs").glob("*/events.jsonl")
    if latest := max(journals, key=lambda journal: journal.stat().st_mtime, default=None):
        return latest.parent
    raise UserError("there is no run yet; run a tier first, or give a run's folder")
