"""Faults are planted in a backend, and the gate must refuse each."""

import math

import pytest
import torch
from torch import nn

from tests.model.support import Images, Text, has_bf16, mlp, text
from tuner import Workload
from tuner._backends import BACKENDS
from tuner._backends.interface import Backend
from tuner._backends.support.calls import Call
from tuner._worker.fast_path import distance
from tuner._worker.fast_path.check import Check, WrongAnswer
from tuner._worker.gate.admission import admit
from tuner._worker.protocol import WorkloadSpec
from tuner._worker.survey import survey


@pytest.fixture(params=["gate alone", "with the guard"])
def plant(request, monkeypatch):
    """A backend that passes for lossy, so that it gets the wide tolerance."""

    def planted(prepare, **fields):
        monkeypatch.setitem(BACKENDS, "planted", Backend("planted", prepare, bool, trains=True, **fields))
        monkeypatch.setenv("TUNE_BACKEND", "planted")
        monkeypatch.setenv("TUNE_DTYPE", "bf16")

    if request.param == "gate alone":
        monkeypatch.setattr(Check, "passes", lambda *_, **__: None)
    return planted


def infer(model, inputs, batches=None, **fields):
    spec = WorkloadSpec("factory", "build", None, None, "infer", None)
    return admit(Workload(model.eval(), inputs, **fields), spec, [(x, None) for x in batches or [inputs]], None)


def train(model, scale=1.0, optimizer=torch.optim.SGD, shape=(32, 16)):
    optimizer = optimizer(model.parameters(), lr=0.01)
    batches = [(torch.randn(shape), torch.randint(4, shape[:1])) for _ in range(3)]

    def step(batch):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch[0]), batch[1]) * scale
        loss.backward()
        optimizer.step()
        return loss

    spec = WorkloadSpec("factory", "build", None, None, "train", None)
    return admit(Workload(model, batches[0][0], optimizer=optimizer), spec, batches, step)


def test_a_sound_backend_passes(plant):
    plant(lambda source: source.model)
    assert infer(Text(), text(5), [text(7, 2), text(9)]) == 0 and train(mlp()) == 0


def test_a_constant_is_refused_though_the_outputs_barely_move(plant):
    def constant(source):
        outputs = source.example.on(source.model)
        return lambda *_: outputs

    plant(constant)
    model = mlp()
    model[2].bias.data += 100
    with pytest.raises(WrongAnswer, match=r"miss 100%|did not follow|moved"):
        infer(model, torch.randn(8, 16))


def test_a_stale_shape_is_refused(plant):
    plant(lambda source: lambda tokens, mask: source.model(tokens[:, :5], mask[:, :5]))
    with pytest.raises(WrongAnswer, match="outputs moved"):
        infer(Text(), text(5), [text(5), text(5), text(40)])


def test_a_dropped_mask_is_refused_even_if_no_batch_has_padding(plant):
    plant(lambda source: lambda tokens, mask: source.model(tokens, torch.ones_like(mask)))
    with pytest.raises(WrongAnswer):
        infer(Text(), text(8))


def test_frozen_weights_are_refused(plant):
    """As under one autocast around all of training: gradients flow, but from the first step's weights."""

    def stale(source):
        first = {name: weight.detach().clone() for name, weight in source.model.named_parameters()}

        def run(x):
            weights = {name: first[name] + w - w.detach() for name, w in source.model.named_parameters()}
            return torch.func.functional_call(source.model, weights, x)

        return run

    plant(stale)
    with pytest.raises(WrongAnswer):
        train(mlp(), optimizer=torch.optim.Adam)


def test_an_optimizer_that_does_nothing_is_refused(plant):
    plant(lambda source: source.model, prepare_optimizer=lambda optimizer: setattr(optimizer, "step", lambda: None))
    with pytest.raises(WrongAnswer, match="its weight changes are 0 times"):
        train(mlp())


def test_lost_gradients_are_refused(plant):
    plant(lambda source: lambda x: source.model[2](source.model[:2](x).detach()))
    with pytest.raises(WrongAnswer, match="gradient"):
        train(mlp())


def test_fp16_gradients_that_underflow_are_refused(monkeypatch):
    monkeypatch.setenv("TUNE_DTYPE", "fp16")
    assert train(mlp()) < 0.01
    with pytest.raises(WrongAnswer, match="gradient"):
        train(mlp(), scale=1e-6)


@has_bf16
def test_dropout_and_batch_norm_pass_in_bf16(monkeypatch):
    monkeypatch.setenv("TUNE_DTYPE", "bf16")
    monkeypatch.setenv("TUNE_CHANNELS_LAST", "true")
    model = nn.Sequential(Images().features, nn.Dropout(0.3), nn.Flatten(), nn.Linear(576, 4))
    assert train(model, optimizer=torch.optim.AdamW, shape=(16, 3, 8, 8)) < 0.5


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min, -1e9])
def test_masked_logits_are_compared_where_they_are_not_masked(mask):
    want = torch.tensor([1.0, 2.0, mask])
    assert distance.error([want.bfloat16().float()], [want]) < 0.01
    assert distance.error([torch.tensor([2.0, 1.0, mask])], [want]) > 0.5
    assert distance.error([torch.tensor([1.0, 2.0, 0.0])], [want]) > 0.5
    assert distance.error([torch.tensor([1.0, mask, mask])], [want]) > 0.5


@pytest.mark.parametrize("prefix", ["ONEDNN", "DNNL"])
def test_the_math_mode_is_gated_under_either_name(prefix, monkeypatch):
    monkeypatch.setenv(f"{prefix}_DEFAULT_FPMATH_MODE", "BF16")
    scores = iter([1.0, 0.5])
    with pytest.raises(WrongAnswer, match=r"accuracy moved 50\.00%"):
        infer(mlp(), torch.randn(8, 16), accuracy=lambda model: next(scores))


def test_int8_is_not_judged_on_what_it_was_calibrated_on(monkeypatch):
    monkeypatch.setenv("TUNE_DTYPE", "int8")
    narrow = list(torch.randn(4, 64, 16))
    assert infer(mlp(), torch.randn(64, 16), narrow) < 0.05
    wide = 10 * torch.randn(64, 16)
    with pytest.raises(WrongAnswer, match="outputs moved"):
        infer(mlp(), wide, [wide, *narrow])


def test_the_survey_sees_denormals_in_weights_and_in_activations():
    model, call = mlp(), Call.of(torch.randn(8, 16))
    assert not survey(model, None, call).has_denormals
    model[0].weight.data[:8] = 1e-40
    assert survey(model, None, call).has_denormals
    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 4))
    model[0].weight.data.fill_(1e-22)
    assert survey(model, None, Call.of(torch.full((8, 16), 1e-20))).has_denormals
