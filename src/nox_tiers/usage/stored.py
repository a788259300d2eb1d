"""Reads, writes and merges stored records of usage, wherever they are kept."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import msgspec

from nox_tiers.errors import UserError
from nox_tiers.project.paths import file_of
from nox_tiers.storage import MOST_BYTES, check_format, read_limited, write_whole
from nox_tiers.usage.outlining import RULES
from nox_tiers.usage.record import FORMAT, Recording, Usage, outline_key

# The recordings of a part are kept for this many versions of the checkout. A test that was recorded
# only before those counts as new.
_MOST_TREES = 20
_REMEDY = "record it again, with --record-usage"


def merge(records: Iterable[Usage]) -> Usage:
    """Join records. A later recording replaces what is known of only the tests that it ran."""
    merged = Usage()
    by_key: dict[object, list[Recording]] = {}
    records = list(records)
    for record in records:
        merged.trees |= record.trees
        for key, outline in record.outlines.items():
            earlier = merged.outlines.get(key, outline)
            aliases = tuple(sorted({*outline.aliases, *earlier.aliases}))
            # Recordings share outlines, and those that select need ones made by today's rules.
            best = outline if outline.rules == RULES else earlier
            merged.outlines[key] = replace(best, aliases=aliases)
    every_recording = (recording for record in records for recording in record.recordings)
    for new in sorted(every_recording, key=lambda recording: recording.made):
        files = merged.trees[new.tree]
        older = [_without_replaced(old, new, files) for old in by_key.get(new.key, ())]
        by_key[new.key] = [*(old for old in older if old.whole or any(old.tests)), new]
    for recordings in by_key.values():
        newest_first = dict.fromkeys(recording.tree for recording in reversed(recordings))
        trees = list(newest_first)[:_MOST_TREES]
        kept = [recording for recording in recordings if recording.tree in trees]
        known = {test for recording in kept for test in recording.tests}
        for recording in kept:
            missing = [test for test in recording.missing if test not in known]
            # A whole run may have relied on a dropped recording for the tests that it left out.
            whole = recording.whole if len(kept) == len(recordings) else ""
            merged.recordings.append(replace(recording, missing=missing, whole=whole, found={}))
    return _without_unused(merged)


def _without_replaced(old: Recording, new: Recording, files: dict[str, str]) -> Recording:
    """Return the old recording without the tests that the new one ran, or that are gone."""
    ran, tests_by_file = set(new.tests), {file: set(tests) for file, tests in new.found.items()}

    def is_still_valid(test: str) -> bool:
        file = file_of(test)
        return (
            test not in ran
            and file in files
            and (file not in tests_by_file or test in tests_by_file[file])
        )

    is_replaced = (old.tier, old.whole) == (new.tier, new.whole) or old.rules != new.rules
    return replace(
        old,
        tests=[test if is_still_valid(test) else "" for test in old.tests],
        whole="" if is_replaced else old.whole,
        missing=[] if is_replaced else list(filter(is_still_valid, old.missing)),
    )


def _without_unused(usage: Usage) -> Usage:
    """Drop the trees and outlines to which no recording refers."""
    trees = {recording.tree: usage.trees[recording.tree] for recording in usage.recordings}
    keys = {
        outline_key(path, trees[recording.tree].get(path, ""))
        for recording in usage.recordings
        for path in recording.used
    }
    outlines = {key: outline for key, outline in usage.outlines.items() if key in keys}
    return replace(usage, trees=trees, outlines=outlines)


class _Head(msgspec.Struct):
    """The one field that a record of any release has."""

    format: int | None = None


def encode(usage: Usage) -> bytes:
    return gzip.compress(msgspec.json.encode(usage), 3)


def decode(packed: bytes, place: Path | str) -> Usage:
    """Return the record in these bytes, or raise a UserError that names `place`.

    A record may be large, so it is decoded straight into its classes. It is only ever parsed as
    JSON.
    """
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(MOST_BYTES)
        check_format({"format": msgspec.json.decode(data, type=_Head).format}, place, FORMAT)
        usage = msgspec.json.decode(data, type=Usage)
        for recording in usage.recordings:
            if not _is_consistent(recording) or recording.tree not in usage.trees:
                raise ValueError(f"the recording of {recording.suite} is inconsistent")
    except (EOFError, OSError, zlib.error, ValueError, msgspec.MsgspecError) as error:
        raise UserError(f"{place}: damaged ({error}); {_REMEDY}") from None
    return usage


def _is_consistent(recording: Recording) -> bool:
    indexes = (index for names in recording.used.values() for index in names.values())
    return (
        all(0 <= index < len(recording.columns) for index in indexes)
        and 0 <= recording.made < 1e11
        and len(recording.marks) == len(recording.tests)
    )


def read_usage(path: Path) -> Usage:
    return decode(read_limited(path), path) if path.exists() else Usage()


def write_usage(path: Path, usage: Usage) -> None:
    write_whole(path, encode(usage))
