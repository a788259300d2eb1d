"""A wrapper around pytest is opened only where all that it does is carried over."""

import pytest

from nox_tiers.ci.importing import scripts
from nox_tiers.ci.importing.lines import Shell

IN_DOCKER = '#!/bin/bash\ndocker run --rm \\\n  image "$@" # the command\n'


@pytest.fixture
def translate(tmp_path):
    (tmp_path / "tests/unit").mkdir(parents=True)
    (tmp_path / "box.sh").write_text(IN_DOCKER)
    (tmp_path / "retry.sh").write_text('"$@" || "$@"\n')
    (tmp_path / "pick.sh").write_text(f"shift\n{IN_DOCKER}")
    return lambda text: scripts.translate(Shell(tmp_path, None, ".", {}), text)


def paths(script):
    return [line.pytest and line.pytest.paths for line in script.parts]


@pytest.mark.parametrize(
    "text",
    [
        "timeout 20m bash -c 'cd tests && A=1 pytest a'",
        'timeout -k 10s --signal=INT 1200 /bin/sh -c "\n  export A=1\n  cd tests\n  pytest a\n"',
        "A=1 bash -euo pipefail -c 'cd tests; timeout 20m python -u -m pytest a'",
    ],
)
def test_an_inline_script_becomes_a_part(translate, text):
    script = translate(text)
    assert (paths(script), script.cwd, script.env) == ([["tests/a"]], "tests", {"A": "1"})
    assert (script.seconds, script.nox) == (1200, None)


def test_one_limit_over_several_lines_counts_once(translate):
    script = translate("timeout 1m bash -c 'pytest a && pytest b'\ntimeout 1m pytest c")
    assert (paths(script), script.seconds) == ([["a"], ["b"], ["c"]], 120)


def test_a_timeout_of_zero_is_no_limit(translate):
    script = translate("timeout 0 pytest a\ntimeout 1m pytest b")
    assert (paths(script), bool(script.seconds)) == ([["a"], None], False)
    assert translate("timeout 1m bash -c 'timeout 0s pytest a'").seconds == 60


def test_an_inner_shell_keeps_its_variables_to_itself(translate):
    script = translate("bash -c 'export A=1; pytest a'\npytest b")
    assert [line.env for line in script.parts] == [{"A": "1"}, {}]


@pytest.mark.parametrize(
    ("flags", "setup"), [("-c", "pip install x || true"), ("-ec", "pip install x")]
)
def test_an_install_may_fail_only_where_it_could(translate, flags, setup):
    script = translate(f"bash {flags} 'pip install x; pytest a'")
    assert [line.written for line in script.setup] == [setup]


@pytest.mark.parametrize(
    ("text", "nox"),
    [
        ("uv run pytest tests/unit", "uv run python -m nox"),
        (
            "pip install uv\nuv run --frozen --with pytest -p python3 python -m pytest tests/unit",
            "pip install uv && uv run --frozen --with pytest -p python3 python -m nox",
        ),
        ("UV_PYTHON=3.12 uv run -- pytest tests/unit", "UV_PYTHON=3.12 uv run -- python -m nox"),
        (
            "cd tests && poetry run pytest unit",
            "cd tests && poetry run python -m nox -f ../noxfile.py",
        ),
        ("conda run -n ci pytest tests/unit", "conda run -n ci python -m nox"),
        ("python3.11 -m pytest tests/unit", "python3.11 -m nox"),
        (".venv/bin/pytest tests/unit", ".venv/bin/python3 -m nox"),
        (
            ". v/bin/activate\npip install .\npytest tests/unit",
            ". v/bin/activate && pip install . && python -m nox",
        ),
        ("./box.sh pytest tests/unit", "./box.sh python3 -m nox"),
        (
            "bash box.sh bash -c 'pytest /src/app/tests/unit'",
            "bash box.sh python3 -m nox -f /src/app/noxfile.py",
        ),
    ],
)
def test_nox_takes_pytests_place_under_a_launcher(translate, text, nox):
    script = translate(text)
    assert (paths(script), script.setup, script.nox) == ([["tests/unit"]], [], nox)


def test_a_container_gets_only_the_variables_that_were_set_within_it(translate):
    script = translate("export A=1\nB=2 ./box.sh env C=3 pytest a")
    assert (script.env, script.nox) == ({"C": "3"}, "export A=1 && B=2 ./box.sh python3 -m nox")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("bash -c 'pytest a; pytest b'", "is ignored"),
        ("bash -c 'pytest a; echo done'", "is ignored"),
        ("bash -c 'pytest a | tee log'", "pipe"),
        ("bash -c 'source env.sh && pytest a'", "source"),
        ('bash -c "pytest $FILES"', "only the shell knows"),
        ("bash -lc 'pytest a'", "another program"),
        ("bash -c 'pytest a' name", "another program"),
        ("timeout 5m bash -c 'timeout 1m pytest a'", "within another"),
        ("timeout 5m bash -c 'pytest a'\n./check", "time limit"),
        ("bash -c 'pytest a && cd tests && pytest b'", "another folder"),
        ("uv run coverage run -m pytest", "another program"),
        ("uv run --directory tests pytest", "another program"),
        ("uv run pytest a\nuv run --extra gpu pytest b", "one environment"),
        ("uv run pytest a\npython check.py", "one environment"),
        ("python check.py\nuv run pytest a", "one environment"),
        ("ray start\nuv run pytest a", "more than plain installs"),
        ("uv run pytest a\nexport UV_PYTHON=3.10\nuv run pytest a", "between its launchers"),
        ("./retry.sh pytest a", "another program"),
        ("./pick.sh pytest a", "another program"),
        ("./box.sh pytest /opt/other/checks", "not in this checkout"),
        ("./box.sh pytest a\n./box.sh ruff check", "one environment"),
    ],
)
def test_a_wrapper_that_cannot_be_carried_over_stays_as_written(translate, text, reason):
    script = translate(text)
    kept = [line.written for line in (*script.setup, *script.parts)]
    assert kept == [line for line in text.splitlines() if not line.startswith("export")]
    assert (script.pytest_lines, script.nox, script.seconds) == ([], None, None)
    assert any(reason in (line.reason or "") for line in script.parts)


def test_tests_on_both_sides_of_an_activation_stay_in_one_shell(translate):
    [part] = translate(text := "pytest a\nsource v/bin/activate\npytest a").parts
    assert (part.pytest, part.written) == (None, text)
