"""Holds the loop of a built-in workload or a factory to the controller's orders."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Generator, Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, Callable, NoReturn

from tuner._core.failures import Cause
from tuner._core.messages import Message, decode
from tuner._worker import evidence
from tuner._worker.protocol import CHANNEL, Built, GaveUp, ModelSurvey, Prepare, Prove, Ran, Ready, Run, WorkFacts

if TYPE_CHECKING:
    from tuner._worker.fast_path.observe import Observation

_Steps = Generator[None, int, None]


class StepControl:
    def __init__(
        self, facts: Callable[[], WorkFacts], check: Callable[[], None], survey: Callable[[], ModelSurvey]
    ) -> None:
        """`facts` adds to the evidence, and `check` runs after each turn, outside its time."""
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.connect(os.environ[CHANNEL])
        self._orders = self._socket.makefile("rb")
        self._facts, self._check, self._survey = facts, check, survey
        self.imported_at: float | None = None
        self.prepared_at: float | None = None
        self._ends: list[float] = []
        self._samples: list[int] = []
        self._detail = 1
        # Whether the next step is profiled rather than timed.
        self.is_observed = False
        # The first step would not do, since an optimizer's first update is never fused.
        self.observes_warm_up = False
        self._observation: Observation | None = None
        self._loop = self._follow_orders()
        next(self._loop)

    def send(self, message: Message) -> None:
        self._socket.sendall(message.encode())

    def wait_to_prepare(self) -> Prepare:
        self.send(Built())
        if not (line := self._orders.readline()):
            os._exit(1)
        order: Prepare = decode(line)
        return order

    def fail(self, cause: Cause, detail: str) -> NoReturn:
        self.send(GaveUp(cause.value, detail))
        self._orders.read()
        os._exit(1)

    def step_done(self, samples: int) -> None:
        """Returns when the next step may start."""
        self._loop.send(samples)

    def _follow_orders(self) -> _Steps:
        samples = yield
        at = time.monotonic()
        self.send(Ready(at, samples, os.getpgrp(), self._facts().training, self.imported_at, self.prepared_at))
        for order in map(decode, self._orders):
            self.is_observed = not isinstance(order, Run)
            if isinstance(order, Run):
                yield from self._run(order)
            elif isinstance(order, Prove):
                yield from self._prove(order)
            else:
                self.send((yield from evidence.profile_steps()))
        os._exit(1)

    def _run(self, order: Run) -> _Steps:
        self._detail = order.detail
        until, least, most = order.until, order.least, order.most
        ends, samples, now = self._ends, self._samples, time.monotonic
        with self._observing(self.observes_warm_up):
            computed = time.thread_time()
            ends.append(now())
            while len(samples) < most and (len(samples) < least or ends[-1] < until):
                samples.append((yield))
                ends.append(now())
            computed = time.thread_time() - computed
        self._check()
        self.send(self._turn(computed))

    def _turn(self, computed: float) -> Ran:
        """The turn in a bounded size: thousands of short steps would keep the controller busy."""
        ends, steps = self._ends, len(self._samples)
        totals = [0, *accumulate(self._samples)]
        kept = sorted({steps * mark // self._detail for mark in range(self._detail + 1)}) if steps else []
        self._ends, self._samples = [], []
        latencies = [ends[index] - ends[index - 1] for index in kept[1:]]
        return Ran(steps, [(ends[index], totals[index]) for index in kept], latencies, computed)

    @contextlib.contextmanager
    def _observing(self, is_wanted: bool) -> Iterator[bool]:
        """Profiles what runs within, unless that has been done before. It yields whether it does."""
        if self._observation or not is_wanted:
            yield False
            return
        from tuner._worker.fast_path.observe import Observation

        self._observation = Observation()
        self._observation.start()
        yield True
        self._observation.stop()

    def _prove(self, order: Prove) -> _Steps:
        with self._observing(order.observe_fast_path) as observes:
            trace = evidence.OneDnnTrace() if order.trace_step else None
            if observes or trace:
                yield
            step_trace = trace.stop() if trace else None
        fast_path = self._observation.fast_path() if self._observation else None
        survey = self._survey() if order.survey_model else None
        self.send(evidence.collect(self._facts(), step_trace, fast_path, survey))
