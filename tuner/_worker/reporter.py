"""Tells the controller of a process's steps and, where the process is paced, waits for orders between them."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Generator, Iterator
from typing import Callable, NamedTuple, NoReturn, Protocol

from tuner._core.failures import Cause
from tuner._runtime.backends.support.signals import is_from_signal_handler
from tuner._runtime.base.messages import Message, decode
from tuner._runtime.fast_path.reasons import own_fault
from tuner._worker import evidence
from tuner._worker.contexts import one_off_seconds
from tuner._worker.facts import Watched
from tuner._worker.protocol import CHANNEL, Brief, Fork, GaveUp, Go, Held, Hold, Lap, Progress, Prove, Report, Tally

# The first steps are reported one by one, since the warm-up is told from them.
_SINGLE_STEPS = 16
_SEND_SECONDS = 0.05
_WATCHED_SECONDS = 0.5
# A pool ends its workers without notice, and a watched program may stop stepping, so they report after these steps.
_EARLY_REPORTS = (1, 4)
# A gap between steps is an interlude if it takes these seconds, and this many of the other steps.
_INTERLUDE_SECONDS, _INTERLUDE_STEPS = 0.2, 5
_MOST_INTERLUDES = 64


class Step(NamedTuple):
    kind: str
    what: str
    samples: int | None
    # When its call began, if it is one.
    began: float | None = None


class Subject(Protocol):
    """What is reported on."""

    has_optimizer: bool
    first_call_at: float

    @property
    def trains(self) -> bool: ...

    @property
    def setup_seconds(self) -> float: ...

    @property
    def check_seconds(self) -> float:
        """The part of the setting up that is never a step's own time."""

    @property
    def problem(self) -> GaveUp | None: ...

    def observing(self) -> contextlib.AbstractContextManager[bool]:
        """Profiles the fast path within, if that is still to be done. It yields whether it does."""

    def report(self, order: Prove | None = None, step_trace: str | None = None) -> Report: ...

    def watched(self) -> Watched | None: ...

    def hold(self) -> Callable[[Fork], None] | None:
        """Ends the watching. It returns what starts a fork, if there is a sample to replay."""


class _Count:
    def __init__(self, step: Step, now: float) -> None:
        self.what, self.steps, self.batch, self.first_at, self.last_at = step.what, 0, step.samples, now, now
        self.samples: int | None = 0
        self.interludes: list[tuple[int, float, float]] = []

    def add(self, step: Step, now: float) -> None:
        if (gap := now - self.last_at) > _INTERLUDE_SECONDS and self.steps > 2:
            stepping = self.last_at - self.first_at - sum(seconds for _, _, seconds in self.interludes)
            if gap > _INTERLUDE_STEPS * stepping / (self.steps - 1) and len(self.interludes) < _MOST_INTERLUDES:
                self.interludes.append((self.steps, self.last_at, gap))
        self.what, self.steps, self.last_at = step.what, self.steps + 1, now
        self.batch = step.samples if self.steps <= 2 else self.batch
        self.samples = None if self.samples is None or step.samples is None else self.samples + step.samples


