"""What a user should know before acting on a result."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

HOST_BUSY = "The host was busy: other programs took enough of its CPUs to change the result."


class WarningKind(str, Enum):
    """The values are stored in studies."""

    BACKEND_MISSING = "backend_missing"
    BATCH_CHANGED = "batch_changed"
    DATA_PARALLEL = "data_parallel"
    DOUBTFUL_GAIN = "doubtful_gain"
    FELL_BACK = "fell_back"
    FILE_COPIED = "file_copied"
    FILES_LEFT = "files_left"
    GENERATOR_BOUND = "generator_bound"
    HOST_BUSY = "host_busy"
    LIMIT_BROKEN = "limit_broken"
    MEMORY_UNBOUND = "memory_unbound"
    MODEL_UNCHANGED = "model_unchanged"
    NO_PRIVATE_VIEW = "no_private_view"
    NOT_CONFIRMED = "not_confirmed"
    NOT_INTERLEAVED = "not_interleaved"
    NOT_LOGGED = "not_logged"
    NOT_WATCHED = "not_watched"
    OUT_OF_TIME = "out_of_time"
    RECIPE_FASTER = "recipe_faster"
    REDUCED_PRECISION = "reduced_precision"
    REFUSED = "refused"
    STORED = "stored"
    THREADS_OVERRIDDEN = "threads_overridden"
    THROTTLED = "throttled"
    TRIALS_FAILED = "trials_failed"
    UNCOMPARED = "uncompared"
    UNPORTABLE = "unportable"
    WORKERS_CONFINED = "workers_confined"
    # Format 1 stored only the text.
    UNCLASSIFIED = "unclassified"


@dataclass(frozen=True)
class StudyWarning:
    kind: WarningKind
    text: str

    def __str__(self) -> str:
        return self.text
