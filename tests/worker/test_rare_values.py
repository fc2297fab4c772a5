"""Whole models on the runtimes, given a size or a value that no audit of their ordinary calls would meet."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.worker.support import fast
from tuner._runtime.fast_path.audit import Audit

on_each_runtime = pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])


@pytest.fixture(autouse=True)
def _unaudited(monkeypatch):
    monkeypatch.setattr(Audit, "is_due", lambda _: False)
    monkeypatch.setattr(Audit, "is_new", lambda *_: False)
    with torch.no_grad():
        yield


class Model(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, *inputs):
        return self.function(self.layer, *inputs)


def calls_on(backend, layer, function, calls):
    """Whether the backend took part in each call, all of which must give what torch gives."""
    model = Model(layer, function).eval()
    plain, context, took_part = copy.deepcopy(model), fast(model, backend=backend), []
    for inputs in calls:
        uses = context.uses
        torch.testing.assert_close(model(*inputs), plain(*inputs), rtol=1e-4, atol=1e-5, equal_nan=True)
        took_part.append(context.uses > uses)
    assert context.refusals == []
    return took_part


def with_and_without_an_empty_row():
    tokens, mask = torch.randn(3, 6, 8), torch.ones(3, 6, dtype=torch.bool).tril(2)
    return [(tokens, mask), (tokens, mask.index_fill(0, torch.tensor(1), False)), (tokens, mask)]


@on_each_runtime
def test_attention_that_may_look_at_nothing_gives_zeros(backend):
    def attend(layer, tokens, mask):
        heads = layer(tokens)[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads, mask[:, None, None]).relu()

    assert all(calls_on(backend, nn.Linear(8, 8), attend, with_and_without_an_empty_row()))


@on_each_runtime
def test_the_maximum_of_nothing_is_left_to_torch(backend):
    def pool(layer, tokens, mask):
        return layer(tokens).masked_fill(~mask[..., None], -math.inf).amax(1)

    assert calls_on(backend, nn.Linear(8, 8), pool, with_and_without_an_empty_row()) == [True, False, True]


@on_each_runtime
def test_the_nan_of_heads_that_see_nothing_is_not_swallowed(backend):
    def attend(layer, tokens, mask):
        return layer(tokens, tokens, tokens, key_padding_mask=~mask)[0].relu()

    layer = nn.MultiheadAttention(8, 2, batch_first=True)
    assert calls_on(backend, layer, attend, with_and_without_an_empty_row()) == [True, False, True]


@on_each_runtime
def test_resizing_and_pooling_are_right_at_each_width(backend):
    def resize(layer, image):
        features = layer(image)
        return F.interpolate(features, (5, 22)), F.avg_pool2d(features, 3, 2, 1, ceil_mode=True)

    images = [(torch.randn(1, 2, 5, width),) for width in (26, *range(20, 56))]
    assert all(calls_on(backend, nn.Conv2d(2, 2, 1), resize, images))


@on_each_runtime
def test_a_flat_row_and_a_small_softplus_keep_their_values(backend):
    def variance(layer, rows, shift):
        return F.softplus(layer(F.layer_norm(rows, (300,))) + shift).log()

    rows = 700 + 100 * torch.randn(2, 300)
    calls = [(rows, torch.zeros(1)), (torch.full_like(rows, 700.7), torch.zeros(1)), (rows, torch.full((1,), -19.0))]
    assert all(calls_on(backend, nn.Linear(300, 4), variance, calls))


@on_each_runtime
def test_what_is_not_in_the_table_runs_in_torch_between_two_pieces(backend):
    def wrap(layer, x):
        return layer((layer(x).round() / 41).floor() + layer(x).round() % 3)

    layer = nn.Linear(8, 8, bias=False)
    nn.init.eye_(layer.weight)
    assert all(calls_on(backend, layer, wrap, [(torch.randn(2, 8),), (41 * torch.arange(-8.0, 8).view(2, 8),)]))


def test_a_model_for_generate_is_refused_for_an_operator_that_is_not_in_the_table():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[3, 4, 5]])
    model.transformer.h[0].mlp.act = nn.Hardshrink().eval()
    want, context = model.generate(tokens, max_new_tokens=3), fast(model, backend="openvino")
    assert model.generate(tokens, max_new_tokens=3).equal(want)
    assert "it uses hardshrink in a form" in context.refusals[0]
