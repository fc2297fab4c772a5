"""Puts each of the winner's settings back in turn, and keeps only those that pay."""

import math
from collections.abc import Sequence

from tuner._core.statistics import SURPRISE, usual
from tuner._results.result import Effect, Trial
from tuner._space.space import INHERITED, THREADS, SettingsKey, Space
from tuner._space.values import Settings, Value, as_number
from tuner._study.comparison import Comparison
from tuner._study.experiment import Experiment
from tuner._study.minor_settings import MinorSettings
from tuner._study.noise import Noise
from tuner._study.race import Finalist
from tuner._study.thresholds import TIE

_THREAD_COUNTS = (THREADS, "OMP_NUM_THREADS")
_ONEDNN = ("isa", "onednn_cache", "onednn_fpmath", "ONEDNN_MAX_CPU_ISA")


class Ablation:
    def __init__(
        self,
        experiment: Experiment,
        space: Space,
        winner: Finalist,
        noise: Noise,
        crashed: set[SettingsKey],
        trials: Sequence[Trial],
    ) -> None:
        # So far the reference was the baseline, whose processes can differ far more than the winner's.
        noise = Noise(at_first=noise)
        self._comparison = Comparison(experiment, space, winner, noise, crashed, trials)
        self._experiment, self._space, self._winner, self._noise = experiment, space, winner, noise
        self._effects: dict[str, Effect] = {}
        self._baseline_threads = next(
            (t.sample.applied.get("threads") for t in trials if t.is_baseline and t.sample), None
        )
        self._loss = 0.0
        self.settings = winner.settings

    @property
    def out_of_time(self) -> bool:
        return self._comparison.out_of_time

    def run(self) -> tuple[Effect, ...]:
        space = self._space
        self._put_back_minor_ones()
        # Minor settings first: once they are gone, a major one is seldom needed only to carry them.
        order = sorted(space.axes, key=lambda name: space.axes[name].major)
        # A second pass finds what was implied by a setting that has gone since.
        for name in order * 2:
            if name in space.changes(self.settings) and name not in self._effects:
                self._put_back(name)
        if space.changes(self.settings).keys() - {INHERITED}:
            for name in _THREAD_COUNTS:
                self._shed_cores(name)
        effects = [self._effects.get(name) or self._effect(name) for name in space.changes(self.settings)]
        return tuple(sorted(effects, key=lambda effect: -(effect.gain or 0)))

    def unchecked_effects(self) -> tuple[Effect, ...]:
        """For the winner as it came, where what was left of it did not hold up."""
        settings, baseline = self._winner.settings, self._space.baseline
        return tuple(
            Effect(name, settings.get(name), baseline.get(name), reason="part of the whole gain")
            for name in self._space.changes(settings)
        )

    def _effect(self, name: str, gain: float | None = None, reason: str = "comes with the layout") -> Effect:
        return Effect(name, self.settings.get(name), self._space.baseline.get(name), gain, "" if gain else reason)

    def _put_back_minor_ones(self) -> None:
        """Most of them do nothing, which one comparison can show for all."""
        space = self._space
        minor = {
            name: space.baseline.get(name)
            for name in space.changes(self.settings)
            if space.is_minor(name) and self._may_put_back(name)
        }
        simpler = space.try_resolve(self.settings | minor) if len(minor) > 1 else None
        if not (simpler and space.changes(simpler)):
            return
        loss, pays = self._comparison.measure(simpler, f"checking that {', '.join(minor)} pay")
        if not pays:
            self.settings, self._loss = simpler, max(0, loss)
        # Among larger effects, a stall could not be told from a loss.
        elif loss < SURPRISE / 2:
            together = MinorSettings(self._experiment, space, self.settings, list(minor), self._noise.deviation)
            kept = together.sort_out(usual(self._comparison.losses))
            if kept and not self._comparison.has_crashed(kept.settings):
                self.settings, self._loss = kept.settings, max(0, kept.loss)
                self._effects |= {name: self._effect(name, gain) for name, gain in kept.gains.items()}

    def _may_put_back(self, name: str) -> bool:
        axis, original = self._space.axes[name], self._space.baseline.get(name)
        return not axis.fixed and (original is None or original in axis.values or axis.kind == "env")

    def _compare(self, simpler: Settings, announcement: str, bar: float | None = None) -> tuple[float, bool]:
        if (loss := self._comparison.shown_by_the_search(self.settings, simpler)) is not None:
            return self._loss + loss, True
        return self._comparison.measure(simpler, announcement, bar)

    def _put_back(self, name: str) -> None:
        space = self._space
        original = space.baseline.get(name)
        if not self._may_put_back(name):
            self._effects[name] = self._effect(name, reason="as in every trial" if name == INHERITED else "set by you")
            return
        simpler = space.vary(self.settings, name, original)
        if simpler is None or simpler == self.settings or (name != THREADS and simpler.get(name) != original):
            return
        if not space.changes(simpler):
            # The confirmation makes just this comparison.
            self._effects[name] = self._effect(name, reason="")
            return
        if self._changes_nothing(name):
            self.settings = simpler
            return
        loss, pays = self._compare(simpler, f"checking that {name} pays")
        frees_cores = space.cores(self.settings) < space.cores(simpler) and len(space.changes(self.settings)) > 1
        if pays:
            reason = "not checked in time" if self.out_of_time else "needed to run, or to keep to the limits"
            self._effects[name] = self._effect(name, math.exp(loss - self._loss) if loss < math.inf else None, reason)
        elif frees_cores and loss - self._loss > -TIE:
            self._effects[name] = self._effect(name, reason="as fast on fewer cores")
        else:
            self.settings, self._loss = simpler, max(0, loss)

    def _changes_nothing(self, name: str) -> bool:
        """By what the processes were seen to do, so that no noise can make it stay."""
        if name != THREADS:
            return name in _ONEDNN and self._winner.sample.reaches_onednn is False
        # Other libraries read the count too, and without it take one thread for each CPU.
        cpus = len(self._space.context.hardware.cpus)
        is_default = self._baseline_threads == str(cpus) and self.settings[THREADS] == cpus
        return is_default and not self.settings.get("pinned") and INHERITED not in self.settings

    def _shed_cores(self, name: str) -> None:
        """Bisect for the start of the plateau."""
        axis, current = self._space.axes.get(name), as_number(self.settings.get(name))
        # An opaque command may not read the count at all, so none is added for it.
        if axis is None or (current is None and not (name == THREADS and self._experiment.scenario.has_steps)):
            return
        top = current or len(self._space.context.hardware.cores)
        fewer: list[Value] = [value for value in axis.values if (as_number(value) or top) < top]
        fewer.sort(key=lambda value: as_number(value) or 0)
        while fewer:
            middle = len(fewer) // 2
            smaller = self._space.vary(self.settings, name, fewer[middle])
            if (
                smaller
                and not self._comparison.has_too_few_cores(smaller)
                and not self._compare(smaller, f"trying {name}={fewer[middle]}", bar=TIE)[1]
            ):
                self.settings, fewer = smaller, fewer[:middle]
                gain = self._effects[name].gain if name in self._effects else None
                self._effects[name] = self._effect(name, gain, reason="as fast on fewer cores")
            else:
                fewer = fewer[middle + 1 :]
