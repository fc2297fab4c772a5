"""Estimates what several settings give from one series of pairs, in which each side lacks some of them.

Such a pair says as much about each of the settings as a pair that differs in that one alone.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

# The effects are taken to lie about this far from zero, which matters only until each has been measured.
_PRIOR = 0.1
# The noise that is known beforehand counts as this many observations.
_KNOWN_FROM = 3

Names = Collection[str]


class JointEffects:
    """The logarithms of the effects are taken to add up. `deviation` is the noise of one pair."""

    def __init__(self, names: Sequence[str], deviation: float) -> None:
        self._names, self._deviation = names, deviation
        self._rows = np.zeros((0, len(names)))
        self._losses = np.zeros(0)

    def __len__(self) -> int:
        return len(self._losses)

    def add(self, loss: float, lacking: Names, reference_lacking: Names = ()) -> None:
        self._rows = np.vstack([self._rows, self._row(lacking, reference_lacking)])
        self._losses = np.append(self._losses, loss)

    def estimate(self, lacking: Names, reference_lacking: Names = ()) -> tuple[float, float]:
        """What such a pair would lose, and the standard error of that."""
        row, deviation = self._row(lacking, reference_lacking), self._noise()
        inverse = np.linalg.inv(self._rows.T @ self._rows + np.eye(len(self._names)) * (deviation / _PRIOR) ** 2)
        return float(row @ inverse @ self._rows.T @ self._losses), deviation * math.sqrt(row @ inverse @ row)

    def _row(self, lacking: Names, reference_lacking: Names) -> NDArray[np.float64]:
        return np.array([(name in lacking) - (name in reference_lacking) for name in self._names], dtype=float)

    def _noise(self) -> float:
        """What the sum leaves unexplained counts as noise too."""
        effects, _, rank, _ = np.linalg.lstsq(self._rows, self._losses, rcond=None)
        squares = float(np.sum((self._losses - self._rows @ effects) ** 2))
        return math.sqrt((_KNOWN_FROM * self._deviation**2 + squares) / (_KNOWN_FROM + len(self) - rank))
