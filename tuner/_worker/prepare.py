"""Models that were pickled after `tuner.apply` in format 1 name this module and class. Nothing else uses it."""

from __future__ import annotations

from typing import Any, Callable

import torch

from tuner._runtime.backends.support.calls import convert_tensors
from tuner._runtime.backends.support.layers import REDUCED, channels_last


class _ConvertingForward:
    _forward: Callable[..., Any]
    _reduced: torch.dtype | None
    _channels_last: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._channels_last:
            args = tuple(channels_last(arg) if isinstance(arg, torch.Tensor) else arg for arg in args)
        with torch.autocast("cpu", self._reduced, enabled=self._reduced is not None):
            outputs = self._forward(*args, **kwargs)
        return convert_tensors(_as_the_original_returns, outputs)


def _as_the_original_returns(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.float() if tensor.dtype in REDUCED.values() else tensor
    return tensor.contiguous() if tensor.layout is torch.strided else tensor
