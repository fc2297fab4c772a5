"""Notices what a program's calls spend time on for nothing: padding, and gradients that are never used."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Callable

import torch

from tuner._runtime.backends.support.calls import Call, tensors_in
from tuner._runtime.hook.events import Listener
from tuner._worker.survey import token_mask

# A few calls show whether their outputs carry gradients.
_SEARCHED_CALLS = 8


class Habits(Listener):
    def __init__(self, aside: Callable[[], AbstractContextManager[None]]) -> None:
        self._aside = aside
        self._tokens = self._padded = self._calls = 0
        self._records_gradients = self._uses_gradients = False

    @property
    def padding(self) -> float | None:
        return self._padded / self._tokens if self._tokens else None

    @property
    def wastes_gradients(self) -> bool:
        return self._records_gradients and not self._uses_gradients

    def before_call(self, model: Any, call: Call) -> None:
        if (mask := token_mask(call)) is not None:
            with self._aside():
                self._tokens += mask.numel()
                self._padded += int((mask == 0).sum())

    def after_call(self, model: Any, call: Call, outputs: Any) -> None:
        self._calls += 1
        if self._calls <= _SEARCHED_CALLS and torch.is_grad_enabled():
            with self._aside():
                self._records_gradients |= any(each.grad_fn is not None for each in tensors_in(outputs))
                # A program that wants its inputs' gradients may take them with torch.autograd.grad.
                self._uses_gradients |= any(each.requires_grad and each.is_leaf for each in tensors_in(call))

    def before_backward(self, loss: Any) -> None:
        self._uses_gradients = True
