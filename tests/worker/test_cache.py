"""Converted models on disk."""

import copy
import errno
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.worker.support import error, fast, mlp
from tuner._runtime.backends.support import cache


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def entries():
    return {path.name: path.stat().st_ino for path in Path("tune/models").iterdir() if path.is_dir()}


def stored(name, fill):
    return (cache.store(name, fill) / "model").read_text()


@torch.no_grad()
def test_a_model_is_converted_again_only_when_something_it_depends_on_changes():
    def convert(model):
        want, model = model(x), copy.deepcopy(model)
        assert fast(model, x, backend="openvino").refusals == []
        assert error(model(x), want) < 1e-5
        return entries()

    model, x = mlp().eval(), torch.randn(8, 16)
    first = convert(model)
    assert convert(model) == first and len(first) == 1
    model[0].weight[3, 3] += 1e-6
    assert len(convert(model)) == 2
    model[1] = torch.nn.Tanh().eval()
    assert len(convert(model)) == 3
    for file in Path("tune/models").glob("*/model.xml"):
        file.write_text("")
    assert len(convert(model)) == 3
    for file in Path("tune/models").glob("*/model.bin"):
        file.write_bytes(bytes(1024) + file.read_bytes()[1024:])
    assert len(convert(model)) == 3


def build_slowly(_):
    def build(folder):
        Path(f"built-by-{os.getpid()}").touch()
        time.sleep(0.2)
        (folder / "model").write_text("whole")

    return stored("key", build)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_instances_that_start_together_build_once():
    with multiprocessing.get_context("fork").Pool(4) as pool:
        assert pool.map(build_slowly, range(4), 1) == ["whole"] * 4
    assert len(list(Path().glob("built-by-*"))) == 1


def test_a_fork_does_not_keep_the_lock():
    def fork_meanwhile(folder):
        children.append(subprocess.Popen(["sleep", "60"], close_fds=False, preexec_fn=keep_descriptors))
        (folder / "model").write_text("whole")

    def keep_descriptors():
        for descriptor in os.listdir("/proc/self/fd"):
            if os.path.realpath(f"/proc/self/fd/{descriptor}").endswith(".lock"):
                os.set_inheritable(int(descriptor), True)

    children = []
    try:
        stored("key", fork_meanwhile)
        take = "import fcntl; f = open('tune/models/key.lock', 'a'); fcntl.lockf(f, 6); fcntl.flock(f, 6)"
        assert subprocess.run([sys.executable, "-c", take]).returncode == 0
    finally:
        children[0].kill()
        children[0].wait()


def test_an_entry_is_read_while_another_process_holds_its_lock_and_where_nothing_can_be_written(monkeypatch):
    stored("key", lambda folder: (folder / "model").write_text("whole"))
    monkeypatch.setattr(cache.fcntl, "lockf", lambda *_: pytest.fail("a reader has taken the lock"))
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert cache.find("key") == Path("tune/models/key").absolute() and cache.find("other") is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_builder_that_is_killed_leaves_no_entry():
    def die(folder):
        (folder / "model").write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        stored("key", die)
    os.waitpid(child, 0)
    assert stored("key", lambda folder: (folder / "model").write_text("whole")) == "whole"
    assert list(entries()) == ["key"]


def test_the_oldest_entries_make_room(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 45)
    for age, name in enumerate("abc"):
        stored(name, lambda folder: (folder / "model").write_text("x" * 10))
        os.utime(f"tune/models/{name}", (age, age))
    assert set(entries()) == {"b", "c"}


def test_a_cache_that_cannot_be_made_costs_only_time():
    Path("tune").write_text("a file in the way")
    assert stored("key", lambda folder: (folder / "model").write_text("whole")) == "whole"


def test_it_works_on_a_file_system_without_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(cache.fcntl, "lockf", refuse)
    with ThreadPoolExecutor(4) as pool:
        texts = pool.map(lambda _: stored("a", lambda to: (to / "model").write_text("x")), range(4))
    assert list(texts) == ["x"] * 4 and list(entries()) == ["a"]
