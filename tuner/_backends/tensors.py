"""Handles inputs and outputs of any nesting."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch.nn import Module
from torch.utils import _pytree as pytree


def as_call(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments that a batch stands for."""
    if hasattr(inputs, "keys"):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)), {}


def call(model: Callable[..., Any], inputs: Any) -> Any:
    args, kwargs = as_call(inputs)
    return model(*args, **kwargs)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if hasattr(value, "keys"):
        value = [value[key] for key in value.keys()]  # noqa: SIM118 (a tokenizer's output is no dict)
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, (tuple, list)) else []


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    return pytree.tree_map(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def samples_in(inputs: Any) -> int:
    return next((tensor.shape[0] for tensor in tensors_in(inputs) if tensor.dim()), 1)


@contextlib.contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Call the model without changing it: no gradients, dropout or running statistics."""
    modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]
    if model.training:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
