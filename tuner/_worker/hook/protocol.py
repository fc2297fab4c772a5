"""The messages between the controller and a hooked program. Each process that makes steps has its own connection."""

from __future__ import annotations

from dataclasses import dataclass, field

from tuner._core.messages import Message
from tuner._worker.protocol import Evidence

# The variable that holds a `Brief`.
TRIAL = "TUNE_TRIAL"
# What can be taken as a step. A call is one of `generate`, `encode` or a pipeline, or else of the model itself.
OPTIMIZER, BACKWARD, CALL, FORWARD = KINDS = ("optimizer", "backward", "call", "forward")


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


@dataclass(frozen=True)
class Go(Message):
    """Order: make this many more steps."""

    steps: int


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


@dataclass(frozen=True)
class Answer(Message):
    """A sketch of one of the model's calls."""

    # The first call is number 1.
    number: int
    input: list[float]
    # A checksum of the input, if it holds integers.
    tokens: int | None
    # Some rows and columns of each output that was sketched.
    outputs: list[list[list[float]]] = field(default_factory=list)


@dataclass(frozen=True)
class Answers(Message):
    """A sketch of what the program computed: calls from all along its run, and its first steps of training."""

    calls: list[Answer] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    # How far each weight had moved, at each of a few moments.
    moves: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Report(Message):
    """Answers `Prove`, and is sent when the process ends."""

    evidence: Evidence
    answers: Answers
    rank: int
