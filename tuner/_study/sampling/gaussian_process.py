"""A Gaussian process over settings.

Optuna's TPE treats settings apart, repeats itself and learns nothing from failures, and its GPSampler imports torch.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve
from scipy.special import ndtr

from tuner._space.space import INSTANCES, THREADS, Axis, Space
from tuner._space.values import Settings, Value, as_number, render
from tuner._study.sampling.history import History, Observation

Array = NDArray[np.float64]
# Each fit goes on from the one before, so a few steps of Adam keep up with one more trial.
_FIT_STEPS = 12
_LEARNING_RATE = 0.15
# Of the weights' logarithms: tens of trials say little about dozens of weights.
_PRIOR_SPREAD = 1.2
# The fit is cubic in the trials, so a long study keeps its best and its latest.
_BEST_KEPT = 70
_LATEST_KEPT = 30
# Costs within this much of the best keep their spacing; those far above it are squeezed together.
_NEAR = 0.15


class _Features:
    """Ordered settings become positions from 0 to 1. Others get a category for each comma-separated part."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._axes = space.searched
        self._parts = {axis.name: min(3, max(render(v).count(",") for v in axis.values) + 1) for axis in self._axes}
        self._codes: dict[str, int] = {}
        self._encoded: dict[tuple[str, str], list[float]] = {}
        self._sub_axes = {axis.name: self._split(axis) for axis in self._axes}
        columns = [sub for axis in self._axes for sub in self._sub_axes[axis.name]]
        # How much of the machine is used matters more than either count alone.
        self._has_load = {INSTANCES, THREADS} <= {axis.name for axis in self._axes}
        self.ordered = np.array([bool(sub.numbers) for sub in columns] + [True] * self._has_load)
        self.major = np.array([sub.major for sub in columns] + [True] * self._has_load)

    def encode(self, rows: Sequence[Settings]) -> Array:
        cores = len(self._space.context.hardware.cores)
        return np.array(
            [
                [x for axis in self._axes for x in self._encode(axis, row.get(axis.name))]
                + ([min(1.0, self._space.cores(row) / cores)] if self._has_load else [])
                for row in rows
            ],
            dtype=float,
        )

    def distances(self, left: Array, right: Array) -> Array:
        """One matrix for each feature."""
        gaps = np.abs(left.T[:, :, None] - right.T[:, None, :])
        np.minimum(gaps, 1, out=gaps)
        gaps[self.ordered] *= np.sqrt(gaps[self.ordered])
        return gaps

    def _split(self, axis: Axis) -> list[Axis]:
        parts = zip(*(self._pieces(axis, value) for value in axis.values), strict=True)
        return [Axis(axis.name, axis.kind, tuple(dict.fromkeys(values)), major=axis.major) for values in parts]

    def _pieces(self, axis: Axis, value: Value) -> list[Value]:
        count = self._parts[axis.name]
        pieces: list[Value] = [] if value is None else list(render(value).split(",", count - 1))
        return pieces + [None] * (count - len(pieces))

    def _encode(self, axis: Axis, value: Value) -> list[float]:
        key = axis.name, render(value)
        if key not in self._encoded:
            pieces = zip(self._sub_axes[axis.name], self._pieces(axis, value), strict=True)
            self._encoded[key] = [self._position(sub, piece) for sub, piece in pieces]
        return self._encoded[key]

    def _position(self, axis: Axis, value: Value) -> float:
        if not axis.numbers:
            return self._codes.setdefault(render(value), len(self._codes))
        number = as_number(value)
        if number is not None:
            return float(np.interp(number, axis.numbers, np.linspace(0, 1, len(axis.numbers))))
        # Left alone, threads fill the machine and one instance spans it. Any other default is unlike every number.
        return {THREADS: 1.0, INSTANCES: -0.15}.get(axis.name, -1.0)


