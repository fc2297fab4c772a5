"""The messages between the controller and each process that makes steps. Times are CLOCK_MONOTONIC, which all share."""

from __future__ import annotations

from dataclasses import dataclass, field

from tuner._runtime.base.messages import Message
from tuner._worker.facts import Answers, Evidence, Watched

# The variable that names an instance's socket, and the one that holds a hooked program's `Brief`.
CHANNEL, TRIAL = "TUNE_CHANNEL", "TUNE_TRIAL"
# Tells the hook that a supervisor holds some of the program's system calls.
CALLS_HELD = "TUNE_CALLS_HELD"
# What can be taken as a step. A call is one of `generate`, `encode` or a pipeline, or else of the model itself.
OPTIMIZER, BACKWARD, CALL, FORWARD = KINDS = ("optimizer", "backward", "call", "forward")
# Shorter steps are reported together, or thousands of them would keep the controller busy.
LAP_SECONDS = 0.002


@dataclass(frozen=True)
class GenerationSpec(Message):
    # The user's prompts, or the length of made-up ones.
    prompts: list[str]
    prompt_tokens: int | None
    new_tokens: int
    # What an earlier trial's gate found for the same numerics.
    same_text: bool | None = None


@dataclass(frozen=True)
class WorkloadSpec(Message):
    """The model that a trial process builds. It is that process's one argument."""

    kind: str
    name: str
    file: str | None
    data: str | None
    target: str | None
    tolerance: float | None
    # The error with which an earlier trial passed the gate on the same numerics, so that it need not run again.
    passed_with: float | None = None
    generation: GenerationSpec | None = None
    keeps_sample: bool = False
    # The first loss or output, if an earlier launch has given it.
    first_answer: list[float] | None = None
    # The folder of the stored graphs, for a launch that only ranks.
    graphs: str | None = None

    @property
    def is_own(self) -> bool:
        """Whether the model's Python is tune's or torchvision's, so that every launch computes the same."""
        return self.kind not in ("factory", "hf", "generation")

    @property
    def is_unchecked(self) -> bool:
        """Whether neither the gate nor a first answer will judge it."""
        return self.passed_with is not None and self.first_answer is None


@dataclass(frozen=True)
class Brief(Message):
    """How to count."""

    # None counts every kind, times none, and surveys the model.
    kind: str | None
    # Whether to wait for orders between steps, which only a lone thread can safely do.
    paced: bool = False
    samples_per_step: int | None = None
    # A server is timed from outside, so once it has given its proof, reports would only slow it down.
    ends_with_proof: bool = False
    # Split the time, keep a sample of the calls, and wait for orders before exiting.
    watches: bool = False
    # Whether models are audited as often as in production, and a library's batches stay in its own order.
    as_deployed: bool = False
    # As in the baseline's survey.
    sequence_first: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Go(Message):
    """Order: make this many more steps, and then go on until the time `until`."""

    steps: int
    until: float = 0.0
    lap_seconds: float = LAP_SECONDS


@dataclass(frozen=True)
class Prove(Message):
    """Order: give evidence. Each field asks for more than the process can tell at once."""

    # One step under oneDNN's verbose mode.
    trace_step: bool
    survey_model: bool
    # With how many threads a fork is to hold its arithmetic against the CPU's peak, if at all.
    peak_threads: int = 0


@dataclass(frozen=True)
class Profile(Message):
    """Order: profile a few steps."""


@dataclass(frozen=True)
class Hold(Message):
    """Order: report, and then wait for `Fork` orders. Any other lets the process go on."""


@dataclass(frozen=True)
class Held(Message):
    pid: int
    has_sample: bool


@dataclass(frozen=True)
class Fork(Message):
    """Order: start a fork that replays the sample under these variables. It makes a connection of its own."""

    number: int
    variables: dict[str, str]
    cpus: list[int]


@dataclass(frozen=True)
class Forked(Message):
    number: int
    pid: int


@dataclass(frozen=True)
class GaveUp(Message):
    cause: str
    detail: str


@dataclass(frozen=True)
class Lap(Message):
    """One step, or a run of very short ones. The hook's own bookkeeping is not in its time."""

    began: float
    ended: float
    steps: int
    samples: int
    # Of its last step.
    latency: float
    # Seconds spent on preparing and checking fast paths.
    prepared: float
    # At its end: the seconds of work since the first call of a model, without pauses and one-off preparation.
    worked: float = 0.0


@dataclass(frozen=True)
class Tally(Message):
    """All the steps of one kind so far."""

    what: str
    steps: int
    # None once a step has had a batch that could not be told.
    samples: int | None
    # Of the second step, by which the program has shown all its optimizers.
    batch: int | None
    first_at: float
    last_at: float
    # Gaps far longer than a step, as for an evaluation: the steps before each, when it began, and its seconds.
    interludes: list[tuple[int, float, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Progress(Message):
    laps: list[Lap]
    tallies: dict[str, Tally]
    # Weights were seen to change.
    trains: bool
    has_optimizer: bool
    # Other threads or processes may be stepping too.
    is_concurrent: bool
    is_waiting: bool
    is_exiting: bool
    first_call_at: float
    # Seconds of the hook's own bookkeeping, which production does not spend.
    overhead: float
    # CPU seconds of the stepping thread since its last order.
    computed: float
    process_group: int
    # When it first called a model, and the seconds of one-off preparation since then.
    began_at: float
    one_off: float
    # About once a second, while it is watched.
    watched: Watched | None


@dataclass(frozen=True)
class Report(Message):
    """Answers `Prove`, and is sent when the process ends."""

    evidence: Evidence
    answers: Answers
    rank: int


@dataclass(frozen=True)
class Profiled(Message):
    # Seconds a sample.
    operators: dict[str, float]
