"""What can be optimised. Inside tune it is always a cost: positive, and better when lower."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable


@dataclass(frozen=True)
class StepTimes:
    """A stretch of steps, over all instances."""

    seconds: float
    samples: float
    latencies: list[float]

    def percentile(self, percent: int) -> float:
        return sorted(self.latencies)[len(self.latencies) * percent // 100]


@dataclass(frozen=True)
class Objective:
    unit: str
    # From a cost to the figure that users see.
    in_unit: Callable[[float], float]
    maximize: bool = False
    # A gain above this more likely means that work was skipped.
    doubtful_gain: float = float("inf")


@dataclass(frozen=True)
class StepObjective(Objective):
    # Totals, not a median of turns: a rare slow step is part of the throughput.
    cost: Callable[[StepTimes], float] = lambda times: times.seconds / times.samples
    # Rare steps decide it, so each side must make many.
    is_tail: bool = False


def _milliseconds(seconds: float) -> float:
    return seconds * 1000


# The choices of --objective.
STEP_OBJECTIVES = {
    "throughput": StepObjective("ms per sample", _milliseconds),
    "p50": StepObjective("ms p50 latency", _milliseconds, cost=lambda times: times.percentile(50)),
    "p99": StepObjective("ms p99 latency", _milliseconds, cost=lambda times: times.percentile(99), is_tail=True),
}
REQUEST_RATE = Objective("requests/s", lambda cost: 1 / cost, maximize=True)
WALL_TIME = Objective("s wall time", float, doubtful_gain=3.0)
LOW_METRIC = Objective("metric", float)
HIGH_METRIC = Objective("metric", lambda cost: 1 / cost, maximize=True)
