"""Looks at how a model is put together."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def without_wrappers(model: Module) -> tuple[Module, Module]:
    """The module at which a guard can stand, and the one that computes. They differ if the program compiles it."""
    while isinstance(model, PARALLEL):
        model = model.module
    return model, model._modules.get("_orig_mod") or model


def parts_of(model: Module, least: int) -> Iterator[Module]:
    """At any depth, since a module may be looped over and never called."""
    for child in model.children():
        if weights_in(child) >= least:
            yield child
            yield from parts_of(child, least)


def state_of_attributes(model: Module) -> list[tuple[int, int]]:
    """It differs once one of its modules has set an attribute, or has added to one."""
    values = [value for module in model.modules() for value in (*vars(module).values(), *module._buffers.values())]
    return [(id(value), len(value) if isinstance(value, (dict, list, set)) else 0) for value in values]


def multiplies_by_weights(module: Module) -> bool:
    """Only then has a fast path anything to gain. A lazy layer's weights have no shape yet."""
    return weights_in(module) > 0 or any(map(is_lazy, module.parameters()))


def weights_in(module: Module) -> int:
    """How many numbers it multiplies by."""
    if isinstance(module, torch.jit.ScriptModule):
        return 0
    layers = [each for each in module.modules() if not isinstance(each, (torch.nn.Embedding, torch.nn.EmbeddingBag))]
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
    return sum(weight.numel() for weight in weights if not is_lazy(weight) and weight.dim() > 1)
