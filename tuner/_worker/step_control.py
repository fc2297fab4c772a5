"""Holds a stepping loop to the controller's orders. Built-in workloads and hooked scripts share it.

Messages are JSON lines on a socket of their own. Times are CLOCK_MONOTONIC, which all processes share.
"""

from __future__ import annotations

import json
import os
import socket
import threading
import time
from collections.abc import Generator
from itertools import accumulate
from typing import Any, Callable, NoReturn

from tuner._worker import evidence

_Steps = Generator[None, int, None]
_PROFILED_STEPS = 3
_TOP_OPERATORS = 12


class StepControl:
    def __init__(self, address: str, facts: Callable[[], dict[str, Any]], check: Callable[[], None]) -> None:
        """`facts` adds to the proof, and `check` runs after each slice, outside its time."""
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.connect(address)
        self._orders = self._socket.makefile("rb")
        self._facts, self._check = facts, check
        self.milestones: dict[str, float] = {}
        self._steps_made = 0
        self._ends: list[float] = []
        self._samples: list[int] = []
        self._detail = 1
        self._trace: evidence.OneDnnTrace | None = None
        self._loop = self._follow_orders()
        next(self._loop)

    def send(self, event: str, **fields: Any) -> None:
        self._socket.sendall(json.dumps({"event": event, **fields}).encode() + b"\n")

    def fail(self, cause: str, detail: str) -> NoReturn:
        self.send("failed", cause=cause, detail=detail)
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
        self.send("ended", **self._timings(), steps_made=self._steps_made, proof=self._proof(None))

    def _follow_orders(self) -> _Steps:
        samples = yield
        self.send("ready", at=time.monotonic(), samples=samples, group=os.getpgrp(), **self.milestones, **self._facts())
        for line in self._orders:
            order = json.loads(line)
            if order["do"] == "run":
                yield from self._run(order)
            elif order["do"] == "prove":
                yield from self._prove(order["trace_step"])
            else:
                yield from self._profile()
        os._exit(1)

    def _run(self, order: dict[str, Any]) -> _Steps:
        self._detail = order["detail"]
        until, least, most = order["until"], order["least"], order["most"]
        ends, samples, now = self._ends, self._samples, time.monotonic
        thread, computed = threading.get_ident(), time.thread_time()
        ends.append(now())
        while len(samples) < most and (len(samples) < least or ends[-1] < until):
            samples.append((yield))
            ends.append(now())
        computed = time.thread_time() - computed if thread == threading.get_ident() else 0.0
        self._check()
        self.send("ran", computed=computed, **self._timings())

    def _timings(self) -> dict[str, Any]:
        """The slice in a bounded size: thousands of short steps would keep the controller busy."""
        ends, steps = self._ends, len(self._samples)
        totals = [0, *accumulate(self._samples)]
        kept = sorted({steps * mark // self._detail for mark in range(self._detail + 1)}) if steps else []
        timings = {
            "steps": steps,
            "progress": [(ends[index], totals[index]) for index in kept],
            "latencies": [ends[index] - ends[index - 1] for index in kept[1:]],
        }
        self._ends, self._samples = [], []
        return timings

    def _prove(self, trace_step: bool) -> _Steps:
        step_trace = None
        if trace_step:
            self._trace = evidence.OneDnnTrace()
            yield
            step_trace, self._trace = self._trace.stop(), None
        self.send("proved", proof=self._proof(step_trace))

    def _proof(self, step_trace: str | None) -> dict[str, Any]:
        return {**evidence.collect(step_trace), **self._facts()}

    def _profile(self) -> _Steps:
        import torch

        samples = 0
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for _ in range(_PROFILED_STEPS):
                samples += yield
        seconds = {row.key: row.self_cpu_time_total / 1e6 / samples for row in profile.key_averages()}
        self.send("profiled", operators=dict(sorted(seconds.items(), key=lambda row: -row[1])[:_TOP_OPERATORS]))
