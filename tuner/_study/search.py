"""The search proper: ask Optuna, measure, and tell it, until the trials or the time are used up."""

import math
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from tuner._core.errors import InputError, TuneError
from tuner._core.failures import Cause
from tuner._measure.interface import Measurement, Request
from tuner._results.result import Trial
from tuner._space.narrow import recipe
from tuner._space.space import Space, key_of
from tuner._space.values import Settings
from tuner._storage.store import Store
from tuner._storage.winners import Winners
from tuner._study.estimates import CLEAR_GAIN, finals_seconds, seconds_alone, trials_until_settled, typical_seconds
from tuner._study.experiment import Experiment
from tuner._study.ledger import Ledger
from tuner._study.sampling.candidates import distinct
from tuner._study.sampling.enqueued import enqueued_settings
from tuner._study.sampling.first_guesses import needed_trials
from tuner._study.sampling.space_sampler import SpaceSampler
from tuner._study.thresholds import share_in_group

# A trial that is surely this much behind the best cannot become a finalist, so it is stopped.
_CLEARLY_WORSE = 1.06
# The best single figure may be this much luck.
_MOST_LUCK = 1.1
# Of --timeout, the search leaves the finals what they need, but no more than this share.
_FINALS_SHARE = 0.6
# One thread waits for each Dask worker.
_MOST_WORKERS = 1024
_RECIPE_AFTER = 2
# Compiling can take all of a short study, so an earlier winner that compiles waits for the usual advice.
_COMPILING_AFTER = 3


@dataclass(frozen=True)
class _Asked:
    trial: optuna.Trial
    settings: Settings


