"""What a study finds."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tuner._measure.host import Host
from tuner._measure.interface import Failure, Sample
from tuner._measure.job import Job
from tuner._measure.pairing.stopping_rule import standard_error
from tuner._space.plan import LaunchPlan
from tuner._space.values import Settings, Value


@dataclass(frozen=True)
class Interval:
    """A speed-up with its 95% interval."""

    estimate: float = 1.0
    low: float = 1.0
    high: float = 1.0

    @classmethod
    def from_log_ratios(cls, log_ratios: Sequence[float]) -> "Interval":
        """Each ratio must come from its own pair of processes: the steps of one process are not independent."""
        from scipy.special import stdtrit

        count, gain = len(log_ratios), -statistics.fmean(log_ratios)
        margin = float(stdtrit(count - 1, 0.975)) * standard_error(log_ratios)
        return cls(math.exp(gain), math.exp(gain - margin), math.exp(gain + margin))

    def __str__(self) -> str:
        return f"{self.estimate:.2f}x (95% interval {self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class Limits:
    p99: float | None = None
    memory: int | None = None

    def broken_by(self, sample: Sample) -> str | None:
        if self.memory is not None and sample.memory > self.memory:
            return f"{sample.memory >> 20} MB of memory, over the limit of {self.memory >> 20} MB"
        if self.p99 is not None and sample.p99 is not None and sample.p99 > self.p99:
            return f"a p99 of {sample.p99 * 1000:.4g} ms, over the limit of {self.p99 * 1000:.4g} ms"
        return None


@dataclass(frozen=True)
class Trial:
    number: int
    settings: Settings
    state: Literal["complete", "pruned", "failed"]
    log_ratio: float | None = None
    sample: Sample | None = None
    baseline_cost: float | None = None
    failure: Failure | None = None
    within_limits: bool = True
    seconds: float = 0.0
    phases: dict[str, float] = field(default_factory=dict)
    host: str = ""

    @property
    def speedup(self) -> float | None:
        return None if self.log_ratio is None else math.exp(-self.log_ratio)

    @property
    def score(self) -> float:
        """Lower is better; infinite for a trial that may not win."""
        return self.log_ratio if self.log_ratio is not None and self.within_limits else math.inf


@dataclass(frozen=True)
class Effect:
    """What one kept setting gives, measured by putting it back. No gain means that it was kept for `reason`."""

    name: str
    value: Value
    instead_of: Value
    gain: float | None = None
    reason: str = ""


@dataclass(frozen=True)
class Confirmed:
    """Settings measured against a reference on fresh pairs of processes."""

    settings: Settings
    speedup: Interval
    pairs: int
    sample: Sample
    reference: Sample
    unsliced: float | None = None


@dataclass(frozen=True)
class Result:
    study: str
    job: Job
    host: Host
    limits: Limits
    baseline: LaunchPlan
    # The baseline's plan where there is no confirmed gain.
    plan: LaunchPlan
    baseline_sample: Sample
    trials: dict[str, int]
    winner: Confirmed | None = None
    # The best settings found, where their gain was not confirmed, and what they were seen to run with.
    candidate: Settings | None = None
    candidate_speedup: Interval | None = None
    candidate_applied: dict[str, str] = field(default_factory=dict)
    effects: tuple[Effect, ...] = ()
    over_recipe: Interval | None = None
    best_fp32: Confirmed | None = None
    warnings: tuple[str, ...] = ()
    seconds: dict[str, float] = field(default_factory=dict)
    # False where --timeout cut a phase short, so that a resume does the finals again.
    is_final: bool = True

    @property
    def verdict(self) -> str:
        return "faster" if self.winner else "no_gain"

    @property
    def speedup(self) -> Interval:
        return self.winner.speedup if self.winner else Interval()


def is_fp32(settings: Settings) -> bool:
    return settings.get("dtype", "fp32") == "fp32" and settings.get("onednn_fpmath") is None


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
