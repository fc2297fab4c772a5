"""The search proper: propose, measure and record until the trials or the time are used up."""

import math
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial

from tuner._measure.interface import Measurement, Request
from tuner._results.result import Trial, is_fp32
from tuner._space.space import Space
from tuner._space.values import Settings
from tuner._storage.store import Store
from tuner._study.experiment import Experiment, stopped_by
from tuner._study.sampling.default_sampler import Proposer

_CLEARLY_WORSE = 1.1
# Of --timeout, the search leaves the finals what they need, but no more than this share.
_FINALS_LAUNCHES, _FINALS_SHARE = 40, 0.6
_TWO_COPIES = "It ran once but not as two copies at once. If they clash over a port or a file, pass --one-at-a-time."

_Outcome = tuple[Measurement, float]


class Search:
    def __init__(self, experiment: Experiment, space: Space, store: Store, proposer: Proposer, total: int) -> None:
        self._referee, self._store, self._proposer, self._total = experiment, store, proposer, total
        self._space = space
        self._running: dict[Future[_Outcome], tuple[int, Settings]] = {}
        self._allowance = experiment.time_left
        self.trials = store.trials()
        self.out_of_time = False

    def run(self) -> None:
        experiment = self._referee
        experiment.observer.begin(len(self.trials), min(self._total, self._proposer.size or self._total))
        experiment.durations += [trial.seconds for trial in self.trials[-8:] if trial.sample]
        pool = ThreadPoolExecutor(max_workers=1024)
        try:
            while True:
                settings = self._next()
                if settings is not None:
                    self._start(settings, pool)
                elif self._running:
                    for future in wait(self._running, return_when=FIRST_COMPLETED).done:
                        self._finish(*self._running.pop(future), future.result)
                else:
                    return
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _next(self) -> Settings | None:
        experiment = self._referee
        # The baseline goes first and alone: if it fails, nothing else is worth starting.
        slots = experiment.measurer.slots if self.trials else 1
        if len(self._running) >= slots or len(self.trials) + len(self._running) >= self._total:
            return None
        if self.trials and self._spare_time() < experiment.launch_seconds:
            self.out_of_time = True
            return None
        return self._proposer.propose(self.trials, [settings for _, settings in self._running.values()])

    def _spare_time(self) -> float:
        experiment = self._referee
        return experiment.time_left - min(_FINALS_LAUNCHES * experiment.launch_seconds, _FINALS_SHARE * self._allowance)

    def _start(self, settings: Settings, pool: ThreadPoolExecutor) -> None:
        request = self._referee.request(self._space.plan(settings), self._space.baseline_plan)
        if self.trials:
            # fp32 trials compete among themselves too, since the best of them is always reported.
            rivals = [trial.score for trial in self.trials if is_fp32(trial.settings) or not is_fp32(settings)]
            first, second, *_ = sorted([*rivals, math.inf, math.inf])
            # The best single figure is partly luck, and would cut off its equals.
            best = min(second, first + math.log(_CLEARLY_WORSE))
            request = replace(request, cutoff=_CLEARLY_WORSE * math.exp(best) if best < math.inf else None)
            if self._allowance < math.inf:
                request = replace(request, time_limit=self._spare_time() + 2 * self._referee.launch_seconds)
        number = self._store.start_trial(settings)
        if self._referee.measurer.slots == 1 and not self._running:
            # In this thread, so that a signal interrupts it.
            self._finish(number, settings, partial(self._timed, request))
        else:
            self._running[pool.submit(self._timed, request)] = number, settings

    def _timed(self, request: Request) -> _Outcome:
        began = self._referee.clock()
        return self._referee.measure(request), self._referee.clock() - began

    def _finish(self, number: int, settings: Settings, outcome: Callable[[], _Outcome]) -> None:
        experiment = self._referee
        measurement, seconds = outcome()
        sample, failure = measurement.sample, measurement.failure
        if failure and failure.cause == "timeout" and self.trials and self._spare_time() <= 0:
            # The study's clock ran out, which says nothing about these settings.
            self._store.abandon_trial(number)
            return
        if failure and (failure.in_reference or not self.trials):
            self._store.write_log(str(number), measurement.log)
            second_copy = (
                not failure.in_reference and experiment.job.has_steps and failure.cause in ("crash", "no_steps")
            )
            advice = _TWO_COPIES if second_copy and not experiment.job.one_at_a_time else ""
            raise stopped_by("the baseline", failure, measurement.log, advice)
        trial = Trial(
            number,
            settings,
            "failed" if failure else "pruned" if measurement.pruned else "complete",
            log_ratio=None if failure else measurement.log_ratio,
            sample=sample and replace(sample, timeline=[]),
            baseline_cost=measurement.reference.cost if measurement.reference else None,
            failure=failure,
            within_limits=sample is None or not experiment.limits.broken_by(sample),
            seconds=seconds,
            phases=measurement.phases,
            host=measurement.host,
        )
        self.trials.append(trial)
        self._store.finish_trial(trial, self.trials[0], measurement.log)
        experiment.observer.trial(trial, math.exp(-min([0, *(each.score for each in self.trials[1:])])))
