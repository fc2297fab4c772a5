"""A whole job's gain that was worked out from its steps: its error, and its check on a pair of whole runs."""

import math
from dataclasses import replace

from tuner._core.statistics import SURPRISE
from tuner._measure.interface import Counting, Measurement, Purpose
from tuner._results.result import Confirmed, Interval
from tuner._space.plan import LaunchPlan
from tuner._study.confirm import NotConfirmed
from tuner._study.experiment import Experiment
from tuner._study.thresholds import LEAST_GAIN

# Where preparing takes this share of a job, small costs that no step shows can undo the gain.
_NOTICEABLE_SHARE = 0.05
# A job's first steps may gain far more than the later ones. Of a smaller gain, one pair could not show that.
_LARGE_GAIN = 1.15
_LONGEST_CHECKED = 60.0
# One pair of whole runs is off by about this much. An estimate that lies further from it has missed something.
_PAIR_ERROR = 1.05
# A pair of whole runs takes about as long as this many pairs of steps.
_LAUNCHES = 3


def with_its_error(experiment: Experiment, plan: LaunchPlan, baseline: LaunchPlan, measured: Confirmed) -> Confirmed:
    """More pairs would not narrow that error, so it joins the interval only once they have been judged.

    It raises `NotConfirmed` if the settings fail in a whole run.
    """
    counting, speedup = measured.sample.counting, measured.speedup
    if not (counting and counting.job_range):
        return measured
    speedup = replace(speedup, low=speedup.low * counting.job_range[0], high=speedup.high * counting.job_range[1])
    measured = replace(measured, speedup=speedup)
    pair = _whole_runs(experiment, plan, baseline) if _is_worth_checking(counting, speedup) else None
    # Such a figure may be a stall, which only a repeat can show.
    if pair and pair.log_ratio > max(0.0, SURPRISE - math.log(speedup.estimate)):
        pair = _whole_runs(experiment, plan, baseline) or pair
    return _held_to(pair, measured) if pair else measured


def _held_to(pair: Measurement, measured: Confirmed) -> Confirmed:
    """One pair can lower a claim, and cannot raise it. It alone has seen the job's end, so its limits count too."""
    whole, speedup, own = math.exp(-pair.log_ratio), measured.speedup, measured.sample
    assert pair.sample and own.counting
    speedup = Interval(min(speedup.estimate, whole * _PAIR_ERROR), min(speedup.low, whole / LEAST_GAIN), speedup.high)
    sample = replace(
        own,
        counting=replace(own.counting, whole_speedup=whole),
        memory=max(own.memory, pair.sample.memory),
        same_text=own.same_text and pair.sample.same_text,
    )
    return replace(measured, speedup=speedup, sample=sample)


def _is_worth_checking(counting: Counting, speedup: Interval) -> bool:
    seconds = counting.length.seconds if counting.length else math.inf
    is_doubtful = counting.preparation > _NOTICEABLE_SHARE * seconds or speedup.estimate > _LARGE_GAIN
    return seconds <= _LONGEST_CHECKED and speedup.low >= 1 and is_doubtful


def _whole_runs(experiment: Experiment, plan: LaunchPlan, baseline: LaunchPlan) -> Measurement | None:
    if not experiment.has_time_for(_LAUNCHES):
        return None
    experiment.observer.step("checking the estimate on a pair of whole runs")
    request = experiment.request(plan, baseline, purpose=Purpose.CLAIM, fresh=True, whole=True, to_the_end=True)
    measurement = experiment.measure(request)
    if (failure := measurement.failure) and not (failure.is_passing or experiment.time_left <= 0):
        raise NotConfirmed(f"it failed in a whole run: {failure.detail}", measurement)
    return None if failure else measurement
