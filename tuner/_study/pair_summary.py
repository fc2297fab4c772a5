"""Sums fresh pairs up. A stall of the machine is set aside, and stalls that the settings cause are not."""

import math
import statistics
from dataclasses import replace

from tuner._core.statistics import surprises
from tuner._measure.interface import Measurement, Sample, most_memory
from tuner._results.result import ONE_LOOK, Confirmed, Interval
from tuner._space.plan import LaunchPlan

# The machine stalls both sides alike. Settings that stall this many more times, or in this share more, are to blame.
_OWN_STALLS = 4
_OWN_SHARE = 0.25


def has_stalled(measurements: list[Measurement], latest: int) -> bool:
    """Whether the settings stalled in one of the latest pairs, so that more must show whose fault that is."""
    sides = _sides(measurements)
    return 1 in sides[-latest:] and 0 < sum(sides) < _OWN_STALLS


def summary_of(plan: LaunchPlan, measurements: list[Measurement], quantile: float = ONE_LOOK) -> Confirmed:
    sides = _sides(measurements)
    stalls_itself = sum(sides) >= min(_OWN_STALLS, max(2, _OWN_SHARE * len(sides)))
    kept = [each for each, side in zip(measurements, sides, strict=True) if side == 0 or (side > 0 and stalls_itself)]
    log_ratios = [measurement.log_ratio for measurement in kept]
    speedup = Interval.from_log_ratios(log_ratios, quantile)
    if stalls_itself:
        # A stall costs its whole time, which a mean of logarithms would understate.
        shift = 1 / statistics.fmean(map(math.exp, log_ratios)) / speedup.estimate
        speedup = Interval(speedup.estimate * shift, speedup.low * shift, speedup.high * shift)
    # Limits hold for every run.
    everything = [measurement.sample for measurement in measurements if measurement.sample]
    return Confirmed(
        plan.settings,
        speedup,
        len(kept),
        replace(_typical([m.sample for m in kept if m.sample], everything), lateness=_lateness(everything)),
        _typical([m.reference for m in kept if m.reference], [m.reference for m in measurements if m.reference]),
        set_aside=len(measurements) - len(kept),
        own_stalls=sides.count(1) * stalls_itself,
    )


def _sides(measurements: list[Measurement]) -> list[int]:
    """1 where the settings stalled, and -1 where the reference did."""
    return surprises([measurement.log_ratio for measurement in measurements])


def _lateness(samples: list[Sample]) -> tuple[int, int] | None:
    counts = [sample.lateness for sample in samples if sample.lateness]
    return (sum(late for late, _ in counts), sum(steps for _, steps in counts)) if counts else None


def _typical(samples: list[Sample], everything: list[Sample]) -> Sample:
    """Geometric means of the times, the highest memory, and the details of the run that has most."""

    def mean(values: list[float | None]) -> float | None:
        return statistics.geometric_mean(filter(None, values)) if any(values) else None

    countings = [sample.counting for sample in samples if sample.counting]
    counting = countings[-1] if countings else None
    if counting:
        ranges = [each.job_range for each in countings if each.job_range]
        low, high = (mean([each[end] for each in ranges]) for end in (0, 1))
        step_speedup = mean([each.step_speedup for each in countings])
        counting = replace(counting, step_speedup=step_speedup, job_range=(low, high) if low and high else None)
    return replace(
        max(everything, key=lambda sample: (len(sample.operators), len(sample.timeline))),
        cost=statistics.geometric_mean(sample.cost for sample in samples),
        throughput=mean([sample.throughput for sample in samples]) or samples[-1].throughput,
        first_token=mean([sample.first_token for sample in samples]),
        p50=mean([sample.p50 for sample in samples]),
        p99=mean([sample.p99 for sample in samples]),
        counting=counting,
        memory=most_memory(everything),
        warnings=tuple(dict.fromkeys(warning for sample in everything for warning in sample.warnings)),
    )
