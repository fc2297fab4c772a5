"""Asks the measurer about settings, and keeps the clock."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from tuner._core.errors import InputError, TuneError
from tuner._measure.interface import Failure, Measurement, Measurer, Request
from tuner._measure.job import Job
from tuner._results.result import Limits, Trial
from tuner._space.plan import LaunchPlan

_OUTPUT_LINES = 25
_LATENCY_STEPS, _CONFIRMED_LATENCY_STEPS = 30, 100


class Observer:
    """Is told how a study goes. This one does nothing about it."""

    def begin(self, done: int, total: int) -> None: ...

    def trial(self, trial: Trial, best: float) -> None: ...

    def step(self, description: str) -> None: ...

    def notice(self, text: str) -> None: ...


@dataclass
class Experiment:
    job: Job
    measurer: Measurer
    limits: Limits = field(default_factory=Limits)
    observer: Observer = field(default_factory=Observer)
    deadline: float = math.inf
    clock: Callable[[], float] = time.monotonic
    durations: list[float] = field(default_factory=list)
    phases: Counter[str] = field(default_factory=Counter)

    @property
    def time_left(self) -> float:
        return self.deadline - self.clock()

    @property
    def launch_seconds(self) -> float:
        """What the next measurement is likely to take, on the safe side."""
        latest = self.durations[-8:]
        return 1.2 * sum(latest) / len(latest) if latest else 0.0

    def has_time_for(self, measurements: int) -> bool:
        return self.time_left > math.ceil(measurements / self.measurer.slots) * self.launch_seconds

    def request(self, plan: LaunchPlan, reference: LaunchPlan, **options: Any) -> Request:
        request = Request(plan, reference, **options)
        if self.job.objective == "p99" or self.limits.p99 is not None:
            return replace(request, least_steps=_CONFIRMED_LATENCY_STEPS if request.fresh else _LATENCY_STEPS)
        return request

    def measure(self, request: Request) -> Measurement:
        """A reference that fails gets one more chance, since the trial is not to blame."""
        for attempt in range(2):
            began = self.clock()
            limit = min(self.time_left, request.time_limit or math.inf)
            measurement = self.measurer.measure(replace(request, time_limit=None if limit == math.inf else limit))
            if not measurement.failure:
                self.durations.append(self.clock() - began)
                self.phases.update(measurement.phases)
                break
            if measurement.failure.cause == "input":
                raise InputError(f"{self.job.describe()}: {measurement.failure.detail}.")
            if not measurement.failure.in_reference or attempt or not self.durations or self.time_left <= 0:
                break
        return measurement

    def measure_all(self, requests: Sequence[Request]) -> list[Measurement]:
        if self.measurer.slots == 1:
            return [self.measure(request) for request in requests]
        pool = ThreadPoolExecutor(self.measurer.slots)
        try:
            return list(pool.map(self.measure, requests))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def passes(self, measurement: Measurement) -> bool:
        return measurement.sample is not None and not self.limits.broken_by(measurement.sample)


def stopped_by(what: str, failure: Failure, log: str, advice: str = "") -> TuneError:
    """The error for a failure that leaves nothing to compare with, with the end of the output."""
    lines = [f"| {line[:300]}" for line in log.strip().splitlines()[-_OUTPUT_LINES:]]
    if failure.cause == "timeout":
        advice = "Raise --trial-timeout or --timeout."
    return TuneError("\n".join(filter(None, [f"{what} failed: {failure.detail}.", *lines, advice])))
