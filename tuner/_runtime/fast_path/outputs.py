"""Lays a model's outputs before the judge."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from tuner._runtime.backends.support.calls import leaves
from tuner._runtime.base import judge
from tuner._runtime.base.tolerance import Tolerance

_ROUGH_NUMBERS = 251


def comparable(outputs: Any) -> list[Any]:
    """The leaves, with numbers and arrays as tensors, and copied: a model may write to the same memory again."""
    found = []
    for leaf in leaves(outputs):
        is_number = isinstance(leaf, (torch.Tensor, float)) or hasattr(leaf, "__array_interface__")
        found.append(torch.as_tensor(leaf).detach().clone() if is_number else leaf)
    return found


def real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().double()


def holds_fractions(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def worst_error(
    got: Sequence[Any], want: Sequence[Any], tolerance: Tolerance, *, fewest_rows: float = judge.FEWEST_ROWS
) -> float:
    """It is infinite if shapes, dtypes or plain values differ. An output with fewer rows is judged only as a whole."""
    if len(got) != len(want):
        return math.inf
    return max((_error(ours, theirs, tolerance, fewest_rows) for ours, theirs in zip(got, want)), default=0.0)


def rough_distance(one: torch.Tensor, other: torch.Tensor) -> float:
    """From a few of their numbers."""
    places = torch.linspace(0, one.numel() - 1, min(one.numel(), _ROUGH_NUMBERS), dtype=torch.float64).long()
    return judge.whole_error(real(other.take(places)), real(one.take(places)))


def _error(got: Any, want: Any, tolerance: Tolerance, fewest_rows: float) -> float:
    if not isinstance(want, torch.Tensor) or not isinstance(got, torch.Tensor):
        return 0.0 if type(got) is type(want) and got == want else math.inf
    if got.dtype != want.dtype:
        return math.inf
    if not holds_fractions(want):
        return judge.label_error(got, want)
    return judge.error(real(got), real(want), tolerance, fewest_rows=fewest_rows)
