"""Puts the fast path beside a model and its optimizer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tuner._runtime.backends import BACKENDS
from tuner._runtime.backends.support import denormals
from tuner._runtime.backends.support.calls import Call
from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.fused_optimizer import fuse
from tuner._runtime.fast_path.model_guard import guard_model
from tuner._runtime.options import ModelOptions


def install(
    model: Module,
    example: Any,
    options: ModelOptions,
    optimizer: Optimizer | None,
    calibration: Iterable[Any],
    tolerance: Tolerance,
) -> Context:
    _check_request(model, options, optimizer)
    calls = [Call.of(batch).copied() for batch in calibration] if options.dtype == "int8" else []
    context = Context(options, tolerance, trains=optimizer is not None)
    if options.flush_denormal:
        denormals.flush()
    if optimizer is not None:
        speed_up_update(optimizer, context)
    if options.needs_guard:
        guard = guard_model(model, context, calibration=calls)
        if guard and example is not None and optimizer is None and not model.training:
            with torch.no_grad():
                guard.prepare(Call.of(example))
    return context


def speed_up_update(optimizer: Optimizer, context: Context) -> None:
    if context.backend.prepare_optimizer:
        context.backend.prepare_optimizer(optimizer)
    elif context.options.fused_optimizer:
        fuse(optimizer)


def _check_request(model: Module, options: ModelOptions, optimizer: Optimizer | None) -> None:
    asked, backend = f"backend {options.backend} with {options.dtype}", BACKENDS[options.backend]
    for_inference = not backend.trains
    # The env files of earlier releases name int8 with other backends. Their models run unchanged.
    if options.dtype not in (*backend.dtypes, "int8"):
        raise ValueError(f"backend {backend.name} runs only {', '.join(backend.dtypes)}, not {options.dtype}")
    if for_inference and optimizer is not None:
        raise ValueError(f"{asked} is for inference, but tuner.apply was given an optimizer")
    if for_inference and model.training:
        raise ValueError(f"{asked} needs model.eval() before tuner.apply")
