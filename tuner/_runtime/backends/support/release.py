"""Frees a dropped runner's weights, which Inductor would keep until the process ends."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch


def release_with(owner: object, values: Iterable[Any]) -> None:
    """The tensors among the values must be the owner's alone. They are emptied once it is gone."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    weakref.finalize(owner, _empty, tensors).atexit = False


def _empty(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        with torch.inference_mode(tensor.is_inference()):
            nothing = torch.empty(1, dtype=tensor.dtype)
            tensor.data = nothing.to_mkldnn() if tensor.is_mkldnn else nothing
