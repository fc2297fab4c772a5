"""Looks at the baseline's model, to tell which settings could matter to it."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Callable

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tuner._runtime.backends.support import denormals
from tuner._runtime.backends.support.calls import Call, is_ordinary, samples_in, tensors_in
from tuner._runtime.fast_path.fused_optimizer import FUSABLE
from tuner._runtime.fast_path.models import weights_in
from tuner._runtime.fast_path.private_names import lacking
from tuner._runtime.fast_path.wanted import reaching_the_program
from tuner._worker.facts import ModelSurvey

# A stray denormal among millions of numbers costs nothing that could be measured.
_DENORMAL_SHARE = 1e-4
_CONVOLVED_SHARE = 0.1


def has_denormals(value: Any) -> bool:
    return any(denormals.count_in(tensor) > _DENORMAL_SHARE * tensor.numel() for tensor in tensors_in(value))


def has_convolutions(model: Module) -> bool:
    return any(weight.dim() in (4, 5) for weight in model.parameters() if not torch.nn.parameter.is_lazy(weight))


def is_mostly_linear(models: Iterable[Module]) -> bool:
    """A convolution uses each of its weights many times, so a few of those outweigh the rest."""
    models = list(models)
    weights = [each for model in models for each in model.parameters() if not torch.nn.parameter.is_lazy(each)]
    return sum(each.numel() for each in weights if each.dim() > 2) <= _CONVOLVED_SHARE * sum(map(weights_in, models))


def token_mask(call: Call) -> Any:
    """The mask of the call's tokens, if it has one. In generation a mask covers other tokens too, and is none."""
    for inputs in (call.kwargs, *call.args):
        mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
        if isinstance(mask, torch.Tensor) and mask.dim() == 2 and is_ordinary(mask):
            return mask if getattr(inputs.get("input_ids"), "shape", None) == mask.shape else None
    return None


def can_skip_padding(call: Call, outputs: Any) -> bool:
    mask = token_mask(call)
    if mask is None or outputs is None or mask.all():
        return False
    return all(each.dim() < 3 and each.shape != mask.shape for each in tensors_in(reaching_the_program(outputs)))


def dtype_name(dtype: torch.dtype) -> str:
    return {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}.get(dtype, "fp32")


def weights_by_dtype(model: Module) -> collections.Counter[str]:
    """How many numbers it multiplies by in each. A quantised layer keeps its weights out of its parameters."""
    counts: collections.Counter[str] = collections.Counter()
    for layer in model.modules():
        if "quantized" in type(layer).__module__ and hasattr(layer, "in_features"):
            counts["int8"] += math.prod(vars(layer)[name] for name in ("in_features", "out_features"))
        elif not isinstance(layer, (torch.nn.Embedding, torch.nn.EmbeddingBag)):
            for weight in layer.parameters(recurse=False):
                if not torch.nn.parameter.is_lazy(weight) and weight.dim() > 1:
                    counts[dtype_name(weight.dtype)] += weight.numel()
    return counts


def state_of(model: Module) -> list[Any]:
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if not torch.nn.parameter.is_lazy(tensor)]
    return [*tensors, *(tensor.grad for tensor in tensors if tensor.is_leaf)]


def survey(
    model: Module, optimizer: Optimizer | None, call: Call, own: Callable[..., Any] | None = None
) -> ModelSurvey:
    found = [has_denormals([state_of(model), call, list(optimizer.state.values()) if optimizer else []])]
    with torch.nn.modules.module.register_module_forward_hook(lambda *seen: found.append(has_denormals(seen[2]))):
        outputs = call.copied().on(partial(own, model) if own else model._call_impl)
    return ModelSurvey(
        has_convolutions(model),
        any(found),
        can_fuse_optimizer=type(optimizer) in FUSABLE,
        can_skip_padding=can_skip_padding(call, outputs),
        is_frozen=False if optimizer else None,
        rows=samples_in(call),
        is_mostly_linear=is_mostly_linear([model]),
        unknown_torch=lacking(),
    )
