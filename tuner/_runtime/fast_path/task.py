"""Judges int8 by what a model is for, with no labels: against the answers that the model itself gives in fp32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tuner._runtime.base.agreement import (
    EMBEDDINGS,
    LABELS,
    ORDER,
    REQUIRED,
    WORDS,
    Agreement,
    bounds_of_mean,
    bounds_of_share,
)
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.fast_path.wanted import EMBEDDING

# Production looks many times, so it leaves a model only for a shortfall of this many standard errors.
_SURE = 3.5
# An audit's tally starts anew past this many rows, so that a change in the inputs is not diluted.
_MOST_ROWS = 4096


def task_of(model: Module, wanted: str | None) -> str | None:
    """None where the model does not say. A tensor alone may as well hold a forecast, for which no ranking will do."""
    if wanted:
        return EMBEDDINGS if wanted == EMBEDDING else LABELS
    classes = [
        cls for cls in type(model).__mro__ if cls.__module__.startswith(("transformers.", "timm.", "torchvision."))
    ]
    config = getattr(model, "config", None)
    if getattr(config, "problem_type", None) in ("regression", "multi_label_classification") or not classes:
        return None
    if classes[0].__module__.startswith("transformers."):
        return LABELS if classes[0].__name__.endswith(("SequenceClassification", "ImageClassification")) else None
    is_backbone = getattr(model, "num_classes", 1) == 0 or isinstance(list(model.modules())[-1], torch.nn.Identity)
    return EMBEDDINGS if is_backbone else LABELS


def task_in(task: str | None, answers: Sequence[Any]) -> str | None:
    """The task as these answers of a graph bear it out. Vectors of unit length are embeddings, whoever made them."""
    tensors = [each for each in answers if not (isinstance(each, Tensor) and each.numel() == 0)]
    if len(tensors) != 1 or not isinstance(tensors[0], Tensor) or not tensors[0].is_floating_point():
        return None
    table = tensors[0].detach()
    if table.dim() == 2 and table.shape[1] > 1:
        return task or (EMBEDDINGS if torch.allclose(table.norm(dim=1), torch.tensor(1.0), atol=1e-4) else None)
    return ORDER if task == LABELS and table.dim() in (1, 2) else None


def by_row(task: str, got: Tensor, want: Tensor) -> Tensor:
    """How well each row agrees, from 0 to 1."""
    if task == EMBEDDINGS:
        return torch.nn.functional.cosine_similarity(got.double(), want.double())
    if task == ORDER:
        ours, theirs = ((each.flatten()[:, None] - each.flatten()).sign() for each in (got, want))
        return torch.ones(()) - (ours * theirs < 0).double().sum(1) / max(1, len(want) - 1)
    return (got.argmax(-1) == want.argmax(-1)).double().flatten()


def expected_by_row(task: str, got: Tensor, want: Tensor) -> Tensor:
    """The same, but smooth enough to choose layers by on few rows.

    For labels it is the probability that does not move, which is how often two such models draw the same label.
    """
    if task not in (LABELS, WORDS):
        return by_row(task, got, want)
    return torch.minimum(got.double().softmax(1), want.double().softmax(1)).sum(1)


def agreement_of(task: str, got: Tensor, want: Tensor) -> Agreement:
    rows = by_row(task, got, want)
    neighbours = float((_nearest(got) == _nearest(want)).double().mean()) if task == EMBEDDINGS else None
    return Agreement(task, float(rows.mean()), _bounds(task, rows)[0], len(rows), neighbours)


class Tally:
    """The audited rows of a model that was judged by its task."""

    def __init__(self, task: str) -> None:
        self._task = task
        self._rows = torch.empty(0, dtype=torch.float64)

    def add(self, got: Sequence[Any], want: Sequence[Any]) -> None:
        """Raises `WrongAnswer` once the agreement is surely less than it must be."""
        for ours, theirs in zip(got, want):
            if theirs.numel():
                self._rows = torch.cat([self._rows[-_MOST_ROWS:], by_row(self._task, ours, theirs)])
        # Any first row may be one of the few that differ, and the bound does not hold for a single such row.
        others = self._rows.sort().values[int(self._task != EMBEDDINGS) :]
        if len(others) and _bounds(self._task, others, _SURE)[1] < REQUIRED[self._task]:
            found = Agreement(self._task, float(self._rows.mean()), 0.0, len(self._rows))
            raise WrongAnswer(found.shortfall())


def _bounds(task: str, rows: Tensor, *errors: float) -> tuple[float, float]:
    if task != EMBEDDINGS:
        return bounds_of_share(float(rows.mean()), len(rows), *errors)
    return bounds_of_mean(float(rows.mean()), float(rows.std()) if len(rows) > 1 else math.inf, len(rows), *errors)


def _nearest(vectors: Tensor) -> Tensor:
    units = torch.nn.functional.normalize(vectors)
    return (units @ units.T).fill_diagonal_(-2).argmax(1)
