from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nox_tiers.results.page.critical_path import critical_path, critical_paths
from nox_tiers.results.result import Run, RunInfo, Span, TierInfo
from nox_tiers.results.verdict import judge


def span(label, start, end, activity="run", worker=None, devices="", suite="a", tier="l2"):
    return Span(activity, start, end, label, tier, suite, "h100", worker, tuple(devices))


def run_of(*spans, name="run", tiers=("l2",)):
    info = RunInfo(name, 0.0, "a machine", tuple(map(TierInfo, tiers)), ())
    return Run(info, max((each.end for each in spans), default=0.0), False, spans=spans)


def labels(*spans):
    return [each.label for each in critical_path(run_of(*spans), "l2")]


def test_it_follows_a_device_back_to_collection():
    assert labels(
        span("collect", 0, 1, "collect"),
        span("start", 1, 2, "start", "gw0", "0"),
        span("first", 2, 5, "run", "gw0", "0"),
        span("bystander", 1, 5.05, "run", "gw1", "1"),
        span("last", 5.1, 9, "run", "gw2", "0"),
    ) == ["collect", "start", "first", "last"]


def test_a_wide_worker_waited_for_the_last_of_its_devices():
    assert labels(
        span("early", 0, 2, worker="gw0", devices="0"),
        span("late", 0, 4, worker="gw1", devices="1"),
        span("wide", 4, 6, worker="gw2", devices="01"),
    ) == ["late", "wide"]


def test_a_worker_follows_itself_and_not_a_neighbour_on_its_device():
    assert labels(
        span("own", 0, 2, worker="gw0", devices="0"),
        span("neighbour", 0, 2.001, worker="gw1", devices="0"),
        span("next", 2.001, 4, worker="gw0", devices="0"),
    ) == ["own", "next"]


def test_a_replacement_may_start_just_before_a_crashed_worker_is_gone():
    assert labels(
        span("start", 0, 1, "start", "gw0", "0"),
        span("crashed", 1, 5.02, "run", "gw0", "0"),
        span("replacement", 5, 6, "run", "gw1", "0"),
    ) == ["start", "crashed", "replacement"]


@pytest.mark.parametrize("overlap", [-0.01, 0.01, 0.2, 3])
@pytest.mark.parametrize("devices", ["0", "1", ""])
def test_a_second_attempt_follows_the_first_wherever_it_runs(devices, overlap):
    first = span("file", 0, 9 + overlap, worker="gw0", devices="0")
    path = critical_path(
        run_of(
            first,
            span("bystander", 0, 2, worker="gw1", devices="1"),
            span("file", 9, 9.5, "start", "gw2", devices),
            span("file", 9.5, 13, "run", "gw2", devices),
        ),
        "l2",
    )
    assert [each.worker for each in path] == ["gw0", "gw2", "gw2"]


def test_a_worker_that_waited_for_a_cap_follows_one_that_had_not_quite_left():
    assert labels(
        span("bystander", 0, 2, worker="gw0", devices="1"),
        span("hung", 0, 9.01, worker="gw1", devices="0"),
        span("next", 9, 12, worker="gw2", devices="1"),
    ) == ["hung", "next"]


def test_pieces_of_one_file_stay_on_their_own_devices():
    path = critical_path(
        run_of(
            span("file", 0, 5, worker="gw0", devices="0"),
            span("file", 0, 5.1, worker="gw1", devices="1"),
            span("file", 5, 9, worker="gw2", devices="0"),
        ),
        "l2",
    )
    assert [each.worker for each in path] == ["gw0", "gw2"]


def test_a_free_device_leaves_the_blame_to_whatever_ended_last():
    assert labels(
        span("collect", 0, 1, "collect"),
        span("lint", 0, 7, worker="gw0", suite="lint"),
        span("tests", 7, 9, worker="gw1", devices="0"),
    ) == ["lint", "tests"]


def test_waits_are_steps_but_never_the_end():
    assert labels(
        Span("fetch", 0, 3, "needed"),
        span("tests", 3, 5, worker="gw0"),
        Span("fetch", 4, 8, "unneeded"),
    ) == ["needed", "tests"]


def test_each_tier_gets_the_run_with_most_on_its_clock():
    waited = run_of(Span("install", 0, 50), span("short", 50, 52), name="waited")
    worked = run_of(span("long", 0, 9), name="worked")
    other = run_of(span("other", 0, 99, tier="l3"), name="other", tiers=("l3", "empty"))
    paths = critical_paths(judge([waited, worked, other], [], [], []))
    assert {path.tier: path.run.info.id for path in paths} == {"l2": "worked", "l3": "other"}


@given(
    st.lists(
        st.tuples(
            st.integers(0, 6),
            st.integers(0, 3),
            st.sampled_from([None, "gw0", "gw1"]),
            st.sampled_from(["", "0", "01"]),
        ),
        min_size=1,
    )
)
def test_any_spans_give_a_chain_without_overlap_that_ends_last(shapes):
    spans = [span("", at, at + length, "run", *owner) for at, length, *owner in shapes]
    path = critical_path(run_of(*spans), "l2")
    assert path[-1].end == max(each.end for each in spans)
    assert all(before.end <= after.start for before, after in pairwise(path))
