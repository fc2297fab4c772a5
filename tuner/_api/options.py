"""The options of a study."""

from dataclasses import dataclass
from typing import Any

from tuner._api.values import DEFAULT_STORAGE
from tuner._measure.work_options import WorkOptions


@dataclass(frozen=True)
class StudyOptions(WorkOptions):
    trials: int | None = None
    timeout: float | None = None
    max_p99: float | None = None
    max_first_token: float | None = None
    max_memory: float | None = None
    study: str | None = None
    storage: str = DEFAULT_STORAGE
    scheduler: str | None = None
    mlflow: str | None = None
    seed: int = 0
    # A name, or any Optuna sampler.
    sampler: Any = "tune"
