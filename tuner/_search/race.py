"""Measures the finalists again on fresh processes, dropping the slower half each round."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tuner._measure.interface import Sample
from tuner._search.confirm import RESERVED_LAUNCHES
from tuner._search.noise import Noise
from tuner._search.referee import Referee
from tuner._search.result import Trial
from tuner._space.space import Space
from tuner._space.values import Settings

_ROUNDS, _MOST_LUCK = 3, 0.1
TIE = 0.01


@dataclass(frozen=True)
class Runner:
    settings: Settings
    sample: Sample
    searched: float
    raced: list[float]

    @property
    def log_ratio(self) -> float:
        """The search's figure counts half, and a freak one no more than a lucky one: it is why they were picked."""
        searched = max(self.searched, statistics.fmean(self.raced) - _MOST_LUCK) if self.raced else self.searched
        return (searched / 2 + sum(self.raced)) / (0.5 + len(self.raced))


def race(referee: Referee, space: Space, finalists: Sequence[Trial], noise: Noise) -> Runner | None:
    runners = [Runner(trial.settings, trial.sample, trial.score, noise.series()) for trial in finalists if trial.sample]
    for lap in range(_ROUNDS):
        if not runners or not referee.has_time_for(len(runners) + 2 * RESERVED_LAUNCHES):
            break
        referee.observer.step(f"racing {len(runners)} finalist(s)")
        measurements = referee.measure_all(
            [referee.request(space.plan(runner.settings), space.baseline_plan) for runner in runners]
        )
        for runner, measurement in zip(runners, measurements, strict=True):
            if referee.passes(measurement):
                runner.raced.append(measurement.log_ratio)
        runners = sorted((r for r in runners if len(r.raced) > lap), key=lambda runner: runner.log_ratio)
        reach = 3 * noise.deviation / math.sqrt(lap + 1)
        close = [runner for runner in runners if runner.log_ratio <= runners[0].log_ratio + reach]
        runners = close[: max(2, math.ceil(len(runners) / 2))]
        if len(runners) == 1 and (lap or statistics.fmean(runners[0].raced) < -reach):
            break
    best = min((runner.log_ratio for runner in runners), default=0)
    tied = [runner for runner in runners if runner.log_ratio <= best + TIE]
    return min(tied, key=lambda runner: (space.cores(runner.settings), runner.log_ratio), default=None)
