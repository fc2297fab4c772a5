"""Judges training over several steps from the same seed and data: the losses, the gradients and the weights' change."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tuner._runtime.base import judge
from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.fast_path.extra_run import BEYOND_ROUNDING, rounded

# The third step is the first to use both updated weights and an optimizer's state that was itself updated.
STEPS = 3
# Gradients are differences of nearly equal numbers, so a lower precision may move them this many times as far.
_GRADIENT_FACTOR = 5
# A weight whose gradient is below this share of the typical one has, in truth, none: a bias before a batch norm.
_NEGLIGIBLE = 1e-3
# Fewer numbers than this can cancel by chance.
_MANY_NUMBERS = 16


@dataclass(frozen=True)
class _Run:
    losses: list[float]
    # By what they are, with one tensor for each weight.
    tensors: dict[str, list[torch.Tensor]]


class TrainingGate:
    """Create it before the model is changed. Each run starts from the same weights and state, and puts them back."""

    def __init__(
        self, model: Module, optimizer: Optimizer, step: Callable[[Any], torch.Tensor], batches: Sequence[Any]
    ) -> None:
        self._model, self._optimizer, self._step = model, optimizer, step
        self._batches = [batches[index % len(batches)] for index in range(STEPS)]
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._expected = self._run()

    def error(self, tolerance: Tolerance, dtype: str, unchanged: Callable[[], AbstractContextManager[Any]]) -> float:
        """The worst relative error of a loss. Within `unchanged`, the model runs as it did before."""
        got = self._run()
        self._require_same_sizes(got)
        errors = self._errors(got)
        limits = {
            name: tolerance.limit * (1 if name == "losses" or dtype == "fp32" else _GRADIENT_FACTOR) for name in errors
        }
        if any(not errors[name] <= limits[name] for name in errors):
            # Dropout, and batch norms over few samples, magnify any rounding. This shows by how much.
            with unchanged():
                noise = self._errors(self._run(dtype))
            for name, error in errors.items():
                allowed = Tolerance(max(limits[name], BEYOND_ROUNDING * noise[name]), is_lossy=True)
                judge.require_within(error, allowed, f"over {STEPS} steps, its {name}")
        return errors["losses"]

    def _errors(self, got: _Run) -> dict[str, float]:
        want = self._expected
        losses = [abs(a - b) / (abs(b) or 1) for a, b in zip(got.losses, want.losses)]
        return {
            "losses": math.inf if any(map(math.isnan, losses)) else max(losses),
            **{name: _distance(got.tensors[name], tensors) for name, tensors in want.tensors.items()},
        }

    def _require_same_sizes(self, got: _Run) -> None:
        first = self._expected.tensors["gradients"]
        typical = _norm(first) / math.sqrt(sum(each.numel() for each in first) or 1)
        matter = [_norm([each]) > _NEGLIGIBLE * typical * math.sqrt(each.numel()) for each in first]
        for what, theirs in self._expected.tensors.items():
            sizes = [[_norm([each]) for each in own] for own in (got.tensors[what], theirs)]
            # A few numbers only must not be all zero.
            counted = [
                matters and size > 0 and (each.numel() >= _MANY_NUMBERS or not ours)
                for matters, ours, size, each in zip(matter, *sizes, theirs)
            ]
            judge.require_same_sizes(sizes[0], sizes[1], counted, f"its {what}")

    def _run(self, rounding: str | None = None) -> _Run:
        weights, optimizer = list(self._weights.values()), self._optimizer
        saved, state = [weight.detach().clone() for weight in weights], copy.deepcopy(optimizer.state_dict())
        starts = [rounded(weight, rounding) for weight in saved] if rounding else saved
        losses = []
        tensors: dict[str, list[torch.Tensor]] = {}
        with torch.random.fork_rng([]), _buffers_restored(self._model):
            _assign(weights, starts)
            torch.manual_seed(1 if rounding else 0)
            for batch in self._batches:
                losses.append(float(self._step(batch).detach()))
                tensors = tensors or {"gradients": _gradients(weights)}
            tensors["weight changes"] = [weight.detach() - start for weight, start in zip(weights, starts)]
            # A few steps move the weights too little to show that a backend still computes with the first ones.
            _assign(weights, [start / 2 for start in starts])
            self._step(self._batches[0])
            tensors["gradients at other weights"] = _gradients(weights)
        _assign(weights, saved)
        optimizer.load_state_dict(state)
        return _Run(losses, tensors)


@contextmanager
def _buffers_restored(model: Module) -> Iterator[None]:
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        _assign([buffer for buffer, _ in saved], [value for _, value in saved])


def _gradients(weights: list[Any]) -> list[torch.Tensor]:
    return [torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense().clone() for weight in weights]


def _assign(weights: list[Any], values: list[torch.Tensor]) -> None:
    for weight, value in zip(weights, values):
        weight.data.copy_(value)


def _norm(tensors: Sequence[torch.Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) for tensor in tensors))


def _distance(got: Sequence[torch.Tensor], want: Sequence[torch.Tensor]) -> float:
    return judge.whole_error(*(torch.cat([each.reshape(-1) for each in own]) for own in (got, want)))
