"""What a study finds."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from tuner._core.failures import Failure
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._host.host import Host
from tuner._measure.interface import Diagnosis, Measurement, Purpose, Sample
from tuner._measure.job import Job
from tuner._measure.lateness import shows_p99
from tuner._measure.scenario import Scenario
from tuner._measure.scenarios import scenario_of
from tuner._runtime.base.tolerance import is_lossy
from tuner._space.plan import LaunchPlan
from tuner._space.values import Settings, Value


@dataclass(frozen=True)
class Interval:
    """A speed-up with its 95% interval."""

    estimate: float = 1.0
    low: float = 1.0
    high: float = 1.0

    def __str__(self) -> str:
        return f"{self.estimate:.2f}x (95% interval {self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class Limits:
    """What a winner must keep to."""

    p99: float | None = None
    memory: int | None = None
    first_token: float | None = None

    def broken_by(self, sample: Sample) -> str | None:
        if self.memory is not None and sample.memory is None:
            return f"memory that could not be measured here, against a limit of {self.memory >> 20} MB"
        if self.memory is not None and sample.memory is not None and sample.memory > self.memory:
            return f"{sample.memory >> 20} MB of memory, over the limit of {self.memory >> 20} MB"
        if self.p99 is not None and sample.p99 is not None and sample.p99 > self.p99:
            return f"a p99 of {sample.p99 * 1000:.4g} ms, over the limit of {self.p99 * 1000:.4g} ms"
        if self.first_token is not None and (first := sample.first_token or 0) > self.first_token:
            return f"a first token after {first * 1000:.4g} ms, over the limit of {self.first_token * 1000:.4g} ms"
        return None

    def not_shown_by(self, sample: Sample) -> str | None:
        """For the pooled runs of a confirmation, which must show with 95% confidence that under 1% are late."""
        if self.p99 is None or sample.lateness is None:
            return self.broken_by(sample)
        (late, steps), what = sample.lateness, "requests" if sample.curve else "steps"
        if not shows_p99(late, steps):
            return (
                f"{late} of {steps} {what} over {self.p99 * 1000:.4g} ms, which does not show a p99 within that limit"
            )
        return replace(self, p99=None).broken_by(sample)


@dataclass(frozen=True)
class Trial:
    """One set of settings, measured once beside the baseline."""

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
    is_baseline: bool = False
    # How many trials ran beside one reference. `seconds` is this one's share of their time.
    group: int = 1
    # It may be offered beside the export, but not in it.
    changes_answers: bool = False

    @property
    def speedup(self) -> float | None:
        return None if self.log_ratio is None else math.exp(-self.log_ratio)

    @property
    def score(self) -> float:
        """Lower is better; infinite for a trial that may not win."""
        return self.log_ratio if self.log_ratio is not None and self.within_limits else math.inf


@dataclass(frozen=True)
class Pair:
    """One measurement that is not a trial, with what was asked for."""

    settings: Settings
    reference: Settings
    purpose: Purpose
    whole: bool
    measurement: Measurement
    # How many trials the study had by then.
    after_trials: int


@dataclass(frozen=True)
class Effect:
    """What one kept setting gives, by all the measurements. No gain means that it was kept for `reason`."""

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
    # Pairs that are not among those, since the machine stalled in them.
    set_aside: int = 0
    # Pairs in which the settings stalled, where that was too often to blame the machine.
    own_stalls: int = 0

    @property
    def work_gain(self) -> float | None:
        """Of the work after the start, whatever the objective."""
        ours, theirs = self.sample.throughput, self.reference.throughput
        return ours / theirs if ours and theirs else None

    @property
    def whole_job(self) -> float | None:
        """From start to exit, if both sides ran that far."""
        rates = []
        for side in (self.sample, self.reference):
            if not (side.counting and side.counting.work_seconds and side.throughput) or side.counting.stop:
                return None
            work = side.counting.work_seconds
            rates.append(side.throughput * work / ((side.start_seconds or 0) + work + side.counting.exit_seconds))
        return rates[0] / rates[1]

    @property
    def longer_start(self) -> float | None:
        """How many seconds more a start takes."""
        ours, theirs = self.sample.start_seconds, self.reference.start_seconds
        return ours - theirs if ours and theirs else None


@dataclass(frozen=True)
class OtherAnswers:
    """Settings that are clearly faster than the export, in a lower precision or with other text."""

    plan: LaunchPlan
    measured: Confirmed


@dataclass(frozen=True)
class BackendRow:
    """One backend in one dtype: how it did in screening and in the trials, or why it did not run."""

    backend: str
    dtype: str | None = None
    speedup: float | None = None
    error: float | None = None
    first_prepare_seconds: float | None = None
    refused: str | None = None
    # The model's own speed-up on a sample of its calls.
    screened: float | None = None
    # How `speedup` is known: "baseline", "measured" or "confirmed". Without it, that is no figure of the backend's.
    basis: str | None = None
    # The model's other settings that both figures were taken with.
    switches: tuple[str, ...] = ()

    @property
    def own_speedup(self) -> float | None:
        return self.speedup if self.basis else None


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
    # By the search's runs, which flatter them; and by fresh pairs, if they had any.
    candidate_gain: float | None = None
    candidate_speedup: Interval | None = None
    candidate_applied: dict[str, str] = field(default_factory=dict)
    # Kept only of a server, for its rate and its curve.
    candidate_sample: Sample | None = None
    effects: tuple[Effect, ...] = ()
    over_recipe: Interval | None = None
    other_answers: OtherAnswers | None = None
    # Of an earlier format's result: how its gain was known, if not as today; and what it said that has no field now.
    earlier_basis: str | None = None
    earlier_findings: tuple[str, ...] = ()
    backends: tuple[BackendRow, ...] = ()
    warnings: tuple[StudyWarning, ...] = ()
    seconds: dict[str, float] = field(default_factory=dict)
    # False where --timeout cut a phase short, so that a resume does the finals again.
    is_final: bool = True
    # The --timeout that a resume needs, where this one ran out.
    needed_timeout: str | None = None
    # False where the study could not decide. Without a winner, `reason` says why, and what to do.
    conclusive: bool = True
    reason: str = ""
    # Where the winner is no faster: how the baseline breaks a limit.
    for_limits: str | None = None
    host_busy: bool = False
    # Settings that failed in the finals by their own fault. They stay out when the study goes on.
    crashed: tuple[Settings, ...] = ()
    finished_at: float | None = None
    diagnosis: Diagnosis | None = None
    # What a longer study would go on to, and what that might bring.
    untried: str = ""
    # The arguments that `tune` was last given for this study, with their secrets masked.
    typed: tuple[str, ...] = ()
    # The name that its folder is made from: the study's own, unless it has been renamed or that folder was another's.
    filed_as: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "filed_as", self.filed_as or self.study)

    @property
    def scenario(self) -> Scenario:
        return scenario_of(self.job)

    def warned(self, kind: WarningKind, text: str, *, is_final: bool = True) -> "Result":
        return replace(self, warnings=(*self.warnings, StudyWarning(kind, text)), is_final=self.is_final and is_final)

    @property
    def shares(self) -> tuple[Effect, ...]:
        """The effects, with their rough gains scaled down where they would add up to more than the confirmed one."""
        whole = math.fsum(math.log(effect.gain) for effect in self.effects if effect.gain)
        confirmed = math.log(self.speedup.estimate)
        if whole <= confirmed or confirmed <= 0:
            return self.effects
        return tuple(replace(each, gain=each.gain and each.gain ** (confirmed / whole)) for each in self.effects)

    @property
    def verdict(self) -> str:
        return "faster" if self.winner and not self.for_limits else "no_gain"

    @property
    def sample(self) -> Sample:
        """Of what is exported."""
        return self.winner.sample if self.winner else self.baseline_sample

    @property
    def sides(self) -> dict[str, Sample]:
        """The baseline, and what stands beside it in tables and charts."""
        if self.winner:
            return {"baseline": self.baseline_sample, "recommended": self.winner.sample}
        other = {"unconfirmed": self.candidate_sample} if self.candidate_sample else {}
        return {"baseline": self.baseline_sample, **other}

    @property
    def speedup(self) -> Interval:
        return self.winner.speedup if self.winner else Interval()


def is_fp32(settings: Settings) -> bool:
    return not is_lossy(settings)
