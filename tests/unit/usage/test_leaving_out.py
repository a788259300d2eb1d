"""Which collected tests run, given what the record says of each."""

from nox_tiers.plan import manifest
from nox_tiers.usage.choice import NO_RECORD, Choice, Doubt, reasons_to_run


def collected(name, **fields):
    return manifest.Test(name, "test_a.py", **fields)


def reasons(choice, *tests, modules=()):
    return reasons_to_run(choice, tests, manifest.Manifest(tests, modules=frozenset(modules)))


def test_only_a_test_that_the_record_leaves_out_does_not_run():
    choice = Choice(runs={"a": "f changed"}, left_out={"b"})
    assert reasons(choice, *map(collected, "abc")) == {"a": "f changed", "c": NO_RECORD}


def test_the_tests_before_a_failure_run_with_it():
    choice = Choice(left_out={*"abc"})
    choice.add_last_failures(["b"])
    assert reasons(choice, *map(collected, "abc")) == {
        "a": "it comes before b, which failed",
        "b": "it failed last time",
    }


def test_a_group_runs_whole_unless_its_selected_test_only_skips_again():
    skipping = collected("a", test_group="g", traits=manifest.Traits(skip="no card"))
    running, other = collected("a", test_group="g"), collected("b", test_group="g")
    skipped_before = Choice(runs={"a": "why"}, left_out={"b"}, skipped={"a"})
    ran_before = Choice(runs={"a": "why"}, left_out={"b"})
    assert reasons(skipped_before, skipping, other).keys() == {"a"}
    assert reasons(skipped_before, running, other).keys() == {"a", "b"}
    assert reasons(ran_before, skipping, other).keys() == {"a", "b"}


def test_the_users_of_a_changed_module_run_unless_collection_has_imported_it():
    choice = Choice(left_out={"a"}, doubts=[Doubt("m.py", "m.py changed", lambda: ["a"])])
    assert reasons(choice, collected("a")).keys() == {"a"}
    assert reasons(choice, collected("a"), modules=["m.py"]) == {}
