"""Notices what a program's calls spend time on that they might not need to."""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Callable

import torch
from torch import nn
from torch.optim import Optimizer

from tuner._runtime.backends.support.calls import Call, tensors_in
from tuner._runtime.fast_path.decoding.loop import generating_frame
from tuner._runtime.fast_path.wanted import EMBEDDING, wanted_output
from tuner._runtime.hook.events import Listener
from tuner._worker.facts import Wastes
from tuner._worker.survey import token_mask

# A few calls show whether their outputs carry gradients.
_SEARCHED_CALLS = 8
# A table is worth a sparse update if it has this many numbers, most of its optimizer's, and a step uses this share.
_LARGE_TABLE = 1 << 20
_USED_ROWS = 0.05


class Habits(Listener):
    def __init__(self, aside: Callable[[], AbstractContextManager[None]]) -> None:
        self._aside, self._calls, self.wastes = aside, 0, Wastes()
        self._tables: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._updated: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def before_call(self, model: Any, call: Call) -> None:
        with self._aside():
            if (mask := token_mask(call)) is not None:
                seen, is_padding = self.wastes, mask == 0
                beyond = int(is_padding.all(0).sum()) * len(mask)
                self._note(tokens=seen.tokens + mask.numel(), padded=seen.padded + int(is_padding.sum()))
                self._note(padded_beyond=seen.padded_beyond + beyond, are_sorted=wanted_output() == EMBEDDING)
            if self._calls < _SEARCHED_CALLS and isinstance(model, nn.Module):
                self._look_into(model)

    def after_call(self, model: Any, call: Call, outputs: Any) -> None:
        self._calls += 1
        if self._calls <= _SEARCHED_CALLS and torch.is_grad_enabled():
            with self._aside():
                if any(each.grad_fn is not None for each in tensors_in(outputs)):
                    self._note(records_gradients=True)
                # A program that wants its inputs' gradients may take them with torch.autograd.grad.
                if any(each.requires_grad and each.is_leaf for each in tensors_in(call)):
                    self._note(uses_gradients=True)

    def before_backward(self, loss: Any) -> None:
        self._note(uses_gradients=True, detects_anomalies=torch.is_anomaly_enabled())

    def after_update(self, optimizer: Optimizer) -> None:
        if optimizer not in self._updated:
            self._updated.add(optimizer)
            with self._aside():
                self._look_for_a_dense_table([each for group in optimizer.param_groups for each in group["params"]])

    def _note(self, **found: Any) -> None:
        self.wastes = replace(self.wastes, **found)

    def _look_into(self, model: nn.Module) -> None:
        for name, part in model.named_modules():
            if isinstance(part, (nn.Embedding, nn.EmbeddingBag)):
                self._tables[part] = name or type(part).__name__
        if frame := generating_frame():
            while frame.f_back and "generation_config" not in frame.f_locals:
                frame = frame.f_back
            beams = getattr(frame.f_locals.get("generation_config"), "num_beams", None) or 1
            self._note(beams=max(self.wastes.beams, beams))

    def _look_for_a_dense_table(self, weights: list[torch.Tensor]) -> None:
        least = max(_LARGE_TABLE, sum(each.numel() for each in weights) / 2)
        for table, name in self._tables.items():
            gradient, is_updated = table.weight.grad, any(each is table.weight for each in weights)
            is_large = is_updated and gradient is not None and not gradient.is_sparse and gradient.numel() >= least
            if is_large and gradient.any(1).float().mean() < _USED_ROWS:
                self._note(dense_table=name)