class Reporter:
    def __init__(self, brief: Brief, subject: Subject, *, is_fork: bool = False) -> None:
        """A fork that replays a sample steps on one thread, whatever process it came from."""
        self._is_fork = is_fork
        self._brief, self._subject = brief, subject
        self._lock = threading.RLock()
        self._socket: socket.socket | None = None
        self._received = b""
        self._counts: dict[str, _Count] = {}
        self._laps: list[Lap] = []
        self._is_child = multiprocessing.parent_process() is not None and not is_fork
        self._is_concurrent = self._is_child or ("TORCHELASTIC_RUN_ID" in os.environ and not is_fork)
        self._steps, self._allowed, self._lap_steps, self._lap_samples = 0, 0, 0, 0
        self._lap_began = self._step_began = self._sent_at = self._overhead = 0.0
        self._setup_seconds = self._check_seconds = 0.0
        # An order that takes some steps to carry out. It is sent the samples of each.
        self._task: Generator[None, int, None] | None = None
        self._has_ended = False
        self._began_at, self._one_off_before = time.monotonic(), one_off_seconds()
        self._order, self._computed, self._watched_at = Go(0), 0.0, 0.0

    def clock(self) -> float:
        """It stands still during bookkeeping."""
        return time.monotonic() - self._overhead

    @property
    def is_profiling(self) -> bool:
        """Whether the step under way is profiled rather than timed."""
        return self._task is not None

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For bookkeeping, whose time must not count as the program's."""
        began = time.monotonic()
        try:
            yield
        finally:
            seconds = time.monotonic() - began
            self._overhead += seconds
            if not self._is_concurrent:
                self._lap_began, self._step_began = self._lap_began + seconds, self._step_began + seconds

    def begin(self) -> None:
        """Waits before the first call, so that the two sides do not prepare their models on the same CPUs at once."""
        if self._is_paced and self._is_main_thread():
            try:
                with self._lock, self.aside():
                    self._talk()
            except Exception as error:
                self.fail(error)

    def step(self, step: Step) -> None:
        try:
            self._step(step)
        except Exception as error:
            self.fail(error)

    def _step(self, step: Step) -> None:
        if self._brief.samples_per_step:
            step = step._replace(samples=self._brief.samples_per_step)
        is_main = self._is_main_thread()
        with self._lock:
            now = time.monotonic()
            if self._has_ended:
                return
            self._is_concurrent = self._is_concurrent or not is_main
            if step.kind not in self._counts:
                self._counts[step.kind] = _Count(step, now)
            self._counts[step.kind].add(step, now)
            self._steps += 1
            must_wait = self._is_paced and self._steps >= self._allowed and now >= self._order.until
            if self._brief.kind:
                began = self._step_began if is_main or step.began is None else step.began
                self._time(step.samples or 1, now, now - began if self._steps > 1 else 0.0, ends_lap=must_wait)
            if self._task:
                self._advance(step.samples or 1)
            if (
                must_wait
                or self._is_child
                or self._is_report_due
                or (not self._is_paced and now > self._sent_at + _SEND_SECONDS)
            ):
                with self.aside():
                    self._talk()

    def end(self) -> None:
        try:
            self._end()
        except Exception as error:
            self.fail(error)

    def _end(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._counts and not self._has_ended:
                self._has_ended = True
                if self._lap_steps:
                    self._close_lap(self._step_began, 0.0)
                with self.aside():
                    if self._task:
                        self._task.close()
                    report = self._subject.report()
                self._send_progress(is_waiting=False)
                self.send(report)
                # Another process's exit is not the job's end, and after an exception there is nothing to screen.
                if self._brief.watches and os.getpid() == os.getpgrp() and not hasattr(sys, "last_value"):
                    self._hold()

    def fail(self, error: Exception) -> NoReturn:
        """Ends the measurement for an exception in tune's own code, of which the program must not hear."""
        if is_from_signal_handler(error):
            raise error
        traceback.print_exception(type(error), error, error.__traceback__)
        self.give_up(GaveUp(Cause.OURS.value, own_fault(error)))

    def give_up(self, problem: GaveUp) -> NoReturn:
        self.send(problem)
        while True:
            self._next_order(wait=True)

    def forget(self) -> None:
        """In a forked child, which has a reporter of its own."""
        self._lock, self._has_ended = threading.RLock(), True
        if self._socket:
            self._socket.close()

    @property
    def _is_report_due(self) -> bool:
        return (self._is_child or self._brief.watches) and self._steps in _EARLY_REPORTS

    def _is_main_thread(self) -> bool:
        return self._is_fork or threading.current_thread() is threading.main_thread()

    def _hold(self) -> None:
        start_fork = self._subject.hold()
        self._watched_at = 0.0
        self._send_progress(is_waiting=False)
        self.send(self._subject.report(Prove(trace_step=False, survey_model=True)))
        self.send(Held(os.getpid(), start_fork is not None))
        # An order to hold may still be unread if the program has come to its exit by itself.
        while isinstance(order := self._next_order(wait=True), (Fork, Hold)):
            if isinstance(order, Fork) and start_fork:
                start_fork(order)

    @property
    def _one_off(self) -> float:
        return one_off_seconds() - self._one_off_before

    @property
    def _is_paced(self) -> bool:
        return self._brief.paced and not self._is_concurrent

    def _time(self, samples: int, now: float, latency: float, *, ends_lap: bool) -> None:
        self._lap_steps, self._lap_samples, self._step_began = self._lap_steps + 1, self._lap_samples + samples, now
        if ends_lap or self._steps <= _SINGLE_STEPS or now > self._lap_began + self._order.lap_seconds:
            self._close_lap(now, latency)

    def _close_lap(self, now: float, latency: float) -> None:
        began, setup = now if self._steps == 1 else min(now, self._lap_began), self._subject.setup_seconds
        latency = latency or (now - began) / self._lap_steps
        checked, self._check_seconds = self._subject.check_seconds - self._check_seconds, self._subject.check_seconds
        began = min(now, began + checked)
        worked, prepared = now - self._began_at - self._overhead - self._one_off, setup - self._setup_seconds
        self._laps.append(Lap(began, now, self._lap_steps, self._lap_samples, latency, prepared, worked))
        self._lap_began, self._lap_steps, self._lap_samples, self._setup_seconds = now, 0, 0, setup

    def _talk(self) -> None:
        while True:
            is_waiting = self._is_paced and not self._task
            self._send_progress(is_waiting=is_waiting)
            if self._is_report_due:
                self.send(self._subject.report())
            order = self._next_order(wait=is_waiting)
            if isinstance(order, Go):
                self._allowed, self._order, self._computed = self._steps + order.steps, order, time.thread_time()
                return
            if isinstance(order, Hold):
                self._hold()
            if order is None or isinstance(order, Hold):
                return
            self._task = self._prove(order) if isinstance(order, Prove) else self._profile()
            self._advance(None)

    def _advance(self, samples: int | None) -> None:
        assert self._task is not None
        try:
            self._task.send(samples)  # type: ignore[arg-type]
        except StopIteration:
            self._task = None

    def _prove(self, order: Prove) -> Generator[None, int, None]:
        with self._subject.observing() as observes:
            trace = evidence.OneDnnTrace() if order.trace_step and not self._is_concurrent else None
            try:
                if observes or trace:
                    yield
            finally:
                step_trace = trace.stop() if trace else None
        self.send(self._subject.report(order, step_trace))
        self._has_ended = self._brief.ends_with_proof

    def _profile(self) -> Generator[None, int, None]:
        self.send((yield from evidence.profile_steps()))

    def _send_progress(self, *, is_waiting: bool) -> None:
        subject, laps, self._laps = self._subject, self._laps, []
        computed = time.thread_time() - self._computed
        if problem := subject.problem:
            self.send(problem)
        tallies = {kind: Tally(**vars(count)) for kind, count in self._counts.items()}
        facts = subject.trains, subject.has_optimizer, self._is_concurrent, is_waiting, self._has_ended
        watched = None
        if self._has_ended or self._is_report_due or time.monotonic() > self._watched_at + _WATCHED_SECONDS:
            watched, self._watched_at = subject.watched(), time.monotonic()
        self.send(
            Progress(
                laps,
                tallies,
                *facts,
                subject.first_call_at,
                self._overhead,
                computed,
                os.getpgrp(),
                self._began_at,
                self._one_off,
                watched,
            )
        )
        self._sent_at = time.monotonic()

    def send(self, message: Message) -> None:
        if self._socket is None:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.settimeout(None)
            self._socket.connect(os.environ[CHANNEL])
        self._socket.sendall(message.encode())

    def _next_order(self, *, wait: bool) -> Message | None:
        assert self._socket is not None
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        while b"\n" not in self._received:
            if not wait and not poll.poll(0):
                return None
            if not (data := self._socket.recv(1 << 16)):
                os._exit(1)
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        order: Message = decode(line)
        return order
