import os
import shutil
import signal

import pytest

pytest.register_assert_rewrite("tests.helpers")
# A shell that starts the tests in the background has them, and so their children, ignore Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Each parallel worker gets a CPU of its own, so that its studies neither wait for another's nor are disturbed by them.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    _allowed = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [_allowed[int(worker.removeprefix("gw")) % len(_allowed)]])


def pytest_runtest_setup(item):
    if item.get_closest_marker("two_cpus") and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session", autouse=True)
def _with_a_cache_of_its_own(cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(cache))
        yield


@pytest.fixture(autouse=True)
def _without_earlier_winners(cache):
    shutil.rmtree(cache / "tune/winners", ignore_errors=True)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
