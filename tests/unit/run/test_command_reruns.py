"""`only_rerun` is matched against what a command reported, and not against source code."""

import pytest

from nox_tiers.run.command_worker import error_of


@pytest.mark.parametrize(
    ("output", "is_its_error"),
    [
        ("ConnectionError: refused", True),
        ("[rank0]: ConnectionError: refused", True),
        ("E       ConnectionError: refused", True),
        ("    | ConnectionError: refused", True),
        ("  what():  ConnectionError", True),
        ("+ grep ConnectionError log", False),
        ("    assert retry(ConnectionError)", False),
        (">       assert retry(ConnectionError)", False),
        ("[rank0]:     assert retry(ConnectionError)", False),
        ("    |     assert retry(ConnectionError)", False),
        ('  File "a.py", line 1, in test_ConnectionError', False),
    ],
)
def test_quoted_source_is_not_part_of_the_error(output, is_its_error):
    assert ("ConnectionError" in error_of("The command failed.", output)) == is_its_error
