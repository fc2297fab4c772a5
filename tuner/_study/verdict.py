"""What fresh pairs show. All of it is a pure function of the measurements."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from scipy.special import stdtrit

from tuner._core.statistics import standard_error, surprises
from tuner._measure.interface import Measurement, Sample, most_memory
from tuner._measure.lateness import shows_p99
from tuner._results.result import Confirmed, Interval, Limits
from tuner._space.plan import LaunchPlan
from tuner._study.thresholds import (
    FEWEST_PAIRS,
    LEAST_GAIN,
    LEAST_LOW,
    MOST_PAIRS,
    UNDECIDED_GAIN,
    USUAL_NOISE,
    USUAL_PAIRS,
)

# A confirmation looks at its pairs several times, so each look may err this seldom.
_CERTAINTY = 0.997
# Stopping once the answer is clear favours intervals that are narrow by chance. The second is Pocock's for two looks.
ONE_LOOK, _SEVERAL_LOOKS = 0.975, 0.985
# What is known beforehand of how processes differ counts as so many pairs.
_KNOWN_PAIRS = 2
# The usual pairs do not rule out a gain while their interval reaches this.
_WORTH_A_SECOND_LOOK = 1.06
# Fewer pairs than usual settle a gain whose interval starts above the first, and within the second of the estimate.
_PLAIN_GAIN, _PRECISE = 1.1, 1.15
# The machine stalls both sides alike. Settings that stall this many more times, or in this share more, are to blame.
_OWN_STALLS, _OWN_SHARE = 4, 0.25


@dataclass(eq=False)
class Claim:
    """All that a confirmation has measured of one plan."""

    plan: LaunchPlan
    # How much two processes differ, by the runs before it. None for a fixed number of pairs, which must tell that.
    noise: float | None = USUAL_NOISE
    pairs: list[Measurement] = field(default_factory=list)
    failed: Measurement | None = None
    # A server's long window at the rate of the pairs.
    held: Sample | None = None


class Outcome(Enum):
    EXPORT = auto()
    NO_GAIN = auto()
    # The settings themselves crashed, or answered wrongly.
    FAILED = auto()
    # A run was lost through no fault of theirs.
    UNLUCKY = auto()
    OUT_OF_TIME = auto()
    TOO_NOISY = auto()


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str = ""
    measured: Confirmed | None = None


def verdict_on(claim: Claim, limits: Limits) -> Verdict:
    if claim.failed and (failure := claim.failed.failure):
        who = "the baseline" if failure.in_reference else "it"
        reason = f"The best settings could not be confirmed, since {who} failed in a fresh run: {failure.detail}."
        return Verdict(Outcome.UNLUCKY if failure.is_passing else Outcome.FAILED, reason)
    if len(claim.pairs) < FEWEST_PAIRS:
        return Verdict(Outcome.OUT_OF_TIME, "the time ran out before the best settings were confirmed")
    measured = summary_of(claim)
    if not (is_gain(measured) or limits.broken_by(measured.reference)):
        return Verdict(*_without_gain(measured), measured)
    if measured.sample.curve and measured.sample.throughput and not claim.held:
        return Verdict(Outcome.OUT_OF_TIME, "the time ran out before the server had held its rate", measured)
    if broken := limits.not_shown_by(measured.sample):
        return Verdict(Outcome.NO_GAIN, f"In confirmation the best settings had {broken}.", measured)
    if measured.sample.curve and not measured.sample.throughput:
        return Verdict(Outcome.NO_GAIN, "In a long run, the best settings held no rate at all.", measured)
    return Verdict(Outcome.EXPORT, "", measured)


def _without_gain(measured: Confirmed) -> tuple[Outcome, str]:
    runs = measured.pairs + measured.set_aside
    if measured.own_stalls:
        stalls = f"{measured.own_stalls} of {runs} fresh runs"
        return Outcome.NO_GAIN, f"The best settings stalled in {stalls}, far more often than the baseline."
    if is_decided(measured) and measured.speedup.estimate < LEAST_GAIN:
        return Outcome.NO_GAIN, f"On fresh runs the best settings gained under {LEAST_GAIN - 1:.0%}."
    if runs < MOST_PAIRS:
        return Outcome.OUT_OF_TIME, "the time ran out while the gain was still within the noise"
    return Outcome.TOO_NOISY, (
        f"The runs differ too much: {measured.pairs} fresh pairs neither show a gain nor rule one out. "
        "Try again on a quieter host, under a new --study name."
    )


def log_error(speedup: Interval, freedom: int, quantile: float) -> float:
    """The standard error that an interval was made from."""
    return math.log(speedup.high / speedup.estimate) / float(stdtrit(freedom, quantile))


def is_gain(measured: Confirmed) -> bool:
    speedup, freedom = measured.speedup, measured.pairs - 1 + _KNOWN_PAIRS
    error = log_error(speedup, freedom, _SEVERAL_LOOKS)
    is_sure = bool(math.log(speedup.estimate) > stdtrit(freedom, _CERTAINTY) * error)
    return speedup.estimate >= LEAST_GAIN and speedup.low >= LEAST_LOW and is_sure


def is_decided(measured: Confirmed) -> bool:
    return is_gain(measured) or measured.speedup.high < UNDECIDED_GAIN


def is_settled(claim: Claim) -> bool:
    """Whether more pairs would be of no use. From the usual number on, they are added that many at a time."""
    count, measured = len(claim.pairs), summary_of(claim)
    speedup, sides = measured.speedup, _stalled_sides(claim.pairs)
    if count < USUAL_PAIRS:
        is_large = is_gain(measured) and speedup.low > max(_PLAIN_GAIN, speedup.estimate / _PRECISE)
        has_enough_steps = not measured.sample.lateness or shows_p99(*measured.sample.lateness)
        return ((is_large and has_enough_steps) or speedup.high < LEAST_GAIN) and not any(sides)
    # More must show whose fault a stall of the settings was.
    has_stalled = 1 in sides[-USUAL_PAIRS:] and 0 < sum(sides) < _OWN_STALLS
    may_gain = speedup.estimate >= LEAST_GAIN or (count == USUAL_PAIRS and speedup.high >= _WORTH_A_SECOND_LOOK)
    is_open = not is_gain(measured) and (may_gain or not is_decided(measured))
    return count >= MOST_PAIRS or not (count % USUAL_PAIRS or has_stalled or is_open)


def summary_of(claim: Claim) -> Confirmed:
    """A stall of the machine is set aside, and stalls that the settings cause are not."""
    pairs, sides = claim.pairs, _stalled_sides(claim.pairs)
    stalls_itself = sum(sides) >= min(_OWN_STALLS, max(2, _OWN_SHARE * len(sides)))
    kept = [each for each, side in zip(pairs, sides, strict=True) if side == 0 or (side > 0 and stalls_itself)]
    log_ratios = [each.log_ratio for each in kept]
    # A stall costs its whole time, which a mean of logarithms would understate.
    ratio = statistics.fmean(map(math.exp, log_ratios)) if stalls_itself else math.exp(statistics.fmean(log_ratios))
    margin = _margin(log_ratios, claim.noise)
    samples, references = [each.sample for each in pairs if each.sample], [e.reference for e in pairs if e.reference]
    sample = replace(_typical([each.sample for each in kept if each.sample], samples), lateness=_lateness(samples))
    return Confirmed(
        claim.plan.settings,
        Interval(1 / ratio, 1 / ratio / margin, margin / ratio),
        len(kept),
        as_held(sample, claim.held) if claim.held else sample,
        _typical([each.reference for each in kept if each.reference], references),
        set_aside=len(pairs) - len(kept),
        own_stalls=sides.count(1) if stalls_itself else 0,
    )


def as_held(sample: Sample, held: Sample) -> Sample:
    """A server's sample, with the rate that it held for a long window and the latencies at that rate."""
    return replace(
        held, cost=1 / held.throughput if held.throughput else sample.cost, memory=most_memory([held, sample])
    )