class Search:
    def __init__(
        self,
        experiment: Experiment,
        space: Space,
        store: Store,
        ledger: Ledger,
        sampler_for: Callable[[Space], SpaceSampler],
        total: int,
        *,
        stops_by_itself: bool,
    ) -> None:
        self._stops_by_itself = stops_by_itself
        self._earlier_winners: list[Settings] = []
        self._experiment, self._store, self._sampler_for, self._total = experiment, store, sampler_for, total
        self._space, self._recipe = space, recipe(space)
        self._running: dict[Future[Measurement], _Asked] = {}
        # Asked for, and to be measured together in this thread, so that a signal interrupts them.
        self._group: list[_Asked] = []
        self._budget, self._most_for_finals = experiment.budget, _FINALS_SHARE * experiment.budget.limit
        self.trials = ledger.trials
        self.out_of_time = False
        self.first_guesses = needed_trials(space)
        store.study.sampler = self._sampler = sampler_for(space)
        self._narrow()

    @property
    def wanted(self) -> int:
        """The number of trials at which the search ends, as things stand."""
        return (
            min(self._total, trials_until_settled(self._space, self.trials)) if self._stops_by_itself else self._total
        )

    def run(self) -> None:
        experiment = self._experiment
        if (everything := self._sampler.candidates.everything) is not None:
            self._total = min(self._total, len(distinct([self._space.baseline, self._recipe, *everything])))
        experiment.observer.begin(self._space.baseline, len(self.trials), self.wanted)
        experiment.durations += [seconds_alone(trial) for trial in self.trials if trial.sample]
        pool = ThreadPoolExecutor(_MOST_WORKERS)
        try:
            while True:
                if asked := self._next():
                    self._start(asked, pool)
                elif self._group:
                    self._measure_group()
                elif self._running:
                    for future in wait(self._running, return_when=FIRST_COMPLETED).done:
                        self._finish(self._running.pop(future), future.result())
                else:
                    break
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _narrow(self) -> None:
        """The baseline's trial shows which settings cannot matter to the model."""
        if self.trials and (sample := self.trials[0].sample) and sample.survey and not self._space.survey:
            narrowed = self._space.after(sample.survey)
            for out in narrowed.left_out[len(self._space.left_out) :]:
                self._experiment.observer.detail(str(out))
            self._store.study.sampler = self._sampler = self._sampler_for(narrowed)
        if self.trials and self._store.folder:
            self._earlier_winners = Winners(self._sampler.space, self.trials[0]).in_this_space()

    def _next(self) -> _Asked | None:
        store, experiment = self._store, self._experiment
        # The baseline goes first and alone: if it fails, nothing else is worth starting.
        if not self.trials:
            return None if self._running or self._group else _Asked(store.add_trial(), self._space.baseline)
        while self._has_room() and (store.has_enqueued() or self._wants_more()):
            if not self._has_time_for_one_more():
                self.out_of_time = not self._group
                return None
            if self._wants_more() and (earlier := self._earlier_winner()):
                return _Asked(store.add_trial(), earlier)
            if self._recipe and self._is_the_recipes_turn() and self._wants_more():
                return _Asked(store.add_trial(), self._recipe)
            trial = store.ask()
            try:
                return _Asked(trial, self._settings_for(trial))
            except InputError as error:
                reason = str(error).replace("\n", " ")
                store.discard_trial(trial.number, f"{Cause.UNFIT}: {reason}")
                experiment.observer.notice(f"Enqueued trial {trial.number} cannot run: {reason}")
        return None

    def _has_time_for_one_more(self) -> bool:
        """The best screened settings are tried however little is left, and with no --timeout all the first guesses."""
        needed = self.first_guesses if self._budget.is_usual else 2 if self._space.advice else 0
        if len(self._started()) < needed:
            return not self._budget.is_over
        # A small gain is worth its many pairs only once the search has had its chance at a larger one.
        has_time = self._budget.can_spare if self._best_gain > CLEAR_GAIN else self._budget.allows
        return has_time(self._experiment.launch_seconds * (1 + len(self._group)) + self._kept_for_finals())

    @property
    def _best_gain(self) -> float:
        return math.exp(-min([0, *(each.score for each in self.trials[1:] if not each.changes_answers)]))

    def _has_room(self) -> bool:
        if not self._group:
            return len(self._running) < self._experiment.measurer.slots
        # Until one trial has run or been screened, nothing says how much of --timeout the finals need.
        is_known = len(self.trials) > 1 or self._space.advice is not None
        may_grow = is_known and len(self._group) < self._experiment.group_size
        waits = self._compiles_anew(self._group[-1].settings)
        return may_grow and not waits and self._store.call(lambda: self._sampler.can_choose_now(self._store.study))

    def _compiles_anew(self, settings: Settings) -> bool:
        """That takes minutes, so the next choice waits for its result."""
        compilation = self._space.plan(settings).compilation
        done = (self._space.plan(trial.settings).compilation for trial in self.trials if trial.sample)
        return compilation is not None and compilation not in done

    def _earlier_winner(self) -> Settings | None:
        started = self._started()
        may_compile = len(started) >= min(_COMPILING_AFTER, self._total - 1)
        is_their_turn = len(started) > len(self._space.advice or ())
        untried = distinct(self._earlier_winners if is_their_turn else (), set(map(key_of, started)))
        return next((each for each in untried if may_compile or not self._space.plan(each).backend.compiles), None)

    def _is_the_recipes_turn(self) -> bool:
        started = self._started()
        # For a program it holds only the host's settings, so a short study gains more from the usual advice.
        place = min(_RECIPE_AFTER, self._total - 1) if self._space.context.hooked else 0
        if (advice := self._space.advice) is not None:
            # However short the study, the best screened settings come first.
            place = max(min(self.first_guesses, self._total - 1), 2 * bool(advice))
        return key_of(self._recipe or {}) not in map(key_of, started) and len(started) >= place

    def _started(self) -> list[Settings]:
        return [each.settings for each in self.trials] + [
            each.settings for each in (*self._running.values(), *self._group)
        ]

    def _wants_more(self) -> bool:
        started = self._started()
        if len(started) >= self.wanted or self._sampler.is_done:
            return False
        tried = set(map(key_of, started))
        if self._recipe and key_of(self._recipe) not in tried:
            return True
        return next(self._sampler.candidates.untried(started, tried), None) is not None

    def _settings_for(self, trial: optuna.Trial) -> Settings:
        if (wanted := self._store.enqueued_params(trial.number)) is not None:
            return enqueued_settings(self._space, wanted)
        parameters = self._sampler.parameters
        params = {name: self._store.call(partial(_suggest, trial, name, s)) for name, s in parameters.searched.items()}
        settings = self._space.try_resolve(parameters.choice(params))
        if settings is None:
            raise TuneError("no combination of the listed values can run here.\nSee them with --dry-run.")
        return settings

    def _kept_for_finals(self) -> float:
        experiment = self._experiment
        if not any(trial.sample for trial in self.trials[1:]):
            return 0.0
        seconds = finals_seconds(self._space, self.trials, len(self.trials), experiment.launch_seconds)
        return min(seconds + experiment.closing_seconds, self._most_for_finals)

    def _start(self, asked: _Asked, pool: ThreadPoolExecutor) -> None:
        settings = asked.settings
        self._store.describe_trial(asked.trial, settings, self._sampler.parameters.of(settings))
        if self._experiment.measurer.slots == 1 and not self._running:
            self._group.append(asked)
        else:
            self._running[pool.submit(self._experiment.measure, self._request(settings))] = asked

    def _measure_group(self) -> None:
        group, self._group = self._group, []
        requests = [self._request(asked.settings) for asked in group]
        ends = self._budget.clock() + (requests[0].time_limit or math.inf)
        for asked, measurement in zip(group, self._experiment.measure_all(requests), strict=True):
            self._finish(asked, measurement, is_late=self._budget.clock() >= ends)

    def _request(self, settings: Settings) -> Request:
        request = self._experiment.request(self._space.plan(settings), self._space.baseline_plan)
        if self.trials:
            # Settings that change the answers are no rivals to those that keep them.
            is_other = self._space.changes_answers(settings)
            rivals = [trial.score for trial in self.trials if is_other or not trial.changes_answers]
            first, second, *_ = sorted([*rivals, math.inf, math.inf])
            # The best single figure is partly luck, and would cut off its equals.
            best = min(second, first + math.log(_MOST_LUCK))
            cutoff = _CLEARLY_WORSE * math.exp(best) if best < math.inf else None
            by_fewer_cores = self._space.cores(self._space.baseline) / self._space.cores(settings)
            request = replace(request, cutoff=cutoff, expected=max(1, by_fewer_cores))
            if (spare := self._budget.limit - self._kept_for_finals()) < math.inf:
                request = replace(request, time_limit=spare + 2 * self._experiment.launch_seconds)
        return request

    def _finish(self, asked: _Asked, measurement: Measurement, *, is_late: bool = False) -> None:
        experiment, number = self._experiment, asked.trial.number
        sample, failure = measurement.sample, measurement.failure
        has_run_out = is_late or self._budget.limit <= self._kept_for_finals()
        if failure and failure.cause is Cause.TIMEOUT and self.trials and has_run_out:
            # The study's clock ran out, which says nothing about these settings.
            self._store.interrupt_trial(number)
            return
        if failure and (failure.in_reference or not self.trials):
            self._store.write_log(str(number), measurement.log)
            raise experiment.stopped("the baseline", failure, measurement.log)
        trial = Trial(
            number,
            asked.settings,
            "failed" if failure else "pruned" if measurement.pruned else "complete",
            log_ratio=None if failure else measurement.log_ratio,
            sample=sample and replace(sample, timeline=[]),
            baseline_cost=measurement.reference.cost if measurement.reference else None,
            failure=failure,
            within_limits=sample is None or not experiment.limits.broken_by(sample),
            changes_answers=self._space.changes_answers(asked.settings, sample.same_text if sample else None),
            seconds=measurement.seconds,
            group=measurement.group,
            phases=measurement.phases,
            host=measurement.host,
            is_baseline=not self.trials,
        )
        self.trials.append(trial)
        self._store.tell(asked.trial, trial, self.trials[0], measurement.log)
        experiment.observer.trial(trial, self._best_gain, self.wanted, self._seconds_left())
        if trial.is_baseline:
            self._narrow()

    def _seconds_left(self) -> float:
        experiment = self._experiment
        typical = typical_seconds(list(map(seconds_alone, self.trials[1:] or self.trials)))
        search = typical * max(0, self.wanted - len(self.trials)) * share_in_group(experiment.group_size)
        seconds = (search + finals_seconds(self._space, self.trials, self.wanted, typical)) / experiment.measurer.slots
        return max(0, min(seconds, self._budget.left))


def _suggest(trial: optuna.Trial, name: str, shape: BaseDistribution) -> Any:
    if isinstance(shape, CategoricalDistribution):
        return trial.suggest_categorical(name, shape.choices)
    if isinstance(shape, IntDistribution):
        return trial.suggest_int(name, shape.low, shape.high)
    assert isinstance(shape, FloatDistribution)
    return trial.suggest_float(name, shape.low, shape.high)
