"""How far a run had got in its work at each moment of its running time, over all its processes."""

from collections.abc import Sequence

import numpy as np

from tuner._core.objectives import StepTimes
from tuner._worker.protocol import Lap

# After the first step, this many must follow without any preparing. The second is the first with a fused update.
_CLEAN_STEPS = 2
# One is enough if it takes this long, since all that a first use sets up is then done within it.
_LONG_STEP = 0.5
# Preparing that goes on past this many steps is part of the program's speed.
_MOST_WARM_STEPS = 10
_INSTANT = 1e-9


def warm_laps(laps: Sequence[Lap]) -> int | None:
    """How many of a process's laps are its warm-up. None while that is not over."""
    steps = clean = 0
    for count, lap in enumerate(laps[1:], 2):
        steps, clean = steps + lap.steps, 0 if lap.prepared else clean + lap.steps
        needed = 1 if lap.latency > _LONG_STEP else _CLEAN_STEPS
        if clean >= needed or steps >= _MOST_WARM_STEPS:
            return count
    return None


class Timeline:
    """A position is a count of samples. Replicas each do the whole work, so theirs is what one of them has done."""

    def __init__(self, processes: Sequence[Sequence[Lap]], replicas: int) -> None:
        self._replicas = replicas
        self._laps = [lap for laps in processes for lap in laps]
        edges = [np.array([(min(lap.began, lap.ended - _INSTANT), lap.ended) for lap in laps]) for laps in processes]
        self._moments = np.unique(np.concatenate(edges))
        middles = (self._moments[1:] + self._moments[:-1]) / 2
        self._positions, running = np.zeros(len(self._moments)), np.zeros(len(middles), bool)
        for laps, pairs in zip(processes, edges, strict=True):
            bounds, done = np.maximum.accumulate(pairs.ravel()), np.cumsum([0, *(lap.samples for lap in laps)])
            self._positions += np.interp(self._moments, bounds, np.repeat(done, 2)[1:-1]) / replicas
            running |= np.searchsorted(bounds, middles) % 2 == 1
        self._seconds = np.concatenate([[0], np.cumsum(np.diff(self._moments) * running)])

    def position_at(self, moment: float) -> float:
        return float(np.interp(moment, self._moments, self._positions))

    def between(self, start: float, end: float) -> StepTimes:
        seconds = np.interp([start, end], self._positions, self._seconds)
        ends = np.interp([lap.ended for lap in self._laps], self._moments, self._positions)
        # A step that only partly lies in the stretch stands in where no whole one does.
        within = [lap for lap, at in zip(self._laps, ends, strict=True) if start < at <= end]
        latencies = [lap.latency for lap in within or [self._laps[int(np.argmin(abs(ends - end)))]]]
        return StepTimes(float(seconds[1] - seconds[0]), (end - start) * self._replicas, latencies)
