"""Fails a part in which pytest finds no test, as pytest would, unless it was emptied on purpose.

The tier, the hardware group and the command line may empty a part. The suite's own settings may
not. The first three are called outer settings here. One of them excuses an empty part only if it
can have taken a test away from that very part.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise

from nox_tiers.plan.job import Job, Part, Request
from nox_tiers.plan.manifest import Filter, Manifest
from nox_tiers.plan.resolving import EMPTY_FILTERS, split_filters
from nox_tiers.project.paths import Scope, folders_above
from nox_tiers.results.conditions import significant_arguments

_IGNORE_OPTIONS = ("--ignore", "--ignore-glob")


def why_empty(
    job: Job, part: Part, request: Request, manifest: Manifest, sizes: Iterable[Manifest]
) -> str | None:
    """Return the fault of a part that has no tests and no excuse, or else None.

    `sizes` are the manifests of the suite's other sizes, which may have taken all the tests.
    """
    if any(known.outcome != "skipped" for known in manifest.known_outcomes):
        return None  # The error of a file that cannot be imported says more.
    if any(
        collected.tests or _is_deselected_from_outside(part, collected)
        for collected in (manifest, *sizes)
    ):
        return None
    if _is_narrowed(part, manifest) or _ignores_a_test_file(job, part, request, manifest):
        return None
    problem = f"nothing was selected in {' '.join(part.paths) or 'the test paths'}"
    if manifest.known_outcomes:
        return f"{problem}, whose files skip themselves; run it only where they can be imported"
    if manifest.deselected:
        return f"{problem}, since all its tests are deselected; check the suite's marks and args"
    return f"{problem}, where pytest finds no test; check the suite's paths"


def own_filters(part: Part) -> tuple[Filter, ...]:
    """Return the -m and -k expressions of the suite, the target and the part."""
    _, marks, keywords = split_filters(part.own_args)
    return *(Filter("-m", text) for text in marks), *(Filter("-k", text) for text in keywords)


def outer_arguments(job: Job, request: Request) -> list[str]:
    """Return the tier's and the command line's arguments that may deselect a collected test.

    -k and -m are not among them, since pytest can say exactly what those deselect.
    """
    words = ["", *_outer_words(job, request)]
    return [
        word
        for before, word in pairwise(words)
        if word not in (*_IGNORE_OPTIONS, *EMPTY_FILTERS) and before not in _IGNORE_OPTIONS
    ]


def _outer_words(job: Job, request: Request) -> list[str]:
    return significant_arguments(split_filters([*job.tier.args, *request.pytest_args])[0])


def _values_of(option: str, words: Sequence[str]) -> list[str]:
    return [value for word, value in pairwise(words) if word == option]


def _is_deselected_from_outside(part: Part, manifest: Manifest) -> bool:
    """Return whether an outer setting deselected a test that the suite itself would have run."""
    own_prefixes = tuple(_values_of("--deselect", significant_arguments(part.own_args)))
    deselects_all_itself = bool(manifest.deselected) and all(
        test_id.startswith(own_prefixes) for test_id in manifest.deselected
    )
    return manifest.emptied_from_outside and not deselects_all_itself


def _is_narrowed(part: Part, manifest: Manifest) -> bool:
    """Return whether the paths of the command line, or of --lf, may leave out some of the part."""
    if not part.narrowing:
        return False
    is_wanted = Scope(part.narrowing).has_test
    if all(map(is_wanted, part.paths or [part.cwd])):
        return False
    # The paths may still cover every test file. But where pytest imported none of those, the
    # part's tests may be of a kind that names do not show, such as doctests.
    files = manifest.test_files
    return manifest.import_seconds.keys().isdisjoint(files) or not all(map(is_wanted, files))


def _ignores_a_test_file(job: Job, part: Part, request: Request, manifest: Manifest) -> bool:
    """Return whether the tier or the command line has pytest ignore one of the part's files."""
    uncollected = set(manifest.test_files).difference(manifest.import_seconds)
    places = {place for file in uncollected for place in (file, *folders_above(file))}
    words = _outer_words(job, request)
    for option in _IGNORE_OPTIONS:
        for value in _values_of(option, words):
            path = posixpath.normpath(posixpath.join(part.cwd, value))
            for place in places:
                if path == place or (posixpath.isabs(path) and path.endswith(f"/{place}")):
                    return True
                if option == "--ignore-glob" and fnmatchcase(place, path):
                    return True
    return False
