"""A Hugging Face decoder or encoder-decoder with its real weights, and prompts for it."""

from __future__ import annotations

import itertools
from typing import Any

import transformers

from tuner._runtime.api import Workload
from tuner._worker.protocol import GenerationSpec

# Real sentences, since a model is surer of its next word in those than in random tokens.
_TEXTS = (
    "The night train to the coast was late again, so the two sisters waited in the station cafe and argued about maps.",
    "Explain to a new colleague why bread needs time to rise, and what happens when the kitchen is too cold for it.",
    "Translate to German: The museum is closed on Mondays, but the garden behind it stays open until the sun sets.",
    "In the spring the river floods the lower fields, and the farmers move their sheep up to the old stone barn.",
)


def build(name: str, batch_size: int, generation: GenerationSpec) -> Workload:
    config = transformers.AutoConfig.from_pretrained(name)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model: Any = auto.from_pretrained(name).float()
    side = "right" if config.is_encoder_decoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if model.generation_config.pad_token_id is None:
        model.generation_config.pad_token_id = tokenizer.pad_token_id
    texts, length = generation.prompts, generation.prompt_tokens
    if length:
        texts = [
            " ".join(itertools.islice(itertools.cycle(" ".join(_TEXTS[n:] + _TEXTS[:n]).split()), length))
            for n in range(len(_TEXTS))
        ]
    batches = []
    for first in range(len(texts)):
        batch = [texts[(first + row) % len(texts)] for row in range(batch_size)]
        encoded = tokenizer(batch, padding=True, truncation=bool(length), max_length=length, return_tensors="pt")
        batches.append(({key: encoded[key] for key in ("input_ids", "attention_mask")}, None))
    longest = max(inputs["input_ids"].shape[1] for inputs, _ in batches)
    room = getattr(config, "max_position_embeddings", None)
    if room and not config.is_encoder_decoder and longest + generation.new_tokens > room:
        raise ValueError(
            f"{name} holds {room} tokens, too few for a prompt of {longest} and {generation.new_tokens} more"
        )
    return Workload(model, batches[0][0], batches=batches)
