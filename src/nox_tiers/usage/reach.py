"""Follows a change, from the outlines before and after it, to the units that can notice it."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from difflib import SequenceMatcher
from functools import cache, cached_property

from nox_tiers.usage.import_changes import ImportChanges
from nox_tiers.usage.imports import dotted
from nox_tiers.usage.modules import Modules, Name
from nox_tiers.usage.outlining import is_test_file
from nox_tiers.usage.record import (
    ANY_NAME,
    ANY_OWN_NAME,
    EMPTY,
    FACTS,
    LOADED,
    SEES_ANY_NAME,
    SIGNATURE,
    Outline,
    Statement,
    Unit,
    owner_and_name,
)

# This is the file in which a word has its meaning, or "" for all files, and then the word.
_Word = tuple[str, str]
_READ_DOCS = (".__doc__", ".getdoc")


class Reach:
    """Gathers all that a change reaches. The values of its dicts say which change that was.

    The tests ran the old code, so the change is followed through the old outlines.
    """

    def __init__(
        self, before: Mapping[str, Outline], paths: Iterable[str], test_files: Container[str]
    ) -> None:
        """`test_files` are those that pytest collected, whatever their names."""
        self._before, self._paths, self._test_files = before, list(paths), test_files
        self._removals: set[str] = set()  # These reasons are about names that were removed.
        self.units: dict[Unit, str] = {}
        # These functions were reached because they mention this word, and have not changed.
        self.mentions: dict[Unit, str] = {}
        self.names: dict[Name, str] = {}
        self.test_files: dict[str, str] = {}  # All tests of these files run.
        self.may_not_import: dict[str, str] = {}  # These files may now fail to import.
        self.collects_anew = ""  # If collection may now find other tests, this says why.
        self._words: dict[_Word, str] = {}
        self._pending: list[_Word] = []
        self._by_name = cache(self._references_by_name)

    def follow(self, after: Mapping[str, Outline], data_files: Iterable[str]) -> None:
        """Follow changes to these files until nothing more is reached.

        `after` has the new outlines of the Python files. A deleted one has an empty outline.
        """
        imports = ImportChanges(self._before, after, self._paths)
        for path, new in after.items():
            old = self._before.get(path, EMPTY)
            self._compare_functions(path, old, new)
            self._compare_statements(path, old, new)
            self._compare_docs(path, old, new)
            if why := imports.effect_of(path):
                self._reach_all(path, why)
            for module in imports.dropped_by(path):
                self._reach_references_to_module(module, f"{path} no longer imports {module}")
        for path in data_files:
            # Native code opens files unseen, so any code that names the file may use it.
            self._reach_word("", f".{path.rpartition('/')[2]}", f"{path} changed")
        while self._pending:
            word = self._pending.pop()
            for path, statement in self._statements.get(word, ()):
                self._touch(path, statement, self._words[word])
        self._find_mentions()

    def add_unit(self, unit: Unit, why: str) -> None:
        """Have the tests that used this unit run. The first reason is kept."""
        self.units.setdefault(unit, why)

    def _compare_functions(self, path: str, old: Outline, new: Outline) -> None:
        for name, was in old.functions.items():
            now, function = new.functions.get(name), name.strip("'")
            why = f"{function} in {path} {'changed' if now else 'was removed'}"
            if not now or (was.body, was.signature) != (now.body, now.signature):
                self.add_unit((path, name), why)
            if now and was.signature != now.signature:
                self.add_unit((path, name + SIGNATURE), why)
                # A call with the wrong arguments never enters the function.
                owner, method = owner_and_name(name)
                if not owner or method.startswith("__"):  # Python calls these for the class.
                    self._reach_name(path, function.partition(".")[0], why)
                else:
                    self._reach_word("", f".{method}", why)
                self.may_not_import.setdefault(path, why)
                self.note_test_file(path, why)

    def _compare_statements(self, path: str, old: Outline, new: Outline) -> None:
        digests = [[statement.digest for statement in outline.statements] for outline in (old, new)]
        in_both = set(digests[0]).intersection(digests[1])
        has_fixtures = self._is_test_file(path) or path.endswith("conftest.py")
        bound = {name for statement in new.statements for name in statement.binds}
        matcher = SequenceMatcher(None, digests[0], digests[1], autojunk=False)
        for kind, start, end, new_start, new_end in matcher.get_opcodes():
            if kind == "equal":
                continue
            changed = (*old.statements[start:end], *new.statements[new_start:new_end])
            for statement in changed:
                has_moved = statement.imports and statement.digest in in_both
                if has_moved and not _is_bound_twice(statement, new):
                    continue  # `ImportChanges` judges the order of imports.
                verb = "was moved" if statement.digest in in_both else _fate_of(statement, old, new)
                why = f"{_name_of(statement)} in {path} {verb}"
                if not bound.issuperset(statement.binds):
                    self._removals.add(why)
                    if not self._is_test_file(path):
                        self._reach_all(path, f"{why}, and code outside the checkout may need it")
                self._touch(path, statement, why)
                if statement.binds == ("*",):
                    self._reach_all(path, why)
                elif statement.imports and has_fixtures and _may_be_a_fixture(statement, old, new):
                    self._reach_file(path, f"{why}, and it may be a fixture")

    def _compare_docs(self, path: str, old: Outline, new: Outline) -> None:
        """Reach the code that can read a changed docstring, having been handed its owner."""
        new_docs = _docs_of(new)
        for name, doc in _docs_of(old).items():
            if new_docs.get(name, doc) == doc:
                continue
            why, short_name = f"a docstring in {path} changed", owner_and_name(name)[1]
            references = self._references_to((path, short_name)) + self._references_to((path, ""))
            for word in (*_READ_DOCS, *(f"&@{reference}" for reference in references)):
                self._reach_word("", word, why)
            self._reach_word(path, f"&{short_name}" if name else "__doc__", why)
            if "." in name:
                self._reach_word("", f"&.{short_name}", why)
            for statement in old.statements:
                is_its_header = statement.is_class and statement.binds[0] == name
                if name and (is_its_header or statement.function == name):
                    self._pass_docstring_on(path, statement, why)

    def _pass_docstring_on(self, path: str, definition: Statement, why: str) -> None:
        """Follow a docstring to the decorators and base classes, which may keep or use it."""
        takers = {word for word in definition.words if word.isidentifier()} - {*definition.binds}
        imported = [word[1:] for word in definition.words if word[0] == "@"]
        loaded = [name for module in imported for name in self._modules.loaded_by(module)]
        statements = self._before[path].statements
        local = [taker for taker in statements if not takers.isdisjoint(taker.binds)]
        # A decorator may be a method of some object, as in @app.get.
        is_object = any(not (taker.function or taker.is_class or taker.imports) for taker in local)
        if is_object or any(not name.endswith(".py") for name in loaded):
            self._touch(path, definition, why)
        elif loaded or any(taker.function for taker in local):
            self._reach_name(path, definition.binds[0], why)

    def _touch(self, path: str, statement: Statement, why: str) -> None:
        """Follow a change to this statement, or to something that it mentions."""
        self.note_test_file(path, why)
        if statement.reach == "all" or (statement.is_class and self._is_hooked(path, statement)):
            self._reach_all(path, f"{why}, which may act on anything as {path} is imported")
        elif statement.reach == "file":
            self._reach_file(path, why)
        if statement.may_raise:
            self.may_not_import.setdefault(path, why)
        if statement.function:
            self.add_unit((path, statement.function), why)
        if statement.is_class and len(statement.words) > 1:
            self._reach_word("", ".__subclasses__", why)
            self._reach_bases(path, statement, why)
        for name in statement.binds:
            self._reach_name(path, name, why)

    def _reach_bases(self, path: str, header: Statement, why: str) -> None:
        """Reach the attributes of a changed class's bases.

        A library may keep a subclass in an attribute of its base, as in `Base.metadata`.
        """
        for home, base in set(self._modules.named_by(path, header.words)):
            statements = self._before.get(home, EMPTY).statements
            binding = (statement for statement in statements if base in statement.binds)
            made_by = [statement for statement in binding if not statement.imports]
            if not made_by or header in made_by or (home, f"{base}.") in self._words:
                continue
            self._reach_word(home, f"{base}.", why)
            for reference in self._references_to((home, base)):
                if f".{base}." in reference:
                    self._reach_word("", f"@{reference}", why)
            for statement in made_by:
                if statement.is_class:
                    self._reach_bases(home, statement, why)

    def _reach_references_to_module(self, module: str, why: str) -> None:
        for reference in self._references.get(dotted(module).rpartition(".")[2], ()):
            if any(path == module for path, _ in self._modules.names_in(reference)):
                self._reach_word("", f"@{reference}", why)

    def _is_test_file(self, path: str) -> bool:
        return is_test_file(path) or path in self._test_files

    def note_test_file(self, path: str, why: str) -> None:
        """Note that collection may now find other tests, if this changed file is a test file."""
        if self._is_test_file(path):
            self.collects_anew = self.collects_anew or why

    def _reach_all(self, path: str, why: str) -> None:
        """Reach every test whose process imported this file."""
        self.add_unit((path, LOADED), why)

    def _reach_file(self, path: str, why: str) -> None:
        """Reach all tests of a test file, or all tests that imported any other file."""
        self.test_files.setdefault(path, why)
        if not is_test_file(path):
            self._reach_all(path, why)

    def _reach_word(self, path: str, word: str, why: str) -> None:
        if (path, word) not in self._words:
            self._words[path, word] = why
            self._pending.append((path, word))

    def _reach_name(self, path: str, name: str, why: str) -> None:
        """Reach a top-level name of a file, and every word by which other code may mean it."""
        if (path, name) in self.names:
            return
        self.names[path, name] = why
        if why in self._removals:  # A default, or `__all__`, may still need the name.
            self.may_not_import.setdefault(path, why)
        self._reach_word(path, name, why)
        for reference in self._references_to((path, name)):
            self._reach_word("", f"@{reference}", why)
        for importer in self._star_importers.get(path, ()):
            self._reach_name(importer, name, why)
            if name == "__all__":  # Any of the file's names may now be imported, or not.
                for statement in self._before.get(path, EMPTY).statements:
                    for bound in statement.binds:
                        self._reach_name(importer, bound, why)
        if (path, ANY_OWN_NAME) not in self._words:  # Code may also look the name up as it runs.
            self._reach_word(path, ANY_OWN_NAME, why)
            # Code that is handed a package can get at its modules.
            for module in (path, *self._modules.packages_of(path)):
                for reference in self._references_to((module, "")):
                    self._reach_word("", f"&@{reference}", why)
            if not is_test_file(path):
                self._reach_word("", ANY_NAME, why)
                self.add_unit((FACTS, SEES_ANY_NAME), why)

    def _references_to(self, name: Name) -> list[str]:
        """Return the dotted references, anywhere in the tree, that stand for this name."""
        modules = (dotted(name[0]), *self._before.get(name[0], EMPTY).aliases)
        parts = {name[1] or module.rpartition(".")[2] for module in modules}
        return [
            reference for part in sorted(parts) for reference in self._by_name(part).get(name, ())
        ]

    def _references_by_name(self, part: str) -> dict[Name, list[str]]:
        """Return the references that contain this part, by the names that they stand for.

        There can be many, since each module may have a `logger`, so the result is cached.
        """
        references: dict[Name, list[str]] = {}
        for reference in self._references.get(part, ()):
            for name in self._modules.names_in(reference):
                references.setdefault(name, []).append(reference)
        return references

    def _find_mentions(self) -> None:
        """Reach each function that mentions a word which the change has reached."""
        by_file: dict[str, set[str]] = {}
        for path, word in self._words:
            by_file.setdefault(path, set()).add(word)
        if not by_file:
            return
        everywhere = by_file.get("", set())
        for path, outline in self._before.items():
            in_file = by_file.get(path, set())
            for name, function in outline.functions.items():
                words = function.words
                mentioned = [("", word) for word in everywhere.intersection(words)]
                # A method depends on all of its class.
                class_name = name.split(".")[0]
                mentioned += [(path, word) for word in in_file.intersection((*words, class_name))]
                for scope, word in sorted(mentioned):
                    why = self._words[scope, word]
                    if (path, name) not in self.units and word in words:
                        self.mentions[path, name] = word
                    self.add_unit((path, name), why)
                    # A web framework checks a request by the signature, and may never make a call.
                    if word in function.signature_words:
                        self.add_unit((path, name + SIGNATURE), why)
                    if why in self._removals:  # A signature is evaluated on import.
                        self.may_not_import.setdefault(path, why)

    def _is_hooked(self, path: str, header: Statement) -> bool:
        return not self._hooked.isdisjoint(self._modules.named_by(path, header.words))

    @cached_property
    def _hooked(self) -> set[Name]:
        """The classes that run code when they are subclassed, as those with a registry do."""
        hooked = {(path, name) for path, outline in self._before.items() for name in outline.hooked}
        if not hooked:
            return hooked
        classes = [
            ((path, header.binds[0]), set(self._modules.named_by(path, header.words)))
            for path, outline in self._before.items()
            for header in outline.statements
            if header.is_class
        ]
        while heirs := {name for name, bases in classes if name not in hooked and bases & hooked}:
            hooked |= heirs
        return hooked

    @cached_property
    def _modules(self) -> Modules:
        return Modules(self._before, self._paths)

    @cached_property
    def _statements(self) -> dict[_Word, list[tuple[str, Statement]]]:
        """The statements that mention each word, with their files."""
        statements: dict[_Word, list[tuple[str, Statement]]] = {}
        for path, outline in self._before.items():
            for statement in outline.statements:
                for word in statement.words:
                    is_global = word == ANY_NAME or word.lstrip("&")[0] in "@."
                    scope = "" if is_global else path
                    statements.setdefault((scope, word), []).append((path, statement))
        return statements

    @cached_property
    def _references(self) -> dict[str, list[str]]:
        """All dotted references in the tree, listed under each of their parts."""
        words: set[str] = set()
        for outline in self._before.values():
            words.update(*(piece.words for piece in outline.pieces()))
        references: dict[str, list[str]] = {}
        for reference in {word.partition("@")[2] for word in words if "@" in word[:2]}:
            for part in reference.split("."):
                references.setdefault(part, []).append(reference)
        return references

    @cached_property
    def _star_importers(self) -> dict[str, list[str]]:
        """The files that import `*` from each file."""
        importers: dict[str, list[str]] = {}
        for path, outline in self._before.items():
            for statement in outline.statements:
                if statement.binds == ("*",):
                    for source in self._modules.files_of(statement.imports.removesuffix(".*")):
                        importers.setdefault(source, []).append(path)
        return importers


def _name_of(statement: Statement) -> str:
    """Return what a reason calls this statement."""
    if statement.imports:
        return f"the import of {statement.binds[0]}"
    return (statement.function or ", ".join(statement.binds)).strip("'") or "the top level"


def _fate_of(statement: Statement, old: Outline, new: Outline) -> str:
    """Return what became of a statement that is in only one of the two outlines."""

    def defines_it(outline: Outline) -> bool:
        if statement.function:
            return statement.function.strip("'") in outline.functions
        names = set(statement.binds)
        return not names or any(names.intersection(other.binds) for other in outline.statements)

    if not defines_it(old):
        return "was added"
    return "changed" if defines_it(new) else "was removed"


def _is_bound_twice(statement: Statement, outline: Outline) -> bool:
    """Return whether another statement may bind the same name, so that their order matters."""
    [name] = statement.binds[:1]
    return name == "*" or any(
        other.words != statement.words and not {name, "*"}.isdisjoint(other.binds)
        for other in outline.statements
    )


def _may_be_a_fixture(statement: Statement, *outlines: Outline) -> bool:
    """Return whether no code uses an imported name, which may then be a fixture or a hook."""
    pieces = (piece for outline in outlines for piece in outline.pieces())
    users = (piece for piece in pieces if f"@{statement.imports}" in piece.words)
    return all(getattr(user, "imports", "") for user in users)


def _docs_of(outline: Outline) -> dict[str, str]:
    return outline.docs | {name: function.doc for name, function in outline.functions.items()}
