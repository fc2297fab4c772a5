"""Tells how a program's time, from its first call of a model on, is shared among models, data and the rest."""

from __future__ import annotations

import collections
import ctypes
import os
import resource
import sys
import threading
import time
from typing import Any, Callable

from torch.optim import Optimizer
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tuner._runtime.backends.support.calls import Call
from tuner._runtime.hook.events import Listener, steps_under_way
from tuner._worker.watch.sampling import random_moments
from tuner._worker.watch.stacks import Place, is_idle, place_of

MODEL, DATA, OTHER = "model", "data", "other"
_SAMPLES_A_MEMORY_READING = 11
_MOST_FUNCTIONS = 8
# The kernel's time beyond this much for each page fault goes to something else, such as threads that yield.
_MOST_SECONDS_A_FAULT = 10e-6


class TimeSplit(Listener):
    """While any thread is in a model, the time is the model's."""

    def __init__(self, clock: Callable[[], float], own_memory: Callable[[], int]) -> None:
        """The clock leaves out the hook's own work, and `own_memory` is what the hook holds."""
        self._clock, self._own_memory = clock, own_memory
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        original = _BaseDataLoaderIter.__next__

        def timed(iterator: Any) -> Any:
            self._switch("batch", True)
            try:
                return original(iterator)
            finally:
                self._switch("batch", False)

        _BaseDataLoaderIter.__next__ = timed  # type: ignore[method-assign,assignment]

    def _reset(self) -> None:
        self._lock, self._stopped = threading.RLock(), threading.Event()
        self.began_at: float | None = None
        self.seconds = dict.fromkeys((MODEL, DATA, OTHER), 0.0)
        # Pairs of a time and the bytes in use then.
        self.memory: list[tuple[float, int]] = []
        self._open: set[tuple[int, str]] = set()
        self._since, self._thread = 0.0, 0
        self._places: collections.Counter[Place] = collections.Counter()
        self._idle = 0
        # In all at the latest switch, and in models.
        self._usage, self._model_usage = _usage(), [0.0, 0.0, 0.0]

    def before_call(self, model: Any, call: Call) -> None:
        self._thread = threading.get_ident()
        if self.began_at is None:
            self.began_at, self._since, self._usage = time.monotonic(), self._clock(), _usage()
            threading.Thread(target=self._sample, name="tune", daemon=True).start()
        # Nobody is told of a backward pass or an update that raised.
        self._switch("backward", False)
        if (self._thread, "update") in self._open and not steps_under_way():
            self._switch("update", False)
        self._switch("call", True)

    def after_call(self, model: Any, call: Call, outputs: Any) -> None:
        self._switch("call", False)

    def before_backward(self, loss: Any) -> None:
        self._switch("backward", True)

    def after_backward(self) -> None:
        self._switch("backward", False)

    def before_update(self, optimizer: Optimizer) -> None:
        self._switch("update", True)

    def after_update(self, optimizer: Optimizer) -> None:
        self._switch("update", False)

    def catch_up(self) -> None:
        self._switch("nothing", False)

    def stop(self) -> None:
        self.catch_up()
        self._stopped.set()

    def functions(self) -> tuple[dict[str, float], float]:
        """The heaviest lines of the other time, with their seconds; and the seconds when all threads waited."""
        with self._lock:
            seconds = self.seconds[OTHER] / max(1, self._idle + sum(self._places.values()))
            lines: collections.Counter[str] = collections.Counter()
            names: dict[str | None, str] = {}
            # A line is named with the library's function that it was in most often.
            for place, count in self._places.most_common():
                name = names.setdefault(place.own_line or place.library_function, ", in ".join(filter(None, place)))
                lines[name] += count
            return {name: count * seconds for name, count in lines.most_common(_MOST_FUNCTIONS)}, self._idle * seconds

    @property
    def faulting(self) -> float:
        own, kernel, faults = self._model_usage
        return min(kernel, faults * _MOST_SECONDS_A_FAULT) / max(own + kernel, 1e-6)

    @property
    def _part(self) -> str:
        kinds = {kind for _, kind in self._open}
        return MODEL if kinds - {"batch"} else DATA if kinds else OTHER

    def _switch(self, kind: str, is_open: bool) -> None:
        with self._lock:
            if self.began_at is not None and not self._stopped.is_set():
                now = self._clock()
                self.seconds[self._part] += max(0.0, now - self._since)
                before, self._since, self._usage = self._usage, now, _usage()
                if self._part == MODEL:
                    self._model_usage = [x + new - old for x, new, old in zip(self._model_usage, self._usage, before)]
            (self._open.add if is_open else self._open.discard)((threading.get_ident(), kind))

    def _sample(self) -> None:
        for samples, _ in enumerate(random_moments(self._stopped), 1):
            with self._lock:
                if self._part == OTHER:
                    self._look_at_the_threads()
            if samples % _SAMPLES_A_MEMORY_READING == 0:
                self.memory.append((self._clock(), _bytes_in_use() - self._own_memory()))

    def _look_at_the_threads(self) -> None:
        """The one that calls the models comes first. If that waits, it may be for another."""
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        own = frames.pop(self._thread, None)
        busy = [frame for frame in (own, *frames.values()) if frame and not is_idle(frame)]
        if busy and busy[0] is own:
            busy = busy[:1]
        if place := next(filter(None, map(place_of, busy)), None):
            self._places[place] += 1
        elif own not in busy:
            self._idle += 1


def _usage() -> tuple[float, float, float]:
    """The process's own CPU seconds, the kernel's for it, and its page faults."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime, usage.ru_stime, usage.ru_minflt


class _Heap(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 8), ("free_bytes", ctypes.c_size_t), ("after", ctypes.c_size_t))


def _bytes_in_use() -> int:
    """Batches of many shapes leave glibc's heap with ever more holes, which are no leak."""
    with open("/proc/self/statm") as file:
        resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    if (ask := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        return resident
    ask.restype = _Heap
    return resident - int(ask().free_bytes)
