"""int8 is judged by the model's task, and production runs the model that was judged."""

import copy
import shutil

import pytest
import torch
from torch import nn

from tests.worker.support import fast, observed
from tuner._runtime.base.agreement import EMBEDDINGS, LABELS, ORDER, bounds_of_share
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.fast_path import task
from tuner._runtime.fast_path.audit import Audit
from tuner._runtime.options import INT8_MODELS


class Embedder(nn.Module):
    """With `outlier`, one input of its middle layer is so large that int8 leaves nothing of the others."""

    def __init__(self, outlier=0.0):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(32, 64), nn.Linear(64, 64), nn.Linear(64, 48)
        with torch.no_grad():
            self.first.bias[0] += outlier
            self.middle.weight[:, 0] = 0

    def forward(self, rows):
        return nn.functional.normalize(self.last(self.middle(self.first(rows).relu()).relu()))


def judged(model, batches):
    context = fast(model, calibration=batches, tolerance=None, backend="openvino", dtype="int8")
    context.judges = True
    model(batches[0])
    return context


@torch.no_grad()
def test_the_sensitive_layer_stays_in_floating_point_and_only_the_judged_model_is_deployed(tmp_path, monkeypatch):
    monkeypatch.setenv(INT8_MODELS, str(tmp_path / "study/int8"))
    # An audited call returns the original's answer.
    monkeypatch.setattr(Audit, "is_due", lambda _: False)
    plain, batches = Embedder(outlier=500).eval(), list(torch.randn(8, 16, 32))
    context = judged(model := copy.deepcopy(plain), batches)
    agreement, other = context.agreement, torch.randn(200, 32)
    assert (agreement.task, agreement.inputs) == (EMBEDDINGS, 96) and 0.995 <= agreement.bound < agreement.value < 1
    assert 0 < observed(context, lambda: model(other)).int8_share < 1
    assert float(torch.cosine_similarity(model(other), plain(other)).mean()) == pytest.approx(agreement.value, abs=1e-3)

    shutil.move(tmp_path / "study", tmp_path / "production")
    monkeypatch.setenv(INT8_MODELS, str(tmp_path / "production/int8"))
    deployed = fast(same := copy.deepcopy(plain), tolerance=None, backend="openvino", dtype="int8")
    assert same(other).equal(model(other)) and deployed.agreement == agreement

    retrained = copy.deepcopy(plain)
    retrained.last.bias += 0.01
    want, refused = retrained(other), fast(retrained, tolerance=None, backend="openvino", dtype="int8")
    assert retrained(other).equal(want) and "no int8 model that was judged" in refused.refusals[0]

    next(tmp_path.rglob("*.bin")).write_bytes(b"cut short")
    damaged = fast(again := copy.deepcopy(plain), tolerance=None, backend="openvino", dtype="int8")
    assert again(other).equal(plain(other)) and "damaged" in damaged.refusals[0]


@torch.no_grad()
def test_a_model_that_falls_short_on_the_held_out_inputs_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv(INT8_MODELS, str(tmp_path / "a/int8"))
    # The batches that calibrate are the first and the fifth, and the others lie far outside their range.
    batches = [each * (1 if index % 4 == 0 else 30) for index, each in enumerate(torch.randn(8, 16, 32))]
    context = judged(Embedder().eval(), batches)
    assert "on 96 inputs int8 gave a mean cosine" in context.wrong_answer and not list(tmp_path.rglob("*.xml"))


def test_each_task_counts_what_it_is_for():
    want = torch.tensor([[2.0, 0], [0, 1], [0.1, 0], [0, 3]])
    assert task.agreement_of(LABELS, want * 5 + 7, want).value == 1
    assert task.agreement_of(LABELS, want + torch.tensor([0, 0.2]), want).value == 0.75
    assert task.agreement_of(ORDER, torch.tensor([1.0, 3, 2, 4]), torch.arange(4.0)).value == pytest.approx(5 / 6)
    # The rule of three puts the bound near 1 - 3 / 300.
    assert bounds_of_share(1, 300)[0] == pytest.approx(0.99, abs=0.002)
    assert task.task_in(None, [want]) is None and task.task_in(LABELS, [want, want]) is None


def test_the_audit_bears_a_rare_other_label_and_leaves_at_many():
    want, tally = torch.eye(2).repeat(50, 1), task.Tally(LABELS)
    tally.add([1 - want[:1]], [want[:1]])
    for _ in range(20):
        tally.add([torch.cat([1 - want[:1], want[1:]])], [want])
    with pytest.raises(WrongAnswer, match="the same top label"):
        tally.add([1 - want], [want])
