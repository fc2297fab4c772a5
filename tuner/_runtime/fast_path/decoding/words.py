"""Texts that a model writes in fp32, and the words that int8 would have chosen along them.

Two texts cannot be compared once they part ways, so int8 is given fp32's tokens and keeps a cache of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor

from tuner._runtime.fast_path.decoding.runtime import Runtime
from tuner._runtime.fast_path.decoding.step import Results, Step, dimensions_of

# The texts together have about this many tokens, and each of their rows between these two.
_TOKENS = 400
_SHORTEST, _LONGEST = 4, 32
# A vocabulary is too large to keep for each token, so only this many of fp32's likeliest are.
_CANDIDATES = 16
# A step does not hold its earlier tokens, so a place in a text is known by its length and this many of those.
_TELLING = 4

InFp32 = Callable[[Step], tuple[Any, Results, list[Tensor]]]


@dataclass(frozen=True)
class Word:
    """One step of a text. Only the first has its cache."""

    step: Step
    # The rows that have not ended, fp32's likeliest tokens for each, and their table.
    rows: Tensor
    candidates: Tensor
    table: Tensor


def texts_after(steps: Sequence[Step], in_fp32: InFp32, ends: Any, longest: float) -> list[list[Word]]:
    """How the model goes on from each of these steps, greedily, until a row has one of the tokens `ends`."""
    rows = max(1, sum(step.sizes["rows"] for step in steps))
    length = min(_LONGEST, max(_SHORTEST, _TOKENS // rows))
    seen: set[tuple[int, ...]] = set()
    return [_text_after(step, in_fp32, ends, min(length, longest - step.sizes["all"] + 1), seen) for step in steps]


def tokens_in(text: Sequence[Word]) -> int:
    return sum(int(word.rows.sum()) for word in text)


def tables_along(texts: Sequence[Sequence[Word]], runtime: Runtime) -> tuple[Tensor, Tensor]:
    """The runtime's and fp32's, with a row for each token."""
    got, want = [], []
    for text in texts:
        with runtime.text_for(text[0].step) as own:
            own.load(text[0].step)
            for word in text:
                got.append(_table(own.run(word.step).output[:, -1], word.candidates)[word.rows])
                want.append(word.table[word.rows])
    return torch.cat(got), torch.cat(want)


def _text_after(step: Step, in_fp32: InFp32, ends: Any, length: float, seen: set[tuple[int, ...]]) -> list[Word]:
    """Steps of one text go on alike, so a row also ends where it reaches a place in `seen`."""
    text: list[Word] = []
    rows, last_tokens = torch.ones(step.sizes["rows"], dtype=torch.bool), torch.tensor([] if ends is None else ends)
    while rows.any() and len(text) < length:
        _, results, grown = in_fp32(step)
        logits = results.output[:, -1].float()
        candidates = logits.topk(min(_CANDIDATES, logits.shape[1])).indices
        rows = rows.clone()
        for row, likeliest in enumerate(candidates[:, :_TELLING].tolist()):
            place = step.sizes["all"], *likeliest
            rows[row] &= place not in seen
            seen.add(place)
        if rows.any():
            own = step._replace(past=[], across=[]) if text else step
            text.append(Word(own, rows, candidates, _table(logits, candidates)))
        rows = rows & ~torch.isin(candidates[:, 0], last_tokens)
        step = _next_step(step, candidates[:, :1])._replace(past=grown, across=results.across)
    return text


def _table(logits: Tensor, candidates: Tensor) -> Tensor:
    """The logits of the candidates, and the highest of all the others."""
    others = logits.scatter(1, candidates, -math.inf).amax(1, keepdim=True)
    return torch.cat([logits.gather(1, candidates), others], 1)


def _next_step(step: Step, tokens: Tensor) -> Step:
    tensors = dict(step.tensors)
    for name, tensor in step.tensors.items():
        last = dimensions_of(name, step.tensors)[-1]
        if last == "all":
            tensors[name] = torch.cat([tensor, torch.ones_like(tensor[:, :1])], 1)
        elif last == "new":
            tensors[name] = tokens.to(tensor.dtype) if name.endswith("input_ids") else tensor[..., -1:] + 1
    length = step.sizes["all"]
    return step._replace(tensors=tensors, sizes={**step.sizes, "past": length, "new": 1, "all": length + 1})
