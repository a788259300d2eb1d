"""Makes one manifest, and one outcome for each test, from those of all ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from nox_tiers.plan.manifest import KnownOutcome, Manifest
from nox_tiers.results.outcomes import FAILING, MEANINGS
from nox_tiers.run.messages import MOST_TEXT, Finished
from nox_tiers.wording import CAPTURED, listing, shorten

_WORST_FIRST = list(MEANINGS)
_OTHERS_SHOWN = 3


def merged_manifest(by_rank: Mapping[str, Manifest]) -> Manifest:
    """Return the first rank's manifest, in which whatever only some ranks found is an error."""
    first, *_ = manifests = list(by_rank.values())
    failures: dict[str, KnownOutcome] = {}
    found_by: dict[str, list[str]] = {}
    for rank, manifest in by_rank.items():
        for known in manifest.known_outcomes:
            if known.outcome in FAILING:
                labelled = known._replace(message=f"On {rank}:\n{known.message}")
                failures.setdefault(known.id, labelled)
        ids = {test.id: None for test in manifest.tests}
        for test_id in ids | {known.id: None for known in manifest.known_outcomes}:
            found_by.setdefault(test_id, []).append(rank)
    for test_id, ranks in found_by.items():
        if len(ranks) < len(by_rank):
            others = listing((rank for rank in by_rank if rank not in ranks), most=3)
            message = (
                f"The ranks collected this differently: {listing(ranks, most=3)} in one way, and "
                f"{others} in another. Keep the rank and random values out of test ids, parameters "
                "and module-level skips."
            )
            failures.setdefault(test_id, KnownOutcome(test_id, "error", message))
    skips = (known for known in first.known_outcomes if known.id not in failures)
    return replace(
        first,
        tests=tuple(test for test in first.tests if test.id not in failures),
        known_outcomes=(*failures.values(), *skips),
        objection=next((manifest.objection for manifest in manifests if manifest.objection), ""),
        modules=frozenset().union(*(manifest.modules for manifest in manifests)),
        reads=frozenset().union(*(manifest.reads for manifest in manifests)),
    )


def merged_outcome(by_rank: Mapping[str, Finished]) -> Finished:
    """Return the worst of the ranks' results. `by_rank` starts with the first rank to go wrong."""
    results = list(by_rank.values())
    worst = min(results, key=lambda result: _WORST_FIRST.index(result.outcome))
    skipping = [rank for rank, result in by_rank.items() if result.outcome == "skipped"]
    if worst.outcome in FAILING:
        worst = worst._replace(message=_failure_text(by_rank))
    elif 0 < len(skipping) < len(by_rank):
        others = listing((rank for rank in by_rank if rank not in skipping), most=3)
        message = (
            f"It skipped on {listing(skipping, most=3)} ({by_rank[skipping[0]].message}), but not "
            f"on {others}. Let all ranks skip, or let those with nothing to do return."
        )
        worst = worst._replace(outcome="failed", message=message)
    return worst._replace(
        seconds=max(result.seconds for result in results),
        trouble=next((result.trouble for result in results if result.trouble), None),
        spoils_worker=any(result.spoils_worker for result in results),
        awaits_teardown=any(result.awaits_teardown for result in results),
        asked_for=tuple(dict.fromkeys(model for result in results for model in result.asked_for)),
        properties=tuple(dict.fromkeys(pair for result in results for pair in result.properties)),
        halt=next((result.halt for result in results if result.halt), ""),
        ran=any(result.ran for result in results),
    )


def _failure_text(by_rank: Mapping[str, Finished]) -> str:
    """Return the first failure, which is the likely cause, and then any that differ from it."""
    ranks_by_text: dict[str, list[str]] = {}
    for rank, result in by_rank.items():
        if result.outcome in FAILING:
            ranks_by_text.setdefault(result.message, []).append(rank)
    (first, ranks), *others = ranks_by_text.items()
    if len(by_rank) == 1:
        return first
    text = f"On {listing(ranks, most=3)}:\n{first}"
    for message, ranks in others[:_OTHERS_SHOWN]:
        text += f"{CAPTURED}failure of {listing(ranks, most=3)} ---\n{message}"
    return shorten(text, MOST_TEXT)
