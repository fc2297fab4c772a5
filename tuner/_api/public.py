"""`tuner.tune` and its `Result`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner._api.process_state import environment_restored, logged_to_stderr
from tuner._core.errors import require_linux

if TYPE_CHECKING:
    import optuna

    from tuner._results.result import Interval


@dataclass(frozen=True)
class Result:
    """What a study found.

    Attributes:
        verdict: "faster" or "no_gain".
        speedup: The confirmed gain: its `estimate`, and the `low` and `high` ends of its 95% interval.
        settings: The recommended settings. With "no_gain" they are the baseline's, unless that breaks a limit.
        env: The variables that those settings set.
        env_file: The file to give to `tune run`.
        warnings: What to know before acting on the result.
        study: The Optuna study, with every trial.
        conclusive: False if the study could not decide.
        host_busy: True if other programs took enough of the CPUs to change the result.
        reason: The verdict in words, with its cause and the next step.
    """

    verdict: str
    speedup: Interval
    settings: dict[str, Any]
    env: dict[str, str]
    env_file: Path
    warnings: list[str]
    study: optuna.Study = field(repr=False, compare=False)
    conclusive: bool = True
    host_busy: bool = False
    reason: str = ""


def tune(
    *,
    command: Sequence[str | PathLike[str]] | None = None,
    target: str | None = None,
    workload: str | None = None,
    data: str | PathLike[str] | None = None,
    steps: bool = False,
    metric: str | None = None,
    maximize: bool = False,
    decimal_mark: str | None = None,
    objective: str = "throughput",
    tolerance: float | None = None,
    job_length: float | str | None = None,
    data_parallel: bool = False,
    one_at_a_time: bool = False,
    in_place: bool = False,
    allow_network: bool = False,
    count_by: str | None = None,
    samples_per_step: int | str | None = None,
    space: str | PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    python: str | PathLike[str] | None = None,
    trial_timeout: float | str | None = None,
    wait: bool = False,
    trials: int | None = None,
    timeout: float | str | None = None,
    max_p99: float | str | None = None,
    max_memory: int | str | None = None,
    study: str | None = None,
    storage: str | None = None,
    scheduler: str | None = None,
    mlflow: str | None = None,
    seed: int = 0,
    sampler: str | optuna.samplers.BaseSampler = "tune",
    serve: str | None = None,
    requests: str | PathLike[str] | None = None,
    header: str | Sequence[str] | Mapping[str, str] | None = None,
    prompts: str | PathLike[str] | None = None,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    max_first_token: float | str | None = None,
    verbose: bool = False,
) -> Result:
    """Find the fastest way to run the work on these CPUs, and confirm the gain. The same call resumes a study.

    The keywords are the options of the `tune` command. `command` is what follows `--` there, and `settings` is
    `--set`: a value fixes a setting and a list is searched. Times are seconds or text such as "20m", and memory is
    bytes or text such as "8G". Nothing is printed unless `verbose` is set; progress goes to the logger "tuner".

    Raises:
        TuneError: The input is wrong, or nothing could be measured.
    """
    keywords = {name: value for name, value in locals().items() if name != "verbose"}
    require_linux()
    with environment_restored(), logged_to_stderr() if verbose else contextlib.nullcontext():
        from tuner._api.keywords import study_options
        from tuner._api.run import run
        from tuner._deploy.deployment import deployment_of
        from tuner._report.wording import headline
        from tuner._study.observer import Observer

        finished = run(study_options(keywords), Observer())
    found = finished.result
    if not isinstance(sampler, str):
        finished.study.sampler = sampler
    return Result(
        found.verdict,
        found.speedup,
        dict(found.plan.settings),
        deployment_of(found).variables,
        finished.env_file.absolute(),
        list(map(str, found.warnings)),
        finished.study,
        found.conclusive,
        found.host_busy,
        headline(found),
    )
