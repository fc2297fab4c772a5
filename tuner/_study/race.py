"""Measures the finalists again on fresh processes, dropping the slower half each round."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tuner._core.statistics import disagree, surprises
from tuner._measure.interface import Sample
from tuner._results.result import Trial
from tuner._space.space import Space
from tuner._space.values import Settings
from tuner._study.experiment import Experiment
from tuner._study.finalists import with_handicap
from tuner._study.noise import Noise
from tuner._study.thresholds import RESERVED_LAUNCHES, TIE

# Halving the finalists takes this many rounds.
_ROUNDS = 3
# Figures that disagree get this many more, of which one may stall in its turn.
_MOST_REPEATS = 2
# A search figure that beats the raced ones by more than this was a freak, not noise.
_MOST_LUCK = 0.1


@dataclass(frozen=True)
class Finalist:
    settings: Settings
    sample: Sample
    searched: float
    raced: list[float]

    @property
    def log_ratio(self) -> float:
        """The search's figure counts half, and a freak one no more than a lucky one: it is why they were picked."""
        odd_search, *odd = surprises([self.searched, *self.raced])
        raced = [value for value, is_odd in zip(self.raced, odd, strict=True) if not is_odd]
        if odd_search or not raced:
            return statistics.fmean(raced or [self.searched])
        return (max(self.searched, statistics.fmean(raced) - _MOST_LUCK) / 2 + sum(raced)) / (0.5 + len(raced))


def race(experiment: Experiment, space: Space, trials: Sequence[Trial], noise: Noise) -> Finalist | None:
    finalists = [
        Finalist(trial.settings, trial.sample, trial.score, noise.series()) for trial in trials if trial.sample
    ]

    def standing(finalist: Finalist) -> float:
        return with_handicap(space, finalist.settings, finalist.log_ratio)

    for lap in range(_ROUNDS):
        if not finalists or not experiment.has_time_for(len(finalists) + RESERVED_LAUNCHES):
            break
        which = f"{len(finalists)} best trials" if finalists[1:] else "best trial"
        experiment.observer.step(f"measuring the {which} again, round {lap + 1}")
        out = _run(experiment, space, finalists)
        for _ in range(_MOST_REPEATS):
            doubtful = [each for each in finalists if each not in out and disagree([each.searched, *each.raced])]
            out += _run(experiment, space, doubtful)
        finalists = sorted((each for each in finalists if each not in out), key=standing)
        error = noise.deviation / math.sqrt(lap + 1)
        reach = 3 * error
        close = [finalist for finalist in finalists if standing(finalist) <= standing(finalists[0]) + reach]
        finalists = close[: max(2, math.ceil(len(finalists) / 2))]
        # The ablation measures the minor settings better than more rounds would.
        is_settled = all(space.are_alike(each.settings, finalists[0].settings) for each in finalists)
        # Nor does a third round help if the runner-up is unlikely to be more than a tie ahead.
        is_settled = is_settled or bool(lap and standing(finalists[1]) - standing(finalists[0]) > error - TIE)
        if finalists and is_settled and (lap or abs(finalists[0].log_ratio) > reach):
            break
    tied = [each for each in finalists if each.log_ratio <= min(finalists, key=standing).log_ratio + TIE]

    def simplicity(finalist: Finalist) -> tuple[float, ...]:
        return space.cores(finalist.settings), len(space.changes(finalist.settings)), finalist.log_ratio

    return min(tied, key=simplicity, default=None)


def _run(experiment: Experiment, space: Space, finalists: list[Finalist]) -> list[Finalist]:
    """Measures each once more, and returns those that failed or broke a limit."""
    requests = [experiment.request(space.plan(finalist.settings), space.baseline_plan) for finalist in finalists]
    out = []
    for finalist, measurement in zip(finalists, experiment.measure_all(requests), strict=True):
        if experiment.passes(measurement):
            finalist.raced.append(measurement.log_ratio)
        else:
            out.append(finalist)
    return out
