import signal

import pytest

pytest.register_assert_rewrite("tests.helpers")
# A shell that starts the tests in the background has them, and so their children, ignore Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
