"""Holds a stepping loop to the controller's orders. Built-in workloads and hooked scripts share it."""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
from collections.abc import Generator
from itertools import accumulate
from typing import Callable, NoReturn

from tuner._core.failures import Cause
from tuner._core.messages import Message, decode
from tuner._worker import evidence
from tuner._worker.protocol import CHANNEL, Ended, GaveUp, ModelSurvey, Profiled, Prove, Ran, Ready, Run, WorkFacts

_Steps = Generator[None, int, None]
# Enough to rank the operators; the profiler makes each step slow.
_PROFILED_STEPS = 3
# A few more than the report draws, since the two sides' lists differ.
_TOP_OPERATORS = 12


class StepControl:
    def __init__(
        self, facts: Callable[[], WorkFacts], check: Callable[[], None], survey: Callable[[], ModelSurvey] | None = None
    ) -> None:
        """`facts` adds to the evidence, and `check` runs after each turn, outside its time."""
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.connect(os.environ[CHANNEL])
        self._orders = self._socket.makefile("rb")
        self._facts, self._check, self._survey = facts, check, survey
        self.imported_at: float | None = None
        self.built_at: float | None = None
        self._steps_made = 0
        self._ends: list[float] = []
        self._samples: list[int] = []
        self._detail = 1
        self._trace: evidence.OneDnnTrace | None = None
        self._loop = self._follow_orders()
        next(self._loop)

    def send(self, message: Message) -> None:
        self._socket.sendall(message.encode())

    def fail(self, cause: Cause, detail: str) -> NoReturn:
        self.send(GaveUp(cause.value, detail))
        self._orders.read()
        os._exit(1)

    def step_done(self, samples: int) -> None:
        """Returns when the next step may start."""
        self._steps_made += 1
        self._loop.send(samples)

    def end(self) -> None:
        """The script ran out of steps."""
        if self._trace is not None:
            self._trace.stop()
        self.send(Ended(self._turn(0.0), self._steps_made, evidence.collect(self._facts())))

    def _follow_orders(self) -> _Steps:
        samples = yield
        at = time.monotonic()
        self.send(Ready(at, samples, os.getpgrp(), self._facts().training, self.imported_at, self.built_at))
        for order in map(decode, self._orders):
            if isinstance(order, Run):
                yield from self._run(order)
            elif isinstance(order, Prove):
                yield from self._prove(order)
            else:
                yield from self._profile()
        os._exit(1)

    def _run(self, order: Run) -> _Steps:
        self._detail = order.detail
        until, least, most = order.until, order.least, order.most
        ends, samples, now = self._ends, self._samples, time.monotonic
        thread, computed = threading.get_ident(), time.thread_time()
        ends.append(now())
        while len(samples) < most and (len(samples) < least or ends[-1] < until):
            samples.append((yield))
            ends.append(now())
        computed = time.thread_time() - computed if thread == threading.get_ident() else 0.0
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

    def _prove(self, order: Prove) -> _Steps:
        # A script that never called tuner.apply has not loaded it.
        fast_paths = sys.modules.get("tuner._worker.fast_path.observe") if order.observe_fast_path else None
        profile = fast_paths and fast_paths.StepProfile()
        self._trace = evidence.OneDnnTrace() if order.trace_step else None
        if profile or self._trace:
            yield
        step_trace, self._trace = self._trace.stop() if self._trace else None, None
        fast_path = profile.stop() if profile else None
        survey = self._survey() if self._survey and order.survey_model else None
        self.send(evidence.collect(self._facts(), step_trace, fast_path, survey))

    def _profile(self) -> _Steps:
        import torch

        samples = 0
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for _ in range(_PROFILED_STEPS):
                samples += yield
        seconds = {row.key: row.self_cpu_time_total / 1e6 / samples for row in profile.key_averages()}
        self.send(Profiled(dict(sorted(seconds.items(), key=lambda row: -row[1])[:_TOP_OPERATORS])))
