"""Judges training over several steps from the same seed and data: the losses, the gradients and the weights' change."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tuner._worker.fast_path.check import BEYOND_ROUNDING, WrongAnswer, buffers_restored, rounded

# The third step is the first to use both updated weights and an optimizer's state that was itself updated.
STEPS = 3
# Gradients are differences of nearly equal numbers, so a lower precision may move them this many times as far.
_GRADIENT_FACTOR = 5
# However noisy the model, the whole update keeps its size within this factor, and each weight's within the next.
_WHOLE_RATIO = 1.5
_EACH_RATIO = 4
# A weight whose gradient is below this share of the typical one has, in truth, none: a bias before a batch norm.
_NEGLIGIBLE = 1e-3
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

    def error(self, tolerance: float, dtype: str, unchanged: Callable[[], AbstractContextManager[Any]]) -> float:
        """The worst relative error of a loss. Within `unchanged`, the model runs as it did before."""
        got = self._run()
        self._require_same_sizes(got)
        errors = self._errors(got)
        limits = {name: tolerance * (1 if name == "losses" or dtype == "fp32" else _GRADIENT_FACTOR) for name in errors}
        if any(not errors[name] <= limits[name] for name in errors):
            # Dropout, and batch norms over few samples, magnify any rounding. This shows by how much.
            with unchanged():
                noise = self._errors(self._run(dtype))
            for name, error in errors.items():
                if not error <= max(limits[name], BEYOND_ROUNDING * noise[name]):
                    raise WrongAnswer(
                        f"over {STEPS} steps its {name} moved {error:.2%} from fp32's, past the {limits[name]:.2%} "
                        f"that the tolerance allows; rounding alone moves them {noise[name]:.2%}"
                    )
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
            ours = got.tensors[what]
            if _norm(theirs) and not 1 / _WHOLE_RATIO < (ratio := _norm(ours) / _norm(theirs)) < _WHOLE_RATIO:
                raise WrongAnswer(f"its {what} are {ratio:.2g} times the size of fp32's")
            for name, matters, one, other in zip(self._weights, matter, ours, theirs):
                # A few numbers can cancel by chance, so they only must not vanish.
                least = _norm([other]) / _EACH_RATIO if other.numel() >= _MANY_NUMBERS else 0
                if matters and _norm([other]) and not _norm([one]) > least:
                    raise WrongAnswer(f"its {what} for {name} are {_norm([one]) / _norm([other]):.2g} times fp32's")

    def _run(self, rounding: str | None = None) -> _Run:
        weights, optimizer = list(self._weights.values()), self._optimizer
        saved, state = [weight.detach().clone() for weight in weights], copy.deepcopy(optimizer.state_dict())
        starts = [rounded(weight, rounding) for weight in saved] if rounding else saved
        losses = []
        tensors: dict[str, list[torch.Tensor]] = {}
        with torch.random.fork_rng([]), buffers_restored(self._model):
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


def _gradients(weights: list[Any]) -> list[torch.Tensor]:
    return [torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense().clone() for weight in weights]


def _assign(weights: list[Any], values: list[torch.Tensor]) -> None:
    for weight, value in zip(weights, values):
        weight.data.copy_(value)


def _norm(tensors: Sequence[torch.Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) for tensor in tensors))


def _distance(got: Sequence[torch.Tensor], want: Sequence[torch.Tensor]) -> float:
    apart = math.hypot(*(_norm([one - other]) for one, other in zip(got, want)))
    return apart / (_norm(want) or 1e-30)
