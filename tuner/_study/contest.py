"""The settings that may still win, what the model makes of them, and the comparisons that would tell more."""

import math
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
from scipy.special import ndtr

from tuner._core.statistics import SURPRISE
from tuner._measure.interface import Purpose, Sample
from tuner._results.result import Interval
from tuner._space.narrow import recipe
from tuner._space.space import SettingsKey, Space, key_of
from tuner._space.values import Settings
from tuner._study.experiment import Experiment
from tuner._study.ledger import Ledger
from tuner._study.model import Array, Model, Sides
from tuner._study.thresholds import LEAST_GAIN

# What hangs on a figure that stands alone: about one in fifty is a stall or a freak, and hides a gain of 2%.
_ON_ONE_FIGURE = 0.02 * 0.02

# Other answers are confirmed only if the search has them this far ahead of the settings that keep the answers.
_WORTH_OTHER_ANSWERS = 1.1
_ERRORS_OF_95 = 1.96

Price = Callable[[Settings], float]


class Contest:
    def __init__(
        self, experiment: Experiment, space: Space, ledger: Ledger, crashed: Iterable[Settings], *, keeps_model: bool
    ) -> None:
        """With `keeps_model`, only settings that leave the model as it is may win."""
        self._experiment, self._space, self._ledger, self._keeps_model = experiment, space, ledger, keeps_model
        self._crashed = set(map(key_of, crashed))
        self.read()

    def read(self) -> None:
        """Takes in what the ledger holds now."""
        experiment, ledger = self._experiment, self._ledger
        observations, pairs = ledger.observations(), ledger.pairs(Purpose.CHOICE)
        self.model = Model(self._space, observations)
        self.measured = {key_of(side): side for each in observations for side in (each.settings, each.reference)}
        self._runs, self._stalls = Counter[SettingsKey](), Counter[SettingsKey]()
        for each, is_stall in zip(observations, self.model.are_stalls, strict=True):
            (self._stalls if is_stall else self._runs).update((key_of(each.settings), key_of(each.reference)))
        seen = [(trial.settings, trial.sample) for trial in ledger.trials]
        seen += [(pair.settings, pair.measurement.sample) for pair in pairs]
        seen += [(pair.reference, pair.measurement.reference) for pair in pairs]
        self.samples: dict[SettingsKey, Sample] = {key_of(each): sample for each, sample in reversed(seen) if sample}
        failed = [trial.settings for trial in ledger.trials if trial.failure and not trial.failure.is_passing]
        failed += [pair.settings for pair in pairs if pair.measurement.failure]
        failed += [settings for settings, _ in experiment.crashes]
        failed += [settings for settings, sample in seen if sample and experiment.limits.broken_by(sample)]
        self._other_texts = {key_of(settings) for settings, sample in seen if sample and sample.same_text is False}
        self._out = self._crashed | set(map(key_of, failed))

    def leave_out(self, settings: Settings) -> None:
        self._crashed.add(key_of(settings))
        self._out.add(key_of(settings))

    def may_win(self, settings: Settings) -> bool:
        if self._keeps_model and self._space.plan(settings).changes_model:
            return False
        is_open = key_of(settings) not in self._out and bool(self._space.changes(settings))
        return is_open and not self._changes_answers(settings)

    def gain(self, settings: Settings) -> float:
        """By the runs that chose them, which flatter them."""
        return math.exp(-self.model.differences([settings], self._space.baseline, is_open=True).mean[0])

    def best_with_other_answers(self, exported: Settings | None) -> Settings | None:
        others = [each for key, each in self.measured.items() if key not in self._out and self._changes_answers(each)]
        best = max(others, key=self.gain, default=None)
        return (
            best if best and self.gain(best) > _WORTH_OTHER_ANSWERS * (self.gain(exported) if exported else 1) else None
        )

    def over_recipe(self, settings: Settings) -> Interval | None:
        if (beside := recipe(self._space)) is None or key_of(beside) not in self.measured:
            return None
        found = self.model.differences([settings], beside, is_open=True)
        gain, margin = math.exp(-found.mean[0]), math.exp(_ERRORS_OF_95 * math.sqrt(found.variance[0]))
        return Interval(gain, gain / margin, gain * margin)

    def ranked(self, candidates: Iterable[Settings], price: Price) -> list[Settings]:
        """Those that may win, by their time and their price. Any that gain enough to be exported come first."""
        distinct = [each for each in {key_of(each): each for each in candidates}.values() if self.may_win(each)]
        if not distinct:
            return []
        means = self.model.differences(distinct, self._space.baseline).mean
        order = np.lexsort((means + list(map(price, distinct)), means > -math.log(LEAST_GAIN)))
        return [distinct[index] for index in order]

    def chances_to_gain(self, candidates: list[Settings]) -> Array:
        """That each gains enough to be exported."""
        found = self.model.differences(candidates, self._space.baseline, is_open=True)
        return np.asarray(ndtr((-found.mean - math.log(LEAST_GAIN)) / np.sqrt(found.variance)))

    def stakes(self, incumbent: Settings, rivals: list[Settings], price: Price) -> tuple[Array, Array]:
        """What the choice stands to lose to each rival: by the noise, and by what only a run of that rival can show."""
        found, doubts = (self.model.differences(rivals, incumbent, is_open=each) for each in (False, True))
        prices = np.array(list(map(price, rivals))) - price(incumbent)
        # Settings that look better can win only once they have run.
        has_not_run = np.array([key_of(each) not in self.measured for each in rivals])
        unproved = np.maximum(0, -(found.mean + prices)) * has_not_run
        # It matters which is the best only if that gains enough to be exported.
        chances = self.chances_to_gain([incumbent, *rivals])
        # The best of many looks better than it is, which the square makes up for.
        matters = np.maximum(chances[0], chances[1:]) ** 2
        by_noise = _expected_lead(np.abs(doubts.mean + prices), doubts.variance)
        may_have_stalled = np.array(
            [self._may_have_stalled(incumbent, *each) for each in zip(rivals, found.mean, strict=True)]
        )
        on_one_figure = np.maximum(may_have_stalled, matters * self._rests_on_one_figure(incumbent))
        return by_noise * matters, unproved * matters + _ON_ONE_FIGURE * on_one_figure

    def _rests_on_one_figure(self, settings: Settings) -> bool:
        """Or on a majority of one, where their figures disagree."""
        key = key_of(settings)
        return key in self.measured and self._runs[key] - self._stalls[key] <= 1

    def _may_have_stalled(self, incumbent: Settings, rival: Settings, behind: float) -> bool:
        has_own_value = not self._space.changes(rival).items() <= incumbent.items()
        is_suspect = self._stalls[key_of(rival)] > 0 or (behind > SURPRISE and has_own_value)
        return is_suspect and self._rests_on_one_figure(rival)

    def seconds(self, pair: Sides) -> float:
        return self._ledger.pair_seconds() * sum(map(self._ledger.relative_seconds, pair)) / 2

    def _changes_answers(self, settings: Settings) -> bool:
        return self._space.changes_answers(settings, False if key_of(settings) in self._other_texts else None)


def _expected_lead(behind: Array, variance: Array) -> Array:
    """By how much something that is so far behind, give or take, is ahead on average."""
    deviation = np.sqrt(variance)
    score = behind / deviation
    return np.asarray(deviation * (np.exp(-(score**2) / 2) / math.sqrt(math.tau) - score * ndtr(-score)))
