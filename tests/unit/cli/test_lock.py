"""The pins of environments that share a constraints file, but not their Python."""

from nox_tiers.cli.lock import _merged


def test_a_pin_on_which_pythons_disagree_is_limited_to_its_python():
    by_python = {
        "3.10": {"tomli": "tomli==2.0", "numpy": "numpy==2.2", "six": "six==1.17"},
        "3.12": {"numpy": 'numpy==2.4; python_version >= "3.11"', "six": "six==1.17"},
    }
    assert list(_merged(by_python)) == [
        'numpy==2.2; python_version == "3.10"',
        'numpy==2.4; python_version == "3.12"',
        "six==1.17",
        "tomli==2.0",
    ]
