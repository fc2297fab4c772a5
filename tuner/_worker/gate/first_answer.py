"""Holds a launch's first loss or output against an earlier launch's, since a host's setting can break a kernel.

No check within one process sees that, because the original would be just as wrong.
"""

from __future__ import annotations

import os
from typing import Any

import torch

from tuner._runtime.backends.support.calls import tensors_in
from tuner._runtime.base import judge
from tuner._runtime.base.tolerance import Tolerance, is_lossy

# They travel in one argument of a command.
_MOST_NUMBERS = 1024


def sketch_of(answer: Any) -> list[float]:
    numbers = torch.cat([each.detach().reshape(-1) for each in tensors_in(answer)])
    places = torch.linspace(0, len(numbers) - 1, min(len(numbers), _MOST_NUMBERS), dtype=torch.float64)
    return numbers[places.long()].tolist()


def require_as_before(sketch: list[float], expected: list[float], gate_error: float | None, what: str) -> None:
    """Raises `WrongAnswer`. Two launches that are each as far from fp32 as the gate found can be twice that apart."""
    usual = Tolerance(None, is_lossy(os.environ)).limit
    error = judge.whole_error(*(torch.tensor(each, dtype=torch.float64) for each in (sketch, expected)))
    judge.require_within(error, Tolerance(max(usual, 2 * (gate_error or 0)), is_lossy=True), what)
