"""Padding is left out only where that cannot be told from the answers."""

import copy

import pytest
import torch
from torch import nn

from tests.worker.support import fast, observed
from tuner._runtime.fast_path.program import Program
from tuner._runtime.fast_path.shortcuts import PADDING_KEPT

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


@pytest.mark.parametrize("backend", ["eager", "packed", "ipex", "openvino"])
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
    "an unmasked mean that counts only for rare values": lambda states, mask: (
        states[:, 0] + states.mean(1) * (states[:, 0, :1] - 50).relu()
    ),
    "an unmasked sum of what is nearly always zero": lambda states, mask: states[:, 0] + (states - 50).relu().sum(1),
    "an unmasked softmax that the first token nearly always wins": lambda states, mask: (
        (states[..., :1] + 99 * (states == states[:, :1]).all(-1, True)).softmax(1) * states * mask[..., None]
    ).sum(1),
    "a mask that only lowers the scores": lambda states, mask: (
        (states[..., :1] - 40 * (1 - mask[..., None])).softmax(1) * states
    ).sum(1),
    "a window that reaches into the padding": lambda states, mask: (
        nn.functional.avg_pool1d((states - 50).relu().mT, 3, 1, 1).mT * mask[..., None]
    ).sum(1),
    "a width that counts only when it is great": lambda states, mask: states[:, 0] * (1 + mask.shape[1] // 500),
    "a rare value in an earlier row": lambda states, mask: states[:, 0] + (states[:, 0, :1] > 50).cumsum(0),
    "a sum over the earlier rows": lambda states, mask: states[:, 0].cumsum(0),
    "a rare value among flattened tokens": lambda states, mask: (
        states[:, 0] + (states.flatten(0, 1) - 50).relu().view(states.shape).mean(1)
    ),
    "a rare value among all but the first token": lambda states, mask: (states[:, 1:] - 50).relu().sum(1),
    "a rare value at a late place": lambda states, mask: states[:, 0] + (states[:, 17:19] - 50).relu().sum(1),
    "a rare effect of the other rows": lambda states, mask: states[:, 0] * (1 + (mask.sum() > 2000)),
}
# These read no value at a padded position, so their layers can still take only the real tokens.
ON_SHAPES_AND_ROWS_ALONE = {
    *("divided by the width", "a width that counts only when it is great", "a rare effect of the other rows"),
    *("a softmax over the rows", "a rare value in an earlier row", "a sum over the earlier rows"),
    *("a maximum that the padding may win", "the same with its places"),
}


@pytest.mark.parametrize("end", ENDS)
@torch.no_grad()
def test_a_model_whose_answers_depend_on_the_padding_or_the_other_rows_keeps_them(end, computed, capsys):
    plain = copy.deepcopy(model := Pooled(ENDS[end]).eval())
    context = fast(model, backend="packed", skip_padding=True)
    few = {name: nn.functional.pad(each, (0, 80)) for name, each in batch([3, 3, 2]).items()}
    for inputs in (batch([20, 20, 20]), few, batch(LENGTHS), batch(LENGTHS * 9)):
        torch.testing.assert_close(model(**inputs), plain(**inputs), rtol=1e-4, atol=1e-5)
    assert context.uses and not context.wrong_answer and computed[-1] == 90 * 90
    assert (PADDING_KEPT in capsys.readouterr().err) == (end not in ON_SHAPES_AND_ROWS_ALONE)


RARE_TOKENS = {
    "its share of the width": lambda pooled, states, mask, ids: pooled + (ids == 77).float().mean(1, keepdim=True),
    "it lifts the mask": lambda pooled, states, mask, ids: (
        states * (mask.bool() | (ids == 77).any(1, keepdim=True))[..., None]
    ).sum(1),
    "it is in the next row": lambda pooled, states, mask, ids: pooled + (ids[:, 1:2] == 77).roll(1, 0),
}


@pytest.mark.parametrize("end", RARE_TOKENS)
@torch.no_grad()
def test_a_dependence_that_only_a_rare_token_wakes_is_seen_without_that_token(end, computed):
    class WithTokens(Pooled):
        def forward(self, input_ids, attention_mask):
            states = self.layer(self.words(input_ids))
            return RARE_TOKENS[end]((states * attention_mask[..., None]).sum(1), states, attention_mask, input_ids)

    context = fast(model := WithTokens().eval(), skip_padding=True)
    model(**batch(LENGTHS))
    assert computed[-1] == 900 and context.skipped_padding == (end != "it lifts the mask")


MASKED_ENDS = {
    "scores filled with -inf": lambda states, mask: (
        states[..., :1].masked_fill(mask[..., None] == 0, -torch.inf).softmax(1) * states
    ).sum(1),
    "a mask that is added": lambda states, mask: (
        (states[..., 0] - 1e4 * (1 - mask)).softmax(1)[:, None] @ states
    ).squeeze(1),
    "a root of a masked sum": lambda states, mask: (states.square() * mask[..., None]).sum(1).sqrt(),
    "the last real token": lambda states, mask: states[torch.arange(len(mask)), mask.sum(1) - 1],
}


@pytest.mark.parametrize("end", MASKED_ENDS)
@torch.no_grad()
def test_a_model_that_masks_in_any_usual_way_is_trimmed(end, capsys):
    plain = copy.deepcopy(model := Pooled(MASKED_ENDS[end]).eval())
    context, inputs = fast(model, skip_padding=True), batch(LENGTHS)
    torch.testing.assert_close(model(**inputs), plain(**inputs), rtol=1e-4, atol=1e-5)
    assert context.skipped_padding, capsys.readouterr().err


@torch.no_grad()
def test_trained_weights_cannot_hide_that_a_pooling_ignores_the_mask():
    class Keywords(nn.Module):
        """The word 1 gets all the attention. Only in a text without it does the padding get any."""

        def __init__(self):
            super().__init__()
            self.words, self.score = nn.Embedding(50, 16), nn.Linear(16, 1, bias=False)
            self.words.weight[:, 0], self.score.weight[:] = 200.0 * (torch.arange(50) == 1), torch.eye(16)[0]

        def forward(self, input_ids, attention_mask):
            states = self.words(input_ids) * attention_mask[..., None]
            return (self.score(states).softmax(1) * states).sum(1)

    plain = copy.deepcopy(model := Keywords().eval())
    context = fast(model, skip_padding=True)
    for has_keyword in [True] * 20 + [False]:
        inputs = batch(LENGTHS)
        inputs["input_ids"][inputs["input_ids"] == 1] = 2
        inputs["input_ids"][int(not has_keyword) :, 0] = 1
        inputs = {name: each.flip(0) for name, each in inputs.items()}
        torch.testing.assert_close(model(**inputs), plain(**inputs), rtol=1e-4, atol=1e-5)
    assert not context.skipped_padding and not context.wrong_answer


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


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "llama"])
@torch.no_grad()
def test_a_classifier_of_transformers_is_trimmed(family, attention, capsys):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=50, pad_token_id=0, use_cache=False, **sizes)
    model = transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation=attention).eval()
    plain, context, inputs = copy.deepcopy(model), fast(model, skip_padding=True), batch(LENGTHS)
    torch.testing.assert_close(model(**inputs).logits, plain(**inputs).logits)
    assert context.skipped_padding, capsys.readouterr().err
