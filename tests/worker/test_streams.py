"""Groups of a call's rows run at once on their own cores, wherever the rows are independent."""

import copy
import os
import threading

import pytest
import torch

from tests.worker.support import Images, fast, mlp, observed
from tests.worker.test_padding import LENGTHS, Pooled, batch
from tuner._runtime.fast_path import row_groups
from tuner._runtime.fast_path.program import Program
from tuner._runtime.fast_path.shortcuts import STREAMS_UNUSED

pytestmark = pytest.mark.two_cpus


@pytest.fixture
def places(monkeypatch):
    """The CPUs and the thread count of each run of a program on a stream."""
    found, run, threads = set(), Program.run, torch.get_num_threads()

    def noted(*given):
        if threading.current_thread() is not threading.main_thread():
            found.add((frozenset(os.sched_getaffinity(0)), torch.get_num_threads()))
        return run(*given)

    monkeypatch.setattr(Program, "run", noted)
    torch.set_num_threads(cpus := len(os.sched_getaffinity(0)))
    yield found
    assert torch.get_num_threads() == cpus == len(os.sched_getaffinity(0))
    torch.set_num_threads(threads)


@pytest.mark.parametrize("backend", ["eager", "packed", "openvino"])
@torch.no_grad()
def test_batches_of_any_size_come_back_whole_from_cores_that_no_two_streams_share(backend, places, monkeypatch):
    monkeypatch.setattr(row_groups, "_MOST_BYTES_A_THREAD", 1)
    plain = copy.deepcopy(model := Images().eval())
    context = fast(model, backend=backend, streams=2)
    for rows in (40, 40, 7, 2, 33, 1):
        images = torch.randn(rows, 3, 48, 48)
        torch.testing.assert_close(model(images), plain(images), rtol=1e-4, atol=1e-5)
    (one, _), (other, _) = places
    seen = observed(context, lambda: model(torch.randn(9, 3, 48, 48)))
    assert one.isdisjoint(other) and all(threads <= len(cpus) for cpus, threads in places)
    assert (seen.backend, seen.streams) == (backend, 2) and not context.wrong_answer and not context.said


@torch.inference_mode()
def test_texts_are_grouped_by_length_and_a_bad_one_raises_as_it_would(places):
    with torch.inference_mode(False):
        plain = copy.deepcopy(model := Pooled().eval())
    context, inputs = fast(model, backend="packed", streams=2, skip_padding=True), batch(LENGTHS * 3)
    torch.testing.assert_close(model(**inputs), plain(**inputs), rtol=1e-4, atol=1e-5)
    inputs["input_ids"][5, 0] = 50
    with pytest.raises(IndexError):
        model(**inputs)
    assert places and context.skipped_padding and not context.refusals


MIXING = {
    "centred": lambda rows: rows - rows.mean(0),
    "a rare value in an earlier row": lambda rows: rows + (rows > 50).cumsum(0),
    "by the size of a great batch": lambda rows: rows * (1 + len(rows) // 500),
    "each against each": lambda rows: (rows @ rows.T).softmax(1) @ rows,
}


@pytest.mark.parametrize("mix", MIXING)
@torch.no_grad()
def test_rows_that_depend_on_each_other_stay_together(mix, places):
    class Mixing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, rows):
            return MIXING[mix](self.body(rows))

    plain = copy.deepcopy(model := Mixing().eval())
    context = fast(model, backend="packed", streams=2)
    for rows in (torch.randn(16, 16), 300 * torch.randn(600, 16)):
        torch.testing.assert_close(model(rows), plain(rows), rtol=1e-3, atol=1e-3)
    assert STREAMS_UNUSED in context.said and context.streams == 1 and not places


@torch.no_grad()
def test_a_fork_has_streams_of_its_own(places):
    plain = copy.deepcopy(model := mlp().eval())
    fast(model, backend="packed", streams=2)
    model(rows := torch.randn(64, 16))
    want = plain(rows)
    if not (child := os.fork()):
        threading.Timer(30, os._exit, [2]).start()
        places.clear()
        os._exit(0 if model(rows).allclose(want, atol=1e-5) and places else 1)
    assert os.waitpid(child, 0)[1] == 0
