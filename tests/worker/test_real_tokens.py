"""In training the layers take only the real tokens, and nothing that the program sees changes."""

import copy

import pytest
import torch
from torch import nn

from tests.worker.support import fast, observed
from tests.worker.test_padding import ENDS, LENGTHS, MASKED_ENDS, ON_SHAPES_AND_ROWS_ALONE, Pooled, batch
from tuner._runtime.fast_path.shortcuts import PADDING_KEPT


def in_training(model, **options):
    return copy.deepcopy(model), fast(model, optimizer=torch.optim.SGD(model.parameters()), **options)


def step(model, inputs):
    """The outputs, the gradients, and the state that dropout leaves the generator in."""
    torch.manual_seed(0)
    model.zero_grad()
    outputs = model(**inputs)
    (outputs.square().sum() if torch.is_tensor(outputs) else outputs.loss).backward()
    answers = outputs if torch.is_tensor(outputs) else [outputs.loss, outputs.logits]
    return answers, [weight.grad for weight in model.parameters() if weight.requires_grad], torch.get_rng_state()


def at_the_left(inputs):
    return {name: each.flip(1) if each.dim() == 2 else each for name, each in inputs.items()}


def require_the_same(model, plain, inputs):
    torch.testing.assert_close(step(model, inputs), step(plain, inputs), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "attention", "backend", "side"),
    [
        ("bert", "sdpa", "packed", dict),
        ("gpt2", "eager", "packed", at_the_left),
        ("llama", "sdpa", "eager", at_the_left),
    ],
)
def test_a_classifier_of_transformers_trains_and_is_evaluated_as_without(family, attention, backend, side):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=50, pad_token_id=0, use_cache=False, **sizes)
    model = transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation=attention)
    if family == "llama":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.3, init_lora_weights=False))
    plain, context = in_training(model.train(), backend=backend, skip_padding=True)
    for lengths in (LENGTHS, [30, 1, 2, 9], LENGTHS[:7]):
        inputs = side(batch(lengths) | {"labels": torch.arange(len(lengths)) % 2})
        require_the_same(model, plain, inputs)
    with torch.profiler.profile(record_shapes=True) as profile:
        seen = step(model, inputs)
    rows = {size for event in profile.events() for shape in event.input_shapes for size in shape[:1]}
    assert seen and sum(LENGTHS[:7]) in rows and context.skipped_padding
    context.skipped_padding = False
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(**inputs).loss, plain.eval()(**inputs).loss)
    assert context.skipped_padding and not context.refusals and not context.said


@pytest.mark.parametrize("end", [*ENDS, *MASKED_ENDS])
def test_a_model_that_reads_a_padded_position_keeps_them(end):
    plain, context = in_training(model := Pooled((ENDS | MASKED_ENDS)[end]), skip_padding=True)
    require_the_same(model, plain, batch(LENGTHS))
    assert context.skipped_padding == (end in {*MASKED_ENDS, *ON_SHAPES_AND_ROWS_ALONE}) and not context.refusals


def test_each_side_of_padding_must_be_shown_to_be_unread():
    plain, context = in_training(model := Pooled(lambda states, mask: states[:, 0]), skip_padding=True)
    require_the_same(model, plain, batch(LENGTHS))
    assert context.skipped_padding and not context.said
    require_the_same(model, plain, at_the_left(batch(LENGTHS)))
    assert PADDING_KEPT in context.said and not context.refusals


def test_weights_that_are_still_zero_hide_nothing():
    class Mixed(Pooled):
        def __init__(self):
            super().__init__()
            self.mix = nn.Conv1d(16, 16, 3, padding=1)
            nn.init.zeros_(self.mix.weight)

        def forward(self, input_ids, attention_mask):
            states = self.layer(self.words(input_ids))
            return ((states + self.mix(states.mT).mT) * attention_mask[..., None]).sum(1)

    plain, context = in_training(model := Mixed(), skip_padding=True)
    require_the_same(model, plain, batch(LENGTHS))
    assert not context.skipped_padding and not context.refusals


def test_odd_rows_are_computed_whole_and_a_layers_outputs_may_be_written_to():
    class Writing(Pooled):
        def forward(self, input_ids, attention_mask):
            states = self.layer(self.words(input_ids)).relu_()
            return (states / states.norm(dim=2, keepdim=True) * attention_mask[..., None]).sum(1) + states[:, 1]

    plain, context = in_training(model := Writing(), skip_padding=True, backend="packed")
    inputs = batch([*LENGTHS, 1, 0])
    inputs["attention_mask"][0, 1] = 0
    require_the_same(model, plain, inputs)
    assert observed(context, lambda: step(model, inputs)).skip_padding and not context.refusals
