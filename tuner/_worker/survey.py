"""Looks at the baseline's model, to tell which settings could matter to it."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tuner._backends.support import denormals
from tuner._backends.support.calls import Call, tensors_in
from tuner._worker.fast_path.fused_optimizer import FUSABLE
from tuner._worker.protocol import ModelSurvey

# A stray denormal among millions of numbers costs nothing that could be measured.
_DENORMAL_SHARE = 1e-4


def survey(model: Module, optimizer: Optimizer | None, call: Call) -> ModelSurvey:
    found: list[bool] = []

    def look(value: Any) -> None:
        found.extend(denormals.count_in(tensor) > _DENORMAL_SHARE * tensor.numel() for tensor in tensors_in(value))

    weights = list(model.parameters())
    look([weights, [weight.grad for weight in weights], list(model.buffers()), call])
    look(list(optimizer.state.values()) if optimizer else [])
    with torch.nn.modules.module.register_module_forward_hook(lambda *seen: look(seen[2])):
        call.copied().on(model._call_impl)
    return ModelSurvey(
        has_convolutions=any(weight.dim() in (4, 5) for weight in weights),
        has_denormals=any(found),
        can_fuse_optimizer=type(optimizer) in FUSABLE,
    )
