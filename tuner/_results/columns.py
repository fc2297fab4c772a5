"""A trial's figures as they stand in tables: the dashboard, the CSV report and MLflow."""

from typing import Any

from tuner._core.objectives import Objective
from tuner._results.result import Trial


def columns(trial: Trial, objective: Objective) -> dict[str, Any]:
    if trial.failure or trial.sample is None:
        return {"failure": trial.failure and f"{trial.failure.cause}: {trial.failure.detail}"}
    sample = trial.sample
    figures = {
        "speedup": trial.speedup,
        "raw_time": objective.in_unit(sample.cost),
        "throughput": sample.throughput,
        "p99_ms": sample.latency[1] * 1000 if sample.latency else None,
        "memory_mb": sample.memory and sample.memory / 2**20,
    }
    rounded = {name: float(f"{value:.4g}") for name, value in figures.items() if value is not None}
    rounded |= {"changes_answers": True} if trial.changes_answers else {}
    return rounded | {"within_limits": trial.within_limits, "applied": sample.applied}
