"""Models that take the fast path only at a second try, with fixed sizes, or by their parts."""

import copy
import importlib

import pytest
import torch
from torch import nn

from tests.helpers import write
from tests.worker.support import fast, observed
from tuner._runtime.fast_path import context as contexts
from tuner._runtime.fast_path import graph as graphs


def served(model, context, plain, inputs):
    """How many of the backend's runs the call took."""
    uses = context.uses
    torch.testing.assert_close(model(inputs), plain(inputs), rtol=1e-3, atol=1e-4)
    return context.uses - uses


class Looping(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.SiLU()) for _ in range(3)))
        self.stride, self.shape, self.grid, self.end = torch.tensor([8.0]), None, None, end

    def forward(self, images):
        for layer in self.layers:
            images = layer(images)
        return self.end(self, images)


def settling(model, images):
    if model.grid is None:
        model.grid = 2.0 if model.stride.sum() > 0 else 3.0
    return images * model.grid


def anchored(model, images):
    if model.shape != images.shape:
        model.shape, model.grid = images.shape, images.new_full(images.shape[2:], model.stride[0])
    return images + model.grid


def branching(model, images):
    return images if images.mean() > 0 else -images


def looping(end):
    plain = copy.deepcopy(model := Looping(end).eval())
    context = fast(model, backend="packed")
    context.schedules_audits = False
    return model, context, plain


@torch.no_grad()
def test_a_model_that_settles_in_its_first_call_is_tried_again(capsys):
    both = looping(settling)
    assert [served(*both, torch.rand(1, 4, 8, 8)) for _ in range(3)][::2] == [0, 1] and not capsys.readouterr().err


@torch.no_grad()
def test_a_table_that_is_made_anew_for_each_shape_needs_only_a_few_graphs():
    model, context, plain = looping(anchored)
    for size in [(8, 8), (8, 8), (8, 12), (10, 8), (10, 8), *((n, 30 - n) for n in range(9, 16)), (15, 15), (15, 9)]:
        assert served(model, context, plain, torch.rand(1, 4, *size))
    assert not context.refusals and model.shape == plain.shape and model.grid.equal(plain.grid)


@torch.no_grad()
def test_the_outermost_parts_that_are_called_take_the_fast_path():
    both = looping(branching)
    assert [served(*both, torch.rand(1, 4, 8, 8)) for _ in range(3)][::2] == [0, 3]


@torch.no_grad()
def test_parts_are_prepared_only_as_the_models_running_time_pays_for_that(monkeypatch):
    monkeypatch.setattr(contexts, "_FALLBACK_SECONDS", 1e-6)
    monkeypatch.setattr(contexts, "_FALLBACK_SHARE", 1e-6)
    model, context, plain = looping(branching)
    assert [served(model, context, plain, torch.rand(1, 4, 8, 8)) for _ in range(4)][-1] == 1
    context.all_seconds = 1e9
    assert [served(model, context, plain, torch.rand(1, 4, 8, 8)) for _ in range(2)][-1] == 3


@torch.no_grad()
def test_a_length_that_the_backend_cannot_leave_free_is_kept_fixed():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.lstm = nn.Embedding(50, 8), nn.LSTM(8, 8, batch_first=True)

        def forward(self, tokens):
            return self.lstm(self.words(tokens))[0]

    plain = copy.deepcopy(model := Tagger().eval())
    context = fast(model, backend="openvino")
    assert served(model, context, plain, torch.randint(50, (4, 9))) and not context.refusals


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_convolutions_of_16_bits_compute_in_fp32(layout):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3, padding=1, padding_mode="reflect"))
    plain, wide = copy.deepcopy(model.half().eval()), copy.deepcopy(model).float()
    context = fast(model, backend="packed", widens=True)
    images = torch.rand(2, 4, 9, 9).half().contiguous(memory_format=layout)
    torch.testing.assert_close(model(images), wide(images.float()).half(), rtol=2e-3, atol=1e-3)
    seen = observed(context, lambda: model(images))
    assert (seen.backend, seen.dtype) == ("packed", "fp32") and model(images).stride() == plain(images).stride()


@pytest.mark.parametrize("is_installed", [True, False])
@torch.no_grad()
def test_a_library_is_known_by_its_installers_record_wherever_it_lies(is_installed, tmp_path, monkeypatch):
    name = f"asks_{is_installed}"
    asking = "def forward(self, x): return super().forward(x) if torch.compiler.is_compiling() else super().forward(x)"
    write(tmp_path / f"{name}.py", f"import torch\nclass Layer(torch.nn.Conv2d):\n    {asking}")
    (tmp_path / "asks-1.dist-info").mkdir()
    write(tmp_path / "asks-1.dist-info/RECORD", "asks_True.py,sha256=0,1")
    monkeypatch.syspath_prepend(tmp_path)
    context = fast(model := importlib.import_module(name).Layer(4, 4, 3).eval(), backend="packed")
    model(torch.rand(1, 4, 8, 8))
    assert bool(context.uses) == is_installed


class Masked(nn.Module):
    """As in transformers, the mask is indexed, so that Dynamo cannot tell that its sizes are those of the tokens."""

    def __init__(self):
        super().__init__()
        self.words, self.layer = nn.Embedding(50, 8), nn.Linear(8, 8)

    def forward(self, tokens, mask):
        kept = mask[torch.arange(len(tokens))[:, None], torch.arange(tokens.shape[1])]
        return self.layer(self.words(tokens)) * kept[..., None]


@torch.no_grad()
def test_preparing_takes_only_a_few_rows_though_each_input_has_sizes_of_its_own(monkeypatch):
    rehearse, rows = graphs.rehearse, []

    def noted(module, inputs, borrowed):
        rows.extend(len(each) for each in inputs if torch.is_tensor(each) and not each.is_floating_point())
        return rehearse(module, inputs, borrowed)

    monkeypatch.setattr(graphs, "rehearse", noted)
    model, inputs = Masked().eval(), (torch.randint(50, (40, 30)), torch.ones(40, 30, dtype=torch.long))
    want, context = model(*inputs), fast(model, backend="traced")
    torch.testing.assert_close(model(*inputs), want)
    assert context.uses and rows == [2, 2]
