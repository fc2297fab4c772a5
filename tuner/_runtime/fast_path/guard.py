"""Stands before a whole model. It chooses how the model is sped up, and keeps the account of its calls."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module

from tuner._runtime.backends.support import denormals
from tuner._runtime.backends.support.calls import Call
from tuner._runtime.backends.support.exporting import end_converter
from tuner._runtime.backends.support.layers import REDUCED
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.decoding.guard import DecodingGuard
from tuner._runtime.fast_path.decoding.stock import is_of_generate
from tuner._runtime.fast_path.graph_guard import GraphGuard, obstacle_in_modes
from tuner._runtime.fast_path.linear_guard import LinearGuard, layers_worth_packing
from tuner._runtime.fast_path.stand_in import ATTRIBUTE, StandIn


class Guard(StandIn):
    def __init__(
        self, model: Module, context: Context, *, host: Module | None = None, calibration: Sequence[Call] = ()
    ) -> None:
        """`host` is the module that is called, if that is a wrapper around the model."""
        host = model if host is None else host
        decodes = host is model and context.backend.decodes and is_of_generate(model)
        self._swaps_kernels = host is model and not decodes and _needs_no_graph(model, context)
        if decodes:
            DecodingGuard(model, context, calibration)
        elif self._swaps_kernels:
            for layer in layers_worth_packing(model):
                LinearGuard(layer, context, type(model).__name__)
        elif context.options.changes_calls:
            GraphGuard(model, context, host, calibration)
        inner = vars(host).get(ATTRIBUTE)
        is_own = isinstance(inner, (GraphGuard, LinearGuard, DecodingGuard)) and inner._context is context
        self._inner = inner if is_own else None
        self._flushed = threading.local() if context.options.flush_denormal else None
        super().__init__(host, context)

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = self._context
        self._flush_denormals()
        if self._swaps_kernels and (reason := obstacle_in_modes(context)):
            context.fall_back(self._name, reason)
        uses, began = context.uses, time.perf_counter() - context.setup_seconds
        try:
            return self._inner.serve(args, kwargs) if self._inner else self._original(args, kwargs)
        finally:
            end_converter()
            seconds = max(0.0, time.perf_counter() - context.setup_seconds - began)
            context.all_seconds += seconds
            context.fast_seconds += seconds * (context.uses > uses)

    def prepare(self, call: Call) -> None:
        """Makes ready for this call, without making it."""
        self._flush_denormals()
        if isinstance(self._inner, (GraphGuard, DecodingGuard)):
            self._inner.prepare(call)
            end_converter()

    def _flush_denormals(self) -> None:
        """Each of a server's threads has a mode, and OpenMP threads, of its own."""
        if self._flushed is not None and not vars(self._flushed):
            denormals.flush()
            self._flushed.done = True


def _needs_no_graph(model: Module, context: Context) -> bool:
    """A lower precision must be audited on the whole, and another memory format must not reach the model's Python."""
    if context.options.widens and any(layer.weight.dtype in REDUCED.values() for layer in layers_worth_packing(model)):
        return True
    if context.options.skip_padding:
        return False
    has_convolutions = any(isinstance(module, torch.nn.Conv2d) for module in model.modules())
    return bool(context.backend.prepare_linear) and not context.tolerance.is_lossy and not has_convolutions
