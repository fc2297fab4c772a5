"""Profiles the first call of each model, and an update of each optimizer, to see what they really run with."""

from __future__ import annotations

import contextlib
import threading
from contextlib import AbstractContextManager
from typing import Any, Callable

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tuner._runtime.backends.support.calls import Call
from tuner._runtime.fast_path.guard import Guard
from tuner._runtime.fast_path.models import without_wrappers
from tuner._runtime.fast_path.stand_in import ATTRIBUTE
from tuner._runtime.hook.events import Listener
from tuner._worker.observe import Observation

# A program that makes a new model for each step must not be profiled for ever.
_MOST_PROFILES = 8
# The first call may itself be waiting for the thread that waits for it.
_WAIT_SECONDS = 30.0


class Witness(Listener):
    def __init__(self, aside: Callable[[], AbstractContextManager[None]]) -> None:
        self.observation, self._aside = Observation(), aside
        self._profiled: set[object] = set()
        self._updated: set[int] = set()
        # There is one profiler for the process.
        self._lock = threading.Lock()
        # The thread that has it, and the model or optimizer that it is for.
        self._open: tuple[int, int] | None = None
        self._key: object = None

    def before_call(self, model: Any, call: Call) -> None:
        if not isinstance(model, Module):
            return
        # A call may come before another thread has put the guard in place, or before that has found its way.
        guard = vars(without_wrappers(model)[0]).get(ATTRIBUTE)
        turns = guard.turns if isinstance(guard, Guard) else None
        if self._takes_profiler((id(model), torch.is_grad_enabled(), turns), model):
            if isinstance(guard, Guard):
                # The first audit runs the original too, so it must be over first.
                guard.prepare(call)
            self._start()

    def after_call(self, model: Any, call: Call, outputs: Any) -> None:
        self._stop(model)

    def before_update(self, optimizer: Optimizer) -> None:
        # The first update is never fused.
        if id(optimizer) in self._updated and self._takes_profiler(id(optimizer), optimizer):
            self._start()
        self._updated.add(id(optimizer))

    def after_update(self, optimizer: Optimizer) -> None:
        self._stop(optimizer)

    def _wants(self, key: object) -> bool:
        return key not in self._profiled and len(self._profiled) < _MOST_PROFILES

    def _takes_profiler(self, key: object, owner: object) -> bool:
        """A model's other calls wait for its first. Otherwise the one that is profiled may run unprepared."""
        if not self._wants(key) or torch._C._autograd._profiler_enabled():
            return False
        _, holder = self._open or (None, id(owner))
        if not self._lock.acquire(timeout=_WAIT_SECONDS if holder == id(owner) else 0):
            return False
        if not self._wants(key):
            self._lock.release()
            return False
        self._open, self._key = (threading.get_ident(), id(owner)), key
        return True

    def _start(self) -> None:
        with self._aside():
            self.observation.start()

    def _stop(self, owner: object) -> None:
        if self._open == (threading.get_ident(), id(owner)):
            # The program may have started a profiler of its own meanwhile.
            with self._aside(), contextlib.suppress(RuntimeError):
                self.observation.stop()
            self._profiled.add(self._key)
            self._open = self._key = None
            self._lock.release()
