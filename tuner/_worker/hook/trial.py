"""All that the hook does in a trial and not in production: it seeds, counts, records and reports."""

from __future__ import annotations

import atexit
import functools
import multiprocessing.util
import os
import random
import sys
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Callable

import torch

from tuner._core.failures import Cause
from tuner._runtime.backends.support.calls import Call
from tuner._runtime.hook.events import Listener
from tuner._runtime.hook.start import held_threads
from tuner._runtime.hook.threads import OwnThreads
from tuner._runtime.options import ModelOptions
from tuner._worker import evidence
from tuner._worker.contexts import CONTEXTS
from tuner._worker.facts import Generated, Watched, WorkFacts
from tuner._worker.hook import typical_order
from tuner._worker.hook.answers import Recorder
from tuner._worker.hook.batches import BatchDimensions
from tuner._worker.hook.counter import Counter
from tuner._worker.protocol import Brief, Fork, GaveUp, Prove, Report
from tuner._worker.reporter import Reporter


class Trial(Listener):
    def __init__(self, brief: Brief) -> None:
        self._brief, self._rank = brief, int(os.environ.get("RANK") or 0)
        self.has_optimizer, self.first_call_at = False, 0.0
        self._threads = OwnThreads(held_threads())
        self._reporter: Reporter | None = None
        self._lock = threading.Lock()
        self._recorder, self._dimensions = Recorder(self._aside), BatchDimensions(brief.sequence_first)
        self._counter = Counter(brief.kind, lambda step: self._own().step(step), self._dimensions)
        self._witness = self._surveyor = self._watcher = None
        if ModelOptions.from_environment() != ModelOptions():
            from tuner._worker.hook.witness import Witness

            self._witness = Witness(self._aside)
        if brief.kind is None:
            from tuner._worker.hook.surveyor import Surveyor

            self._surveyor = Surveyor(self._recorder, self._aside)
        # The counter may hold the program at a step's end, so it must hear of that last.
        listeners = self, self._counter, self._surveyor, self._recorder, self._witness
        self.listeners: list[Listener] = [each for each in listeners if each]
        if brief.watches:
            from tuner._worker.watch.watcher import Watcher

            self._watcher = Watcher(self._aside, lambda: self._own().clock())
            self.listeners += self._watcher.listeners
        if not brief.as_deployed:
            typical_order.patch()
        self._seed()
        _before(torch.optim.Optimizer, "__init__", self._on_optimizer)
        os.register_at_fork(after_in_child=self._on_fork)
        atexit.register(self._end)

    @property
    def trains(self) -> bool:
        return self._recorder.trains

    @property
    def setup_seconds(self) -> float:
        return sum(context.setup_seconds for context in CONTEXTS)

    @property
    def check_seconds(self) -> float:
        return sum(context.check_seconds for context in CONTEXTS)

    @property
    def problem(self) -> GaveUp | None:
        return next((GaveUp(Cause.ACCURACY.value, each.wrong_answer) for each in CONTEXTS if each.wrong_answer), None)

    def before_call(self, model: Any, call: Call) -> None:
        if not self.first_call_at:
            self.first_call_at = time.time()
            self._own().begin()

    def fail(self, error: Exception) -> None:
        self._own().fail(error)

    def observing(self) -> AbstractContextManager[bool]:
        """The witness has profiled the first calls already."""
        return nullcontext(False)

    def report(self, order: Prove | None = None, step_trace: str | None = None) -> Report:
        # Only the controller can tell whether the text is the baseline's.
        generation = Generated(None, same_text=True) if self._recorder.generates else None
        overrides = [self._threads.line] if self._threads.line else sys.modules["tune_own_variables"].LINES
        facts = WorkFacts(self.trains, overrides=overrides, generation=generation)
        fast_path = self._witness.observation.fast_path() if self._witness else None
        survey = self._surveyor.survey() if self._surveyor else None
        if survey:
            own_threads = torch.get_num_threads() if overrides else None
            survey = replace(survey, sequence_first=sorted(self._dimensions.sequence_first), own_threads=own_threads)
        found = evidence.collect(facts, step_trace, fast_path, survey)
        return Report(found, self._recorder.answers, self._rank)

    def watched(self) -> Watched | None:
        return self._watcher.so_far() if self._watcher else None

    def hold(self) -> Callable[[Fork], None] | None:
        if self._watcher is None:
            return None
        self._watcher.split.stop()
        return self._watcher.sample.close()

    def _seed(self) -> None:
        """So that a trial can be compared with the baseline. A program that seeds itself does so later, and wins."""
        random.seed(self._rank)
        torch.default_generator.manual_seed(self._rank)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(self._rank)

    def _own(self) -> Reporter:
        """Made late, when a child process knows that it is one."""
        with self._lock:
            if self._reporter is None:
                self._reporter = Reporter(self._brief, self)
                # A forked child runs these, and no atexit handlers.
                multiprocessing.util.Finalize(None, self._end, exitpriority=0)
            return self._reporter

    def _aside(self) -> AbstractContextManager[None]:
        return self._own().aside()

    def _on_optimizer(self, *_: object) -> None:
        self.has_optimizer = True

    def _on_fork(self) -> None:
        if self._reporter:
            self._reporter.forget()
        self._reporter, self._lock = None, threading.Lock()

    def _end(self) -> None:
        if self._reporter:
            if self._watcher:
                self._watcher.split.stop()
            self._counter.finish()
            self._reporter.end()


def _before(owner: Any, name: str, notice: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def noticed(*args: Any, **kwargs: Any) -> Any:
        notice(*args)
        return original(*args, **kwargs)

    setattr(owner, name, noticed)
