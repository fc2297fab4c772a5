"""Faults are planted in a backend, and the gate must refuse each."""

import pytest
import torch
from torch import nn

from tests.worker.support import Images, Text, has_bf16, mlp, require, text
from tuner import Workload
from tuner._runtime.backends import BACKENDS
from tuner._runtime.backends.interface import Backend
from tuner._runtime.backends.support.calls import Call
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.fast_path.audit import Audit
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.extra_run import Outcome
from tuner._worker import contexts
from tuner._worker.gate.admission import admit
from tuner._worker.protocol import WorkloadSpec
from tuner._worker.survey import survey


@pytest.fixture(autouse=True)
def _in_a_trial(monkeypatch):
    monkeypatch.setattr(Context, "on_new", None)
    monkeypatch.setattr(contexts, "CONTEXTS", [])
    contexts.keep_contexts(schedules_audits=False)


@pytest.fixture(params=["gate alone", "with the audit"])
def plant(request, monkeypatch):
    """A backend that passes for lossy, so that it gets the wide tolerance."""

    def planted(prepare, **fields):
        monkeypatch.setitem(BACKENDS, "planted", Backend("planted", prepare, bool, trains=True, **fields))
        monkeypatch.setenv("TUNE_BACKEND", "planted")
        monkeypatch.setenv("TUNE_DTYPE", "bf16")

    if request.param == "gate alone":
        monkeypatch.setattr(Audit, "accepts", lambda *_: True)
        monkeypatch.setattr(Outcome, "require_gradients_of", lambda *_: None)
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
    plant(lambda source: source.piece)
    assert infer(Text(), text(5), [text(7, 2), text(9)]) == 0 and train(mlp()) == 0


def test_a_constant_is_refused_though_the_outputs_barely_move(plant):
    def constant(source):
        outputs = source.piece(*source.example)
        return lambda *_: outputs

    plant(constant)
    model = mlp()
    model[2].bias.data += 100
    with pytest.raises(WrongAnswer, match=r"did not follow|moved"):
        infer(model, torch.randn(8, 16))


def test_a_stale_shape_is_refused(plant):
    plant(lambda source: lambda *tensors: source.piece(*(each[:, :5] for each in tensors)))
    model = nn.Sequential(nn.Embedding(50, 16), mlp(), nn.AdaptiveAvgPool2d((1, 4)))
    with pytest.raises(WrongAnswer, match="outputs moved"):
        infer(model, text(5)["tokens"], [text(length)["tokens"] for length in (5, 5, 40)])


def test_a_dropped_mask_is_refused_even_if_no_batch_has_padding(plant):
    class Masked(Text):
        def forward(self, tokens, mask):
            return (self.body(self.words(tokens)) * mask[..., None]).sum(1)

    plant(lambda source: lambda tokens, mask: source.piece(tokens, torch.ones_like(mask)))
    with pytest.raises(WrongAnswer):
        infer(Masked(), {"tokens": text(8)["tokens"], "mask": torch.ones(4, 8, dtype=torch.bool)})


def test_frozen_weights_are_refused(plant):
    """As under one autocast around all of training: gradients flow, but from the first step's weights."""

    def stale(source):
        first = [each.detach().clone() for each in source.example]
        return lambda *tensors: source.piece(
            *(old + new - new.detach() if new.requires_grad else new for old, new in zip(first, tensors, strict=True))
        )

    plant(stale)
    with pytest.raises(WrongAnswer):
        train(mlp(), optimizer=torch.optim.Adam)


def test_an_optimizer_that_does_nothing_is_refused(plant):
    plant(lambda source: source.piece, prepare_optimizer=lambda optimizer: setattr(optimizer, "step", lambda: None))
    with pytest.raises(WrongAnswer, match="its weight changes were 0 times"):
        train(mlp())


def test_lost_gradients_are_refused(plant):
    plant(lambda source: lambda *given: source.piece(*(x.detach() if x.shape == (64, 16) else x for x in given)))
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


@pytest.mark.parametrize("prefix", ["ONEDNN", "DNNL"])
def test_the_math_mode_is_gated_under_either_name(prefix, monkeypatch):
    monkeypatch.setenv(f"{prefix}_DEFAULT_FPMATH_MODE", "BF16")
    scores = iter([1.0, 0.5])
    with pytest.raises(WrongAnswer, match=r"accuracy moved 50\.00%"):
        infer(mlp(), torch.randn(8, 16), accuracy=lambda model: next(scores))


def test_int8_is_not_judged_on_what_it_was_calibrated_on(monkeypatch):
    require("openvino")
    monkeypatch.setenv("TUNE_BACKEND", "openvino")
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
