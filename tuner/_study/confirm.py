"""Measures one set of settings against a reference on fresh pairs. Only these runs give a reported gain."""

import statistics
from dataclasses import replace

from tuner._core.statistics import standard_error
from tuner._measure.interface import Measurement, Sample
from tuner._results.result import Confirmed, Interval
from tuner._space.plan import LaunchPlan
from tuner._study.experiment import Experiment
from tuner._study.thresholds import FEWEST_PAIRS, LEAST_GAIN, LEAST_LOW, PAIRS

# Long turns that give this much less than slices are worth a second look; less is within one pair's noise.
_SLICING_MATTERS = 0.1
# A few whole runs settle a gain if its interval starts above the first, and within the second of the estimate.
_PLAIN_GAIN = 1.1
_PRECISE = 1.07


class NotConfirmed(Exception):
    def __init__(self, reason: str, measurement: Measurement | None = None) -> None:
        super().__init__(reason)
        self.measurement = measurement


def is_gain(speedup: Interval) -> bool:
    return speedup.estimate >= LEAST_GAIN and speedup.low >= LEAST_LOW


def compare(
    experiment: Experiment, plan: LaunchPlan, reference: LaunchPlan, pairs: int, *, whole: bool = False
) -> Confirmed:
    return _summary(plan, _pairs(experiment, plan, reference, pairs, whole=whole))


def confirm(experiment: Experiment, plan: LaunchPlan, baseline: LaunchPlan) -> Confirmed:
    """With at least one pair in long turns, since pausing can hide throttling."""
    sliced = _pairs(experiment, plan, baseline, FEWEST_PAIRS)
    if (sample := sliced[0].sample) and sample.counting and sample.counting.whole_runs:
        return _on_whole_runs(experiment, plan, baseline, sliced)
    sliced += _pairs(experiment, plan, baseline, PAIRS - 1 - FEWEST_PAIRS, least=0)
    if not experiment.scenario.interleaves:
        sliced += _pairs(experiment, plan, baseline, 1, least=0, profile=True)
        unsliced: list[Measurement] = []
        slicing_holds = True
    else:
        unsliced, slicing_holds = _check_slicing(experiment, plan, baseline, sliced)
    measurements = sliced + unsliced if slicing_holds else unsliced
    speedup = _summary(plan, measurements).speedup
    if speedup.estimate >= LEAST_GAIN and not is_gain(speedup):
        measurements = measurements + _pairs(experiment, plan, baseline, PAIRS, least=0, sliced=slicing_holds)
    return _summary(plan, measurements)


def _on_whole_runs(
    experiment: Experiment, plan: LaunchPlan, baseline: LaunchPlan, pairs: list[Measurement]
) -> Confirmed:
    """They are never paused, and they are slow, so a gain that is large and precise needs no more of them."""
    for count in (PAIRS - FEWEST_PAIRS, PAIRS):
        speedup = _summary(plan, pairs).speedup
        is_settled = speedup.low > max(_PLAIN_GAIN, speedup.estimate / _PRECISE)
        if not is_settled and (len(pairs) < PAIRS or (speedup.estimate >= LEAST_GAIN and not is_gain(speedup))):
            pairs = pairs + _pairs(experiment, plan, baseline, count, least=0)
    return _summary(plan, pairs)


def _check_slicing(
    experiment: Experiment, plan: LaunchPlan, baseline: LaunchPlan, sliced: list[Measurement]
) -> tuple[list[Measurement], bool]:
    """Pairs in long turns, more while they disagree with the sliced ones; and whether the sliced ones still count."""
    unsliced = _pairs(experiment, plan, baseline, 1, least=1, sliced=False, profile=True)
    if _slicing_flatters(sliced, unsliced):
        unsliced += _pairs(experiment, plan, baseline, 1, least=0, sliced=False)
    if not _slicing_flatters(sliced, unsliced):
        return unsliced, True
    unsliced += _pairs(experiment, plan, baseline, PAIRS - 2, least=1, sliced=False)
    return unsliced, not _differ_beyond_noise(sliced, unsliced)


def _mean(measurements: list[Measurement]) -> float:
    return statistics.fmean(measurement.log_ratio for measurement in measurements)


def _slicing_flatters(sliced: list[Measurement], unsliced: list[Measurement]) -> bool:
    return _mean(unsliced) - _mean(sliced) > _SLICING_MATTERS or _mean(sliced) < 0 <= _mean(unsliced)


def _differ_beyond_noise(sliced: list[Measurement], unsliced: list[Measurement]) -> bool:
    """Long turns are noisy enough to disagree by chance, and a few of them alone would confirm nothing."""
    error = standard_error([measurement.log_ratio for measurement in unsliced])
    return _mean(unsliced) - _mean(sliced) > 2 * error


def _pairs(
    experiment: Experiment,
    plan: LaunchPlan,
    reference: LaunchPlan,
    count: int,
    least: int = FEWEST_PAIRS,
    *,
    whole: bool = True,
    **options: bool,
) -> list[Measurement]:
    """Up to `count` pairs, as time allows, and no fewer than `least`."""
    request = experiment.request(plan, reference, fresh=True, whole=whole, **options)
    done: list[Measurement] = []
    while len(done) < count and (len(done) < least or experiment.has_time_for(4)):
        for measurement in experiment.measure_all([request] * min(experiment.measurer.slots, count - len(done))):
            if failure := measurement.failure:
                if experiment.time_left <= 0:
                    raise NotConfirmed("--timeout ran out")
                who = "the reference" if failure.in_reference else "it"
                raise NotConfirmed(f"{who} failed in a fresh run: {failure.detail}", measurement)
            done.append(measurement)
    return done


def _summary(plan: LaunchPlan, measurements: list[Measurement]) -> Confirmed:
    return Confirmed(
        plan.settings,
        Interval.from_log_ratios([measurement.log_ratio for measurement in measurements]),
        len(measurements),
        _typical([m.sample for m in measurements if m.sample]),
        _typical([m.reference for m in measurements if m.reference]),
    )


def _typical(samples: list[Sample]) -> Sample:
    """Geometric means of the times, the highest memory, and the details of the run that has most."""

    def mean(values: list[float | None]) -> float | None:
        return statistics.geometric_mean(filter(None, values)) if any(values) else None

    step_speedups = [sample.counting.step_speedup for sample in samples if sample.counting]
    return replace(
        max(samples, key=lambda sample: (len(sample.operators), len(sample.timeline))),
        cost=statistics.geometric_mean(sample.cost for sample in samples),
        throughput=mean([sample.throughput for sample in samples]),
        p50=mean([sample.p50 for sample in samples]),
        p99=mean([sample.p99 for sample in samples]),
        counting=samples[-1].counting and replace(samples[-1].counting, step_speedup=mean(step_speedups)),
        memory=max(sample.memory for sample in samples),
        warnings=tuple(dict.fromkeys(warning for sample in samples for warning in sample.warnings)),
    )
