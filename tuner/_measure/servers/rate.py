"""Finds the highest rate that a server keeps up, in few windows of load.

A queue's tail grows with u / (1 - u), its load, where u is the share of the capacity that is used. So each window
tells at which load the p99 would reach the limit, and the next window is run there.
"""

import itertools
import math
import statistics
import time
from collections.abc import Iterable, Sequence
from typing import Protocol

from tuner._core.objectives import StepTimes
from tuner._measure.interface import LoadPoint
from tuner._measure.lateness import shows_p99
from tuner._measure.servers.arrivals import poisson_arrivals
from tuner._measure.servers.client import Window

# Under a limit, no rate above this share of the capacity is claimed, and none below the second is sought.
_FULLEST = 0.95
LEAST_SHARE = 0.05
# For a first guess: a queue of equal requests has a p99 wait of about this many of them for each unit of load.
_TAIL_FACTOR = 2.3
# One window moves the load by this factor at most.
_LONGEST_STEP = 3.0
# The search has settled when a window was run this close to where it points.
_NEAR = 1.08
# A window has this many requests, unless that takes less or more than these seconds.
_REQUESTS = 300
_WINDOW_SECONDS = (2.0, 8.0)
_FEWEST_REQUESTS = 30
# To show a p99 while one request is late takes 473. More requests let the bound come closer to the true rate.
_HELD_REQUESTS = (473, 3000)
_HELD_SECONDS = (5.0, 20.0)
_MOST_HOLDS = 8
# Each try to hold a rate lowers it at least by the first factor, and its load by the second.
_LOWER_RATE = 0.97
_LOWER_LOAD = 0.8
# One stall of the machine must not decide, so the first tries lower the rate by no more than this.
_LOWEST_RATE = 0.88
_CAUTIOUS_HOLDS = 5
# Callers are doubled for as long as that serves this much more.
_MORE = 1.1
_MOST_CALLERS = 512
_PROBE_SECONDS = 1.0
# Without a limit, this many times the rate is offered. A rate is sustained if serving takes at most this much longer.
_OVERLOAD = 1.2
_KEEPING_UP = 1.03
_LEAST_TIMEOUT = 10.0


class Loadable(Protocol):
    instances: int

    def in_turn(self, bodies: Iterable[int], callers: int) -> Window: ...

    def open_loop(self, due: Sequence[float], timeout: float, late_after: float) -> Window: ...


def _load(share: float) -> float:
    return min(share, _FULLEST) / (1 - min(share, _FULLEST))


def _share(load: float) -> float:
    return min(_FULLEST, load / (1 + load))


def _for_a_while(least: int) -> Iterable[int]:
    until = time.monotonic() + _PROBE_SECONDS
    return itertools.takewhile(lambda index: index < least or time.monotonic() < until, itertools.count())


