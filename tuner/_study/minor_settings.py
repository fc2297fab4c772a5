"""Finds which of the winner's minor settings pay, once they are known to give a little together."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tuner._core.statistics import SURPRISE
from tuner._space.space import Space
from tuner._space.values import Settings
from tuner._study.comparison import MOST_REPEATS, is_small, likely_pays, surely_pays
from tuner._study.experiment import Experiment
from tuner._study.joint_effects import JointEffects
from tuner._study.thresholds import RESERVED_LAUNCHES

# Each pair serves all the settings, so they can have this many more than one setting gets.
_MORE_PAIRS = 6


@dataclass(frozen=True)
class Kept:
    settings: Settings
    # Against the winner.
    loss: float
    gains: dict[str, float]


class MinorSettings:
    def __init__(
        self, experiment: Experiment, space: Space, winner: Settings, names: Sequence[str], deviation: float
    ) -> None:
        self._experiment, self._space, self._winner, self._names = experiment, space, winner, names
        self._effects = JointEffects(names, deviation)

    def sort_out(self, without_all: Sequence[float]) -> Kept | None:
        """`without_all` are the losses measured so far. None if a pair failed, or too few could be measured."""
        experiment, effects = self._experiment, self._effects
        for loss in without_all:
            effects.add(loss, self._names)
        splits = self._splits()
        for number in range(MOST_REPEATS + _MORE_PAIRS):
            if not (splits and experiment.has_time_for(1 + RESERVED_LAUNCHES)):
                break
            if not number:
                experiment.observer.step("finding which of them do")
            sides = max(splits, key=lambda split: effects.estimate(*map(self._lacking, split))[1])
            # The sides change places, so that what favours either place cancels.
            one, other = sides[::-1] if number % 2 else sides
            measurement = experiment.measure(experiment.request(*map(self._space.plan, (one, other)), fresh=True))
            if not experiment.passes(measurement):
                return None
            if abs(measurement.log_ratio) < SURPRISE:
                effects.add(measurement.log_ratio, self._lacking(one), self._lacking(other))
            estimates = [self._estimate(self._winner, name) for name in self._names]
            if self._is_determined(without_all) and all(surely_pays(*each) or is_small(*each) for each in estimates):
                break
        return self._kept() if self._is_determined(without_all) else None

    def _is_determined(self, without_all: Sequence[float]) -> bool:
        return len(self._effects) - len(without_all) >= len(self._names)

    def _splits(self) -> list[tuple[Settings, Settings]]:
        """Every way to share the settings out between two sides. Those that others depend on may stay in both."""
        winner, names = self._winner, set(self._names)
        needed = {name for name in names if self._lacking(self._without(winner, [name]) or winner) != [name]}
        sides = (
            (self._without(winner, own), self._without(winner, names - set(own) - stay))
            for stay in ([set(), needed] if needed else [set()])
            for count in range(len(names))
            for own in itertools.combinations(self._names, count)
        )
        return [(one, other) for one, other in sides if one and other and one != other]

    def _kept(self) -> Kept:
        settings = self._winner
        while idle := [name for name in self._left(settings) if self._may_go(settings, name)]:
            weakest = min(idle, key=lambda name: self._estimate(settings, name))
            settings = self._without(settings, [weakest]) or settings
        gains = {name: math.exp(self._estimate(settings, name)[0]) for name in self._left(settings)}
        return Kept(settings, self._effects.estimate(self._lacking(settings))[0], gains)

    def _may_go(self, settings: Settings, name: str) -> bool:
        """It must be no loss, either alone or with those that have gone before it."""
        if (simpler := self._without(settings, [name])) is None:
            return False
        together = self._effects.estimate(self._lacking(simpler))
        return not (likely_pays(*self._estimate(settings, name)) or likely_pays(*together))

    def _estimate(self, settings: Settings, name: str) -> tuple[float, float]:
        """For putting it back, with the settings that depend on it."""
        simpler, lacking = self._without(settings, [name]), self._lacking(settings)
        return self._effects.estimate(self._lacking(simpler) if simpler else [*lacking, name], lacking)

    def _without(self, settings: Settings, names: Collection[str]) -> Settings | None:
        return self._space.try_resolve(settings | {name: self._space.baseline.get(name) for name in names})

    def _lacking(self, settings: Settings) -> list[str]:
        return [name for name in self._names if settings.get(name) != self._winner.get(name)]

    def _left(self, settings: Settings) -> list[str]:
        return [name for name in self._names if name not in self._lacking(settings)]