class GaussianProcess:
    """The kernel is one term for each feature alone plus one for all of them together, with fitted weights."""

    def __init__(self, space: Space) -> None:
        self._features = _Features(space)
        relevance = np.where(self._features.major, 1.0, 0.1)
        share = relevance / max(relevance.sum(), 1)
        rates = 2.5 * share * np.where(self._features.ordered, 3.0, 1.0)
        self._prior = np.log(np.concatenate([rates, 0.5 * share, [0.5, 0.02]]))
        self._parameters = self._prior.copy()
        self._size = len(relevance)

    def rank(self, history: History, prior: Sequence[Observation]) -> list[Observation]:
        """Fit the model, and order the trials that may win by its estimate of them."""
        by_score = sorted(history.finished, key=lambda each: each.score)
        kept = by_score[:_BEST_KEPT] + sorted(by_score[_BEST_KEPT:], key=lambda each: each.number)[-_LATEST_KEPT:]
        rows, scores = [each.settings for each in kept], [each.score for each in kept]
        # Running trials count as middling, which steers parallel ones apart.
        middling = [by_score[len(by_score) // 2].score] * len(history.running)
        known = [*rows, *history.running, *(each.settings for each in prior)]
        self._fit(known, [*scores, *middling, *(each.score for each in prior)])
        return [kept[index] for index in np.argsort(self._predict(rows)[0]) if kept[index].score < math.inf]

    def _fit(self, rows: Sequence[Settings], scores: Sequence[float]) -> None:
        """An infinite score, that of a failure, counts as worse than any seen."""
        costs = np.array(scores)
        finite = np.isfinite(costs)
        if finite.any():
            costs[~finite] = costs[finite].max() + _NEAR
        else:
            costs[:] = 0
        warped = np.log1p((costs - costs.min()) / _NEAR)
        targets = (warped - warped.mean()) / max(warped.std(), 1e-3)
        self._seen = self._features.encode(rows)
        distances = self._features.distances(self._seen, self._seen)
        alone = np.exp(-3 * distances)
        identity = np.eye(len(rows))
        momentum, spread = np.zeros_like(self._prior), np.zeros_like(self._prior)
        for step in range(1, _FIT_STEPS + 2):
            rates, weights, _, noise = self._unpacked()
            together, kernel = self._kernel(distances, alone)
            self._inverse = cho_solve(cho_factor(kernel + (noise + 1e-4) * identity), identity)
            self._alpha = self._inverse @ targets
            if step > _FIT_STEPS:
                break
            # The gradient of the log posterior, followed by Adam.
            slack = 0.5 * (np.outer(self._alpha, self._alpha) - self._inverse)
            gradient = np.concatenate(
                [
                    -rates * np.tensordot(distances, slack * together),
                    weights * np.tensordot(alone, slack),
                    [np.sum(slack * together), noise * np.trace(slack)],
                ]
            )
            gradient -= (self._parameters - self._prior) / _PRIOR_SPREAD**2
            momentum, spread = 0.7 * momentum + 0.3 * gradient, 0.9 * spread + 0.1 * gradient**2
            self._parameters += _LEARNING_RATE * momentum / (np.sqrt(spread / (1 - 0.9**step)) + 0.1)

    def improvements(self, rows: Sequence[Settings], leaders: Sequence[Observation]) -> Array:
        """What each is expected to gain over the best of the leaders."""
        mean, deviation = self._predict(rows)
        best = self._predict([each.settings for each in leaders])[0].min() if leaders else mean.min()
        lead = (best - mean) / deviation
        return np.asarray(deviation * (lead * ndtr(lead) + np.exp(-(lead**2) / 2) / np.sqrt(2 * np.pi)))

    def _predict(self, rows: Sequence[Settings]) -> tuple[Array, Array]:
        """The mean, lower being better, and the standard deviation."""
        distances = self._features.distances(self._features.encode(rows), self._seen)
        _, cross = self._kernel(distances, np.exp(-3 * distances))
        _, weights, joint, _ = self._unpacked()
        mean = cross @ self._alpha
        variance = joint + weights.sum() + 1 - np.sum(cross @ self._inverse * cross, axis=1)
        return mean, np.sqrt(np.maximum(variance, 1e-9))

    def _unpacked(self) -> tuple[Array, Array, float, float]:
        values = np.exp(self._parameters)
        return values[: self._size], values[self._size : -2], values[-2], values[-1]

    def _kernel(self, distances: Array, alone: Array) -> tuple[Array, Array]:
        rates, weights, joint, _ = self._unpacked()
        together = joint * np.exp(-np.tensordot(rates, distances, 1))
        return together, together + np.tensordot(weights, alone, 1) + 1
