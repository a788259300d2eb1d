"""What an outline says of code, which decides who can notice a change to it."""

import pytest

from nox_tiers.secrets.hiding import Secrets
from nox_tiers.usage.outlining import outline_of
from nox_tiers.usage.reach import Reach
from nox_tiers.usage.recording_runs import _without_secrets


def outline(text):
    return outline_of("m.py", text.encode())


def test_comments_and_formatting_do_not_count():
    assert outline("X = 1").digest == outline("# Why.\nX=(1)\n").digest != outline("X = 2").digest


@pytest.mark.parametrize("text", ["(", "def f(x): return await x"])
def test_code_that_does_not_compile_has_no_outline(text):
    assert outline(text) is None


@pytest.mark.parametrize("body", [r'"""Return \sum x."""', r'return "\d"', "return x is 1"])
def test_a_new_warning_of_the_compiler_may_break_the_import(body):
    def may_not_import(body):
        reach = Reach({"m.py": outline("def f(x): pass")}, ["m.py"], ())
        reach.follow({"m.py": outline(f"def f(x): {body}")}, [])
        return list(reach.may_not_import)

    assert (may_not_import(body), may_not_import("return x")) == (["m.py"], [])


@pytest.mark.parametrize(
    ("text", "reach"),
    [
        ("X = dict(a=1)", "name"),
        ("import re\nX = re.compile('a')", "name"),
        ("def make(): return []\nX = make()", "name"),
        ("pytestmark = []", "file"),
        ("import pytest\n@pytest.fixture\ndef f(): pass", "file"),
        ("import lib\nX = lib.make()", "all"),
        ("X[0] = 1", "all"),
        ("X += [1]", "all"),
        ("@app.get('/')\ndef f(): pass", "all"),
    ],
)
def test_who_can_notice_a_change_to_a_statement(text, reach):
    assert outline(text).statements[-1].reach == reach


@pytest.mark.parametrize(
    ("body", "remembers", "fills"),
    [
        ("return 1", False, ()),
        ("table = {}; table[0] = 1; return table.get(0) or 1", False, ()),
        ("TABLE.append(1)", False, ("TABLE",)),
        ("cls.table[0] = 1", False, ("table",)),
        ("global X; X = X or make(); return X", True, ("X",)),
    ],
)
def test_a_function_that_may_be_a_cache_is_known(body, remembers, fills):
    function = outline(f"def f(cls): {body}").functions["f"]
    assert (function.remembers, function.fills) == (remembers, fills)


def test_a_secret_in_the_code_is_not_stored():
    secret = "made_up_value_of_a_token"
    code = outline(f"X = {secret!r}\ndef f(x=[{secret!r}]): return g({secret!r})")
    stored = repr(_without_secrets({"m.py": code}, Secrets([{"HF_TOKEN": secret}])))
    assert secret in repr(code)
    assert secret not in stored
