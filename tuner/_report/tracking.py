"""Logs a study to MLflow: a parent run, and a child run for each trial. It runs after all measuring is over."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from tuner._core.errors import TuneError
from tuner._results.columns import columns
from tuner._results.result import Result, Trial
from tuner._space.values import Settings, render

_EXPERIMENT = "tune"


def log_to_mlflow(uri: str, result: Result, trials: Sequence[Trial], env_file: Path) -> None:
    # By default MLflow retries a dead server for minutes, reports usage to its makers, refuses a plain folder,
    # and resets the program's log handlers.
    defaults = {
        "HTTP_REQUEST_MAX_RETRIES": "1",
        "HTTP_REQUEST_TIMEOUT": "15",
        "DISABLE_TELEMETRY": "true",
        "ALLOW_FILE_STORE": "true",
        "CONFIGURE_LOGGING": "false",
    }
    for name, value in defaults.items():
        os.environ.setdefault(f"MLFLOW_{name}", value)
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name(_EXPERIMENT)
    if experiment and experiment.lifecycle_stage == "deleted":
        restore = f"mlflow experiments restore --experiment-id {experiment.experiment_id}"
        raise TuneError(f"its experiment '{_EXPERIMENT}' was deleted. Bring it back with: {restore}")
    experiment_id = experiment.experiment_id if experiment else client.create_experiment(_EXPERIMENT)

    def log_run(name: str, tags: dict[str, str], settings: Settings, figures: dict[str, object]) -> str:
        run_id: str = client.create_run(experiment_id, tags=tags, run_name=name).info.run_id
        now = int(time.time() * 1000)
        metrics = [
            Metric(key, float(value), now, 0) for key, value in figures.items() if isinstance(value, int | float)
        ]
        client.log_batch(run_id, metrics, [Param(key, render(value)) for key, value in settings.items()])
        return run_id

    speedup = result.speedup
    figures: dict[str, object] = {"speedup": speedup.estimate, "speedup_low": speedup.low, "speedup_high": speedup.high}
    parent = log_run(result.study, {"verdict": result.verdict}, result.plan.settings, figures)
    for trial in trials:
        row = columns(trial, result.scenario.objective)
        tags = {"mlflow.parentRunId": parent, "state": trial.state} | (
            {"failure": row["failure"]} if trial.failure else {}
        )
        client.set_terminated(
            log_run(f"trial {trial.number}", tags, trial.settings, row), "FAILED" if trial.failure else "FINISHED"
        )
    client.set_terminated(parent)
    client.log_artifact(parent, str(env_file))
