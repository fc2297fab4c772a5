"""The options of a study."""

from dataclasses import dataclass
from typing import Any

from tuner._measure.option import DURATION, LATENCY, SIZE, Options, option
from tuner._measure.work_options import WorkOptions

DEFAULT_STORAGE = "sqlite:///studies/tune.db"
SAMPLERS = ("tune", "tpe", "gp", "random")


@dataclass(frozen=True, kw_only=True)
class SearchOptions(Options, title="The study"):
    trials: int | None = option(
        "The most settings to try, in all. Default: until more are unlikely to pay, and at most 50.", "N", least=1
    )
    timeout: float | None = option("Limit for the whole study, confirmation included.", quantity=DURATION)
    max_p99: float | None = option("A p99 latency of steps or requests to keep within.", quantity=LATENCY)
    max_first_token: float | None = option("A time to the first token to keep within.", quantity=LATENCY)
    max_memory: float | None = option("Memory, over all instances, that the winner must meet.", quantity=SIZE)
    study: str | None = option("Default: a name from the workload. Repeating a command resumes it.", "NAME")
    storage: str = option(
        f"Default: $TUNE_STORAGE, or {DEFAULT_STORAGE}.", "URL", default=DEFAULT_STORAGE, variable="TUNE_STORAGE"
    )
    scheduler: str | None = option("Spread the trials over this Dask scheduler's workers.", "ADDRESS")
    mlflow: str | None = option("Also log the study to MLflow.", "URI")
    seed: int = option("Seeds the choice of trials.", "N", default=0)
    # From Python, also any Optuna sampler.
    sampler: Any = option("Chooses the trials. Default: tune.", default="tune", choices=SAMPLERS)


@dataclass(frozen=True)
class StudyOptions(SearchOptions, WorkOptions):
    pass
