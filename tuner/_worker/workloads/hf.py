"""A Hugging Face model with its real weights, on sentences of varying length or on generated images."""

from __future__ import annotations

import itertools
import random
from typing import Any

import torch
import transformers

from tuner._runtime.api import Workload
from tuner._worker.workloads.classifier import classifier, on_generated_data

_SUBJECTS = ("The film", "This restaurant", "Her second novel", "The hotel by the assignment", "Last night's concert")
_VERDICTS = ("was a delight", "bored me", "is not bad at all", "was a waste of money", "is about what you would expect")
_ENDINGS = (".", ", to be honest.", ", and everyone I went with said much the same on the long way home.", "!")
_BATCHES, _HELD_OUT = 8, 32


class _Logits(torch.nn.Module):
    """One row of scores a sample, whatever head the model has."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.model(**inputs)[0]
        return scores.mean(1) if scores.dim() == 3 else scores.flatten(1)


def build(name: str, target: str, batch_size: int) -> Workload:
    config = transformers.AutoConfig.from_pretrained(name)
    model_class = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    if config.is_encoder_decoder:
        raise ValueError(f"{name} is an encoder-decoder model; tune it with --target generate")
    config.use_cache = False
    pretrained = model_class.from_pretrained(name, config=config).float()
    model = _Logits(pretrained)
    if pretrained.main_input_name == "pixel_values":
        shape = (batch_size, 3, getattr(config, "image_size", 224), getattr(config, "image_size", 224))
        return on_generated_data(model, target, lambda: {"pixel_values": torch.randn(shape)}, batch_size, 2)

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    sentences = [
        f"{subject} {verdict}{end}" for subject, verdict, end in itertools.product(_SUBJECTS, _VERDICTS, _ENDINGS)
    ]
    random.shuffle(sentences)

    def encode(texts: list[str]) -> dict[str, Any]:
        # A little padding in every batch, or a trace would take the mask for a constant.
        longest = max(len(ids) for ids in tokenizer(texts)["input_ids"])
        return dict(tokenizer(texts, padding="max_length", max_length=longest + 1, return_tensors="pt"))

    texts = [random.choices(sentences[_HELD_OUT:], k=batch_size) for _ in range(_BATCHES)]
    batches = [(encode(batch), torch.randint(2, (batch_size,))) for batch in texts]
    return classifier(model, target, encode(sentences[:_HELD_OUT]), batches)
