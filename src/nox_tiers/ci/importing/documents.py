"""Reads pipeline files into plain values that remember their line numbers, for messages."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from nox_tiers.errors import UserError
from nox_tiers.terminal_text import one_line

_MOST_BYTES = 1 << 20
_MOST_EXPANDED = 8 << 20  # A file may have this many characters once its aliases are expanded.
_COST_OF_A_VALUE = 32  # Each value counts as this many characters, besides its text.
_MOST_DEPTH = 50
_CONFIG = "ci_config.yaml"
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = re.compile(_TAG + "(?:map|seq|str|null|bool|int|float|timestamp|value|merge)")
_OF_A_PIPELINE = re.compile(
    rb"\b(?:steps|commands?|plugins|trigger|block|input|run_all_patterns)[\"']?\s*:"
)
# These two find the signs of a template, such as Jinja's.
_STATEMENT = re.compile(rb"^[^#\n]*?\{%[-+]?\s*(?:if|for|set|macro|include|extends|block)\b", re.M)
_PLACEHOLDER = re.compile(rb"^[^#\n]*?(?:\{\{(?!\s*matrix)|<%)", re.M)
# In an editor, a tab or a no-break space in an indent or after a key looks like a plain space.
_FALSE_SPACE = re.compile(rb"[ -]*(?:[\w-]+:)?(?:\t|\xc2\xa0)")


class Entry(dict[str, Any]):
    """A YAML mapping that knows its file, and the line of each of its keys."""

    def __init__(self, file: Path, line: int) -> None:
        self.file, self.line = file, line
        self.lines: dict[str, int] = {}

    def place(self, key: str | None = None) -> str:
        return f"{self.file}:{self.lines.get(key or '', self.line)}"

    def refuse(self, key: str | None, problem: str) -> NoReturn:
        raise UserError(f"{self.place(key)}: {problem}")

    def texts(self, key: str) -> list[str]:
        """Return a value that is one text or a list of texts, as a list."""
        members = self._members(key)
        for member in members:
            if isinstance(member, dict | list):
                place = member if isinstance(member, Entry) else self
                place.refuse(key, f'{key} takes texts; put a text that contains ": " in quotes')
        return list(map(_as_text, members))

    def pairs(self, key: str) -> dict[str, str]:
        """Return a value that is a mapping, or a list of NAME=text, as a mapping of texts."""
        value = self.get(key) or {}
        if isinstance(value, list) and all(isinstance(item, str) and "=" in item for item in value):
            value = dict(item.split("=", 1) for item in value)
        if not isinstance(value, dict) or any(
            isinstance(item, dict | list) for item in value.values()
        ):
            shown = one_line(repr(value), 80)  # repr() makes a no-break space visible.
            self.refuse(key, f"{key} is {shown}; write NAME: text, one a line")
        return {name: _as_text(member) for name, member in value.items()}

    def number(self, key: str) -> int | None:
        text = _as_text(self.get(key)).strip()
        if text and not re.fullmatch(r"[0-9]{1,6}", text):
            self.refuse(key, f'{key} is "{text}"; give a whole number')
        return int(text) if text else None

    def is_true(self, key: str) -> bool:
        return str(self.get(key)).lower() in ("true", "yes", "on", "1")

    def needs(self) -> list[Any] | None:
        """Return the members of `depends_on`, or None if there is no such key."""
        if "depends_on" not in self:
            return None
        needs = self._members("depends_on")
        for need in needs:
            if isinstance(need, list) or (isinstance(need, dict) and "step" not in need):
                self.refuse("depends_on", 'depends_on takes keys; write "- KEY" or "- step: KEY"')
        return [need if isinstance(need, dict) else _as_text(need) for need in needs]

    def steps(self) -> list[Entry]:
        """Return the steps of a document or group. A bare word such as `wait` becomes a mapping."""
        steps = self.get("steps") or []
        if not isinstance(steps, list):
            self.refuse("steps", 'steps must be a list; start each step with "- "')
        entries = []
        for step in steps:
            if step in ("wait", "waiter", "block", "manual", "input"):
                kind = str({"waiter": "wait", "manual": "block"}.get(step, step))
                step = Entry(self.file, self.lines.get("steps", self.line))
                step[kind] = None
            if not isinstance(step, Entry):
                self.refuse("steps", f"{step!r} is not a step; give it keys, such as command:")
            entries.append(step)
        return entries

    def _members(self, key: str) -> list[Any]:
        value = self.get(key)
        members = value if isinstance(value, list) else [value]
        return [member for member in members if member is not None]


def _as_text(value: object) -> str:
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def read_documents(paths: Sequence[Path]) -> list[Entry]:
    """Return the YAML documents in these files and folders.

    A folder's other YAML files, such as settings, are returned too, as entries with no steps.
    """
    documents: dict[Path, list[Entry]] = {}
    paths = list(paths)
    for path in paths:
        files = sorted([*path.rglob("*.yml"), *path.rglob("*.yaml")]) if path.is_dir() else [path]
        by_file = {file.resolve(): list(_read(file, is_named=file == path)) for file in files}
        entries = [entry for of_file in by_file.values() for entry in of_file]
        if path.is_file() and (configs := list(filter(is_config, entries))):
            for settings in configs:
                folders = (Path(str(name)) for name in settings.get("job_dirs") or ())
                paths += filter(Path.is_dir, folders)
        elif not any(entry.get("steps") for entry in entries):
            raise UserError(f'{path}: found no "steps" here; name a Buildkite pipeline')
        documents |= by_file
    # vLLM's generator reads the settings file beside its folder of steps, so that is read too.
    for config in {file.parent.with_name(_CONFIG) for file in documents if file.parent.name}:
        if config.is_file() and config not in documents:
            documents[config] = list(filter(is_config, _read(config, is_named=False)))
    return [entry for entries in documents.values() for entry in entries]


def is_config(document: Entry) -> bool:
    """Return whether a document contains the settings of vLLM's pipeline generator."""
    return "run_all_patterns" in document and "steps" not in document