class RateSearch:
    def __init__(self, server: Loadable, limit: float | None, seed: int) -> None:
        self._server, self._limit, self._seeds = server, limit, itertools.count(1000 * seed)
        idle = server.in_turn(_for_a_while(_FEWEST_REQUESTS), 1)
        self._timeout = max(_LEAST_TIMEOUT, 10 * (limit or max(reply.latency for reply in idle.replies)))
        self.points = [self._point(0.0, idle)]
        self._idle_tail = self._times(idle).percentile(95)
        self._callers, self.capacity = 1, idle.served_rate
        callers = 4 * server.instances
        while callers <= _MOST_CALLERS:
            earlier, served = self.capacity, self._served_with(callers)
            self._callers, self.capacity = (callers, served) if served > earlier else (self._callers, earlier)
            callers = 2 * callers if served > _MORE * earlier else _MOST_CALLERS + 1
        room = (limit or math.inf) - self._idle_tail
        # The share of the capacity that can be used, and what each window has said of it.
        self._share = max(
            2 * LEAST_SHARE, _share(min(1e3, max(0, room) * self.capacity / server.instances / _TAIL_FACTOR))
        )
        self._shares: list[float] = []
        self.is_settled = self.is_hopeless

    @property
    def is_hopeless(self) -> bool:
        return self._limit is not None and self.points[0].p50 > self._limit

    @property
    def within_limit(self) -> list[LoadPoint]:
        return [point for point in self.points if point.p99 <= (self._limit or self._timeout / 2)]

    @property
    def rate(self) -> float:
        """Zero if no rate meets the limit."""
        return self._share * self.capacity if self.within_limit and not self.is_hopeless else 0.0

    def follow_drift(self) -> None:
        self.capacity = self._served_with(self._callers) or self.capacity

    def step(self) -> None:
        tried = self._share * (1 if self._limit else _OVERLOAD)
        rate, (shortest, longest) = tried * self.capacity, _WINDOW_SECONDS
        point, window = self._window(rate, max(_FEWEST_REQUESTS, shortest * rate, min(_REQUESTS, longest * rate)))
        if self._limit is None:
            share = max(LEAST_SHARE, _LOWER_RATE * window.served_rate / self.capacity)
            is_trusted = window.served_rate < rate / _NEAR
        else:
            step = self._step_to_the_limit(point)
            share, is_trusted = _share(_load(tried) * step), 1 / _LONGEST_STEP < step < _LONGEST_STEP
        self._shares += [share] * is_trusted
        before, self._share = self._share, statistics.geometric_mean(self._shares) if is_trusted else share
        self.is_settled = 1 / _NEAR < self._share / before < _NEAR

    def hold(self, rate: float) -> LoadPoint | None:
        """The highest rate, from just under this one down, at which a long window shows the limit to be kept."""
        rate *= _LOWER_RATE
        for attempt in range(_MOST_HOLDS):
            (fewest, most), (shortest, longest) = _HELD_REQUESTS, _HELD_SECONDS
            point, window = self._window(rate, max(fewest, shortest * rate, min(most, longest * rate)))
            keeps_up = window.seconds <= _KEEPING_UP * point.requests / rate + (self._limit or 2 * point.p50)
            if keeps_up and shows_p99(point.late, point.requests):
                return point
            step = min(_LOWER_LOAD, self._step_to_the_limit(point)) if self._limit else _LOWER_LOAD
            wanted = self.capacity * _share(_load(rate / self.capacity) * step)
            rate = min(_LOWER_RATE * rate, max(wanted, _LOWEST_RATE * rate * (attempt < _CAUTIOUS_HOLDS)))
        return None

    def sample_at(self, rate: float) -> None:
        """One more point for the report's curve."""
        self._window(rate, max(_FEWEST_REQUESTS, _WINDOW_SECONDS[0] * rate))

    def _step_to_the_limit(self, point: LoadPoint) -> float:
        assert self._limit is not None
        idle = min(self._idle_tail, _LOWER_LOAD * self._limit)
        return min(_LONGEST_STEP, max(1 / _LONGEST_STEP, (self._limit - idle) / max(point.p99 - idle, 1e-9)))

    def _served_with(self, callers: int) -> float:
        return self._server.in_turn(_for_a_while(4 * callers), callers).served_rate

    def _window(self, rate: float, count: float) -> tuple[LoadPoint, Window]:
        due = poisson_arrivals(rate, math.ceil(count), rate / (self.capacity or rate), next(self._seeds))
        window = self._server.open_loop(due, self._timeout, self._limit or self._timeout)
        self.points.append(self._point(rate, window))
        return self.points[-1], window

    def _times(self, window: Window) -> StepTimes:
        """An error counts as a time-out."""
        latencies = [reply.latency if reply.is_good else self._timeout for reply in window.replies]
        return StepTimes(window.seconds, len(latencies), latencies)

    def _point(self, rate: float, window: Window) -> LoadPoint:
        times, lags = self._times(window), StepTimes(0, 0, [reply.lag for reply in window.replies])
        late = sum(latency >= (self._limit or self._timeout) for latency in times.latencies)
        p50, p99, cpus = times.percentile(50), times.percentile(99), window.cpu_seconds / window.seconds
        return LoadPoint(rate, p50, p99, late, len(times.latencies), cpus, lags.percentile(99))
