"""Resolve each environment afresh, and write its pins to its constraints file."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from nox_tiers.cli.arguments import Call, Parser
from nox_tiers.cli.running.folders import state_folder
from nox_tiers.errors import MachineFault, UserError
from nox_tiers.host.environments import own_wheel
from nox_tiers.host.environments.failures import failed_step
from nox_tiers.host.environments.install_inputs import pip_arguments
from nox_tiers.host.environments.installed import canonical
from nox_tiers.host.environments.interpreter import Python
from nox_tiers.host.environments.package_tools import (
    PIP_DESTINATIONS,
    PIP_VARIABLES,
    virtualenv_command,
)
from nox_tiers.host.environments.pythons import python_for
from nox_tiers.project.specs import OLDEST_PYTHON, EnvironmentSpec, Project
from nox_tiers.results.terminal.summary import shown_path
from nox_tiers.secrets.hiding import Secrets
from nox_tiers.storage import write_whole
from nox_tiers.terminal_text import show
from nox_tiers.units import count_of
from nox_tiers.wording import listing, suggest

_HEADING = "# Written by `nox -s "

Pins = dict[str, str]  # a line of a constraints file, by the name of its package


def main(call: Call) -> int:
    parser = Parser(call, __doc__)
    parser.add_argument(
        "names", nargs="*", metavar="ENVIRONMENT", help="default: all that have constraints"
    )
    options = parser.parse_args(call.arguments)
    project = call.project
    lockable = {name: spec for name, spec in project.environments.items() if spec.constraints}
    for name in options.names:
        if name not in lockable:
            raise UserError(
                f'no environment named "{name}" has constraints=; {suggest(name, lockable)}'
            )
    if not lockable:
        raise UserError(
            'no environment has constraints; add constraints="constraints/default.txt" to one. '
            "A uv.lock is refreshed by `uv lock --upgrade`"
        )
    for file in dict.fromkeys(lockable[name].constraints for name in options.names or lockable):
        sharing = [spec for spec in lockable.values() if spec.constraints == file]
        show(f"resolving {', '.join(spec.name for spec in sharing)}")
        by_python = _resolve_by_python(sharing, project)
        pins = list(_merged(by_python))
        python = f"Python {listing(by_python)}"
        heading = f"{_HEADING}{call.session}`, for {python} on {sys.platform}."
        _back_up_if_not_ours(project.root / str(file), project.root)
        write_whole(project.root / str(file), "\n".join([heading, *pins, ""]))
        show(f"wrote {count_of(len(pins), 'pin')} to {shown_path(project.root / str(file))}")
    return 0


def _resolve_by_python(specs: list[EnvironmentSpec], project: Project) -> dict[str, Pins]:
    """Return the pins for each version of Python, such as "3.12", that the environments have."""
    pythons: dict[str, Python] = {}
    wanted: dict[str, list[str]] = {}
    for spec in specs:
        try:
            python = python_for(spec, project.root, is_built=True)
            arguments = pip_arguments(spec, project.root, pinned=False)
        except (UserError, MachineFault) as error:
            raise UserError(f"{project.place_of('Environment', spec.name)}: {error}") from None
        version = ".".join(re.findall(r"\d+", python.version)[:2])
        pythons[version] = python
        wanted.setdefault(version, []).extend(arguments)
    return {
        version: _resolve(specs[0].name, wanted[version], python, project.root)
        for version, python in pythons.items()
    }


def _merged(by_python: Mapping[str, Pins]) -> Iterator[str]:
    """Yield the pins in order. One on which the Pythons disagree is limited to its own Python."""
    for name in sorted({name for pins in by_python.values() for name in pins}):
        choices = {version: pins[name] for version, pins in by_python.items() if name in pins}
        if len(different := set(choices.values())) == 1:
            yield from different
        else:
            for version, pin in choices.items():
                yield f'{pin.partition(";")[0]}; python_version == "{version}"'


def _back_up_if_not_ours(file: Path, root: Path) -> None:
    """Copy a constraints file that this tool did not write, so that its pins are not lost."""
    if file.is_file() and (old := file.read_bytes()) and not old.startswith(_HEADING.encode()):
        kept = state_folder(root) / f"{file.name}.{time.strftime('%Y%m%d-%H%M%S')}"
        kept.write_bytes(old)
        show(f"{shown_path(file)} was not written by this tool; a copy is in {shown_path(kept)}")


def _resolve(name: str, wanted: list[str], python: Python, root: Path) -> Pins:
    """Resolve these arguments of pip in a scratch virtualenv."""
    env = {name: os.environ[name] for name in os.environ.keys() - PIP_DESTINATIONS}
    with tempfile.TemporaryDirectory(prefix="nox-tiers-") as folder:
        scratch = Path(folder)
        pip = [str(scratch / "bin" / "python"), "-m", "pip", "install", "--quiet"]
        for command in (
            virtualenv_command(python, scratch),
            # This is for a project that depends on nox-tiers.
            [*pip, "--no-deps", str(own_wheel.write(scratch, requires_all=True))],
            [*pip, "--dry-run", "--report", str(scratch / "report.json"), *wanted],
        ):
            process = subprocess.run(
                command,
                cwd=root,
                env=env | PIP_VARIABLES,
                capture_output=True,
                text=True,
                errors="replace",
            )
            if process.returncode:
                output = Secrets([os.environ]).hide(process.stderr)
                raise failed_step(f"pip cannot resolve {name}", output, "Correct its install=.")
        packages = json.loads((scratch / "report.json").read_bytes())["install"]
    from_an_index = (package["metadata"] for package in packages if not package.get("is_direct"))
    pins = {canonical(metadata["name"]): _pin_for(metadata) for metadata in from_an_index}
    pins.pop("nox-tiers", None)
    return pins


def _pin_for(metadata: Mapping[str, str]) -> str:
    # A local label, as in 2.1.0+cpu, belongs to one machine's index.
    pin = f"{canonical(metadata['name'])}=={metadata['version'].partition('+')[0]}"
    floor = re.search(r">=\s*3\.(\d+)", metadata.get("requires_python") or "")
    if floor and (3, int(floor[1])) > OLDEST_PYTHON:
        # An older Python cannot install this release, so it is left free to choose another.
        pin += f'; python_version >= "3.{floor[1]}"'
    return pin
