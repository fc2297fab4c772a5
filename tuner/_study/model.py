"""What the ledger says about the time of any settings, with the error of that.

The logarithm of a time is a sum of terms: one effect for each changed setting, and a part that is the combination's
own. Most terms are about nothing, some are small and a few are large. Each measurement adds noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from tuner._core.statistics import SURPRISE
from tuner._space.space import SettingsKey, Space, key_of
from tuner._space.values import Settings, render
from tuner._study.ledger import Observation
from tuner._study.thresholds import USUAL_NOISE

Array = NDArray[np.float64]
Sides = tuple[Settings, Settings]
# The spreads of the three kinds of term, and the kinds' shares among the effects and among the own parts.
_SPREADS = np.array([0.002, 0.05, 0.5])
_SHARES = np.array([[0.85, 0.08, 0.07], [0.985, 0.005, 0.01]])
# Screening has already seen the settings that it advises do something.
_ADVISED_SHARES = np.array([0.6, 0.25, 0.15])
# The noise of one measurement. What is expected of it, and of the shares, counts as so many observations.
_NOISE, _NOISE_FROM, _SHARES_FROM = USUAL_NOISE, 2, 10
_LEAST_NOISE = 0.003
# A few figures can agree by chance, so their spread counts as larger by this, divided by their number.
_AGREE_BY_CHANCE = 8
# The spread of an effect where it is not presumed to be nothing.
_OPEN_SPREAD = 0.03
_LEAST_PRECISION = 1 / _SPREADS[-1] ** 2
_SMALL_FOR_EACH_LARGE = 5
# A stall of settings that ran only once looks like a large own part, so this share of those proves nothing.
_STALLED_SHARE = 0.05
_FITS = 10
# About so many trials in a row have one reference.
_NEIGHBOURS = 4


@dataclass(frozen=True)
class Differences:
    """How much slower each of some settings is than one reference."""

    mean: Array
    variance: Array


class _Regression:
    """Of the observations on terms that have normal priors."""

    def __init__(self, rows: Array, ratios: Array, errors: Array, means: Array, variances: Array) -> None:
        self.rows, self.errors, self.means, self.variances = rows, errors, means, variances
        self.inverse = np.linalg.inv((rows * variances) @ rows.T + np.diag(errors))
        self.weights = self.inverse @ (ratios - rows @ means)
        self.terms = means + variances * (rows.T @ self.weights)

    def covariances(self, sums: Array, others: Array) -> Array:
        scaled = sums * self.variances
        return np.asarray(
            scaled @ others.T - scaled @ self.rows.T @ self.inverse @ self.rows @ (others * self.variances).T
        )

    def of(self, sums: Array, more_variance: Array) -> Differences:
        """Each row of `sums` says which terms are added and which are taken away."""
        covariance = (sums * self.variances) @ self.rows.T
        variance = sums**2 @ self.variances - np.sum((covariance @ self.inverse) * covariance, 1) + more_variance
        return Differences(sums @ self.terms, np.maximum(variance, 1e-12))


class Model:
    def __init__(self, space: Space, observations: Sequence[Observation]) -> None:
        self._space = space
        self._terms: dict[SettingsKey, list[object]] = {}
        sides = [side for each in observations for side in (each.settings, each.reference)]
        effects = dict.fromkeys(term for side in sides for term in self._terms_of(side)[:-1])
        # The columns are the effects, then the own parts, and last the luck of the search's references.
        self._columns = {term: index for index, term in enumerate(effects | dict.fromkeys(map(key_of, sides)))}
        self._is_own = np.arange(len(self._columns)) >= len(effects)
        advised = {term for settings in space.advice or () for term in self._terms_of(settings)[:-1]}
        self._is_advised = np.array([term in advised for term in self._columns])
        self._is_trial = np.array([each.number is not None for each in observations])
        groups = np.array([-1 if each.number is None else each.number // _NEIGHBOURS for each in observations])
        luck = np.column_stack([self._is_trial, groups[:, None] == np.unique(groups[self._is_trial])])
        self._lucks = luck.shape[1]
        self._rows = np.array([self._row(each.settings) - self._row(each.reference) for each in observations])
        self._rows[:, -self._lucks :] = luck
        self._ratios = np.array([each.log_ratio for each in observations])
        stalls = self._stalls()
        self.are_stalls = stalls > 0
        self._fit, self.noise = self._fitted(stalls)
        # An effect that is taken for nothing may yet be something, which a normal approximation hides.
        fit, is_term = self._fit, np.arange(self._rows.shape[1]) < len(self._columns)
        is_own = np.append(self._is_own, np.zeros(self._lucks, bool))
        variances = np.where(is_own, fit.variances + self._own_variance, _OPEN_SPREAD**2 + fit.terms**2)
        variances = np.where(is_term, variances, fit.variances)
        self._open_fit = _Regression(self._rows, self._ratios, fit.errors, fit.means * is_own, variances)

    def differences(self, others: Sequence[Settings], reference: Settings, *, is_open: bool = False) -> Differences:
        """With `is_open`, no setting is presumed to do nothing."""
        return (self._open_fit if is_open else self._fit).of(*self._sums([(each, reference) for each in others]))

    def tells_apart(self, one: Settings, other: Settings) -> bool:
        """Whether the observations give their difference. They do not where two changes always ran together."""
        variances = np.append(np.where(self._is_own, 0.0, 1.0), np.zeros(self._lucks))
        fit = _Regression(self._rows, self._ratios, self._fit.errors, 0 * variances, variances)
        sums, _ = self._sums([(one, other)])
        return bool(fit.of(sums, np.zeros(1)).variance[0] < SURPRISE**2)

    def shares_told(self, pairs: Sequence[Sides], others: Sequence[Settings], reference: Settings) -> Array:
        """For each pair, in the rows: the share of the doubt about each difference that measuring it removes."""
        asked, questions = self._sums(pairs), self._sums([(each, reference) for each in others])
        covariances = self._open_fit.covariances(asked[0], questions[0])
        for row, (one, other) in enumerate(pairs):
            if other == reference and one in others:
                covariances[row, others.index(one)] += asked[1][row]
        measured, wanted = self._open_fit.of(*asked).variance + self.noise**2, self._open_fit.of(*questions).variance
        return np.asarray(covariances**2 / measured[:, None] / wanted)

    def _sums(self, pairs: Sequence[Sides]) -> tuple[Array, Array]:
        """The known terms of each difference, and the variance of the others."""
        sums = np.array([self._row(one) - self._row(other) for one, other in pairs])
        return sums, np.array([self._unknown_variance(*pair) for pair in pairs])

    def _terms_of(self, settings: Settings) -> list[object]:
        if (key := key_of(settings)) not in self._terms:
            self._terms[key] = [*((name, render(value)) for name, value in self._space.changes(settings).items()), key]
        return self._terms[key]

    def _row(self, settings: Settings) -> Array:
        row = np.zeros(len(self._columns) + self._lucks)
        row[[self._columns[term] for term in self._terms_of(settings) if term in self._columns]] = 1
        return row

    def _unknown_variance(self, one: Settings, other: Settings) -> float:
        """Of the terms that no observation has."""
        unknown = (set(self._terms_of(one)) ^ set(self._terms_of(other))).difference(self._columns)
        return float(sum(self._own_variance if isinstance(term, frozenset) else _SPREADS[1] ** 2 for term in unknown))

    def _fitted(self, stalls: Array) -> tuple[_Regression, float]:
        """Alternates between the terms and the noise. The search has its own, as its reference may be less steady."""
        noises, shares = np.array([_NOISE, _NOISE]), _SHARES
        precisions, pulls = np.where(self._is_own, 1 / _SPREADS[1] ** 2, _LEAST_PRECISION), np.zeros(len(self._is_own))
        for _ in range(_FITS):
            errors = noises[self._is_trial.astype(int)] ** 2 + stalls
            means = np.append(pulls / precisions, np.zeros(self._lucks))
            variances = np.append(1 / precisions, np.full(self._lucks, noises[1] ** 2 / 2))
            fit = _Regression(self._rows, self._ratios, errors, means, variances)
            of_each = np.where(self._is_advised[:, None], _ADVISED_SHARES, shares[self._is_own.astype(int)])
            chances, new_precisions, new_pulls = _normal_priors(fit, of_each)
            precisions, pulls = (precisions + new_precisions) / 2, (pulls + new_pulls) / 2
            counts = _SHARES_FROM * _SHARES + [chances[~self._is_own].sum(0), chances[self._is_own].sum(0)]
            # Small own parts hide in the noise. Where large ones are seen, there are small ones too.
            large = chances[self._is_own, 2].sum() - _STALLED_SHARE * self._is_own.sum()
            counts[1, 1] = max(counts[1, 1], _SMALL_FOR_EACH_LARGE * large)
            shares = counts / counts.sum(1, keepdims=True)
            of_search = _noise_in(fit, self._is_trial & (stalls == 0), _NOISE)
            noises = np.array([_noise_in(fit, ~self._is_trial & (stalls == 0), of_search), of_search])
        # Large own parts are rare among settings as good as those that are still asked about.
        self._own_variance = float(shares[1][:-1] @ _SPREADS[:-1] ** 2)
        return fit, float(noises[0])

    def _stalls(self) -> Array:
        """A variance for each figure that other runs of the same settings contradict, so that it counts for little."""
        free = np.append(np.where(self._is_own, 1.0, 0.0), np.zeros(self._lucks))
        stalls = np.zeros(len(self._ratios))
        for _ in range(_FITS):
            fit = _Regression(self._rows, self._ratios, _NOISE**2 + stalls, np.zeros(len(free)), free)
            misses = fit.weights / np.diag(fit.inverse)
            is_repeated = 1 / np.diag(fit.inverse) - fit.errors < SURPRISE**2
            suspicion = np.abs(fit.weights) / np.sqrt(np.diag(fit.inverse)) * (stalls == 0) * is_repeated
            if abs(misses[worst := int(suspicion.argmax())]) < SURPRISE or not suspicion[worst]:
                break
            stalls[worst] = misses[worst] ** 2
        return stalls


def _normal_priors(fit: _Regression, shares: Array) -> tuple[Array, Array, Array]:
    """One step of expectation propagation.

    For each term: the chance of each kind, and the normal prior that acts as that mix would, as its precision and
    its mean times that.
    """
    count = len(shares)
    columns = fit.rows[:, :count]
    information = np.maximum(np.sum(columns * (fit.inverse @ columns), 0), 1e-9)
    # What the observations alone say of each term.
    seen = fit.means[:count] + columns.T @ fit.weights / information
    doubt = np.maximum(1 / information - fit.variances[:count], 1e-8)
    totals = doubt[:, None] + _SPREADS**2
    chances = softmax(np.log(shares) - np.log(totals) / 2 - seen[:, None] ** 2 / totals / 2, axis=1)
    means = seen[:, None] * _SPREADS**2 / totals
    mean = np.sum(chances * means, 1)
    variance = np.sum(chances * (doubt[:, None] * _SPREADS**2 / totals + means**2), 1) - mean**2
    precisions = np.maximum(1 / variance - 1 / doubt, _LEAST_PRECISION)
    return chances, precisions, mean * (precisions + 1 / doubt) - seen / doubt


def _noise_in(fit: _Regression, chosen: NDArray[np.bool_], expected: float) -> float:
    squares, freedom = (fit.weights * fit.errors) ** 2, fit.errors * np.diag(fit.inverse)
    total, count = float(squares[chosen].sum()), max(1e-9, float(freedom[chosen].sum()))
    likely = math.sqrt((_NOISE_FROM * expected**2 + total) / (_NOISE_FROM + count))
    # Figures that agree very closely soon outweigh what was expected.
    at_most = max(_LEAST_NOISE, math.sqrt(total / count)) * (1 + _AGREE_BY_CHANCE / count)
    return min(likely, at_most)
