"""Looks at the baseline's model, to tell which settings could matter to it."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tuner._backends.support import denormals
from tuner._backends.support.calls import Call, tensors_in
from tuner._worker.facts import ModelSurvey
from tuner._worker.fast_path.fused_optimizer import FUSABLE

# A stray denormal among millions of numbers costs nothing that could be measured.
_DENORMAL_SHARE = 1e-4


def has_denormals(value: Any) -> bool:
    return any(denormals.count_in(tensor) > _DENORMAL_SHARE * tensor.numel() for tensor in tensors_in(value))


def has_convolutions(model: Module) -> bool:
    return any(weight.dim() in (4, 5) for weight in model.parameters() if not torch.nn.parameter.is_lazy(weight))


def state_of(model: Module) -> list[Any]:
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if not torch.nn.parameter.is_lazy(tensor)]
    return [*tensors, *(tensor.grad for tensor in tensors if tensor.is_leaf)]


def survey(
    model: Module, optimizer: Optimizer | None, call: Call, own: Callable[..., Any] | None = None
) -> ModelSurvey:
    found = [has_denormals([state_of(model), call, list(optimizer.state.values()) if optimizer else []])]
    with torch.nn.modules.module.register_module_forward_hook(lambda *seen: found.append(has_denormals(seen[2]))):
        call.copied().on(partial(own, model) if own else model._call_impl)
    return ModelSurvey(has_convolutions(model), any(found), can_fuse_optimizer=type(optimizer) in FUSABLE)
