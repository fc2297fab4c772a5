"""All that the search knows of measuring."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Protocol, runtime_checkable

from tuner._core.failures import Failure
from tuner._core.objectives import StepTimes
from tuner._core.warnings import StudyWarning
from tuner._space.plan import LaunchPlan
from tuner._worker.facts import FastPath, Limit, ModelSurvey

_NEAR_THE_RATE = 0.2


class Purpose(StrEnum):
    """What a measurement is for. The values are stored in studies."""

    WATCH = "watch"
    # The model's settings alone, on a sample of the watched run's calls.
    SCREEN = "screen"
    TRIAL = "trial"
    # A comparison among the best settings.
    CHOICE = "choice"
    # A figure that is reported, and so plays no part in choosing.
    CLAIM = "claim"
    # A claim that an earlier format stored, and that was of another kind than today's.
    EARLIER = "earlier"


@dataclass(frozen=True)
class Request:
    """Measure `plan` beside `reference`, so that the machine's drift cancels."""

    plan: LaunchPlan
    reference: LaunchPlan
    purpose: Purpose = Purpose.TRIAL
    # Start the reference anew instead of using the resident one, so that the pair is an independent observation.
    fresh: bool = False
    # Stop early once the cost ratio is clearly above this.
    cutoff: float | None = None
    # A first run that is far slower than this cost ratio is repeated.
    expected: float | None = None
    least_steps: int = 0
    profile: bool = False
    time_limit: float | None = None
    # Run both sides as they are deployed, in turns that are long enough to show throttling. A program runs to its exit.
    whole: bool = False
    # Both sides of a program's job stop after so many samples. With None, they stop once `allowance` seconds are used.
    stop_at: float | None = None
    allowance: float = math.inf
    # Where the sides run one after the other.
    reference_first: bool = True
    # Count the steps that take longer than this many seconds.
    late_after: float | None = None
    # Instead of comparing, show that a server holds about this rate.
    holds: float | None = None
    # The study's baseline, if the reference is something else. A resumed study may begin with such a request.
    baseline: LaunchPlan | None = None
    # How long to watch a program from its first step on, and whether screening follows.
    watch_seconds: float = 0.0
    screens: bool = False

    def after(self, seconds: float) -> "Request":
        """With the time that is left once so much has been used."""
        return self if self.time_limit is None else replace(self, time_limit=self.time_limit - seconds)

    def lateness(self, times: StepTimes) -> tuple[int, int] | None:
        limit = self.late_after
        return None if limit is None else (sum(each > limit for each in times.latencies), len(times.latencies))


@dataclass(frozen=True)
class Length:
    """Of a program's whole job, as the baseline runs it."""

    seconds: float
    # From its first step to its last.
    stepping_seconds: float
    steps: int


@dataclass(frozen=True)
class Stop:
    """Where both sides of a pair were stopped."""

    samples: float
    steps: int


@dataclass(frozen=True)
class Counting:
    """How a program's work was counted."""

    step: str
    # Without it, a step stands in for a sample in every figure.
    knows_samples: bool
    # Why even the trials are whole runs, if they are.
    whole_runs: str | None
    # If the job was seen to end while it was watched.
    length: Length | None
    # Of a run of the job, as opposed to some warm steps: its work, where it was cut short, and the interpreter's exit.
    work_seconds: float | None = None
    stop: Stop | None = None
    exit_seconds: float = 0.0


@dataclass(frozen=True)
class Diagnosis:
    """Where the baseline's time goes. Shares are of the time from its first step on."""

    start_seconds: float
    shares: dict[str, float]
    dtype: str
    padding: float | None
    findings: list[str]
    watched_seconds: float
    # If it was seen to end.
    job_seconds: float | None
    operators: dict[str, float]
    functions: dict[str, float]
    limit: Limit | None = None
    # The most valuable of the findings that no study can act on: an edit, or another kind of CPU.
    remedy: str | None = None

    @property
    def most_gain(self) -> float:
        """Of a model that took no time: for the whole job if that ended, and otherwise for its steps."""
        model = self.shares["model"] * self.watched_seconds / (self.job_seconds or self.watched_seconds)
        return 1 / max(1e-3, 1 - model)


@dataclass(frozen=True)
class Watch:
    """What watching the baseline has shown. Both are None for work that cannot be watched."""

    survey: ModelSurvey | None = None
    diagnosis: Diagnosis | None = None
    has_sample: bool = True


