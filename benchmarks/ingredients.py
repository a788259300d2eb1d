"""What the generated projects are made of: the things that real suites do.

Each text is the source of a test, or of a conftest's hook. `$n` is a number that keeps names apart,
`$mark` is a decorator or nothing, and `$ok` is False in the few that are to go wrong. None depends
on the order of tests, except within an `xdist_group`.
"""

LIB = """
import os
registry = []
def cards(): return len(os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split())
def real(): return True
def broken(): return False
"""

HEADER = "import os, unittest, pytest, lib\nfrom lib import cards, real, broken\n"

ANY_DEVICES = {
    "function": "$mark\ndef test_$n(): assert $ok",
    "parameters": "$mark\n@pytest.mark.parametrize('x', [1, 'a b', (2, 3)])\n"
    "def test_$n(x): assert $ok or x != 1",
    "class": "$mark\nclass Test$n:\n  def test_a(self): pass\n  def test_b(self): assert $ok",
    "skip": "$mark\n@pytest.mark.skip(reason='no')\ndef test_$n(): assert False",
    "skip in the body": "$mark\ndef test_$n(): pytest.importorskip('absent_module')",
    "xfail": "$mark\n@pytest.mark.xfail(raises=KeyError)\n"
    "def test_$n(): raise (KeyError if $ok else OSError)()",
    "strict xfail": "$mark\n@pytest.mark.xfail(strict=True)\ndef test_$n(): assert not $ok",
    "set-up": "@pytest.fixture(scope='$scope')\ndef f$n(): assert $ok\n"
    "$mark\ndef test_$n(f$n): pass\ndef test_${n}b(f$n): pass",
    "teardown": "@pytest.fixture\ndef f$n():\n  yield\n  assert $ok\n$mark\ndef test_$n(f$n): pass",
    "fixture parameters": "@pytest.fixture(scope='$scope', params=[1, 2])\n"
    "def f$n(request): return request.param\n$mark\ndef test_$n(f$n): assert $ok or f$n == 1",
    "a conftest's fixture": "$mark\ndef test_$n(depth): assert depth == $depth and $ok",
    "unittest": "$mark\nclass Case$n(unittest.TestCase):\n  @classmethod\n"
    "  def setUpClass(cls): cls.up = $ok\n  def test_a(self): self.assertTrue(self.up)\n"
    "  @unittest.skip('no')\n  def test_b(self): self.fail()\n"
    "  @unittest.expectedFailure\n  def test_c(self): self.fail()",
    "subtests": "$mark\nclass Case$n(unittest.TestCase):\n  def test_a(self):\n"
    "    for x in (1, 2):\n      with self.subTest(x=x): self.assertTrue($ok or x == 2)",
    # The root conftest swaps these two for the session, which is after every import.
    "a name bound at import": "$mark\ndef test_$n(): assert (real if $ok else broken)()",
    "a name looked up later": "$mark\ndef test_$n(): assert (lib.broken if $ok else lib.real)()",
    "a registry's reader": "$mark\ndef test_$n(): assert all(lib.registry)",
    "a variable's reader": "$mark\ndef test_$n(): assert 'SPOILED' not in os.environ",
    "a group": "s$n = []\n$mark\n@pytest.mark.xdist_group('g$n')\nclass Test$n:\n"
    "  def test_a(self): s$n.append($ok)\n  def test_b(self): assert all(s$n)",
    "slow": "$mark\n@pytest.mark.slow\ndef test_$n(): assert $ok",
    "the command line": "$mark\ndef test_$n(pytestconfig):\n"
    "  assert $ok and pytestconfig.option.runslow == ('--runslow' in __import__('sys').argv)",
    "a warning": "$mark\n@pytest.mark.filterwarnings('default' if $ok else 'error')\n"
    "def test_$n(): __import__('warnings').warn('old')",
    "own process group": "$mark\ndef test_$n(): os.setpgrp(); assert $ok",
}

