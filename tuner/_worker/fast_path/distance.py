"""How far one model's outputs lie from another's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from tuner._backends.support.calls import leaves

# Masks are written as -inf, as the dtype's lowest number, or as -1e4 or -1e9. They would drown the other entries.
_MASK = -1e4
# Outputs that differ by less than this between inputs do not differ beyond rounding.
_ROUNDING = 1e-5
# A constant scores 1 on `variation_error`, and rounding alone far less.
MOST_VARIATION_ERROR = 0.5


def comparable(outputs: Any) -> list[Any]:
    """The leaves, with numbers and arrays as tensors, and copied: a model may write to the same memory again."""
    found = []
    for leaf in leaves(outputs):
        is_number = isinstance(leaf, (torch.Tensor, float)) or hasattr(leaf, "__array_interface__")
        found.append(torch.as_tensor(leaf).detach().clone() if is_number else leaf)
    return found


def error(got: Sequence[Any], want: Sequence[Any]) -> float:
    """The worst relative L2 distance of an output. It is infinite if shapes, dtypes, masks or plain values differ."""
    if len(got) != len(want):
        return math.inf
    return max(map(_distance, got, want), default=0.0)


def variation_error(got: Sequence[Sequence[Any]], want: Sequence[Sequence[Any]]) -> float:
    """How well the outputs follow the inputs, over several inputs of one shape.

    A classifier with random weights gives nearly the same output for any input, so a constant would pass `error`.
    """
    missed = moved = size = 0.0
    for fast, exact in zip(zip(*got), zip(*want)):
        if isinstance(exact[0], torch.Tensor) and len({each.shape for each in (*exact, *fast)}) == 1:
            reference, actual = _real(torch.stack(exact)), _real(torch.stack(fast))
            unmasked = ~masked(reference).any(0)
            reference, actual = reference[:, unmasked], actual[:, unmasked]
            change = reference - reference.mean(0)
            scale = float(reference.square().sum()) or 1.0
            missed += float((actual - actual.mean(0) - change).square().sum()) / scale
            moved, size = moved + float(change.square().sum()) / scale, size + 1
    return math.sqrt(missed / moved) if moved > size * _ROUNDING**2 else 0.0


def relative(got: torch.Tensor, want: torch.Tensor) -> float:
    distance = float((got - want).norm() / want.norm().clamp(min=1e-30))
    return math.inf if math.isnan(distance) else distance


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def masked(tensor: torch.Tensor) -> torch.Tensor:
    return ~tensor.isfinite() | (tensor <= _MASK)


def _distance(got: Any, want: Any) -> float:
    if not isinstance(want, torch.Tensor) or not isinstance(got, torch.Tensor):
        return 0.0 if type(got) is type(want) and got == want else math.inf
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return math.inf
    if not (want.is_floating_point() or want.is_complex()):
        # Labels and indices have no distance, so the share that differs counts.
        return float((got != want).sum() / max(1, want.numel()))
    got, want = _real(got), _real(want)
    far = masked(want)
    if not far.any():
        return relative(got, want)
    if not got.isnan().equal(want.isnan()):
        return math.inf
    # A lower precision turns float32's lowest number into -inf.
    far_got, far_want = (each[far].nan_to_num(0).clamp(-1e30, 1e30) for each in (got, want))
    apart = float(((far_got - far_want).abs() / far_want.abs().clamp(min=1)).max())
    return max(apart, relative(got[~far], want[~far]))
