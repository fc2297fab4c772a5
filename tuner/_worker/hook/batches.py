"""How many samples a call holds. None means that it cannot be told."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn import Module

from tuner._runtime.backends.support.calls import Call

_SEQUENCE_LAYERS = (torch.nn.RNNBase, torch.nn.MultiheadAttention)


def shape_of_batch(value: Any) -> tuple[int, ...] | None:
    """That of the first tensor that can be a batch. A detector takes its images as a list."""
    if isinstance(value, torch.Tensor):
        return tuple(value.shape) if value.dim() > 1 and not value.is_nested else None
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        return (int(value.batch_sizes[0]),)
    if isinstance(value, list) and value and all(_is_image(item) for item in value):
        return (len(value),)
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, (list, tuple)) else ()
    return next(filter(None, map(shape_of_batch, items)), None)


def _is_image(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() == 3 and len(value) in (1, 3)


class BatchDimensions:
    """torch's recurrent and attention layers take the sequence first, and so do many models that are made of them."""

    def __init__(self, sequence_first: Collection[str]) -> None:
        """No layer is seen within a graph, so the baseline has named the classes that take the sequence first."""
        self.sequence_first = set(sequence_first)
        self._dimensions: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()

    def is_known(self, model: Any) -> bool:
        return model in self._dimensions

    @staticmethod
    def batch_at(layer: Any, args: tuple[Any, ...]) -> int | None:
        """The batch that a sequence layer was given, which it tells for certain."""
        given = args[0] if args and isinstance(layer, _SEQUENCE_LAYERS) else None
        if not isinstance(given, torch.Tensor) or given.dim() != 3 or given.is_nested:
            return None
        return int(given.shape[0 if layer.batch_first else 1])

    def samples(self, model: Any, call: Call, seen_inside: int | None) -> int | None:
        shape = shape_of_batch(call)
        if shape is None:
            return None
        if model not in self._dimensions:
            inner = seen_inside or (self.batch_at(model, call.args) if isinstance(model, Module) else None)
            if inner and shape[:2] == (inner, inner):
                return inner
            # Attention over windows sees several for each sample.
            unseen = int(type(model).__name__ in self.sequence_first)
            fits = [unseen] if inner is None else [index for index, size in enumerate(shape[:2]) if size == inner]
            self._dimensions[model] = fits[0] if fits else 0 if inner and shape[0] and inner % shape[0] == 0 else None
            if self._dimensions[model] == 1:
                self.sequence_first.add(type(model).__name__)
        dimension = self._dimensions[model]
        return shape[dimension] if dimension is not None and dimension < len(shape) else None
