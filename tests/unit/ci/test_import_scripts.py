"""A step's shell lines are taken apart only where that changes nothing."""

import pytest

from nox_tiers.ci.importing import scripts
from nox_tiers.ci.importing.lines import Shell
from nox_tiers.ci.importing.shell import after_upload, upload_variable


@pytest.fixture
def translate(tmp_path):
    def run(*lines):
        return scripts.translate(Shell(tmp_path, None, ".", {}), "\n".join(lines))

    return run


@pytest.mark.parametrize(
    ("line", "paths", "args"),
    [
        ("pytest", [], []),
        ("python3 -m pytest -sv a b/ # why", ["a", "b"], ["-sv"]),
        ("pytest -k 'x or y' a.py::t[1-2]", ["a.py::t[1-2]"], ["-k", "x or y"]),
        ("pytest --ignore a/b.py \\\n  a", ["a"], ["--ignore", "a/b.py"]),
        ("pytest --tp-size 2 a/test_*.py", ["a/test_*.py"], ["--tp-size", "2"]),
        (r'pytest -k "a\"b\$c\d"', [], ["-k", r'a"b$c\d']),
        ("cd t && pytest ../u/a.py", ["u/a.py"], []),
        ("pytest --runslow tests/a b.py", [], ["--runslow", "tests/a", "b.py"]),
        ("pytest /opt/tests", [], ["/opt/tests"]),
    ],
)
def test_paths_are_told_from_options(translate, line, paths, args):
    [part] = translate(line).parts
    assert (part.pytest.paths, part.pytest.args) == (paths, args)


def test_each_line_has_the_variables_of_its_moment(translate):
    script = translate("export A=1 B='x y'", "pytest a", "export A=2; C=3 pytest b", "pytest c")
    assert script.env == {"B": "x y"}
    assert [(line.env["A"], line.env.get("C")) for line in script.parts] == [
        ("1", None),
        ("2", "3"),
        ("2", None),
    ]


def test_only_leading_installs_and_services_are_setup(translate):
    script = translate("pip install pytest", "ray start", "pytest a", "pip install b", "pytest b")
    assert [line.written for line in script.setup] == ["pip install pytest", "ray start"]
    assert [bool(line.pytest) for line in script.parts] == [True, False, True]


@pytest.mark.parametrize(
    "line",
    [
        "source env.sh",
        "export A=$B",
        "A=1",
        "unset A",
        "set +e",
        "cd $HOME",
        "cd -",
        "server &",
        "echo $(date)",
        'echo "`date`"',
        "echo $?",
        "cat <<END\nx\nEND",
        "for a in b; do c; done",
        "test -d a || exit 0",
        "echo 'open",
        "pytest first\n./start_server.sh",
    ],
)
def test_lines_that_share_a_shell_stay_together(translate, line):
    [part] = translate(line, "pytest a").parts
    assert part.written.endswith(f"{line}\npytest a")
    assert "one shell" in part.reason


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("pytest $FILES", "$FILES"),
        ("pytest a/{b,c}.py", "{b,c}"),
        ("pytest a || true", "||"),
        ("pytest a > log 2>&1", "redirection"),
        ("torchrun -m pytest a", "another program"),
        ("pytest --collect-only", "--collect-only"),
        ("pytest -m a -m b", "repeats"),
        ("pytest -m a -m ''", "repeats"),
        ("pytest -k a -k ''", "repeats"),
        ("CUDA_VISIBLE_DEVICES=1 pytest a", "CUDA_VISIBLE_DEVICES"),
        ("ZE_AFFINITY_MASK=1 pytest a", "ZE_AFFINITY_MASK"),
        ("timeout 5m pytest a", "time limit"),
        ("cd other\npytest a", "another folder"),
    ],
)
def test_a_line_that_is_not_understood_is_a_command_with_a_reason(translate, line, reason):
    first, second = translate("pytest first", line).parts
    assert first.pytest
    assert (second.pytest, second.written) == (None, line.splitlines()[-1])
    assert reason in second.reason


def test_a_command_keeps_its_mask_and_its_lenient_pipe(translate):
    [part] = translate("export CUDA_VISIBLE_DEVICES=1", "a | b").parts
    assert (part.written, part.env) == ("export CUDA_VISIBLE_DEVICES=1\nset +o pipefail\na | b", {})
    assert translate("set -euo pipefail", "a | b").parts[0].written == "a | b"


def test_timeout_becomes_the_suites(translate):
    assert translate("timeout 1.5m pytest a").seconds == 90


def test_the_uploads_escapes():
    assert after_upload(r"$$A \$B $(c) \\") == r"$A $B $(c) \\"
    assert upload_variable(r"$$A \$B $(c)") is None
    assert upload_variable("$$A ${B:-x}") == "${B:-x}"
