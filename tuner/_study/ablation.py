"""Puts each of the winner's settings back in turn, and keeps only those that pay."""

import math
import statistics
from collections.abc import Sequence

from tuner._core.statistics import SURPRISE, disagree, usual
from tuner._results.result import Effect, Trial
from tuner._space.space import INHERITED, THREADS, SettingsKey, Space, key_of
from tuner._space.values import Settings, Value, as_number
from tuner._study.experiment import Experiment
from tuner._study.noise import Noise
from tuner._study.race import Finalist
from tuner._study.thresholds import RESERVED_LAUNCHES, TIE

# A setting that is still undecided after this many measurements matters too little to spend more on.
_MOST_REPEATS = 6
# Figures that disagree about a stall get no more than this many.
_MOST_SURPRISED = 4
# In standard errors: a loss that settles the question at once, and the margin for the other decisions.
_SURE = 3
_LIKELY = 1.5
# A setting stays if it gives at least the first, and is not dropped early while it may give the second.
_WORTHWHILE = 0.015
_VALUABLE = 0.035
# One process can keep a speed of its own, so a single measurement must clear the bar by this much more.
_ONE_PROCESS = 0.03
# That the winner gains this much by losing a setting more likely means that its run stalled.
_UNLIKELY_GAIN = 0.1
# The winner was picked partly for its luck, so a trial of the search must be this far behind it to settle a setting.
_PLAIN_LOSS = 0.12
_THREAD_COUNTS = (THREADS, "OMP_NUM_THREADS")
_LAYOUT = (THREADS, "pinned", "smt", "numa_bind")
_ONEDNN = ("isa", "onednn_cache", "onednn_fpmath", "ONEDNN_MAX_CPU_ISA")


class Ablation:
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
        self._effects: dict[str, Effect] = {}
        self._loss = 0.0
        self.settings = winner.settings
        self.out_of_time = False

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

    def _effect(self, name: str, gain: float | None = None, reason: str = "comes with the layout") -> Effect:
        return Effect(name, self.settings.get(name), self._space.baseline.get(name), gain, "" if gain else reason)

    def _put_back_minor_ones(self) -> None:
        """Most of them do nothing, which one comparison can show for all."""
        space = self._space
        minor = {
            name: space.baseline.get(name)
            for name in space.changes(self.settings)
            if name in space.axes and not space.axes[name].major and name not in _LAYOUT
        }
        simpler = space.try_resolve(self.settings | minor) if len(minor) > 1 else None
        if simpler and space.changes(simpler):
            loss, pays = self._compare(simpler, f"checking that {', '.join(minor)} pay")
            if not pays:
                self.settings, self._loss = simpler, max(0, loss)

    def _put_back(self, name: str) -> None:
        space = self._space
        axis, original = space.axes[name], space.baseline.get(name)
        if axis.fixed or (original is not None and original not in axis.values and axis.kind != "env"):
            self._effects[name] = self._effect(name, reason="as in every trial" if name == INHERITED else "set by you")
            return
        simpler = space.vary(self.settings, name, original)
        if simpler is None or simpler == self.settings or (name != THREADS and simpler.get(name) != original):
            return
        if not space.changes(simpler):
            # The confirmation makes just this comparison.
            self._effects[name] = self._effect(name, reason="")
            return
        if name in _ONEDNN and self._winner.sample.reaches_onednn is False:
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
            if smaller and not self._compare(smaller, f"trying {name}={fewer[middle]}", bar=TIE)[1]:
                self.settings, fewer = smaller, fewer[:middle]
                gain = self._effects[name].gain if name in self._effects else None
                self._effects[name] = self._effect(name, gain, reason="as fast on fewer cores")
            else:
                fewer = fewer[middle + 1 :]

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
        return SURPRISE + max(0, math.log(space.cores(winner.settings) / space.cores(simpler)))

    def _compare(self, simpler: Settings, announcement: str, bar: float | None = None) -> tuple[float, bool]:
        """How much slower the simpler settings are, and whether that is reason to refuse them.

        With `bar`, a loss above it is enough. Without, the loss must also stand out from the noise.
        """
        experiment, losses = self._experiment, self._noise.series()
        plan, winner = self._space.plan(simpler), self._space.plan(self._winner.settings)
        if key_of(simpler) in self._crashed | {key_of(settings) for settings, _ in experiment.crashes}:
            return math.inf, True
        # The search may have shown it already. A surprise there can have been a stall, so it needs a second figure.
        searched = self._searched.get(key_of(simpler), math.inf) - self._winner.log_ratio
        if max(_PLAIN_LOSS, 3 * self._noise.deviation + _ONE_PROCESS) < searched < SURPRISE:
            return searched, True
        highest = self._plausible_loss(simpler)
        while experiment.has_time_for(1 + RESERVED_LAUNCHES):
            if not losses:
                experiment.observer.step(announcement)
            # Repeats get a reference of their own, or one lucky process would make every setting look good.
            measurement = experiment.measure(experiment.request(plan, winner, fresh=bool(losses)))
            if not experiment.passes(measurement):
                return math.inf, True
            losses.append(measurement.log_ratio)
            is_surprising = disagree(losses) if losses[1:] else not -_UNLIKELY_GAIN < losses[0] < highest
            if is_surprising and len(losses) < _MOST_SURPRISED and experiment.has_time_for(1 + RESERVED_LAUNCHES):
                continue
            loss, error = statistics.fmean(usual(losses)), self._noise.deviation / math.sqrt(len(usual(losses)))
            if loss > max(_WORTHWHILE, _SURE * error) + (_ONE_PROCESS if len(losses) == 1 else 0):
                return loss, True
            is_small = loss < _WORTHWHILE and (loss + error < bar if bar else loss + _LIKELY * error < _VALUABLE)
            # One process can be as far off on the other side too, and a setting that is dropped is lost for good.
            if len(losses) > (bar is None) and is_small:
                return loss, False
            if len(losses) == _MOST_REPEATS:
                return loss, loss > (bar or max(_WORTHWHILE, _LIKELY * error))
        self.out_of_time = True
        return math.inf, True
