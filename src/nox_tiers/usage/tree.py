"""Lists the files of a checkout as they are now, with paths that start at the noxfile."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from nox_tiers.project.fingerprint import blob_hash, every_file, top_and_commit
from nox_tiers.project.specs import COMMITTED_TIMINGS, Project
from nox_tiers.usage.imports import ModuleTable, usual_names_of
from nox_tiers.usage.outlining import RULES, digest_of, outline_of
from nox_tiers.usage.record import EXECUTABLE, LINK, Outline, outline_key


class Tree:
    """Has the digest of each file in a checkout, and outlines its Python files on demand."""

    def __init__(
        self, project: Project, checkout: Path | None, known: Mapping[str, Outline] = {}
    ) -> None:
        """If tests run from a copy in an image, `checkout` is the project's folder in git.

        An outline in `known` is reused if its file and the rules of outlining are unchanged.
        """
        self._known = known
        self._root, self._real_root = checkout or project.root, project.root.resolve()
        top, _ = top_and_commit(project, self._root)
        self._up = os.path.relpath(top, self._root)
        self.files = {
            os.path.relpath(top / name, self._root): digest + _kind_of(top / name)
            for name, digest in every_file(top).items()
        }
        self.files.pop(COMMITTED_TIMINGS, None)
        self.outlines: dict[str, Outline | None] = {}

    @cached_property
    def digest(self) -> str:
        return digest_of(sorted(self.files.items()))

    def outline(self, path: str) -> Outline | None:
        """Return the file's outline, or None if it cannot be read as Python."""
        if path not in self.outlines:
            kept = self._known.get(outline_key(path, self.files.get(path, "")))
            self.outlines[path] = kept if kept and kept.rules == RULES else None
            if not self.outlines[path] and path.endswith(".py"):
                with suppress(OSError):
                    self.outlines[path] = outline_of(path, (self._root / path).read_bytes())
        return self.outlines[path]

    def add_alias(self, path: str, module: str) -> None:
        """Note the name under which a file was imported, if its path does not suggest that name.

        A link, or an install that renames a package, can give a file such a name. A file may also
        hide one of Python's own modules.
        """
        outline = self.outlines.get(path)
        is_plain = module.strip("_") in ("main", "mp_main") or module in usual_names_of(path)
        if outline and not is_plain and module not in outline.aliases:
            self.outlines[path] = replace(outline, aliases=(*outline.aliases, module))

    @cached_property
    def packages(self) -> dict[str, list[str]]:
        return ModuleTable(self.files).installable

    def place_of(self, file: str) -> tuple[str | None, bool]:
        """Return the path in this tree of a file that a process used, or None if it has none.

        Also return whether the line numbers agree. They may not, in an installed copy of the
        project.
        """
        _, is_installed, inside = file.rpartition("-packages/")
        if is_installed:
            folders = self.packages.get(inside.partition("/")[0].removesuffix(".py"), ())
            paths = [folder + inside for folder in folders if folder + inside in self.files]
            same = [path for path in paths if blob_hash(self._root / path) == blob_hash(Path(file))]
            return next(iter([*same, *paths]), None), bool(same)
        real = Path(os.path.realpath(file))
        for root in (self._real_root, self._root.resolve()):
            if real.is_relative_to(os.path.normpath(root / self._up)):
                return os.path.relpath(real, root), True
        return None, False


def _kind_of(file: Path) -> str:
    if file.is_symlink():
        return LINK
    return EXECUTABLE if os.access(file, os.X_OK) else ""