# These have no devices mark. `$least` is how many devices they ask about.
COUNTING_DEVICES = {
    "skipif": "@pytest.mark.skipif(cards() < $least, reason='few')\ndef test_$n(): assert $ok",
    "skipif as text": "@pytest.mark.skipif('cards() < $least')\ndef test_$n(): assert $ok",
    "skipif many": "@pytest.mark.skipif(cards() >= $least, reason='many')\n"
    "def test_$n(): assert $ok",
    "skipIf many": "class Case$n(unittest.TestCase):\n"
    "  @unittest.skipIf(cards() >= $least, 'many')\n  def test_a(self): assert $ok",
    "skipUnless": "class Case$n(unittest.TestCase):\n"
    "  @unittest.skipUnless(cards() >= $least, 'few')\n  def test_a(self): assert $ok",
    "skipUnless on a class": "@unittest.skipUnless(cards() >= $least, 'few')\n"
    "class Case$n(unittest.TestCase):\n  def test_a(self): assert $ok",
    "skipUnless on a function": "@unittest.skipUnless(cards() >= $least, 'few')\n"
    "def test_$n(): assert $ok",
    "skip for devices": "def test_$n():\n  if cards() < $least: pytest.skip('few')\n  assert $ok",
    "skip in a fixture": "@pytest.fixture(scope='$scope')\ndef f$n():\n"
    "  if cards() < $least: pytest.skip('few')\ndef test_$n(f$n): assert $ok",
    "skip in a subtest": "class Case$n(unittest.TestCase):\n  def test_a(self):\n"
    "    with self.subTest():\n      if cards() < $least: self.skipTest('few')\n      assert $ok",
    "xfail for devices": "@pytest.mark.xfail(cards() < $least, reason='few')\n"
    "def test_$n(): assert cards() >= $least and $ok",
    "xfail for many": "@pytest.mark.xfail(cards() >= $least, reason='many', strict=True)\n"
    "def test_$n(): assert cards() < $least or not $ok",
    "xfail in the body": "def test_$n():\n  if cards() < $least: pytest.xfail('few')\n  assert $ok",
    "a mended xfail": "@pytest.mark.xfail(strict=True)\n"
    "def test_$n(): assert cards() >= $least and not $ok",
    "a value": "@pytest.mark.parametrize('x', [{'ranks': [cards()]}], ids=['all'])\n"
    "def test_$n(x): assert $ok or x['ranks'][0] < $least",
    "ids": "@pytest.mark.parametrize('x', range(cards() + 1))\n"
    "def test_$n(x): assert $ok or x < $least",
    "positional ids": "class Size$n(int): pass\n"
    "@pytest.mark.parametrize('x', [[Size$n(n)] for n in (2, 1, 0) if n <= cards()])\n"
    "def test_$n(x): assert $ok or x[0] < $least",
    "xfail for one error": "@pytest.mark.xfail(raises=KeyError)\n"
    "def test_$n(): raise (KeyError if $ok or cards() < $least else OSError)()",
    "defined with devices": "if cards() >= $least:\n  def test_$n(): assert $ok",
    "deselected by a hook": "@pytest.mark.needs($least)\ndef test_$n(): assert $ok",
    "a group that counts": "s$n = []\n@pytest.mark.xdist_group('g$n')\nclass Test$n:\n"
    "  def test_a(self): s$n.append(1)\n  def test_b(self):\n"
    "    if cards() < $least: pytest.skip('few')\n    assert $ok\n"
    "  def test_c(self): assert len(s$n) < 2",
}

# What an import does to other files' tests.
SIDE_EFFECTS = {
    "a registry's entry": "lib.registry.append($ok)",
    "a variable": "os.environ['FINE' if $ok else 'SPOILED'] = '1'",
}

# The top of a file that cannot be imported everywhere. `$all` is the machine's devices.
FUSSY_IMPORTS = {
    "module skip": "if cards() < $least: pytest.skip('few', allow_module_level=True)",
    "module error": "if cards() < $all: raise RuntimeError('no such device')",
    "module exit": "if cards() < $all: os._exit(3)",
    "absent library": "(pytest.importorskip if $ok else __import__)('absent_module')",
}

