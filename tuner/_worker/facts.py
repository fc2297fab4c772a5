"""What a trial's process finds out about itself."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tuner._runtime.base.agreement import Agreement
from tuner._runtime.base.messages import Message


@dataclass(frozen=True)
class Generated(Message):
    first_token: float | None
    same_text: bool


@dataclass(frozen=True)
class Limit(Message):
    """How fast a model's calls compute and read their weights, beside what the machine can do. All are a second."""

    dtype: str
    operations: float
    peak_operations: float
    weight_bytes: float
    peak_bytes: float

    @property
    def is_by_memory(self) -> bool:
        return self.weight_bytes / self.peak_bytes > self.operations / self.peak_operations

    @property
    def share(self) -> float:
        """Of whichever limit is nearer."""
        return min(1.0, max(self.operations / self.peak_operations, self.weight_bytes / self.peak_bytes))

    def at_speed(self, factor: float) -> Limit:
        return replace(self, operations=factor * self.operations, weight_bytes=factor * self.weight_bytes)


@dataclass(frozen=True)
class WorkFacts(Message):
    """What only the stepping loop or the hook knows."""

    training: bool
    builds_model: bool = False
    overrides: list[str] = field(default_factory=list)
    accuracy_error: float | None = None
    weights_checksum: float | None = None
    unit: str = "sample"
    generation: Generated | None = None
    first_answer: list[float] | None = None
    limit: Limit | None = None


@dataclass(frozen=True)
class FastPath(Message):
    """What a changed model was seen to run with."""

    backend: str
    dtype: str
    channels_last: bool
    fused_optimizer: bool
    flush_denormal: bool
    # Of a runtime outside torch.
    threads: int | None
    # Of the time spent in the model's calls.
    share: float | None
    # Of its linear and convolution layers.
    int8_share: float | None
    prepare_seconds: float
    # With empty caches.
    first_prepare_seconds: float
    # What the guard allowed, which production must allow too.
    tolerance: float
    # Why some calls ran the original.
    refusal: str | None
    skip_padding: bool = False
    streams: int = 1
    # Of int8 with the original, where it was judged by its task.
    agreement: Agreement | None = None
    # Whether a model of 16 bits computed in fp32, and so was audited against fp32.
    is_widened: bool = False
    # The names of the converted models that it loaded.
    converted: list[str] = field(default_factory=list)

    @property
    def judged_model(self) -> str | None:
        return self.agreement.model if self.agreement else None


@dataclass(frozen=True)
class ModelSurvey(Message):
    """Which settings could matter to a model."""

    has_convolutions: bool
    has_denormals: bool
    can_fuse_optimizer: bool
    # The rest is told only of a program, whose model tune does not build.
    can_guard: bool = True
    # Whether it runs in eval mode without gradients, and never trains.
    is_frozen: bool | None = None
    autocasts: bool = False
    # What it computes in, by its weights or its autocast.
    dtype: str = "fp32"
    generates: bool = False
    # Whether its batches have padding, and no value at a padded position reaches the program.
    can_skip_padding: bool = False
    # The classes of the models whose batch is the second dimension of their input.
    sequence_first: list[str] = field(default_factory=list)
    # How many numbers its models multiply by.
    weights: int | None = None
    # The thread count that it runs with, if it sets one for itself.
    own_threads: int | None = None
    # Why this torch allows no fast path, if it does not. It is told of any model.
    unknown_torch: str | None = None
    # The most rows that a call had.
    rows: int | None = None
    # Whether most of the weights are those of linear layers.
    is_mostly_linear: bool = True


@dataclass(frozen=True)
class Wastes(Message):
    """What a program's calls spend time on that they might not need to."""

    tokens: int = 0
    padded: int = 0
    # Of those, the ones beyond their batch's longest text.
    padded_beyond: int = 0
    # Whether a library has sorted the texts by length already.
    are_sorted: bool = False
    records_gradients: bool = False
    uses_gradients: bool = False
    detects_anomalies: bool = False
    beams: int = 1
    # The name of a large embedding table that is updated whole, though a step uses few of its rows.
    dense_table: str | None = None


@dataclass(frozen=True)
class Watched(Message):
    """How a program has spent its time since its first call of a model."""

    began_at: float
    # In models, waiting for data, and otherwise.
    seconds: dict[str, float]
    # The lines that took most of that other time; and the part of it in which every thread only waited.
    functions: dict[str, float]
    idle_seconds: float
    # Pairs of a time and the bytes in use then.
    memory: list[tuple[float, int]]
    habits: Wastes
    # Of the CPU time in models: the share in which the kernel mapped fresh memory.
    faulting: float = 0.0


@dataclass(frozen=True)
class Evidence(Message):
    """What the process really runs with."""

    threads: int
    thread_masks: list[list[int]]
    child_masks: list[list[int]]
    memory_nodes: list[int]
    openmp_library: str | None
    malloc_library: str | None
    proc_bind: int | None
    places: int | None
    blocktime: int | None
    maps_large_blocks: bool | None
    huge_pages: bool
    isa_prose: str | None
    reaches_onednn: bool | None
    fast_path: FastPath | None
    survey: ModelSurvey | None
    environment: dict[str, str]
    work: WorkFacts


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
    # A checksum of the tokens that each call was given, while the program was generating text.
    texts: list[int] = field(default_factory=list)
    # The backward passes, of some from all along the run, whose loss was not finite.
    broken_losses: list[int] = field(default_factory=list)
