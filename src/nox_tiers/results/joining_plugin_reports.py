"""Joining the pieces of a plugin's report, which several pytest processes wrote, into one file."""

from __future__ import annotations

import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from nox_tiers.results.page.rendering import render
from nox_tiers.results.plugin_reports import PIECES, Format, ReportPiece, beside, stamp_of
from nox_tiers.storage import write_whole
from nox_tiers.wording import listing


def join_pieces(shared: Path) -> Iterator[str]:
    """Join the pieces that are listed in this folder. Yield a note for each report left apart."""
    lines = (shared / PIECES).read_text().splitlines() if (shared / PIECES).exists() else []
    by_target: dict[Path, dict[str, ReportPiece]] = {}
    for piece in (ReportPiece(*json.loads(line)) for line in lines):
        if stamp_of(Path(piece.file)) not in (None, piece.before):
            by_target.setdefault(Path(piece.target), {})[piece.writer] = piece
    for target, by_writer in by_target.items():
        pieces = [by_writer[writer] for writer in sorted(by_writer)]
        files = [Path(piece.file) for piece in pieces]
        try:
            if len(pieces) == 1:
                if pieces[0].format != "unknown":
                    _move(files[0], target)
            elif join := _JOINS.get(pieces[0].format):
                join(target, files)
                for file in set(files) - {target}:
                    file.unlink()
            else:
                yield _keep_apart(target, pieces)
        except (OSError, ValueError, TypeError, ElementTree.ParseError) as error:
            names = listing(map(str, files))
            yield f"{target} could not be joined ({error}); its pieces are {names}"


def _move(file: Path, target: Path) -> None:
    """Move only the content, because either name may be a link that the user made."""
    if file != target:
        shutil.copyfile(file, target)
        if not file.is_symlink():
            file.unlink()


def _join_lines(target: Path, files: Sequence[Path]) -> None:
    """Append the files to one another. This works for compressed files too."""
    with target.open("ab" if target in files else "wb") as whole:
        for file in (file for file in files if file != target):
            with file.open("rb") as piece:
                shutil.copyfileobj(piece, whole)


def _join_json(target: Path, files: Sequence[Path]) -> None:
    first, *others = (json.loads(file.read_bytes()) for file in files)
    for other in others:
        first = first + other if isinstance(first, list) else _merged(first, other)
    write_whole(target, json.dumps(first))


def _merged(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    merged = other | one
    for key in one.keys() & other.keys():
        if isinstance(one[key], list):
            merged[key] = one[key] + other[key]
        elif key == "summary":
            merged[key] = Counter(one[key]) + Counter(other[key])
        elif key in ("exitcode", "duration"):
            merged[key] = max(one[key], other[key])
    return merged


def _join_junit(target: Path, files: Sequence[Path]) -> None:
    first, *others = (ElementTree.parse(file) for file in files)
    first.getroot().extend(suite for other in others for suite in other.getroot())
    first.write(target, encoding="utf-8", xml_declaration=True)


def _keep_apart(target: Path, pieces: Sequence[ReportPiece]) -> str:
    """Give each job its own file, in a format that cannot be joined. Return a note of that."""
    files = [beside(target, piece.writer) for piece in pieces]
    for piece, file in zip(pieces, files, strict=True):
        _move(Path(piece.file), file)
    if pieces[0].format == "page":
        write_whole(target, render("links.html", title=target.name, files=files))
    names = ", ".join(file.name for file in files)
    return f"each job has its own {target.name}, in {target.parent}: {names}"


_JOINS: dict[Format, Callable[[Path, Sequence[Path]], None]] = {
    "lines": _join_lines,
    "json": _join_json,
    "junit": _join_junit,
}
