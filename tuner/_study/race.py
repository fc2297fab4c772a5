"""Measures the finalists again on fresh processes, dropping the slower half each round."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tuner._measure.interface import Sample
from tuner._results.result import Trial
from tuner._space.space import Space
from tuner._space.values import Settings
from tuner._study.experiment import Experiment
from tuner._study.noise import Noise
from tuner._study.thresholds import RESERVED_LAUNCHES, TIE

# Halving six finalists takes this many rounds.
_ROUNDS = 3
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
        searched = max(self.searched, statistics.fmean(self.raced) - _MOST_LUCK) if self.raced else self.searched
        return (searched / 2 + sum(self.raced)) / (0.5 + len(self.raced))


def race(experiment: Experiment, space: Space, trials: Sequence[Trial], noise: Noise) -> Finalist | None:
    finalists = [
        Finalist(trial.settings, trial.sample, trial.score, noise.series()) for trial in trials if trial.sample
    ]
    for lap in range(_ROUNDS):
        if not finalists or not experiment.has_time_for(len(finalists) + RESERVED_LAUNCHES):
            break
        experiment.observer.step(f"racing {len(finalists)} finalist(s)")
        measurements = experiment.measure_all(
            [experiment.request(space.plan(finalist.settings), space.baseline_plan) for finalist in finalists]
        )
        for finalist, measurement in zip(finalists, measurements, strict=True):
            if experiment.passes(measurement):
                finalist.raced.append(measurement.log_ratio)
        finalists = sorted((r for r in finalists if len(r.raced) > lap), key=lambda finalist: finalist.log_ratio)
        reach = 3 * noise.deviation / math.sqrt(lap + 1)
        close = [finalist for finalist in finalists if finalist.log_ratio <= finalists[0].log_ratio + reach]
        finalists = close[: max(2, math.ceil(len(finalists) / 2))]
        if len(finalists) == 1 and (lap or statistics.fmean(finalists[0].raced) < -reach):
            break
    best = min((finalist.log_ratio for finalist in finalists), default=0)
    tied = [finalist for finalist in finalists if finalist.log_ratio <= best + TIE]
    return min(tied, key=lambda finalist: (space.cores(finalist.settings), finalist.log_ratio), default=None)
