"""The guard of a whole model. It chooses the engines, and keeps the account of the model's calls."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from tuner._runtime.backends.support import denormals
from tuner._runtime.backends.support.calls import Call
from tuner._runtime.backends.support.conversions import end_converter
from tuner._runtime.backends.support.layers import REDUCED
from tuner._runtime.fast_path.audit import Audit
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.decoding.engine import DecodingEngine
from tuner._runtime.fast_path.decoding.stock import is_of_generate
from tuner._runtime.fast_path.engine import Engine
from tuner._runtime.fast_path.graph_engine import GraphEngine
from tuner._runtime.fast_path.guard import Guard
from tuner._runtime.fast_path.layer_engine import LayerEngine, layers_worth_swapping
from tuner._runtime.fast_path.private_names import lacking
from tuner._runtime.fast_path.stand_in import ATTRIBUTE
from tuner._runtime.fast_path.status import FAST, ORIGINAL, PARTLY_FAST, PREPARING, ModelStatus

_NO_REASON = "its latest call was not one that the backend can be given"
_KEPT = "the settings leave its calls as they are"


class _Counts(NamedTuple):
    """At one moment. The clock leaves preparation out."""

    clock: float
    uses: int
    part_seconds: float
    reasons: int
    comparisons: int

    @classmethod
    def of(cls, context: Context) -> _Counts:
        clock = time.perf_counter() - context.setup_seconds
        return cls(clock, context.uses, context.part_seconds, context.reasons, Audit.comparisons)


def guard_model(
    model: Module, context: Context, *, host: Module | None = None, calibration: Sequence[Call] = ()
) -> ModelGuard | None:
    """`host` is the module that is called, if that is a wrapper around the model."""
    reason = lacking()
    if context.options.dtype == "int8" and "int8" not in context.backend.dtypes:
        reason = "int8 needs the backend openvino"
    if reason:
        context.leave_unchanged(type(model).__name__, reason)
        return None
    return ModelGuard(model, context, model if host is None else host, calibration)


class ModelGuard(Guard):
    def __init__(self, model: Module, context: Context, host: Module, calibration: Sequence[Call]) -> None:
        name = type(model).__name__
        decodes = host is model and context.backend.decodes and is_of_generate(model)
        self._swaps_kernels = host is model and not decodes and _needs_no_graph(model, context)
        engines: Sequence[Engine[Any]] = ()
        if decodes:
            engines = _for_generate(model, context, calibration)
        elif self._swaps_kernels:
            for layer in layers_worth_swapping(model):
                if layer is model:
                    engines = [LayerEngine(layer, context)]
                else:
                    Guard(layer, context, [LayerEngine(layer, context)], f"a layer of {name}")
        elif context.options.changes_calls:
            engines = [GraphEngine(model, context, calibration)]
        self._flushed = threading.local() if context.options.flush_denormal else None
        self._status, self._latest_reason = ModelStatus(name), _NO_REASON if engines or self._swaps_kernels else _KEPT
        context.status.add(self._status)
        super().__init__(host, context, engines, name)

    def serve(self, call: Call) -> Any:
        context = self._context
        self._flush_denormals()
        before = _Counts.of(context)
        if self._swaps_kernels and (reason := context.obstacle_in_modes()):
            context.fall_back(self._name, reason)
        try:
            return super().serve(call)
        finally:
            end_converter()
            self._account_for(before, _Counts.of(context))

    def prepare(self, call: Call) -> None:
        self._flush_denormals()
        super().prepare(call)
        end_converter()

    def _account_for(self, before: _Counts, after: _Counts) -> None:
        context, own = self._context, self._status
        seconds, in_parts = max(0.0, after.clock - before.clock), after.part_seconds - before.part_seconds
        was_used, has_reason = after.uses > before.uses, after.reasons > before.reasons
        fast_seconds = min(seconds, in_parts or seconds) if was_used else 0.0
        context.all_seconds += seconds
        context.fast_seconds += fast_seconds
        if has_reason:
            self._latest_reason = context.latest_reason
        if was_used and not (in_parts or has_reason):
            own.state, own.reason = FAST, None
        elif was_used and (in_parts or self._swaps_kernels):
            own.state, own.reason = PARTLY_FAST, self._latest_reason
        elif self._engines and self._is_waiting and not has_reason:
            own.state, own.reason = PREPARING, "it is being prepared"
        else:
            own.state, own.reason = ORIGINAL, self._latest_reason
        context.status.note(seconds, fast_seconds, was_audited=after.comparisons > before.comparisons)

    def _flush_denormals(self) -> None:
        """Each of a server's threads has a mode, and OpenMP threads, of its own."""
        if self._flushed is not None and not vars(self._flushed):
            denormals.flush()
            self._flushed.done = True


def _for_generate(model: Any, context: Context, calibration: Sequence[Call] = ()) -> list[Engine[Any]]:
    """A graph takes the calls that are no part of generation, such as those that score a text."""
    if model.can_generate() and model.config.is_encoder_decoder:
        encoder = model.get_encoder()
        if is_of_generate(encoder) and not vars(encoder).get(ATTRIBUTE):
            Guard(encoder, context, _for_generate(encoder, context), type(encoder).__name__)
    graphs = [GraphEngine(model, context)] if model.dtype is torch.float32 else []
    return [DecodingEngine(model, context, calibration), *graphs]


def _needs_no_graph(model: Module, context: Context) -> bool:
    """A lower precision must be audited on the whole, and another memory format must not reach the model's Python."""
    if context.options.widens and any(layer.weight.dtype in REDUCED.values() for layer in layers_worth_swapping(model)):
        return True
    if context.options.changes_batches:
        return False
    has_convolutions = any(isinstance(module, torch.nn.Conv2d) for module in model.modules())
    return bool(context.backend.prepare_layer) and not context.tolerance.is_lossy and not has_convolutions