def _margin(log_ratios: Sequence[float], noise: float | None) -> float:
    """Student's, as a factor. Two pairs cannot tell their own spread, so it is pooled with the one that is known."""
    count = len(log_ratios)
    if noise is None:
        return math.exp(stdtrit(count - 1, ONE_LOOK) * standard_error(log_ratios))
    freedom, squares = count - 1 + _KNOWN_PAIRS, count * statistics.pvariance(log_ratios) + _KNOWN_PAIRS * noise**2
    return math.exp(stdtrit(freedom, _SEVERAL_LOOKS) * math.sqrt(squares / freedom / count))


def _stalled_sides(pairs: Sequence[Measurement]) -> list[int]:
    """1 where the settings stalled, and -1 where the reference did."""
    return surprises([each.log_ratio for each in pairs])


def _lateness(samples: list[Sample]) -> tuple[int, int] | None:
    counts = [sample.lateness for sample in samples if sample.lateness]
    return (sum(late for late, _ in counts), sum(steps for _, steps in counts)) if counts else None


def _typical(samples: list[Sample], everything: list[Sample]) -> Sample:
    """Geometric means of the times, and the details of the run that has most. Limits and answers hold for every run."""

    def mean(values: list[float | None]) -> float | None:
        return statistics.geometric_mean(filter(None, values)) if any(values) else None

    richest = max(everything, key=lambda each: (each.same_text is False, len(each.operators), len(each.timeline)))
    work_seconds = mean([sample.counting.work_seconds for sample in samples if sample.counting])
    return replace(
        richest,
        cost=statistics.geometric_mean(sample.cost for sample in samples),
        throughput=mean([sample.throughput for sample in samples]) or samples[-1].throughput,
        first_token=mean([sample.first_token for sample in samples]),
        p50=mean([sample.p50 for sample in samples]),
        p99=mean([sample.p99 for sample in samples]),
        start_seconds=mean([sample.start_seconds for sample in samples]),
        counting=richest.counting and replace(richest.counting, work_seconds=work_seconds),
        memory=most_memory(everything),
        error=max((sample.error for sample in everything if sample.error is not None), default=None),
        warnings=tuple(dict.fromkeys(warning for sample in everything for warning in sample.warnings)),
    )
