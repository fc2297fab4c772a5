"""nn.TransformerEncoder gives zeros at padded positions in some calls, and other numbers in the rest."""

import copy

import pytest
import torch
from torch import nn

from tests.worker.support import fast

pytestmark = pytest.mark.filterwarnings("ignore:.*nested")

PADDINGS = {
    "none": [[0, 0, 0, 0, 0], [0, 0, 0, 0, 0], [0, 0, 0, 0, 0]],
    "at the ends": [[0, 0, 0, 1, 1], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]],
    "in every row": [[0, 0, 0, 1, 1], [0, 0, 0, 0, 1], [0, 1, 1, 1, 1]],
    "an empty row": [[0, 0, 0, 1, 1], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]],
    "at one start": [[0, 0, 0, 1, 1], [1, 0, 0, 0, 0], [0, 1, 1, 1, 1]],
}


class Encoding(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2, **options)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.3)

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)


def served(model, backend, names=PADDINGS, dtype=torch.bool, **options):
    """Whether the backend took part in each call. Each must give what plain torch does."""
    plain, context, found = copy.deepcopy(model.eval()), fast(model, backend=backend, **options), []
    context.schedules_audits = False
    for name in names:
        x, padding, uses = torch.randn(3, 5, 16), torch.tensor(PADDINGS[name], dtype=dtype), context.uses
        torch.testing.assert_close(model(x, padding), plain(x, padding), rtol=1e-3, atol=1e-4, equal_nan=True)
        found.append(context.uses > uses)
    return found, context.refusals


@pytest.mark.parametrize("backend", ["traced", pytest.param("openvino", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("options", [{}, {"norm": nn.LayerNorm(16)}], ids=["plain", "with a norm"])
@torch.no_grad()
def test_it_takes_the_fast_path_with_torchs_values_at_padded_positions(options, backend):
    assert served(Encoding(**options), backend) == ([True] * len(PADDINGS), [])


@pytest.mark.thorough
@pytest.mark.parametrize("nests", [False, True], ids=["nesting is off", "it has gradients"])
def test_one_that_does_not_nest_gets_no_zeros(nests):
    with torch.set_grad_enabled(nests):
        # With this setting, even eager has a graph.
        assert served(Encoding(enable_nested_tensor=nests), "eager", ["at the ends"], skip_padding=True) == ([True], [])


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["unchecked", "numbers", "hooked"])
@torch.no_grad()
def test_one_whose_nested_tensors_could_differ_is_left_to_torch(kind):
    model = Encoding(mask_check=kind != "unchecked")
    if kind == "hooked":
        model.encoder.layers[1].register_forward_hook(lambda _, __, y: y * 2 if y.is_nested else y)
    _, refusals = served(model, "traced", ["at the ends"] * 3, torch.float32 if kind == "numbers" else torch.bool)
    assert "nested tensors" in refusals[0]


@torch.no_grad()
def test_a_batch_without_a_token_raises_as_in_torch():
    served(model := Encoding(), "traced", ["at the ends"])
    with pytest.raises(RuntimeError, match="non-zero numel"):
        model(torch.randn(3, 5, 16), torch.ones(3, 5, dtype=torch.bool))
