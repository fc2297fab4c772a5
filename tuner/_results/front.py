"""The trade-off between throughput and latency."""

from collections.abc import Sequence

from tuner._results.result import Trial


def pareto_front(trials: Sequence[Trial]) -> list[Trial]:
    """The trials that no other beats in both throughput and p99 latency, as measured, lowest latency first."""
    timed = [
        (t.sample.p99, -t.sample.throughput, t.number, t)
        for t in trials
        if t.sample and t.sample.p99 and t.sample.throughput and not t.sample.curve
    ]
    front: list[Trial] = []
    best = 0.0
    for _, negative_throughput, _, trial in sorted(timed):
        if -negative_throughput > best:
            best = -negative_throughput
            front.append(trial)
    return front
