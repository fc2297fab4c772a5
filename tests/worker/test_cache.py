"""Converted models on disk."""

import copy
import errno
import os
import signal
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


def read(folder):
    return (folder / "model").read_text()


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


def test_instances_that_start_together_build_once():
    def build(folder):
        builds.append(folder)
        time.sleep(0.1)
        (folder / "model").write_text("whole")

    builds = []
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: cache.cached("key", build, read), range(4))) == ["whole"] * 4
    assert len(builds) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_builder_that_is_killed_leaves_no_entry():
    def die(folder):
        (folder / "model").write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        cache.cached("key", die, read)
    os.waitpid(child, 0)
    assert cache.cached("key", lambda folder: (folder / "model").write_text("whole"), read) == "whole"
    assert list(entries()) == ["key"]


def test_the_oldest_entries_make_room(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 45)
    for age, name in enumerate("abc"):
        cache.cached(name, lambda folder: (folder / "model").write_text("x" * 10), read)
        os.utime(f"tune/models/{name}", (age, age))
    assert set(entries()) == {"b", "c"}


def test_a_cache_that_cannot_be_made_costs_only_time():
    Path("tune").write_text("a file in the way")
    assert cache.cached("key", lambda folder: (folder / "model").write_text("whole"), read) == "whole"


def test_it_works_on_a_file_system_without_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(cache.fcntl, "flock", refuse)
    with ThreadPoolExecutor(4) as pool:
        texts = pool.map(lambda _: cache.cached("a", lambda to: (to / "model").write_text("x"), read), range(4))
    assert list(texts) == ["x"] * 4 and list(entries()) == ["a"]
