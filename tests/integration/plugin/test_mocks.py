"""A worker's own code runs between a test's phases, while that test's mocks are in force."""

from support.probing import assert_green, write
from support.shared_runs import Case, cases_in_shared_run, in_shared_run

SHARED_ENV = {"NOX_TIERS_DEVICES": "1xH100:80GiB"}


def mocking(patch, scope="function"):
    tests = f"""
        from unittest.mock import mock_open, patch
        pytestmark = pytest.mark.devices(1)
        @pytest.fixture(autouse=True, scope="{scope}")
        def mocked():
            with {patch}: yield
        def test_first(): pass
        def test_second(): pass
        """
    return Case({"test_a.py": tests})


@cases_in_shared_run(
    {
        "import": mocking('patch("builtins.__import__", side_effect=ImportError)'),
        "recvmsg": mocking('patch("socket.socket.recvmsg", side_effect=OSError)'),
        "environ": mocking('patch("os.environ", {"CUDA_VISIBLE_DEVICES": "7"})'),
        # These are still in force as the worker looks for leaked processes.
        "open": mocking('patch("io.open", mock_open(read_data="x"))', "session"),
        "path": mocking('patch("pathlib.Path.iterdir", return_value=[None])', "session"),
    }
)
def test_a_mock_does_not_reach_the_worker(suite):
    assert suite.passed, suite.output
    assert suite.outcomes == {"test_first": "passed", "test_second": "passed"}


NO_BROKEN_GPU = """
from unittest.mock import Mock
pytestmark = pytest.mark.devices(1)
@pytest.fixture(autouse=True)
def noted(): note("SUITE.pid", os.getpid())
def test_skips(): pytest.skip("it causes an illegal memory access")
def test_stubs_torch(): sys.modules["torch"] = Mock(**{"cuda.current_stream": None})
def test_last(): del sys.modules["torch"]
"""


@in_shared_run({"test_a.py": NO_BROKEN_GPU})
def test_neither_a_reason_to_skip_nor_a_stub_of_torch_counts_as_a_broken_gpu(suite):
    assert suite.passed, suite.output
    assert len(set(suite.notes("pid"))) == 1


def test_a_project_may_set_the_mask_on_a_host_without_gpus(project):
    project.declare('l2 = Tier("l2")')
    write(project, "conftest.py", 'os.environ.setdefault(key="CUDA_VISIBLE_DEVICES", value="0")')
    write(project, "tests/test_a.py", "def test_a(): pass")
    assert_green(project.run())
