"""The recipes in docs/engines.md run, with stand-ins that note what each engine is told."""

import json
import re
from pathlib import Path

import pytest
from support.probing import assert_green

PAGE = Path(__file__).parents[3] / "docs" / "engines.md"
ENGINES = """
    import json, os
    from types import SimpleNamespace as Thing

    def note(engine, *facts):
        with open("told.jsonl", "a") as file:
            file.write(json.dumps([engine, *facts]) + "\\n")

    SamplingParams = dict
    def LLM(path, **options):
        note("vllm", os.path.basename(path))
        answer = Thing(outputs=[Thing(token_ids=range(4))])
        return Thing(generate=lambda *_: [answer])

    def popen_launch_server(path, url, timeout, other_args):
        note("sglang", os.path.basename(path), url.endswith(os.environ.get("MASTER_PORT", "30000")))
        return Thing(pid=7)
    def kill_process_tree(pid): note("ended", pid)
    def post(url, json): return Thing(status_code=200)

    def limit(share, device):
        shares = share, float(os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"])
        note("torch and JAX", *(round(each * 80, 2) for each in shares))
    cuda = Thing(device_count=lambda: 1, set_per_process_memory_fraction=limit, is_initialized=bool)
    default_generator, set_num_threads = Thing(seed=int), int
"""
STARTED = [["ended", 7], ["sglang", "tiny", True], ["vllm", "tiny"]]


@pytest.fixture
def told(project):
    for name, text in re.findall(r"^```python\n# (\S+)\n(.*?)^```", PAGE.read_text(), re.S | re.M):
        project.write(name, text)
    project.write("engines.py", ENGINES)
    for module in ("vllm", "torch", "requests", "sglang/srt/utils", "sglang/test/test_utils"):
        project.write(f"{module}.py", "from engines import *")
    project.write("tiny/config.json", "{}")
    project.declare('l2 = Tier("l2")\ntiny = Model("o/tiny", path="tiny", abilities={"generate"})')
    file = project.root / "told.jsonl"
    return lambda: sorted(map(json.loads, file.read_text().splitlines()))


def test_under_nox_each_pool_is_its_claim_less_a_context(project, told):
    project.devices("1xH100:80GiB")
    run = project.run()
    assert_green(run)
    assert [row["outcome"] for row in run.rows] == ["passed"] * 3
    assert told() == sorted([*STARTED, ["torch and JAX", 5, 5], ["torch and JAX", 7, 7]])


def test_under_plain_pytest_there_is_no_limit(project, told):
    run = project.python("-m", "pytest", "-q")
    assert "3 passed in" in run.stdout, run.output
    assert told() == STARTED
