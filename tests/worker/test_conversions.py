"""Converting a model, beside a program that has other things to do."""

import copy
import gc
import os
import weakref
from pathlib import Path

import pytest
import torch

from tests.helpers import is_alive, wait_until
from tests.worker.programs import result, start
from tests.worker.support import fast, mlp
from tuner._runtime.backends.interface import gist
from tuner._runtime.backends.support import conversions
from tuner._runtime.base.linux import descendants
from tuner._runtime.fast_path import guard
from tuner._worker import first_start


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


SERVER = """
import socket, time

at_any_speed()
listener, model, x = socket.create_server(("127.0.0.1", 0)), network(), torch.randn(8, 2, 4, 4)
answers = [model(x)]
while not uses(model):
    time.sleep(0.05)
    answers.append(model(x))
print(json.dumps([len(answers), all(each.allclose(answers[0], atol=1e-5) for each in answers)]))
"""


def test_a_servers_calls_go_on_with_the_original_until_its_model_is_converted():
    (calls, are_right), said = result(start(SERVER, TUNE_BACKEND="openvino"))
    assert calls > 5 and are_right and not said


def test_a_program_that_is_killed_leaves_neither_the_converter_nor_its_draft():
    program = start("network()(torch.randn(8, 2, 4, 4))", TUNE_BACKEND="openvino")
    wait_until(lambda: list(Path("tune/models").glob("*.draft*/job.pt")) and len(descendants(program.pid)) == 2)
    converters = descendants(program.pid)
    program.terminate()
    program.communicate()
    wait_until(lambda: not any(map(is_alive, converters)))
    assert [path for path in Path("tune/models").iterdir() if path.is_dir()] == []


@torch.no_grad()
def test_weights_that_are_swapped_during_a_conversion_never_reach_its_entry_and_the_model_is_not_kept(monkeypatch):
    monkeypatch.setattr(guard, "has_clients", lambda: True)
    model, x = mlp().eval(), torch.randn(8, 16)
    plain, context = copy.deepcopy(model), fast(model, backend="openvino")
    model(x)
    model[0].weight.data += 1
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None and not context.uses
    conversions.Converting().wait()
    want, again = plain(x), fast(plain, backend="openvino")
    torch.testing.assert_close(plain(x), want)
    assert again.uses and again.refusals == []


MEMORY = """
import re

def megabytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10

import torch._dynamo
at_any_speed()
torch.manual_seed(0)
model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(4096, 4096), nn.ReLU()))).eval()
before = megabytes("VmRSS")
for _ in range(4):
    model(torch.randn(8, 4096))
print(json.dumps([megabytes("VmRSS") - before, megabytes("VmHWM") - before, uses(model) > 0]))
"""


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["packed", "openvino", "onnxruntime"])
def test_a_model_costs_one_more_copy_of_its_weights(backend):
    (more, at_the_peak, was_fast), said = result(start(MEMORY, TUNE_BACKEND=backend))
    assert was_fast and more < 1.2 * 384 + 100 and at_the_peak < 1.5 * 384 + 150, said


@torch.no_grad()
def test_one_slow_first_start_does_not_count_for_ever(monkeypatch):
    def reported(seconds, *, converts):
        first_start._earlier.cache_clear()
        monkeypatch.setattr(conversions, "MADE", {"model"} if converts else set())
        return first_start.at_a_first_start([context], seconds)

    context = fast(mlp().eval(), backend="openvino")
    monkeypatch.setattr(os, "times", lambda: (9.0, 1.0, 0.0, 0.0, 0.0))
    assert reported(300, converts=True) == 300 and reported(1, converts=False) == 10
    assert reported(4, converts=True) == 4 and reported(1, converts=False) == 4


@pytest.mark.parametrize(
    ("message", "telling"),
    [
        (
            "Exception from src/inference/src/cpp/core.cpp:107:\nException from src/dev/plugin.cpp:53:\nBad rank 7\n",
            "Bad rank 7",
        ),
        (
            "Check 'ok' failed at src/frontend.cpp:170:\nFrontEnd API failed with OpConversionFailure:\nSummary:\n"
            "-- No conversion rule found for operations: aten.odd",
            "No conversion rule found for operations: aten.odd",
        ),
        ("[ONNXRuntimeError] : 1 : FAIL : /src/model.cc:12 Shapes differ.", "Shapes differ"),
    ],
)
def test_a_runtimes_error_is_cut_to_its_cause_and_not_to_a_place_in_its_source(message, telling):
    assert gist(RuntimeError(message)) == telling
