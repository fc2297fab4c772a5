"""Faults that show only on later calls are planted in a backend, and production must find each."""

import copy
import itertools
import math
import time

import pytest
import torch
from torch import nn

from tests.worker.support import error, fast, mlp
from tuner._runtime.backends import BACKENDS
from tuner._runtime.backends.interface import Backend
from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.fast_path import audit, distrust


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def planted(monkeypatch):
    """The model, a plain copy and the context. `spoil` gets the call's number, its input and the right output."""

    def plant(spoil, model=None, **options):
        def prepare(source):
            numbers = itertools.count(1)
            return lambda x: [spoil(next(numbers), x, source.piece(x)[0])]

        monkeypatch.setitem(BACKENDS, "planted", Backend("planted", prepare, bool))
        model = (model or mlp()).eval()
        return model, copy.deepcopy(model), fast(model, backend="planted", **options)

    return plant


def test_a_backend_that_goes_wrong_later_is_left_for_good_at_the_next_audit(planted, capsys):
    model, plain, context = planted(lambda number, x, y: y if number < 10 else -y)
    x = torch.randn(8, 16)
    wrong = [call for call in range(1, 100) if error(model(x), plain(x)) > 1e-5]
    assert wrong and max(wrong) < 16 and context.uses <= 17
    assert "moved 200.00%" in capsys.readouterr().err


@pytest.mark.parametrize("scale", [10, -10])
def test_values_outside_the_checked_range_get_the_originals_answer_at_once(planted, scale):
    model, plain, context = planted(lambda _, x, y: y if x.abs().max() < 2 else y + 1)
    for _ in range(40):
        model(torch.rand(8, 16))
    assert context.refusals == []
    x = scale * torch.rand(8, 16)
    assert model(x).equal(plain(x)) and context.wrong_answer


def test_a_much_longer_input_gets_the_originals_answer_at_once(planted):
    model, plain, context = planted(lambda _, x, y: y if len(x) < 100 else y + 1)
    for rows in [8, 9, 12] * 11:
        model(torch.rand(rows, 16))
    x = torch.rand(200, 16)
    assert context.refusals == [] and model(x).equal(plain(x))


@pytest.mark.parametrize("rows", [1, 50])
def test_a_small_column_cannot_hide_among_large_ones(planted, rows):
    layer = nn.Linear(16, 3, bias=False)
    layer.weight[:2] *= 1000
    model, plain, context = planted(lambda _, x, y: y * torch.tensor([1, 1, 1.5]), layer, dtype="bf16")
    assert all(model(x).equal(plain(x)) for x in torch.randn(20, rows, 16))
    assert "outputs moved" in context.wrong_answer


def test_logits_that_are_near_zero_by_chance_do_not_end_a_lower_precision(planted):
    model, _, context = planted(
        lambda _, x, y: y + 0.005 * y.std() * torch.randn_like(y), nn.Linear(16, 1000), dtype="bf16"
    )
    for x in torch.randn(100, 1, 16):
        model(x)
    assert context.refusals == [] and context.uses >= 100


def test_what_the_capture_has_missed_is_found_too(monkeypatch):
    class Scaled(nn.Sequential):
        def forward(self, x):
            return self.finish(super().forward(x))

        def finish(self, y):
            return y

    monkeypatch.setattr(distrust.Unguarded, "changed", lambda _: False)
    model, x = Scaled(mlp()).eval(), torch.randn(8, 16)
    context = fast(model, x, backend="traced")
    Scaled.finish = lambda _, y: 2 * y
    outputs = [model(x) for _ in range(4)]
    assert context.wrong_answer and outputs[-1].equal(2 * model[0](x))


def test_only_the_first_audit_is_a_cost_that_a_longer_job_would_not_repeat(planted):
    model, _, context = planted(lambda _, x, y: y)
    x, seen = torch.randn(8, 16), []
    for _ in range(40):
        model(x)
        seen.append(context.first_audit_seconds)
    assert seen[0] == 0 and 0 < seen[8] == seen[-1]


def test_a_fast_path_that_is_slower_is_left(planted, monkeypatch, capsys):
    monkeypatch.setattr(audit, "_SLOWER", 1.1)
    model, _, context = planted(lambda _, x, y: time.sleep(0.05) or y)
    x = torch.randn(8, 16)
    for _ in range(100):
        model(x)
    assert context.uses < 20 and "times as long as the original" in capsys.readouterr().err


@pytest.mark.parametrize(("seconds", "calls"), [(0.001, 100_000), (0.05, 2000), (2, 2000)])
def test_audits_go_on_and_stay_within_two_percent_of_a_long_job(seconds, calls):
    """The times are simulated. The original takes five times as long."""
    record, audited = audit.Audit(Tolerance(None, is_lossy=False), is_scheduled=True), []
    for call in range(1, calls):
        if record.is_due():
            audited.append(call)
            record.note_times(seconds, 5 * seconds, 5 * seconds)
        record.count(seconds)
    assert audited[0] < 9 and audited[-1] > calls / 2 and 5 * len(audited) <= math.floor(0.02 * calls)
