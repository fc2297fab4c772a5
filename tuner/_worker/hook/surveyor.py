"""Looks at the baseline as it runs, to tell which settings could matter to the program."""

from __future__ import annotations

import collections
from contextlib import AbstractContextManager
from typing import Any, Callable

import torch
from torch.nn import Module

from tuner._runtime.backends.support.calls import Call, samples_in
from tuner._runtime.fast_path.fused_optimizer import FUSABLE
from tuner._runtime.fast_path.models import multiplies_by_weights, without_wrappers
from tuner._runtime.fast_path.private_names import lacking
from tuner._runtime.hook.events import THREAD, Listener
from tuner._worker.facts import ModelSurvey
from tuner._worker.hook.answers import Recorder
from tuner._worker.survey import (
    can_skip_padding,
    dtype_name,
    has_convolutions,
    has_denormals,
    is_mostly_linear,
    state_of,
    weights_by_dtype,
)

# The outputs of every layer are searched for denormal numbers in this many calls.
_SEARCHED_CALLS = 2


class Surveyor(Listener):
    def __init__(self, recorder: Recorder, aside: Callable[[], AbstractContextManager[None]]) -> None:
        self._recorder, self._aside = recorder, aside
        self._calls = self._rows = 0
        self._weights: collections.Counter[str] = collections.Counter()
        self._can_skip_padding = False
        self._autocast_dtype: str | None = None
        self._has_denormals = self._has_model = self._has_convolutions = self._runs_frozen = False

    def before_call(self, model: Any, call: Call) -> None:
        self._calls += 1
        if torch.is_autocast_enabled("cpu"):
            self._autocast_dtype = dtype_name(torch.get_autocast_dtype("cpu"))
        if isinstance(model, Module):
            self._runs_frozen = self._runs_frozen or not (torch.is_grad_enabled() or model.training)
            with self._aside():
                self._rows = max(self._rows, samples_in(call))
            if model not in self._recorder.models:
                self._has_model = self._has_model or multiplies_by_weights(without_wrappers(model)[1])
                self._has_convolutions = self._has_convolutions or has_convolutions(model)
                self._weights.update(weights_by_dtype(model))
                self._search(None, (), state_of(model))
        if self._calls <= _SEARCHED_CALLS:
            earlier = THREAD.on_part

            def on_part(*seen: Any) -> None:
                self._search(*seen)
                if earlier:
                    earlier(*seen)

            THREAD.on_part = on_part

    def after_call(self, model: Any, call: Call, outputs: Any) -> None:
        if not self._can_skip_padding:
            with self._aside():
                self._can_skip_padding = can_skip_padding(call, outputs)

    def survey(self) -> ModelSurvey:
        recorder = self._recorder
        states = [state_of(model) for model in recorder.models]
        states += [list(optimizer.state.values()) for optimizer in recorder.optimizers]
        return ModelSurvey(
            has_convolutions=self._has_convolutions,
            has_denormals=self._has_denormals or has_denormals(states),
            can_fuse_optimizer=any(type(optimizer) in FUSABLE for optimizer in recorder.optimizers),
            can_guard=self._has_model,
            is_frozen=self._runs_frozen and not recorder.trains,
            autocasts=self._autocast_dtype is not None,
            dtype=self._autocast_dtype or max(self._weights, key=self._weights.__getitem__, default="fp32"),
            generates=recorder.generates,
            can_skip_padding=self._can_skip_padding,
            weights=sum(self._weights.values()),
            unknown_torch=lacking(),
            rows=self._rows,
            is_mostly_linear=is_mostly_linear(recorder.models),
        )

    def _search(self, module: Any, args: tuple[Any, ...], outputs: Any) -> None:
        if not (self._has_denormals or lacking() or torch._C._are_functorch_transforms_active()):
            with self._aside():
                self._has_denormals = has_denormals(outputs)