ROOT_CONFTEST = """
def pytest_addoption(parser):
    parser.addoption("--runslow", action="store_true")
    parser.addoption("--data")
@pytest.fixture
def depth(): return 0
@pytest.fixture(scope="session", autouse=True)
def swap(): lib.real, lib.broken = broken, real
def pytest_collection_modifyitems(config, items):
    gone = [item for item in items for mark in item.iter_markers("needs") if mark.args[0] > cards()]
    config.hook.pytest_deselected(items=gone)
    items[:] = [item for item in items if item not in gone]
    for item in items:
        if "slow" in item.keywords and not config.option.runslow:
            item.add_marker(pytest.mark.skip(reason="slow"))
class Cases(pytest.File):
    def collect(self):
        for line in self.path.read_text().splitlines():
            name, mark, ok = line.split()
            item = Case.from_parent(self, name=name)
            item.ok = ok == "True"
            item.add_marker(mark)
            yield item
class Case(pytest.Item):
    def runtest(self): assert self.ok
def pytest_collect_file(parent, file_path):
    return Cases.from_parent(parent, path=file_path) if file_path.suffix == ".cases" else None
"""

# `$file` is one file's name, and `$test` the name of a test in it.
HOOKS = {
    "stricter at the end": """
def pytest_collection_finish(session):
    for item in session.items:
        if not $ok and item.name == "$test": item.runtest = lambda: 1 / 0
""",
    "a hook that sees all": """
@pytest.hookimpl(specname="pytest_collection_modifyitems")
def pytest_count(items): lib.registry.append($ok or all(item.name != "$test" for item in items))
""",
    "reversed files": """
@pytest.hookimpl(specname="pytest_collection_modifyitems", trylast=True)
def pytest_reverse(items): items.sort(key=lambda item: item.path, reverse=True)
""",
    "a test twice": """
@pytest.hookimpl(specname="pytest_collection_modifyitems")
def pytest_repeat(items): items += [item for item in items if item.name == "$test"]
""",
    "more keywords": """
@pytest.hookimpl(specname="pytest_itemcollected")
def pytest_keywords(item): item.extra_keyword_matches.add("extra")
""",
    "a failed collect report": """
@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if not $ok and isinstance(collector, pytest.File) and collector.name == "$file":
        report.outcome, report.longrepr = "failed", "not allowed"
    return report
""",
    "a failed test report": """
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if not $ok and item.name == "$test" and call.when == "call":
        report.outcome, report.longrepr = "failed", "too slow"
    return report
""",
    "shouldfail": """
def pytest_runtest_teardown(item):
    if not $ok and item.name == "$test": item.session.shouldfail = "a leak"
""",
    "shouldstop": """
def pytest_runtest_call(item):
    if not $ok and item.name == "$test": item.session.shouldstop = "enough"
""",
    "testsfailed": """
def pytest_runtest_setup(item):
    if not $ok and item.name == "$test": item.session.testsfailed += 1
""",
    "exitstatus": """
seen = []
def pytest_runtest_logreport(report): seen.append(report.nodeid)
def pytest_sessionfinish(session):
    if not $ok and any(each.endswith("::$test") for each in seen): session.exitstatus = 7
""",
    "generated parameters": """
def pytest_generate_tests(metafunc):
    if "depth" in metafunc.fixturenames and metafunc.function.__name__.endswith("1"):
        metafunc.fixturenames.append("dtype")
        metafunc.parametrize("dtype", ["half", "full"])
""",
}
STOPPING_HOOKS = ("shouldfail", "shouldstop")

DEEP_CONFTEST = """
@pytest.fixture
def depth(): return $depth
@pytest.fixture(scope="$scope", autouse=True)
def guard_$depth(): assert $ok
"""
