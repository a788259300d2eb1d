"""Only a failure whose own words show that sharing caused it gets an attempt that is free."""

from support.probing import ledger_fixture
from support.shared_runs import in_shared_run

SHARED_ENV = {"NOX_TIERS_DEVICES": "1xH100:80GiB"}
TOP = """
import traceback, unittest
pytestmark = pytest.mark.devices(1, memory="10GiB")
ADVICE = "INFO: if you see CUDA out of memory, lower the batch size"
def allocate(): raise RuntimeError("CUDA out of memory")
def first(name): return attempt(f"SUITE.{name}") == 1
"""
THEIR_OWN_FAULT = """
def test_mentions():
    print(ADVICE)
    assert not first("mentions"), "wrong logits"
def test_handles():
    try: allocate()
    except RuntimeError: traceback.print_exc()
    if first("handles"): raise ValueError("wrong logits")
def test_only_its_teardown(request):
    if first("teardown"):
        request.addfinalizer(allocate)
        assert False, "wrong logits"
def test_crashes():
    last_words(ADVICE)
    if first("crashes"): os._exit(1)
"""
SERVER = """
def test_server():
    if first("server"):
        server = subprocess.run([sys.executable, "-c", "raise RuntimeError('CUDA out of memory')"])
        assert server.returncode == 0
"""
UNITTEST = """
class Case(unittest.TestCase):
    def test_unittest(self):
        if first("unittest"): allocate()
"""


@in_shared_run({"test_a.py": TOP + THEIR_OWN_FAULT})
def test_a_mention_or_a_handled_error_gets_no_further_attempt(suite):
    ends = [(row["outcome"], row["attempts"]) for row in suite.rows]
    assert ends == [("failed", 1)] * 3 + [("crashed", 1)]


@in_shared_run({"test_a.py": TOP + SERVER, "test_b.py": TOP + UNITTEST})
def test_a_test_or_a_server_that_ran_out_of_shared_memory_is_tried_again(suite):
    assert suite.outcomes == {"test_server": "flaky", "Case::test_unittest": "flaky"}


SHARE_A_LEDGER = """
@pytest.mark.xdist_group("ledger")
def test_dirties(ledger): ledger.append(1)
@pytest.mark.xdist_group("ledger")
def test_last(ledger):
    if first("last"): allocate()
"""


@in_shared_run({"test_a.py": TOP + ledger_fixture("module") + SHARE_A_LEDGER})
def test_a_further_attempt_does_not_hide_what_earlier_tests_did_to_a_fixture(suite):
    assert not suite.passed
    assert "the ledger is not empty" in suite.row("test_last")["message"]


OWN_ADDRESSES = """
import socket, tempfile
servers, path = [], tempfile.mkdtemp() + "/s"
@pytest.fixture
def closing():
    yield
    servers.pop().close()
def test_leaves_a_port(): servers.append(socket.create_server(("127.0.0.1", 0)))
def test_port(closing): socket.create_server(servers[0].getsockname())
@pytest.mark.parametrize("turn", [1, 2])
def test_path(turn):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
"""


@in_shared_run({"test_a.py": TOP + OWN_ADDRESSES})
def test_an_address_that_an_earlier_test_of_the_same_worker_took_gets_no_further_attempt(suite):
    ends = [(row["outcome"], row["attempts"]) for row in suite.rows]
    assert ends == [("passed", 1), ("failed", 1)] * 2
