"""The search for polluters: what it finds, and in how many runs."""

from itertools import combinations

from nox_tiers.plan.polluters import SearchEnd, find_polluters


def search(earlier, breaks):
    runs = []

    def fails_after(positions):
        assert list(positions) == sorted(set(positions))
        runs.append(positions)
        return breaks(set(positions))

    return find_polluters(earlier, fails_after), len(runs)


def test_one_among_200_takes_at_most_12_runs():
    for polluter in range(200):
        found, runs = search(200, {polluter}.issubset)
        assert found == SearchEnd("polluted", (polluter,))
        assert runs <= 12


def test_two_that_only_break_it_together_take_at_most_21_runs():
    for pair in combinations([*range(0, 200, 7), 1, 198, 199], 2):
        found, runs = search(200, set(pair).issubset)
        assert found == SearchEnd("polluted", tuple(sorted(pair)))
        assert runs <= 21


def test_of_two_that_each_break_it_one_is_enough():
    assert search(200, lambda ran: bool(ran & {30, 150}))[0] == SearchEnd("polluted", (30,))


def test_no_test_is_blamed_if_it_fails_alone_or_never():
    assert search(200, lambda _: True) == (SearchEnd("fails alone"), 2)
    assert search(0, lambda _: True) == (SearchEnd("fails alone"), 1)
    assert search(200, lambda _: False) == (SearchEnd("passes"), 1)


def test_a_failure_that_does_not_come_again_blames_no_test():
    answers = iter([True])
    assert search(200, lambda _: next(answers, False))[0] == SearchEnd("unsteady")
