"""The trade-off between throughput and latency, with each figure relative to the baseline that ran beside it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner._measure.interface import Sample
from tuner._results.result import Result, Trial
from tuner._space.values import Settings

# One run's throughput and p99 must differ by these factors before they count as better than another's.
_REALLY_FASTER = 1.1
_REALLY_SOONER = 1.25


@dataclass(frozen=True)
class Point:
    settings: Settings
    # Of the throughput and of the p99, as multiples of the baseline's.
    speedup: float
    latency: float
    # "confirmed", "measured" or "baseline".
    basis: str
    trial: int | None
    is_recommended: bool = False

    def covers(self, other: "Point") -> bool:
        """Whether the other is really better in neither."""
        return other.speedup < _REALLY_FASTER * self.speedup and self.latency < _REALLY_SOONER * other.latency


def points_of(result: Result, trials: Sequence[Trial]) -> list[Point]:
    """The recommendation, the baseline if that is another, and the trials. A server has a curve instead."""
    first = trials[0].sample if trials else None
    if first is None or not _is_timed(first):
        return []
    points = [Point(result.baseline.settings, 1.0, 1.0, "baseline", trials[0].number, not result.winner)]
    if (winner := result.winner) and _is_timed(winner.sample) and _is_timed(winner.reference):
        number = next((trial.number for trial in trials if trial.settings == winner.settings), None)
        ratios = _ratios(result, winner.sample, winner.reference, winner.speedup.estimate)
        points.insert(0, Point(winner.settings, *ratios, "confirmed", number, is_recommended=True))
    for trial in trials[1:]:
        if trial.sample and trial.speedup and _is_timed(trial.sample) and trial.settings != points[0].settings:
            points.append(
                Point(trial.settings, *_ratios(result, trial.sample, first, trial.speedup), "measured", trial.number)
            )
    return points


def pareto_front(result: Result, trials: Sequence[Trial]) -> list[Point]:
    """The recommendation, and what really beats it and the rest in throughput or in latency. The soonest is first."""
    points, by_number = points_of(result, trials), {trial.number: trial for trial in trials}
    front = points[:1]
    for point in sorted(points[1:], key=lambda each: (each.basis != "baseline", -each.speedup)):
        trial = by_number[point.trial or trials[0].number]
        if point.basis == "measured" and not _may_be_offered(trial, point, front[0], result):
            continue
        if not any(other.covers(point) for other in front):
            front = [*(other for other in front if other.is_recommended or not point.covers(other)), point]
    return sorted(front, key=lambda point: point.latency)


def _may_be_offered(trial: Trial, point: Point, recommended: Point, result: Result) -> bool:
    """A trial that seems to beat the recommendation in the objective itself was lucky, or it would have been chosen."""
    assert trial.sample is not None
    if trial.state != "complete" or trial.changes_answers or trial.settings in result.crashed:
        return False
    if not trial.within_limits:
        # Earlier formats marked other text so too.
        return trial.sample.same_text is None
    if result.job.objective == "throughput":
        return point.speedup < _REALLY_FASTER * recommended.speedup
    return recommended.latency < _REALLY_SOONER * point.latency


def _is_timed(sample: Sample) -> bool:
    return bool(sample.p99 and sample.throughput and not sample.curve)


def _ratios(result: Result, sample: Sample, baseline: Sample, gain: float) -> tuple[float, float]:
    """`gain` is paired, and so tells how much slower the machine was than when the baseline's sample was taken."""
    assert sample.throughput and sample.p99 and baseline.throughput and baseline.p99
    drift = sample.cost * gain / baseline.cost
    speedup = gain if result.job.objective == "throughput" else sample.throughput * drift / baseline.throughput
    return speedup, sample.p99 / drift / baseline.p99
