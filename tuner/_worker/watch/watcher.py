"""All that listens while the baseline of a program is watched."""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager
from typing import Callable

from tuner._worker.facts import Watched
from tuner._worker.watch.call_sample import CallSample
from tuner._worker.watch.habits import Habits
from tuner._worker.watch.time_split import TimeSplit

# The copies in the sample also keep the heap from shrinking around them.
_WITH_HOLES = 3


class Watcher:
    def __init__(self, aside: Callable[[], AbstractContextManager[None]], clock: Callable[[], float]) -> None:
        # Backends import these, which cannot be done any more once the program is exiting.
        for name in ("concurrent.futures.process", "concurrent.futures.thread"):
            importlib.import_module(name)
        self.sample, self._habits = CallSample(aside), Habits(aside)
        self.split = TimeSplit(clock, lambda: _WITH_HOLES * self.sample.size)
        self.listeners = [self._habits, self.sample, self.split]

    def so_far(self) -> Watched:
        split = self.split
        split.catch_up()
        seconds, memory = dict(split.seconds), list(split.memory)
        return Watched(split.began_at or 0.0, seconds, *split.functions(), memory, self._habits.wastes, split.faulting)
