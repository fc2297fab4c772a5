"""A whole job's gain that was worked out from its steps: its error, and its check on whole runs."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from tuner._core.statistics import SURPRISE
from tuner._measure.interface import Measurement, Purpose, Sample, most_memory
from tuner._results.result import Confirmed, Interval
from tuner._space.plan import LaunchPlan
from tuner._study.confirm import NotConfirmed
from tuner._study.experiment import Experiment

# Where preparing takes this share of a job, small costs that no step shows can undo the gain.
_NOTICEABLE_SHARE = 0.05
# A job's first steps may gain far more than the later ones. Of a smaller gain, a few pairs could not show that.
_CHECKED_GAIN = 1.15
_LONGEST_CHECKED = 60.0
# Whole runs cannot take turns, so one pair is off by about this much. So few pairs cannot tell their own error.
_PAIR_ERROR = 0.05
_MOST_PAIRS = 3


def with_its_error(experiment: Experiment, plan: LaunchPlan, baseline: LaunchPlan, measured: Confirmed) -> Confirmed:
    """More pairs of steps would not narrow that error, so it joins the interval only once they have been judged.

    It raises `NotConfirmed` if the settings fail in a whole run, or if the time ends while those leave the gain open.
    """
    sample, speedup = measured.sample, measured.speedup
    if not ((counting := sample.counting) and counting.job_range):
        return measured
    speedup = replace(speedup, low=speedup.low * counting.job_range[0], high=speedup.high * counting.job_range[1])
    if counting.followed_speedup:
        speedup = _held_to([counting.followed_speedup], speedup)
    gains, seconds = list[float](), seconds_to_check(sample, speedup.estimate)
    while seconds and speedup.low >= 1:
        if not _needs_a_pair(gains, speedup, has_spare_time=seconds < experiment.spare_time):
            break
        has_time = seconds < experiment.time_left
        pair = _whole_runs(experiment, plan, baseline, reference_first=len(gains) % 2 == 0) if has_time else None
        if pair is None:
            if gains and _held_to(gains, speedup).low < 1 and experiment.time_left <= seconds:
                raise NotConfirmed("--timeout ran out")
            break
        gains.append(math.exp(-pair.log_ratio))
        sample = _with_the_limits_of(pair, sample)
    sample = replace(sample, counting=replace(counting, whole_speedups=tuple(gains)))
    return replace(measured, sample=sample, speedup=_held_to(gains, speedup) if gains else speedup)


def seconds_to_check(sample: Sample, gain: float) -> float:
    """How long one pair of whole runs takes, or 0 if this gain needs none."""
    counting = sample.counting
    if not (counting and counting.length) or counting.whole_runs:
        return 0.0
    seconds = counting.length.seconds
    is_doubtful = counting.preparation > _NOTICEABLE_SHARE * seconds or gain > _CHECKED_GAIN
    return seconds + seconds / gain if is_doubtful and seconds <= _LONGEST_CHECKED else 0.0


def _needs_a_pair(gains: Sequence[float], speedup: Interval, *, has_spare_time: bool) -> bool:
    if not gains:
        return True
    if len(gains) >= _MOST_PAIRS:
        return False
    # One of two that lie so far apart has stalled, and only a third can tell which.
    if math.log(max(gains) / min(gains)) > SURPRISE:
        return True
    gain, error = _middle(gains)
    if gain < error**2:
        # One figure alone may be a stall, and otherwise it takes a hope of showing a gain.
        return len(gains) == 1 or gain > 1
    shortfall = speedup.estimate / gain
    return shortfall > error and (has_spare_time or (len(gains) == 1 and math.log(shortfall) > SURPRISE))


def _held_to(gains: Sequence[float], speedup: Interval) -> Interval:
    """Whole runs can lower a claim, and cannot raise it. An estimate that they do not bear out yields to them."""
    gain, error = _middle(gains)
    low = min(speedup.low, gain / error**2)
    if speedup.estimate <= gain * error:
        return replace(speedup, low=low)
    return Interval(gain, low, min(speedup.high, gain * error**2))


def _middle(gains: Sequence[float]) -> tuple[float, float]:
    """Their median, and its standard error as a factor."""
    return math.exp(statistics.median(map(math.log, gains))), math.exp(_PAIR_ERROR / math.sqrt(len(gains)))


def _with_the_limits_of(pair: Measurement, sample: Sample) -> Sample:
    """Only a whole run has seen the job's end."""
    assert pair.sample
    memory = most_memory([sample, pair.sample])
    return replace(sample, memory=memory, same_text=sample.same_text and pair.sample.same_text)


def _whole_runs(
    experiment: Experiment, plan: LaunchPlan, baseline: LaunchPlan, *, reference_first: bool
) -> Measurement | None:
    experiment.observer.step("checking the estimate on a pair of whole runs")
    request = experiment.request(
        plan, baseline, purpose=Purpose.CHECK, fresh=True, whole=True, reference_first=reference_first
    )
    measurement = experiment.measure(request)
    if (failure := measurement.failure) and not (failure.is_passing or experiment.time_left <= 0):
        raise NotConfirmed(f"it failed in a whole run: {failure.detail}", measurement)
    return None if failure else measurement
