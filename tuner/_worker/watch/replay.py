"""A fork of the watched process, which applies one set of the model's settings and replays the sample on order.

The settings of a model need no new start of the program, and a crash here loses only this candidate.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

import torch

from tuner._core.failures import Cause
from tuner._runtime import api
from tuner._runtime.backends.interface import gist
from tuner._runtime.backends.support.calls import memory_id
from tuner._runtime.backends.support.layers import REDUCED
from tuner._runtime.backends.support.process import undisturbed
from tuner._runtime.base import judge
from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.fast_path.outputs import worst_error
from tuner._runtime.fast_path.private_names import lacking, lacking_for_capture
from tuner._runtime.hook import events
from tuner._runtime.hook.models import ModelSettings
from tuner._runtime.options import ModelOptions
from tuner._worker import evidence
from tuner._worker.contexts import CONTEXTS
from tuner._worker.facts import Answers, WorkFacts
from tuner._worker.observe import Observation
from tuner._worker.protocol import CALL, Brief, Fork, Forked, GaveUp, Prove, Report
from tuner._worker.reporter import Reporter, Step
from tuner._worker.watch.call_sample import CallSample
from tuner._worker.watch.limit import limit_of
from tuner._worker.watch.passes import Passes

# Dynamo recurses deeply.
_STACK_BYTES = 256 << 20
# mallopt's M_TRIM_THRESHOLD, M_MMAP_MAX and M_ARENA_MAX. With them no candidate is held back by faulting memory in.
_MALLOC = {-1: (1 << 31) - 1, -4: 0, -8: 1}


class Forks:
    def __init__(self, sample: CallSample) -> None:
        self._sample, self._import_seconds = sample, 0.0

    def start(self, order: Fork) -> None:
        if order.variables and not self._import_seconds:
            began = time.monotonic()
            # Once, for all the candidates.
            with undisturbed(imports=True):
                if not (lacking() or lacking_for_capture()):
                    importlib.import_module("tuner._runtime.fast_path.capture")
            self._import_seconds = time.monotonic() - began
        if os.fork() == 0:
            try:
                self._replay(order)
            finally:
                os._exit(1)

    def _replay(self, order: Fork) -> None:
        os.environ.update(order.variables)
        os.sched_setaffinity(0, order.cpus)
        events.silence()
        api.was_applied = False
        for option, value in _MALLOC.items():
            getattr(ctypes.CDLL(None), "mallopt", max)(option, value)
        # GNU's OpenMP would wait for the forking thread's pool, which a fork leaves behind. A new thread gets its own.
        threading.stack_size(_STACK_BYTES)
        threads = torch.get_num_threads()
        thread = threading.Thread(target=_Replay(self._sample, self._import_seconds).run, args=(order, threads))
        thread.start()
        thread.join()


def _unbind(cpus: list[int]) -> None:
    """An inherited binding holds this thread to one CPU from its first parallel work on. Trials run without it.

    Another runtime's threads would all share that CPU, while torch's have one each.
    """
    torch.ones(1 << 20).add_(1)
    os.sched_setaffinity(0, cpus)


class _Replay:
    has_optimizer, trains, first_call_at, setup_seconds, problem = False, False, 0.0, 0.0, None
    check_seconds = 0.0

    def __init__(self, sample: CallSample, import_seconds: float) -> None:
        self._sample, self._import_seconds = sample, import_seconds
        self._reporter = Reporter(Brief(CALL, paced=True), self, is_fork=True)
        self._observation = Observation()
        self._error: float | None = None

    def run(self, order: Fork, threads: int) -> NoReturn:
        reporter = self._reporter
        reporter.send(Forked(order.number, os.getpid()))
        try:
            torch.set_num_threads(threads)
            _unbind(order.cpus)
            passes = self._passes = Passes(self._sample, reporter.aside)
            self._prepare(passes)
            reporter.begin()
            while True:
                passes.run()
                reporter.step(Step(CALL, "one pass", 1))
        except judge.WrongAnswer as wrong:
            reporter.give_up(GaveUp(Cause.ACCURACY.value, str(wrong)))
        except Exception as error:
            traceback.print_exc()
            reporter.give_up(GaveUp(Cause.CRASH.value, f"it raised {type(error).__name__}: {gist(error)}"))

    @contextlib.contextmanager
    def observing(self) -> Iterator[bool]:
        self._observation.start()
        yield True
        self._observation.stop()

    def report(self, order: Prove | None = None, step_trace: str | None = None) -> Report:
        limit = None
        if order and order.peak_threads:
            weights = {memory_id(each) for call in self._sample.calls for each in call.model.parameters()}
            limit = limit_of(self._passes.run, self._reporter.clock, weights, order.peak_threads)
        facts = WorkFacts(self._sample.has_backward, accuracy_error=self._error, limit=limit)
        return Report(evidence.collect(facts, step_trace, self._observation.fast_path()), Answers(), 0)

    def watched(self) -> None:
        """Only the process that it came from is."""

    def hold(self) -> None:
        """A fork is never held."""

    def _prepare(self, passes: Passes) -> None:
        if (options := ModelOptions.from_environment()) == ModelOptions():
            return
        want, tolerance = passes.answers() if passes.have_answers else [], Tolerance.from_environment()
        passes.listener = ModelSettings(options, tolerance, self._sample.calls_of)
        context = CONTEXTS[-1]
        context.judges = True
        got, tolerance = passes.answers(), context.tolerance_in_effect
        context.prepare_seconds += self._import_seconds * bool(context.prepared)
        if context.wrong_answer:
            raise judge.WrongAnswer(context.wrong_answer)
        is_rough = any(each.dtype in REDUCED.values() for each in want)
        tolerance = Tolerance(tolerance.asked, tolerance.is_lossy or is_rough)
        error = worst_error(got, want, tolerance)
        if error > tolerance.limit:
            with context.bypassed():
                # A model with a state of its own does not repeat its answers, and is left to the audit.
                if worst_error(passes.answers(), want, tolerance) > tolerance.limit:
                    return
        self._error = judge.require_within(error, tolerance, "its outputs") if want else None