@dataclass(frozen=True)
class LoadPoint:
    """One window of load on a server. At the rate 0, each request waited for the one before."""

    rate: float
    p50: float
    p99: float
    late: int
    requests: int
    generator_cpus: float
    # The 99th percentile of how long after their time the requests went out.
    lag: float


@dataclass(frozen=True)
class Sample:
    """One side of a measurement. Times are in seconds."""

    # The objective, lower being better: time per sample, a latency, wall time, the metric or its inverse.
    cost: float
    throughput: float | None = None
    p50: float | None = None
    p99: float | None = None
    # The most bytes that its processes used together. None where that could not be read.
    memory: int | None = None
    batch: int | None = None
    training: bool = False
    applied: dict[str, str] = field(default_factory=dict)
    reaches_onednn: bool | None = None
    instance_cpus: list[list[int]] = field(default_factory=list)
    # For each instance, when its turns' steps ended; and how busy each CPU was during unsliced turns.
    timeline: list[list[tuple[float, float]]] = field(default_factory=list)
    utilisation: dict[int, float] = field(default_factory=dict)
    operators: dict[str, float] = field(default_factory=dict)
    warnings: tuple[StudyWarning, ...] = ()
    # Until the first call of a model, and all one-off preparation since.
    start_seconds: float | None = None
    # Against fp32, by the accuracy gate.
    error: float | None = None
    fast_path: FastPath | None = None
    survey: ModelSurvey | None = None
    counting: Counting | None = None
    # How many times as long the first run of these settings took, where that was seen to be slow.
    first_run: float | None = None
    # How many steps were late, and how many were timed.
    lateness: tuple[int, int] | None = None
    # What `throughput` counts.
    unit: str = "sample"
    curve: list[LoadPoint] = field(default_factory=list)
    # In generation: the median time to the first token, and whether the text is the baseline's.
    first_token: float | None = None
    same_text: bool | None = None

    def __post_init__(self) -> None:
        # Earlier releases stored 0 for memory that they could not read.
        object.__setattr__(self, "memory", self.memory or None)

    @property
    def latency(self) -> tuple[float, float] | None:
        """The p50 and the p99. For a server they are those at its rate, if a window of load ran near that."""
        if not (self.curve and self.throughput):
            return (self.p50, self.p99) if self.p50 and self.p99 else None
        rate = self.throughput
        near = min(self.curve, key=lambda point: abs(point.rate - rate))
        return (near.p50, near.p99) if abs(near.rate - rate) <= _NEAR_THE_RATE * rate else None


def most_memory(samples: Iterable[Sample]) -> int | None:
    return max((sample.memory for sample in samples if sample.memory), default=None)


@dataclass(frozen=True)
class Measurement:
    """Both samples, or a failure."""

    sample: Sample | None = None
    reference: Sample | None = None
    failure: Failure | None = None
    pruned: bool = False
    log: str = ""
    phases: dict[str, float] = field(default_factory=dict)
    host: str = ""
    # CPU seconds that other programs took, less what would have done no harm.
    crowding: float = 0.0
    # How many trials shared the reference, and this one's share of the time that they took.
    group: int = 1
    seconds: float = 0.0
    # About the program as a whole, and not about these settings.
    warnings: tuple[StudyWarning, ...] = ()
    watch: Watch | None = None

    @property
    def log_ratio(self) -> float:
        """Below zero is faster than the reference."""
        return math.log(self.sample.cost / self.reference.cost) if self.sample and self.reference else math.inf

    def warned(self, warning: StudyWarning) -> "Measurement":
        return replace(self, sample=self.sample and replace(self.sample, warnings=(*self.sample.warnings, warning)))


@runtime_checkable
class GroupMeasurer(Protocol):
    @property
    def group_size(self) -> int:
        """How many trials are worth asking for at once."""

    def measure_group(self, requests: Sequence[Request]) -> Sequence[Measurement | None]:
        """The requests have one reference. None for a trial that must be measured on its own."""


@runtime_checkable
class Screener(Protocol):
    """A measurer that also takes requests to watch and to screen."""

    @property
    def screened_at_once(self) -> int: ...

    def screen(self, requests: Sequence[Request]) -> Sequence[Measurement]: ...


class Measurer(Protocol):
    """Where measurements run: here, or on a cluster. A failure is returned, not raised."""

    @property
    def slots(self) -> int:
        """How many threads may call `measure` at once."""

    def measure(self, request: Request) -> Measurement: ...

    def close(self) -> None: ...
