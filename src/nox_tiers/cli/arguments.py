"""Reading the arguments that follow `--` in a call of nox. Every session uses this."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NoReturn

from nox_tiers.errors import UserError
from nox_tiers.project.specs import ClusterSpec, Project
from nox_tiers.wording import check_name

COLLECT_ONLY = ("--co", "--collect-only", "--collectonly")
_OPTION = re.compile(r"-\D")  # argparse takes a lone dash or a negative number for a value.


@dataclass(frozen=True)
class Call:
    """One session that nox was asked to run, with its arguments and nox's own options."""

    project: Project
    session: str
    arguments: tuple[str, ...]
    prefix: str = ""
    no_venv: bool = False
    install_only: bool = False


class HelpShown(Exception):
    """The session has printed its help, and has nothing else to do."""


class Parser(argparse.ArgumentParser):
    """A parser that raises where argparse would exit, since nox may have more sessions to run."""

    def __init__(self, call: Call, description: str | None, epilog: str | None = None) -> None:
        prog = f"nox -s {call.session} --".replace("%", "%%")
        super().__init__(prog, description=description, epilog=epilog, allow_abbrev=False)

    def add_checkout(self) -> None:
        about = "if nox runs from a copy in an image: the noxfile's folder in the real checkout"
        self.add_argument("--checkout", metavar="DIR", type=Path, help=about)

    def add_cluster(self) -> None:
        self.add_argument("--on", metavar="CLUSTER", help="use this cluster, not this machine")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON instead of text")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise HelpShown


def cluster_named(project: Project, name: str) -> ClusterSpec:
    """Return the cluster that --on names."""
    if not project.clusters:
        raise UserError(
            f'--on {name}: sessions/ declares no cluster; add Cluster("{name}", ssh="HOST", '
            'folder="~/tests"), and for Slurm also slurm=[]'
        )
    check_name("--on", name, project.clusters)
    return project.clusters[name]


def before_separator(arguments: Sequence[str]) -> list[str]:
    """Return the arguments up to the first `--`. Those after it are for another program."""
    return list(takewhile(lambda word: word != "--", arguments))


def value_given(arguments: Sequence[str], option: str) -> str | None:
    """Return the last value of one option, without parsing the others, which may be wrong."""
    given = None
    for before, word in pairwise(["", *before_separator(arguments)]):
        if word.startswith(f"{option}="):
            given = word.partition("=")[2]
        elif before == option and not _OPTION.match(word):
            given = word
    return given
