"""Which cases move to a later tier, which advice is shown, and which findings an Allow excuses."""

import pytest

from nox_tiers.advice.advice import Advice
from nox_tiers.advice.findings import Finding, excuse
from nox_tiers.advice.over_budget import Case, counts_to_try, moving_order
from nox_tiers.cli.advise import _blocks
from nox_tiers.project.specs import AllowSpec


def test_the_costliest_cases_go_first_and_values_and_functions_stay():
    grid = [Case(f"f::t[{a}-{b}]", a + b, (f"a={a}", f"b={b}")) for a in (1, 20) for b in (1, 5)]
    order = moving_order([*grid, Case("f::alone", 99, ())])
    assert order == ["f::t[20-5]", "f::t[1-1]", "f::t[20-1]"]


def test_a_larger_tier_gets_no_more_tries_and_a_costly_case_still_moves_alone():
    assert counts_to_try([]) == [0]
    assert counts_to_try([3, 2, 1]) == [0, 1, 2, 3]
    counts = counts_to_try([5000, 5000, *[1] * 100_000])
    assert (counts[:3], counts[-1]) == ([0, 1, 2], 100_002)
    assert len(counts) <= len(counts_to_try([1] * 1000))


@pytest.mark.parametrize(
    ("kind", "minutes", "given"),
    [
        *((kind, 0.02, False) for kind in ("swap", "include", "memory", "auto", "slower")),
        *((kind, 0.02, True) for kind in ("move", "flaky", "polluted")),
        ("slower", 0.25, True),
        ("memory", 0, True),  # The claim is too small, which is a risk.
    ],
)
def test_a_tiny_saving_is_not_offered(kind, minutes, given):
    shown = list(_blocks([Advice(kind, minutes, "test", "", "")]))
    assert (shown != ["Nothing to advise."]) == given


@pytest.mark.parametrize(
    ("subject", "excused"),
    [
        *((each, True) for each in (".", "t/", "t/a.py", "t/a.py::C", "t/a.py::C::t", "t/*.py")),
        *((each, True) for each in ("t/a.py::C::t[x/y]", "*::t*")),
        *((each, False) for each in ("t/a", "t/a.py::D", "t/a.py::C::t[x]", "u/*")),
    ],
)
def test_an_allow_covers_what_is_inside_it(subject, excused):
    finding = Finding("unselected", "t/a.py::C::t[x/y]", "", "")
    allows = [AllowSpec("model", subject, "other kind"), AllowSpec("unselected", subject, "why")]
    [judged], unused = excuse([finding], allows)
    assert judged.allowed == ("why" if excused else None)
    assert unused == (allows[:1] if excused else allows)
