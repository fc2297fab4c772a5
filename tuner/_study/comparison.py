"""Measures simpler settings beside the race's winner, until it is clear whether they lose anything."""

import math
import statistics
from collections.abc import Sequence

from tuner._core.statistics import SURPRISE, disagree, usual
from tuner._results.result import Trial
from tuner._space.catalog.model import model_of
from tuner._space.space import SettingsKey, Space, key_of
from tuner._space.values import Settings
from tuner._study.experiment import Experiment
from tuner._study.noise import Noise
from tuner._study.race import Finalist
from tuner._study.thresholds import CLEAR_LEAD, RESERVED_LAUNCHES

# A setting that is still undecided after this many measurements matters too little to spend more on.
MOST_REPEATS = 6
# Figures that disagree about a stall get no more than this many.
_MOST_SURPRISED = 4
# So many figures that put the winner far behind are taken for its stalls, since it has raced well before.
_MOST_STALLS = 2
# In standard errors: a loss that settles the question at once, and the margin for the other decisions.
_SURE = 3
_LIKELY = 1.5
# A setting stays if it gives at least the first, and is not dropped early while it may give the second.
_WORTHWHILE = 0.015
_VALUABLE = 0.035
# With this standard error, a close call lies so near the bar that either answer is about as good.
_PRECISE = _WORTHWHILE / _LIKELY
# One process can keep a speed of its own, so a single measurement must clear the bar by this much more.
_ONE_PROCESS = 0.03
# That the winner gains this much by losing a setting more likely means that its run stalled.
_UNLIKELY_GAIN = 0.1
# The winner was picked partly for its luck, so a trial of the search must be this far behind it to settle a setting.
_PLAIN_LOSS = 0.12


def surely_pays(loss: float, error: float) -> bool:
    return loss > max(_WORTHWHILE, _SURE * error)


def likely_pays(loss: float, error: float) -> bool:
    return loss > max(_WORTHWHILE, _LIKELY * error)


def is_small(loss: float, error: float) -> bool:
    return loss < _WORTHWHILE and loss + _LIKELY * error < _VALUABLE


class Comparison:
    """Every change is measured against the winner as it came, so that small losses cannot add up unseen."""

    def __init__(
        self,
        experiment: Experiment,
        space: Space,
        winner: Finalist,
        noise: Noise,
        crashed: set[SettingsKey],
        trials: Sequence[Trial],
    ) -> None:
        self._searched = {key_of(trial.settings): trial.score for trial in trials}
        self._crashed, self._trials = crashed, trials
        self._experiment, self._space, self._winner, self._noise = experiment, space, winner, noise
        # The latest comparison's figures.
        self.losses: list[float] = []
        self.out_of_time = False

    def has_crashed(self, settings: Settings) -> bool:
        return key_of(settings) in self._crashed | {key_of(each) for each, _ in self._experiment.crashes}

    def shown_by_the_search(self, settings: Settings, simpler: Settings) -> float | None:
        """A plain loss that two of its trials show: one like the winner, and the same one made simpler in this way."""
        space, winner = self._space, self._winner
        change = {name: simpler.get(name) for name in settings | simpler if settings.get(name) != simpler.get(name)}
        alike = [(settings, winner.log_ratio)] + [
            (trial.settings, trial.score)
            for trial in self._trials
            if trial.score < winner.log_ratio + CLEAR_LEAD and space.are_alike(trial.settings, settings)
        ]
        losses = [
            self._searched[key] - score
            for each, score in alike
            if all(each.get(name) == settings.get(name) for name in change)
            and (other := space.try_resolve(each | change))
            and (key := key_of(other)) in self._searched
        ]
        # A greater loss can have been a stall, so it needs a second figure.
        least, most = max(_PLAIN_LOSS, _SURE * self._noise.deviation + _ONE_PROCESS), self._explained_loss(simpler)
        return statistics.median(losses) if losses and least < min(losses) < most else None

    def has_too_few_cores(self, smaller: Settings) -> bool:
        """Whether the search ran on so many more than once, each time far behind that model's best."""
        space, ran = self._space, [trial for trial in self._trials if trial.score < math.inf]
        gaps = [
            trial.score - min(each.score for each in ran if model_of(each.settings) == model_of(trial.settings))
            for trial in ran
            if space.cores(trial.settings) == space.cores(smaller)
        ]
        return len(gaps) > 1 and min(gaps) > SURPRISE

    def measure(self, simpler: Settings, announcement: str, bar: float | None = None) -> tuple[float, bool]:
        """How much slower the simpler settings are, and whether that is reason to refuse them.

        With `bar`, a loss above it is enough. Without, the loss must also stand out from the noise.
        """
        experiment = self._experiment
        losses = self.losses = self._noise.series()
        plan, winner = self._space.plan(simpler), self._space.plan(self._winner.settings)
        if self.has_crashed(simpler):
            return math.inf, True
        highest, stalls = self._plausible_loss(simpler), 0
        while experiment.has_time_for(1 + RESERVED_LAUNCHES):
            if not (is_repeat := bool(losses or stalls)):
                experiment.observer.step(announcement)
            # Repeats get a reference of their own, or one lucky process would make every setting look good.
            measurement = experiment.measure(experiment.request(plan, winner, fresh=is_repeat))
            if not experiment.passes(measurement):
                return math.inf, True
            if measurement.log_ratio < -SURPRISE and stalls < _MOST_STALLS:
                stalls += 1
                continue
            losses.append(measurement.log_ratio)
            is_surprising = disagree(losses) if losses[1:] else not -_UNLIKELY_GAIN < losses[0] < highest
            if is_surprising and len(losses) < _MOST_SURPRISED and experiment.has_time_for(1 + RESERVED_LAUNCHES):
                continue
            loss, error = statistics.fmean(usual(losses)), self._noise.deviation / math.sqrt(len(usual(losses)))
            if surely_pays(loss - _ONE_PROCESS * (len(losses) == 1), error):
                return loss, True
            # One process can be as far off on the other side too, and a setting that is dropped is lost for good.
            if len(losses) > (bar is None) and (loss + error < bar if bar else is_small(loss, error)):
                return loss, False
            if len(losses) == MOST_REPEATS or (losses[1:] and error <= _PRECISE):
                return loss, loss > bar if bar else likely_pays(loss, error)
        self.out_of_time = True
        return math.inf, True

    def _explained_loss(self, simpler: Settings) -> float:
        return SURPRISE + max(0, math.log(self._space.cores(self._winner.settings) / self._space.cores(simpler)))

    def _plausible_loss(self, simpler: Settings) -> float:
        """A greater loss may be a stall. Fewer cores explain one, and so do slow trials of the same major settings."""
        space, winner = self._space, self._winner
        alike = [
            trial.score
            for trial in self._trials
            if all(trial.settings.get(name) == simpler.get(name) for name, axis in space.axes.items() if axis.major)
        ]
        if SURPRISE <= self._searched.get(key_of(simpler), min(alike, default=math.inf)) - winner.log_ratio < math.inf:
            return math.inf
        # Where no trial has done well without the setting, the whole gain may hang on it.
        lost = [name for name in space.changes(winner.settings) if simpler.get(name) != winner.settings.get(name)]
        without = [t.score for t in self._trials if all(t.settings.get(name) == simpler.get(name) for name in lost)]
        is_needed = len(without) > 1 and min(without) > winner.log_ratio + _PLAIN_LOSS
        return max(self._explained_loss(simpler), (_PLAIN_LOSS - winner.log_ratio) * is_needed)