def template_error(place: str) -> UserError:
    return UserError(f"{place}: this is a template, not yet a pipeline; import what it renders")


def _read(file: Path, *, is_named: bool) -> Iterator[Entry]:
    with file.open("rb") as stream:
        data = stream.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise UserError(f"{file}: this is over the limit of 1 MiB; split it into several files")
    # The search also works on UTF-16, once the zero bytes are gone.
    if not is_named and not _OF_A_PIPELINE.search(data.replace(b"\0", b"")):
        yield Entry(file, 1)  # It is not parsed, since another tool may use tags or templates.
        return
    _refuse_template(file, data, _STATEMENT)
    builder = _Builder(file)
    try:
        for node in yaml.compose_all(data, yaml.SafeLoader):
            value = builder.value(node, 0)
            if isinstance(value, list):  # A pipeline may be just its list of steps.
                steps, value = value, Entry(file, node.start_mark.line + 1)
                value["steps"] = steps
            if isinstance(value, Entry):
                yield value
    except yaml.MarkedYAMLError as error:
        _refuse_template(file, data, _PLACEHOLDER)
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        since = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
        cause = f"{error.context}{since}, {error.problem}" if error.context else error.problem
        raise UserError(f"{file}:{line}: not valid YAML ({cause}); {_remedy(data, line)}") from None
    except yaml.YAMLError as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"{file}: not YAML text ({cause}); save it as UTF-8") from None
    except RecursionError:
        raise UserError(f"{file}: this nests over {_MOST_DEPTH} levels deep; flatten it") from None


def _remedy(data: bytes, line: int) -> str:
    """Say how to correct invalid YAML. The parser may notice a mistake one line too late."""
    for number, text in enumerate(data.splitlines()[:line], 1):
        if number >= line - 1 and _FALSE_SPACE.match(text):
            return f"replace the tab or no-break space in line {number} with plain spaces"
    return "correct it"


def _refuse_template(file: Path, data: bytes, sign: re.Pattern[bytes]) -> None:
    if match := sign.search(data):
        line = data.count(b"\n", 0, match.end()) + 1
        raise template_error(f"{file}:{line}")


class _Builder:
    """Turns YAML nodes into values.

    PyYAML's own constructor drops repeated keys, and reads 3.10 as 3.1 and `no` as False.
    """

    def __init__(self, file: Path) -> None:
        self._file, self._left = file, _MOST_EXPANDED

    def _refuse(self, node: yaml.Node, problem: str) -> NoReturn:
        raise UserError(f"{self._file}:{node.start_mark.line + 1}: {problem}")

    def value(self, node: yaml.Node, depth: int) -> Any:
        self._left -= _COST_OF_A_VALUE + len(node.value)
        if self._left < 0:
            self._refuse(node, "its aliases expand to over the limit of 8 MiB; use fewer")
        if depth > _MOST_DEPTH:
            self._refuse(node, f"this contains itself, or is over {_MOST_DEPTH} deep; flatten it")
        if not _PLAIN_TAGS.fullmatch(node.tag):
            self._refuse(node, f"{node.tag} is read as a YAML tag; if it is text, put it in quotes")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(member, depth + 1) for member in node.value]
        if re.search("[\0\ud800-\udfff]", node.value):
            self._refuse(node, "a process cannot be given this escaped character; remove it")
        return _scalar(node.tag.removeprefix(_TAG), node.value)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> Entry:
        entry = Entry(self._file, node.start_mark.line + 1)
        for key, member in node.value:
            if not isinstance(key, yaml.ScalarNode):  # YAML reads {{ name }} as such a key.
                raise template_error(f"{self._file}:{key.start_mark.line + 1}")
            value = self.value(member, depth)
            if key.tag == _TAG + "merge":
                for other in value if isinstance(value, list) else [value]:
                    if not isinstance(other, Entry):
                        self._refuse(key, "<< merges only mappings; give it an alias of one")
                    entry.update({name: other[name] for name in other if name not in entry})
            elif not key.value.strip():
                self._refuse(key, "this key is empty; name it")
            elif key.value in entry.lines:
                first = entry.lines[key.value]
                self._refuse(key, f'"{key.value}" is also at line {first}; keep one of them')
            else:
                self.value(key, depth)
                entry[key.value], entry.lines[key.value] = value, key.start_mark.line + 1
        return entry


def _scalar(kind: str, text: str) -> object:
    """Return a scalar as text, unless its typed value would be written back unchanged."""
    if kind == "null":
        return None
    if kind == "bool" and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if kind == "int" and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
        return int(text)
    if kind == "float" and re.fullmatch(r"-?[0-9]+\.[0-9]+", text):
        return number if math.isfinite(number := float(text)) and str(number) == text else text
    return text
