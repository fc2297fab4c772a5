"""Sums up the turns that one side of a measurement has had."""

from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from tuner._measure.job import Objective

Progress = list[tuple[float, float]]


@dataclass
class Turns:
    seconds: list[float] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)
    latencies: list[list[float]] = field(default_factory=list)
    steps: int = 0
    timeline: list[list[tuple[float, float]]] = field(default_factory=list)
    busy: dict[int, float] = field(default_factory=dict)

    def add(self, reports: list[dict[str, Any]], *, lockstep: bool) -> bool:
        """Count one turn of all instances. Only the time in which they all ran counts; False if there was none."""
        runs: list[Progress] = [report["progress"] for report in reports]
        if not all(runs):
            return False
        start, end = max(run[0][0] for run in runs), min(run[-1][0] for run in runs)
        if end <= start:
            return False
        if lockstep:
            start, end = min(run[0][0] for run in runs), max(run[-1][0] for run in runs)
        self.seconds.append(end - start)
        self.samples.append(sum(_done_by(run, end) - _done_by(run, start) for run in runs))
        self.latencies.append([latency for report in reports for latency in report["latencies"]])
        self.steps += sum(report["steps"] for report in reports[: 1 if lockstep else None])
        self.timeline = self.timeline or [[] for _ in runs]
        for line, run in zip(self.timeline, runs, strict=True):
            stride = max(1, len(run) // 16)
            marks = [time for time, _ in run[:-1:stride]] + [run[-1][0]]
            line.extend(pairwise(marks))
        return True

    def cost(self, objective: Objective, turn: int | None = None) -> float:
        """Over one turn or over all. Totals, not a median of turns: a rare slow step is part of the throughput."""
        which = slice(None) if turn is None else slice(turn, turn + 1)
        if objective == "throughput":
            return sum(self.seconds[which]) / sum(self.samples[which])
        latencies = sorted(latency for turn_latencies in self.latencies[which] for latency in turn_latencies)
        return latencies[len(latencies) * (50 if objective == "p50" else 99) // 100]


def _done_by(run: Progress, moment: float) -> float:
    after = bisect_left(run, moment, key=lambda point: point[0])
    if after in (0, len(run)):
        return run[min(after, len(run) - 1)][1]
    (start, before), (end, total) = run[after - 1], run[after]
    return before + (total - before) * (moment - start) / (end - start)
