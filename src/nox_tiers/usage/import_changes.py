"""Judges whether a change to a file's imports changes what happens as that file is imported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from nox_tiers.usage.modules import Modules
from nox_tiers.usage.record import EMPTY, Outline, Statement


class ImportChanges:
    """Compares the imports before and after a change.

    Importing a module may register things, so an import matters even if its name is never used.
    """

    def __init__(
        self, before: Mapping[str, Outline], after: Mapping[str, Outline], paths: Sequence[str]
    ) -> None:
        self._before, self._after, self._paths = before, after, paths

    @cached_property
    def _old(self) -> Modules:
        return Modules(self._before, self._paths)

    @cached_property
    def _new(self) -> Modules:
        return Modules({**self._before, **self._after}, self._paths)

    @cached_property
    def _imported_libraries(self) -> set[str]:
        """The libraries that some file imported before the change."""
        imported = (entry for path in self._before for entry in self._old.imports_of(path))
        return {name for name, _ in imported if not name.endswith(".py")}

    def effect_of(self, path: str) -> str:
        """Return why every test that loads the file may notice its new imports, or else ""."""
        old_steps = _acting_statements(self._before.get(path, EMPTY))
        new_steps = _acting_statements(self._after[path])
        if old_steps == new_steps:
            return ""
        packages = [(init, "") for init in self._new.packages_of(path)]
        added = set(self._new.imports_of(path)).difference(self._old.imports_of(path), packages)
        for name, _ in sorted(added):
            if self._new.may_lead_back(name, path):  # A circle may work in only one order.
                return f"{path} now imports {name}, which may import it in turn"
        old, new = self._old.closure(path), self._new.closure(path)
        for name, _ in sorted(new - old):
            is_new = name != path and (name, "") not in old and name not in self._imported_libraries
            if is_new and self._acts(name):
                return f"{path} now imports {name}"
        for name, _ in sorted(old - new):
            if (name, "") not in new and self._acts(name):
                return f"{path} no longer imports {name}"
        old_order, new_order = self._order_of(path, old_steps), self._order_of(path, new_steps)
        kept_in_old_order = [step for step in old_order if step in new_order]
        kept_in_new_order = [step for step in new_order if step in old_order]
        if kept_in_old_order != kept_in_new_order:
            return f"{path} imports in another order"
        return ""

    def _order_of(self, path: str, statements: Sequence[Statement]) -> list[str]:
        """Return what these statements of a file load or do, in the order in which they do it."""
        steps = []
        for statement in statements:
            if statement.imports:
                steps += self._new.loaded_by(statement.imports)
            else:
                steps.append(statement.digest)
        return [step for step in dict.fromkeys(steps) if step != path]

    def dropped_by(self, path: str) -> list[str]:
        """Return the modules that the file no longer loads, which their packages may now lack."""
        before = self._before.get(path, EMPTY).statements
        after = self._after[path].statements
        imported = {statement.imports for statement in after if statement.is_run_import}
        if all(statement.imports in imported for statement in before if statement.is_run_import):
            return []
        gone = self._old.closure(path) - self._new.closure(path)
        return sorted(name for name, _ in gone if name in self._before)

    def _acts(self, name: str) -> bool:
        """Return whether importing this file or library may have side effects.

        A library may do anything, and so may a file that no test has loaded.
        """
        outline = self._after.get(name) or self._before.get(name)
        # A class may be registered by its base class.
        return not outline or any(
            statement.reach == "all" or (statement.is_class and statement.words[1:])
            for statement in outline.statements
        )


def _acting_statements(outline: Outline) -> list[Statement]:
    """Return the imports of a file, and its other statements that may have side effects."""
    return [
        statement
        for statement in outline.statements
        if statement.imports or statement.reach == "all"
    ]
