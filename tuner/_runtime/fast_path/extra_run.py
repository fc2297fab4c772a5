"""Runs a graph one more time, for an audit, with no effect on the program."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable

import torch

from tuner._runtime.backends.support.sandbox import Sandbox, copy_of
from tuner._runtime.base.judge import WrongAnswer

# The relative size of one rounding. For fp32 it stands for a sum taken in another order.
_ROUNDING = {"fp32": 2.0**-20, "bf16": 2.0**-8, "fp16": 2.0**-11}
# Rounding the weights alone misses the rounding of every activation, so a backend may be this many times as far off.
BEYOND_ROUNDING = 3
# Gradients that are this many times too large or too small were lost or overflowed.
_GRADIENT_RATIO = 2


@dataclass(frozen=True)
class Outcome:
    # The graph's outputs, and then the inputs that it wrote to.
    answers: list[Any]
    gradient_norm: float
    seconds: float

    def require_gradients_of(self, original: Outcome) -> None:
        if original.gradient_norm and math.isfinite(original.gradient_norm):
            ratio = self.gradient_norm / original.gradient_norm
            if not 1 / _GRADIENT_RATIO < ratio < _GRADIENT_RATIO:
                raise WrongAnswer(f"its gradients were {ratio:.2g} times the size of the original's")


def extra_run(run: Callable[..., Any], inputs: Sequence[Any], written: Sequence[int], *, is_random: bool) -> Outcome:
    """It takes in the backward pass, if there is one, but leaves `.grad` and the program's own autograd graph alone."""
    leaves = [copy_of(value) if index in written else _detached(value) for index, value in enumerate(inputs)]
    # Autograd allows no write to a leaf.
    given = [each.clone() if index in written and each.requires_grad else each for index, each in enumerate(leaves)]
    began = time.perf_counter()
    with Sandbox() if is_random else contextlib.nullcontext():
        outputs = run(*given)
    norm = _gradient_norm(outputs, leaves)
    return Outcome([*outputs, *(given[index] for index in written)], norm, time.perf_counter() - began)


def rounded(weight: torch.Tensor, dtype: str) -> torch.Tensor:
    """The weight, moved as if by one rounding."""
    noise = torch.rand(weight.shape, generator=torch.Generator().manual_seed(weight.numel())) * 2 - 1
    return (weight * (1 + _ROUNDING[dtype] * noise)).to(weight.dtype) if weight.is_floating_point() else weight


def _detached(value: Any) -> Any:
    if _needs_gradient(value) and torch.is_grad_enabled():
        # Inductor would compile again for an input of another class.
        is_weight = isinstance(value, torch.nn.Parameter)
        return torch.nn.Parameter(value.detach()) if is_weight else value.detach().requires_grad_()
    return value


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _gradient_norm(outputs: Sequence[Any], inputs: Sequence[Any]) -> float:
    ends, starts = list(filter(_needs_gradient, outputs)), list(filter(_needs_gradient, inputs))
    if not (ends and starts and torch.is_grad_enabled()):
        return 0.0
    generator = torch.Generator().manual_seed(0)
    directions = [torch.randn(end.shape, generator=generator).to(end.dtype) for end in ends]
    gradients = torch.autograd.grad(ends, starts, directions, allow_unused=True)
    return math.hypot(*(float(gradient.to_dense().norm()) for gradient in gradients if gradient is not None))
