"""The trade-off between throughput and latency."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from tuner._results.result import Trial


def without_drift(trials: Sequence[Trial]) -> list[Trial]:
    """The trials that timed steps, as if the machine had kept its typical speed throughout."""
    costs = [trial.baseline_cost for trial in trials if trial.baseline_cost]
    typical = statistics.median(costs or [1.0])
    corrected = []
    for trial in trials:
        if (sample := trial.sample) and sample.throughput and sample.p99 and trial.baseline_cost:
            slowness = trial.baseline_cost / typical
            sample = replace(sample, throughput=sample.throughput * slowness, p99=sample.p99 / slowness)
            corrected.append(replace(trial, sample=sample))
    return corrected


def pareto_front(trials: Sequence[Trial]) -> list[Trial]:
    """The trials that no other beats in both throughput and p99 latency, lowest latency first."""
    timed = [
        (t.sample.p99, -t.sample.throughput, t.number, t)
        for t in without_drift(trials)
        if t.sample and t.sample.p99 and t.sample.throughput
    ]
    front: list[Trial] = []
    best = 0.0
    for _, negative_throughput, _, trial in sorted(timed):
        if -negative_throughput > best:
            best = -negative_throughput
            front.append(trial)
    return front
