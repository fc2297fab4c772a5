"""Measures one set of settings against a reference on fresh pairs. Only these runs give a reported gain."""

import math

from scipy.special import stdtrit

from tuner._measure.interface import Measurement, Purpose
from tuner._results.result import Confirmed
from tuner._space.plan import LaunchPlan
from tuner._study.experiment import Experiment
from tuner._study.pair_summary import has_stalled, summary_of
from tuner._study.thresholds import (
    FEWEST_CONFIRMING_PAIRS,
    FEWEST_PAIRS,
    LEAST_GAIN,
    LEAST_LOW,
    MOST_PAIRS,
    PAIRS,
    UNDECIDED_GAIN,
)

# A confirmation looks at its pairs up to five times, so each look may err this seldom.
_CERTAINTY = 0.997
# Stopping once the answer is clear favours intervals that are narrow by chance. This is Pocock's level for two looks.
_SEVERAL_LOOKS = 0.985
# The first pairs alone do not rule out a gain while their interval reaches this.
_WORTH_A_SECOND_LOOK = 1.06
# The fewest pairs settle a gain if its interval starts above the first, and within the second of the estimate.
_PLAIN_GAIN = 1.1
_PRECISE = 1.1


class NotConfirmed(Exception):
    """Without a measurement, the time ran out."""

    def __init__(self, reason: str, measurement: Measurement | None = None) -> None:
        super().__init__(reason)
        self.measurement = measurement

    @property
    def is_the_settings_fault(self) -> bool:
        failure = self.measurement and self.measurement.failure
        return bool(failure and not failure.is_passing)


def is_gain(measured: Confirmed) -> bool:
    """Of a result of `confirm`."""
    speedup, pairs = measured.speedup, measured.pairs
    is_sure = math.log(speedup.estimate) > stdtrit(pairs - 1, _CERTAINTY) * speedup.log_error(pairs, _SEVERAL_LOOKS)
    return speedup.estimate >= LEAST_GAIN and speedup.low >= LEAST_LOW and is_sure


def is_decided(measured: Confirmed) -> bool:
    return is_gain(measured) or measured.speedup.high < UNDECIDED_GAIN


def compare(
    experiment: Experiment, plan: LaunchPlan, reference: LaunchPlan, pairs: int, *, whole: bool = False
) -> Confirmed:
    done: list[Measurement] = []
    _add_pairs(experiment, plan, reference, done, pairs, FEWEST_PAIRS, whole=whole, settles=whole)
    return summary_of(plan, done)


def compare_briefly(experiment: Experiment, plan: LaunchPlan, reference: LaunchPlan) -> Confirmed:
    """The fewest pairs, and one more if they show neither which side is faster nor that the two are alike."""
    done: list[Measurement] = []
    _add_pairs(experiment, plan, reference, done, FEWEST_PAIRS, FEWEST_PAIRS)
    speedup = summary_of(plan, done).speedup
    if speedup.low < 1 < speedup.high and max(speedup.high, 1 / speedup.low) > _WORTH_A_SECOND_LOOK:
        _add_pairs(experiment, plan, reference, done, FEWEST_PAIRS + 1, FEWEST_PAIRS)
    return summary_of(plan, done)


def confirm(
    experiment: Experiment, plan: LaunchPlan, baseline: LaunchPlan, likely_gain: float = 1.0, *, settles: bool = True
) -> Confirmed:
    """In long turns, since production is never paused and pausing can hide throttling."""
    done: list[Measurement] = []

    def add(total: int, *, profile: bool = False) -> list[Measurement]:
        known, least = len(done), min(total, FEWEST_CONFIRMING_PAIRS)
        options = {"whole": True, "sliced": False, "profile": profile, "likely_gain": likely_gain, "settles": settles}
        _add_pairs(experiment, plan, baseline, done, total, least, **options)
        return done[known:]

    def so_far() -> Confirmed:
        return summary_of(plan, done, _SEVERAL_LOOKS)

    add(1, profile=True)
    add(FEWEST_CONFIRMING_PAIRS)
    measured = so_far()
    # A study that has had its time adds pairs only where the answer is still open.
    is_due = experiment.is_short and not experiment.can_spare_time_for(PAIRS - len(done))
    if _is_plain(measured) or (is_due and not measured.set_aside and is_decided(measured) and not _is_open(measured)):
        return measured
    add(PAIRS)
    latest = len(done)
    while len(done) < MOST_PAIRS and (has_stalled(done, latest) or _is_open(so_far())):
        if not (latest := len(add(len(done) + PAIRS))):
            break
    return so_far()


def _is_plain(measured: Confirmed) -> bool:
    """A gain that is large and precise needs no more pairs, and nor does one that is surely too small."""
    speedup = measured.speedup
    is_large = is_gain(measured) and speedup.low > max(_PLAIN_GAIN, speedup.estimate / _PRECISE)
    return (is_large or speedup.high < LEAST_GAIN) and not measured.set_aside


def _is_open(measured: Confirmed) -> bool:
    speedup = measured.speedup
    may_gain = speedup.estimate >= LEAST_GAIN or (measured.pairs <= PAIRS and speedup.high >= _WORTH_A_SECOND_LOOK)
    return not is_gain(measured) and (may_gain or not is_decided(measured))


def _add_pairs(
    experiment: Experiment,
    plan: LaunchPlan,
    reference: LaunchPlan,
    done: list[Measurement],
    total: int,
    least: int,
    **options: float,
) -> None:
    """Until there are `total`, as time allows, and no fewer than `least`."""
    while len(done) < total and (len(done) < least or experiment.has_time_for(1)):
        numbers = range(len(done), min(total, len(done) + experiment.measurer.slots))
        # The sides take turns at going first, so that a trend cancels.
        requests = [
            experiment.request(
                plan, reference, purpose=Purpose.CLAIM, fresh=True, reference_first=number % 2 == 0, **options
            )
            for number in numbers
        ]
        for measurement in experiment.measure_all(requests):
            if not (failure := measurement.failure):
                done.append(measurement)
            elif experiment.time_left > 0:
                who = "the baseline" if failure.in_reference else "it"
                raise NotConfirmed(f"{who} failed in a fresh run: {failure.detail}", measurement)
        if experiment.time_left <= 0 and len(done) < least:
            raise NotConfirmed("--timeout ran out")
