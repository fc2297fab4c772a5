"""Tells how a program's time, from its first call of a model on, is shared among models, data and the rest."""

from __future__ import annotations

import collections
import os
import sys
import threading
import time
from typing import Any, Callable

from torch.optim import Optimizer
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tuner._runtime.backends.support.calls import Call
from tuner._runtime.hook.events import Listener, steps_under_way
from tuner._worker.watch.sampling import random_moments

MODEL, DATA, OTHER = "model", "data", "other"
_SAMPLES_A_MEMORY_READING = 11
_MOST_FUNCTIONS = 8
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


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
        # Pairs of a time and the resident bytes then.
        self.memory: list[tuple[float, int]] = []
        self._open: set[tuple[int, str]] = set()
        self._since, self._thread = 0.0, 0
        self._functions: collections.Counter[str] = collections.Counter()

    def before_call(self, model: Any, call: Call) -> None:
        self._thread = threading.get_ident()
        if self.began_at is None:
            self.began_at, self._since = time.monotonic(), self._clock()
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

    def functions(self) -> dict[str, float]:
        """The Python functions that took most of the other time, with their seconds."""
        with self._lock:
            seconds = self.seconds[OTHER] / max(1, sum(self._functions.values()))
            return {name: count * seconds for name, count in self._functions.most_common(_MOST_FUNCTIONS)}

    @property
    def _part(self) -> str:
        kinds = {kind for _, kind in self._open}
        return MODEL if kinds - {"batch"} else DATA if kinds else OTHER

    def _switch(self, kind: str, is_open: bool) -> None:
        with self._lock:
            if self.began_at is not None and not self._stopped.is_set():
                now = self._clock()
                self.seconds[self._part] += max(0.0, now - self._since)
                self._since = now
            (self._open.add if is_open else self._open.discard)((threading.get_ident(), kind))

    def _sample(self) -> None:
        for samples, _ in enumerate(random_moments(self._stopped), 1):
            with self._lock:
                frame = sys._current_frames().get(self._thread) if self._part == OTHER else None
                if frame and not frame.f_code.co_filename.startswith(_OURS):
                    code = frame.f_code
                    self._functions[f"{code.co_name} ({_short(code.co_filename)}:{code.co_firstlineno})"] += 1
            frame = None
            if samples % _SAMPLES_A_MEMORY_READING == 0:
                self.memory.append((self._clock(), _resident_bytes() - self._own_memory()))


def _short(path: str) -> str:
    """From its package on, or else the file's name."""
    _, is_installed, inside = path.rpartition("site-packages/")
    return inside if is_installed else os.path.basename(path)


def _resident_bytes() -> int:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
