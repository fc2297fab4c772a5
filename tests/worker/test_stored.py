"""A graph that one launch has stored computes in another what the model does."""

import copy
import functools
import importlib
import os

import pytest
import torch

from tests.worker.support import error, fast
from tuner._runtime.backends.support.calls import Call, tensors_in
from tuner._runtime.fast_path.context import Context
from tuner._worker.stored import capture


def built_in(name, target):
    torch.manual_seed(0)
    if name in ("mlp", "dien"):
        return importlib.import_module(f"tuner._worker.workloads.{name}").build(target, 4)
    pytest.importorskip("torchvision")
    return importlib.import_module("tuner._worker.workloads.vision").build(name, target, 2, None)


def with_stored_graphs(monkeypatch, model, **options):
    def keep(context):
        context.new_capture = functools.partial(capture.StoredCapture, os.getcwd(), False)

    monkeypatch.setattr(Context, "on_new", keep)
    return fast(model, **options)


def answers(model, inputs):
    torch.manual_seed(1)
    with torch.set_grad_enabled(model.training):
        outputs = tensors_in(Call.of(inputs).on(model))
    if not model.training:
        return outputs
    sum(each.square().mean() for each in outputs).backward()
    return [*outputs, list(model.parameters())[-1].grad, *(each.float() + 1 for each in model.buffers())]


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        ("mlp", "infer", {"backend": "traced"}),
        ("dien", "train", {"channels_last": True}),
        pytest.param("resnet18", "train", {"channels_last": True}, marks=pytest.mark.thorough),
        pytest.param("squeezenet1_1", "infer", {"backend": "packed"}, marks=pytest.mark.thorough),
        pytest.param("googlenet", "train", {"channels_last": True}, marks=pytest.mark.slow),
    ],
)
def test_a_later_launch_needs_no_dynamo(name, target, options, monkeypatch):
    workload = built_in(name, target)
    first, later, plain = (copy.deepcopy(workload.model).train(target == "train") for _ in range(3))
    with_stored_graphs(monkeypatch, first, **options)
    answers(first, workload.inputs)
    monkeypatch.delattr(capture, "new_capture")
    context, (other, _) = with_stored_graphs(monkeypatch, later, **options), workload.batches[0]
    pairs = zip(answers(later, other), answers(plain, other), strict=True)
    assert max(error(got, want) for got, want in pairs) < 1e-3
    assert context.uses and not context.refusals


def test_a_graph_that_cannot_be_stored_is_left_to_dynamo(monkeypatch):
    class Scaled(torch.nn.Linear):
        scale = torch.tensor(3.0)

        def forward(self, rows):
            return super().forward(rows) * self.scale

    model, rows = Scaled(4, 4).eval(), torch.randn(2, 4)
    want, context = answers(model, rows), with_stored_graphs(monkeypatch, model, backend="traced")
    assert error(answers(model, rows)[0], want[0]) < 1e-5 and context.uses and not os.listdir()
