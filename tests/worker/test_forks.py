"""A fork works as it does without tune."""

import json
import re
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import environment, needs_two_cpus, write
from tests.worker.programs import START, result, start
from tests.worker.support import require
from tuner._runtime import SITE_FOLDER
from tuner._runtime.backends import BACKENDS

pytestmark = [needs_two_cpus, pytest.mark.thorough]

FORK = """
import os, signal

def in_a_child(work, leave=sys.exit):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        signal.alarm(100)
        os.write(writer, json.dumps(work()).encode())
        leave(0)
    os.close(writer)
    said = os.read(reader, 999)
    return json.loads(said) if os.waitpid(child, 0)[1] == 0 else "it hung or crashed"

def is_right(rows=2):
    given = x[:rows]
    want = model[4].forward(model[3].forward(model[0].forward(given).relu().flatten(1)))
    return all((model(given) - want).norm() < 1e-4 * want.norm() for _ in range(3))

at_any_speed()
model, x = network(), torch.randn(8, 2, 4, 4)
"""
CHILDREN = """
def work(threads):
    torch.set_num_threads(threads)
    before = uses(model)
    # This needs a pool of threads, which the program itself has not started in the parent.
    is_whole = torch.ones(1 << 20).add_(1).sum() == 1 << 21
    return [is_right() and bool(is_whole), uses(model) > before]

assert is_right()
found = [in_a_child(lambda: work(threads)) for threads in (1, 2)]
before = uses(model)
print(json.dumps([*found, [is_right(), uses(model) > before]]))
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_child_gets_the_fast_path_with_its_own_threads_or_else_the_original(backend):
    (one, two, parent), said = result(start(FORK + CHILDREN, TUNE_BACKEND=backend, TUNE_CHANNELS_LAST="true"))
    assert one == parent == [True, True] and two == [True, backend != "openvino"], said
    assert ("threads do not survive a fork" in said) == (backend == "openvino")


MEANWHILE = """
import threading, time

def warm_up():
    with torch.no_grad():
        model(x[:2])

def work():
    torch.set_num_threads(1)
    return is_right(3)

thread, found = threading.Thread(target=warm_up), []
thread.start()
for _ in range(2):
    time.sleep(0.5)
    found.append(in_a_child(work))
thread.join()
print(json.dumps([found, is_right(), uses(model) > 0]))
"""


@pytest.mark.parametrize("backend", ["packed", "openvino"])
def test_a_fork_while_another_thread_prepares(backend, tmp_path):
    found, said = result(start(FORK + MEANWHILE, TUNE_BACKEND=backend, XDG_CACHE_HOME=str(tmp_path)))
    assert found == [[True, True], True, True], said


BUSY = """
import threading

def keep_calling():
    torch.set_num_threads(1)
    with torch.no_grad():
        while True:
            model(x[:2])

# On one CPU, a thread is often put aside just when it lets go of the GIL.
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
torch.set_num_threads(1)
assert is_right()
threading.Thread(target=keep_calling, daemon=True).start()
found = []
while len(found) < 100 and "it hung or crashed" not in found:
    found.append(in_a_child(is_right, os._exit))
print(json.dumps(found), flush=True)
os._exit(0)
"""


@pytest.mark.slow
def test_a_fork_while_another_thread_is_within_a_call():
    found, said = result(start(FORK + BUSY, TUNE_BACKEND="packed"))
    assert found == [True] * 100, said


APPLICATION = """
assert is_right()

def application(environ, respond):
    torch.set_num_threads(1)
    before = uses(model)
    with torch.no_grad():
        answer = [is_right(), uses(model) > before]
    respond("200 OK", [])
    return [json.dumps(answer).encode()]
"""


@pytest.mark.parametrize("backend", ["packed", "openvino", "onnxruntime"])
def test_the_workers_of_gunicorn_with_preload_are_fast_and_end_when_told(backend):
    require(backend)
    pytest.importorskip("gunicorn")
    write("served.py", START + FORK + APPLICATION)
    env = environment({"TUNE_HOOK": SITE_FOLDER, "PYTHONPATH": SITE_FOLDER, "TUNE_BACKEND": backend})
    command = [sys.executable, "-m", "gunicorn", "--preload", "-w", "2", "-b", "127.0.0.1:0", "served:application"]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"127\.0\.0\.1:\d+", line)))
            with ThreadPoolExecutor(2) as pool:
                replies = pool.map(lambda _: urllib.request.urlopen(f"http://{address}", timeout=60).read(), range(8))
                assert list(map(json.loads, replies)) == [[True, True]] * 8
        finally:
            server.send_signal(signal.SIGTERM)
            said = server.communicate(timeout=60)[1]
    assert server.returncode == 0 and said.count("Worker exiting") == 2 and "SIGKILL" not in said, said
