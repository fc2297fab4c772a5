"""The kind of a call: all of it that a model's code can branch on, short of the tensors' contents."""

from __future__ import annotations

from collections import UserDict
from typing import Any

import torch

from tuner._backends.support.calls import PLAIN


def kind_of(value: Any, shapes: list[torch.Size]) -> Any:
    """Shapes are kept apart, since some backends hold for all of them."""
    cls = type(value)
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_nested or not value.is_cpu:
            return Unsupported
        shapes.append(value.shape)
        return cls, value.dtype, value.ndim, value.requires_grad
    if isinstance(value, PLAIN):
        return cls, value
    if isinstance(value, (tuple, list)):
        return cls, *[kind_of(item, shapes) for item in value]
    if isinstance(value, (dict, UserDict)):
        return cls, *[(key, kind_of(item, shapes)) for key, item in value.items()]
    # Only a backend that runs the model's own Python takes such an object, so its class is enough.
    return cls


class Unsupported:
    """Stands for a sparse or nested tensor, or one on another device."""


def is_supported(kind: Any) -> bool:
    if isinstance(kind, tuple):
        return all(map(is_supported, kind))
    return kind is not Unsupported and kind is not torch.fx.Proxy
