"""Padding is left out only where that cannot be told from the answers."""

import copy

import pytest
import torch
from torch import nn

from tests.worker.support import fast, observed
from tuner._runtime.fast_path.program import Program

LENGTHS = [90, 3, 41, 5, 7, 88, 4, 40, 6, 2]


class Pooled(nn.Module):
    def __init__(self, end=lambda states, mask: (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)):
        super().__init__()
        self.words, self.layer, self.end, self.calls = nn.Embedding(50, 16), nn.Linear(16, 16), end, 0

    def forward(self, input_ids, attention_mask):
        states = self.layer(self.words(input_ids))[:, None]
        looks = attention_mask.bool()[:, None, None]
        return self.end(nn.functional.scaled_dot_product_attention(states, states, states, looks)[:, 0], attention_mask)


def batch(lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(1, 50, mask.shape) * mask, "attention_mask": mask}


@pytest.fixture
def computed(monkeypatch):
    """How many tokens each run of a program was given."""
    counts, run = [], Program.run

    def counted(program, inputs, extremes):
        counts.append(next(each.numel() for each in inputs if torch.is_tensor(each) and each.dtype is torch.int64))
        return run(program, inputs, extremes)

    monkeypatch.setattr(Program, "run", counted)
    return counts


@pytest.mark.parametrize("backend", ["eager", "packed", "openvino"])
@torch.no_grad()
def test_rows_are_trimmed_and_come_back_in_order(backend, computed):
    plain = copy.deepcopy(model := Pooled().eval())
    context = fast(model, backend=backend, skip_padding=True)
    for lengths in (LENGTHS, [7, 7], [1, 30, 1], [9], LENGTHS[::-1] * 3):
        inputs = batch(lengths)
        torch.testing.assert_close(model(**inputs), plain(**inputs), rtol=1e-4, atol=1e-5)
    computed.clear()
    assert observed(context, lambda: model(**batch(LENGTHS))).skip_padding
    assert sum(computed) < 1.2 * sum(LENGTHS) and not context.refusals


ENDS = {
    "a mean over the padding too": lambda states, mask: states.mean(1),
    "the last position": lambda states, mask: states[:, -1] * 1,
    "every position": lambda states, mask: states * 1,
    "divided by the width": lambda states, mask: states[:, 0] / mask.shape[1],
    "a maximum that the padding may win": lambda states, mask: ((states + 9) * mask[..., None]).amax(1),
    "the same with its places": lambda states, mask: ((states + 9) * mask[..., None]).max(1)[0],
    "a softmax over the rows": lambda states, mask: states[:, 0].softmax(0),
    "a rare effect of the other rows": lambda states, mask: states[:, 0] * (1 + (mask.sum() > 2000)),
}


@pytest.mark.parametrize("end", ENDS)
@torch.no_grad()
def test_a_model_whose_answers_depend_on_the_padding_or_the_other_rows_keeps_them(end, capsys):
    plain = copy.deepcopy(model := Pooled(ENDS[end]).eval())
    context = fast(model, backend="packed", skip_padding=True)
    few = {name: nn.functional.pad(each, (0, 80)) for name, each in batch([3, 3, 2]).items()}
    for inputs in (batch([20, 20, 20]), few, batch(LENGTHS), batch(LENGTHS * 9)):
        torch.testing.assert_close(model(**inputs), plain(**inputs), rtol=1e-4, atol=1e-5)
    assert context.uses and not context.wrong_answer and "the padding is still computed" in capsys.readouterr().err


@torch.no_grad()
def test_masks_with_holes_or_at_the_left_and_tokens_under_the_mask_give_the_same():
    plain = copy.deepcopy(model := Pooled().eval())
    context = fast(model, skip_padding=True)
    right = batch(LENGTHS)
    left = {name: each.flip(1) for name, each in right.items()}
    holes = {**right, "attention_mask": right["attention_mask"] * (torch.arange(90) % 3 != 1)}
    for inputs in (right, left, holes, {**right, "input_ids": torch.randint(50, (10, 90))}):
        torch.testing.assert_close(model(**inputs), plain(**inputs), rtol=1e-4, atol=1e-5)
    assert context.skipped_padding and not context.refusals


@torch.no_grad()
def test_a_classifier_of_transformers_is_trimmed():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    plain, context, inputs = copy.deepcopy(model), fast(model, skip_padding=True), batch(LENGTHS)
    torch.testing.assert_close(model(**inputs).logits, plain(**inputs).logits)
    assert context.skipped_padding
