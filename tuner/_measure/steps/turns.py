"""Sums up the turns that one side of a measurement has had."""

from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from tuner._core.objectives import StepTimes
from tuner._worker.protocol import Lap

Progress = list[tuple[float, float]]
# Of a turn, the report's timeline has room for about this many.
_DRAWN_STEPS = 16


@dataclass
class Turns:
    seconds: list[float] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)
    latencies: list[list[float]] = field(default_factory=list)
    steps: int = 0
    timeline: list[list[tuple[float, float]]] = field(default_factory=list)
    busy: dict[int, float] = field(default_factory=dict)

    def add(self, laps: list[list[Lap]], *, lockstep: bool) -> bool:
        """Count one turn of all instances. Only the time in which they all ran counts; False if there was none."""
        if not all(laps):
            return False
        runs = list(map(_progress, laps))
        start, end = max(run[0][0] for run in runs), min(run[-1][0] for run in runs)
        if end <= start:
            return False
        if lockstep:
            start, end = min(run[0][0] for run in runs), max(run[-1][0] for run in runs)
        self.seconds.append(end - start)
        self.samples.append(sum(_done_by(run, end) - _done_by(run, start) for run in runs))
        self.latencies.append([lap.latency for own in laps for lap in own])
        self.steps += sum(lap.steps for own in laps[: 1 if lockstep else None] for lap in own)
        self.timeline = self.timeline or [[] for _ in runs]
        for line, run in zip(self.timeline, runs, strict=True):
            stride = max(1, len(run) // _DRAWN_STEPS)
            marks = [time for time, _ in run[:-1:stride]] + [run[-1][0]]
            line.extend(pairwise(marks))
        return True

    def times(self, start: int = 0, stop: int | None = None) -> StepTimes:
        which = slice(start, stop)
        latencies = [latency for turn_latencies in self.latencies[which] for latency in turn_latencies]
        return StepTimes(sum(self.seconds[which]), sum(self.samples[which]), latencies)


def _progress(laps: list[Lap]) -> Progress:
    """Pairs of a time and the samples done by then."""
    moments = [laps[0].began, *(lap.ended for lap in laps)]
    return list(zip(moments, accumulate((lap.samples for lap in laps), initial=0), strict=True))


def _done_by(run: Progress, moment: float) -> float:
    after = bisect_left(run, moment, key=lambda point: point[0])
    if after in (0, len(run)):
        return run[min(after, len(run) - 1)][1]
    (start, before), (end, total) = run[after - 1], run[after]
    return before + (total - before) * (moment - start) / (end - start)
