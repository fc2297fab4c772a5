"""The messages between the controller and a stepping process. Times are CLOCK_MONOTONIC, which processes share."""

from __future__ import annotations

from dataclasses import dataclass, field

from tuner._core.messages import Message

# The variable that names an instance's socket.
CHANNEL = "TUNE_CHANNEL"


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


@dataclass(frozen=True)
class Run(Message):
    """Order: make from `least` to `most` steps, stopping at the time `until`, and report `detail` points."""

    least: int
    most: int
    until: float
    detail: int


@dataclass(frozen=True)
class Prove(Message):
    """Order: give evidence. Each field asks for more than the process can tell at once."""

    # One step under oneDNN's verbose mode.
    trace_step: bool
    # One step under torch's profiler.
    observe_fast_path: bool
    survey_model: bool


@dataclass(frozen=True)
class Profile(Message):
    """Order: profile a few steps."""


@dataclass(frozen=True)
class Built(Message):
    """The model is built. The process waits for `Prepare`, since others may still be using the CPUs."""


@dataclass(frozen=True)
class Prepare(Message):
    """Order: apply the model's settings, and make the first step."""

    # Profile the first turn of the warm-up, so that `Prove` needs no step of its own.
    observe_fast_path: bool


@dataclass(frozen=True)
class GaveUp(Message):
    cause: str
    detail: str


@dataclass(frozen=True)
class Generated(Message):
    first_token: float | None
    same_text: bool


@dataclass(frozen=True)
class WorkFacts(Message):
    """What only the stepping loop or the hook knows."""

    training: bool
    builds_model: bool = False
    overrides: list[str] = field(default_factory=list)
    accuracy_error: float | None = None
    weights_checksum: float | None = None
    # The most that one of a program's DataLoaders started.
    loader_workers: int | None = None
    unit: str = "sample"
    generation: Generated | None = None


@dataclass(frozen=True)
class Ready(Message):
    """The first step is done."""

    at: float
    samples: int
    process_group: int
    training: bool
    imported_at: float | None
    prepared_at: float | None


@dataclass(frozen=True)
class Ran(Message):
    steps: int
    # Pairs of a time and the samples done by then, from the turn's start.
    progress: list[tuple[float, float]]
    # Of the step that ended at each of those times but the first.
    latencies: list[float]
    # CPU seconds of the stepping thread.
    computed: float = 0.0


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
    static_cache: bool = False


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
    # The counts that those DataLoaders have which can be given another.
    loader_workers: list[int] | None = None
    # Of its time, how much it waits for them.
    loading_share: float | None = None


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
class Profiled(Message):
    # Seconds a sample.
    operators: dict[str, float]
